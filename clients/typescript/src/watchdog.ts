import type { Delivery } from "./lanes.js";
import { LogLimit, type Logger } from "./log.js";

/** A call that has been aborted has this long to return. */
export const GRACE_MS = 10_000;
export const OVERDUE = new Error("the handler took longer than maxProcessingTimeMs");
const SLOW_MS = 30_000;
const SLOW_LINES_APART_MS = 10_000;

/** One of the pool's workers. It goes from call to call until no record is ready. */
export class Runner {
  readonly controller = new AbortController();
  warnedAt = -Infinity;
  overdueAt?: number;
  isRevoked = false;
  isGivenUp = false;
  done?: Promise<void>;

  constructor(
    public deliveries: Delivery[],
    /** The present call has run since this time. */
    public since: number,
  ) {}

  needsWarning(now: number): boolean {
    return now - this.since >= Math.max(SLOW_MS, 2 * (this.warnedAt - this.since));
  }
}

/** Finds the calls that take too long. */
export class Watchdog {
  readonly intervalMs: number;
  #quietUntil = -Infinity;
  #abortedLines = new LogLimit();
  #givenUpLines = new LogLimit();

  constructor(
    private readonly limitMs: number,
    private readonly logger: Logger,
  ) {
    this.intervalMs = Math.min(Math.max(limitMs / 4, 10), 500);
  }

  /** Warns of slow calls, aborts overdue ones, and returns those that are now given up. */
  check(runners: Iterable<Runner>): Runner[] {
    const now = performance.now();
    const running = [...runners].filter((it) => it.deliveries.length > 0);
    this.#warn(running, now);
    for (const runner of running) {
      const handler = `the handler of ${runner.deliveries[0].record}`;
      if (runner.overdueAt === undefined) {
        if (now - runner.since < this.limitMs) continue;
        this.#abortedLines.admit((ending) =>
          this.logger.warn(`topicwire: aborting ${handler}: it takes too long${ending}`),
        );
        runner.overdueAt = now;
        runner.controller.abort(OVERDUE);
      } else if (now - runner.overdueAt >= Math.min(GRACE_MS, this.limitMs)) {
        const line = `topicwire: giving up on ${handler}: it is overdue, and does not return`;
        this.#givenUpLines.admit((ending) => this.logger.error(line + ending));
        runner.isGivenUp = true;
      }
    }
    return running.filter((it) => it.isGivenUp);
  }

  #warn(running: Runner[], now: number): void {
    if (now < this.#quietUntil || !running.some((it) => it.needsWarning(now))) return;
    this.#quietUntil = now + SLOW_LINES_APART_MS;
    // Calls that started together share one line, even if a check falls between them.
    const soon = now + 1000;
    const slow = running.filter((it) => soon - it.since >= SLOW_MS);
    for (const runner of slow) if (runner.needsWarning(soon)) runner.warnedAt = now;
    const { deliveries, since } = slow.reduce((a, b) => (b.since < a.since ? b : a));
    const time = `${Math.floor((now - since) / 1000)} s`;
    const others = slow.length > 1 ? `, the oldest of ${slow.length} slow calls` : "";
    this.logger.warn(
      `topicwire: the handler of ${deliveries[0].record} has been running for ${time}${others}`,
    );
  }
}
