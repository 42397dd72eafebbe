const LONGEST_HOLD_MS = 10;
const LONGEST_TURN_MS = 20;
/** A longer hold lets more writes and events pile up, so it earns a longer turn. */
const TURN_SHARE = 0.02;

/**
 * Keeps handlers that never yield from starving the event loop. A timer that fires in time shows
 * that the loop runs, so handlers that yield never pause.
 */
export class Turns {
  #deadline = Infinity;

  /** After `mayBegin` has refused, `resume` is called when the loop has had its turn. */
  constructor(private readonly resume: () => void) {}

  mayBegin(now: number): boolean {
    if (this.#deadline === Infinity) {
      this.#deadline = now + LONGEST_HOLD_MS;
      setTimeout(() => this.#check(), LONGEST_HOLD_MS / 2);
    }
    return now <= this.#deadline;
  }

  #check(): void {
    const latenessMs = performance.now() - this.#deadline;
    if (latenessMs <= 0) {
      this.#deadline = Infinity;
      return;
    }
    const end = (): void => {
      this.#deadline = Infinity;
      this.resume();
    };
    // Two timers may fire with no I/O between them, but an immediate always follows I/O.
    setTimeout(() => setImmediate(end), Math.min(latenessMs * TURN_SHARE, LONGEST_TURN_MS));
  }
}
