import { create } from "@bufbuild/protobuf";

import { type Open, TakeoverSchema } from "./generated/topicwire/v1/consumer_pb.js";
import type { Partition } from "./partitions.js";
import { Pool, type Work } from "./pool.js";
import { Journal, Lease, TICK_MS } from "./takeover.js";
import { type Write, Writer } from "./writer.js";

/**
 * The part of a consumer that outlives a stream, for as long as its sessions take each other's
 * place.
 */
export class Member {
  readonly journal?: Journal;
  readonly writer: Writer;
  readonly pool: Pool;
  readonly lease: Lease;
  /** The consumer must end with this, however the stream ends. */
  fault?: Error;
  /** It is called, perhaps more than once, when `isStopping` has become true. */
  onStopping?: () => void;
  #timers: NodeJS.Timeout[];

  constructor(
    private readonly open: Open,
    work: Work,
    private readonly signal: AbortSignal,
  ) {
    this.journal = open.takeover && new Journal();
    this.writer = new Writer(this.journal);
    this.pool = new Pool(work, this.writer, (fault) => {
      this.fault ??= fault;
      this.pool.halt();
      this.checkStopping();
    });
    const lapse = (): void => {
      work.logger.warn("topicwire: the lease has run out, so any running handlers are cancelled");
      this.pool.suspend();
      this.checkStopping();
    };
    this.lease = new Lease(lapse, () => this.pool.resume());
    this.#timers = [
      setInterval(() => this.lease.tick(), TICK_MS),
      setInterval(() => this.pool.watch(), work.watchdog.intervalMs),
    ];
    signal.addEventListener("abort", this.checkStopping);
  }

  /** A stop waits while the place is kept, since only the next session can commit. */
  get isStopping(): boolean {
    return (this.signal.aborted || this.fault !== undefined) && !this.lease.awaitsSession;
  }

  readonly checkStopping = (): void => {
    if (this.isStopping) this.onStopping?.();
  };

  /** It never yields, so each answer is either in the Takeover or follows it. */
  beginStream(write: Write, partitions: Partition[]): void {
    this.pool.dropWaiting();
    this.writer.switchTo(write);
    const takeover = this.journal?.takeover(this.pool.heldIds(), partitions);
    const value = { ...this.open, takeover: takeover && create(TakeoverSchema, takeover) };
    this.writer.send({ case: "open", value });
  }

  endStream(wasSilent: boolean): void {
    this.onStopping = undefined;
    this.writer.switchTo(undefined);
    this.pool.dropWaiting();
    this.lease.endStream(wasSilent);
  }

  /** It returns early if the member is stopping. */
  pause(delayMs: number): Promise<void> {
    return new Promise((resolve) => {
      const timer = setTimeout(resolve, delayMs);
      this.onStopping = (): void => {
        clearTimeout(timer);
        resolve();
      };
      this.checkStopping();
    });
  }

  /** Aborts the handlers, and waits for them. Only the first call does anything. */
  async stop(): Promise<void> {
    if (this.#timers.length === 0) return;
    this.#timers.splice(0).forEach(clearInterval);
    this.signal.removeEventListener("abort", this.checkStopping);
    await this.pool.stop();
  }
}
