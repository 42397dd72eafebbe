/** A logger without `info` gets such notices as warnings, and no line for a move. */
export type Logger = Pick<Console, "warn" | "error"> & Partial<Pick<Console, "info">>;

/** `console.info` writes to standard output, which belongs to the program. */
export const DEFAULT_LOGGER: Logger = {
  warn: (...parts) => console.warn(...parts),
  error: (...parts) => console.error(...parts),
};

const BURST = 5;
const INTERVAL_MS = 10_000;

/** Lets a burst of lines through, and then one in each interval. */
export class LogLimit {
  #credit = BURST;
  #countedAt = performance.now();
  #leftOut = 0;

  /** Calls `log` with the words to end the line with, unless the line must be left out. */
  admit(log: (ending: string) => void): void {
    const now = performance.now();
    this.#credit = Math.min(this.#credit + (now - this.#countedAt) / INTERVAL_MS, BURST);
    this.#countedAt = now;
    if (this.#credit < 1) {
      this.#leftOut++;
      return;
    }
    const ending = this.#leftOut > 0 ? ` (${this.#leftOut} more like this were left out)` : "";
    this.#credit--;
    this.#leftOut = 0;
    log(ending);
  }
}
