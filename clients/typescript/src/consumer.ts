import { setTimeout as sleep } from "node:timers/promises";

import { status } from "@grpc/grpc-js";

import type { Connector } from "./connection.js";
import { TopicwireError } from "./errors.js";
import type { Open } from "./generated/topicwire/v1/consumer_pb.js";
import type { Partition } from "./partitions.js";
import type { Work } from "./pool.js";
import { keepOpen } from "./reopening.js";
import { Status } from "./status.js";
import type { Subscription } from "./subscription.js";

const CATCH_UP_RETRY_DELAY_MS = 50;

/** The handle on a running consumer. `Client.start` returns one. */
export class Consumer {
  readonly #status: Status;
  readonly #work: Work;
  /** It resolves to the consumer's failure, since nobody may be waiting for that. */
  readonly #ended: Promise<Error | undefined>;
  #isRunning = true;
  #wasStopped = false;

  constructor(
    connector: Connector,
    subscription: Subscription,
    open: Open,
    work: Work,
    connectTimeoutMs: number,
  ) {
    this.#work = work;
    this.#status = new Status(subscription, work);
    this.#ended = this.#run(connector, open, connectTimeoutMs, subscription.signal);
  }

  /** Whether it has a session that reaches Kafka, and has been given its partitions, if any. */
  get isReady(): boolean {
    const { isReady, member, stop } = this.#status;
    return isReady && !member?.lease.hasLapsed && !stop.signal.aborted;
  }

  /** It is false once the consumer has stopped or failed, and will not try again. */
  get isRunning(): boolean {
    return this.#isRunning;
  }

  get isPaused(): boolean {
    return this.#work.isPaused;
  }

  get partitions(): Partition[] {
    return this.#status.partitions;
  }

  /** The topics that match. */
  get topics(): string[] {
    return [...(this.#status.topics ?? [])];
  }

  /** The last failure of a session or a callback since the consumer last became ready. */
  get lastError(): Error | undefined {
    return this.#status.lastError;
  }

  /**
   * Resolves when every record that its partitions have now is handled. It waits through reconnects
   * and rebalances, and rejects if the consumer ends or `signal` aborts first.
   */
  async caughtUp({ signal }: { signal?: AbortSignal } = {}): Promise<void> {
    signal?.throwIfAborted();
    let onAbort = (): void => {};
    const aborted = new Promise<never>(
      (_, reject) => (onAbort = (): void => reject(signal?.reason)),
    );
    signal?.addEventListener("abort", onAbort);
    try {
      // One that waits already may have ends from before this call.
      await Promise.race([this.#status.awaited, aborted]);
      while (this.#isRunning) {
        if (await Promise.race([this.#status.catchUp(), aborted])) return;
        await Promise.race([sleep(CATCH_UP_RETRY_DELAY_MS), aborted]);
      }
    } finally {
      signal?.removeEventListener("abort", onAbort);
    }
    await this.wait();
    if (this.#wasStopped)
      throw new TopicwireError(
        status.CANCELLED,
        "",
        "the consumer was stopped before it had caught up",
      );
  }

  /** No handler call begins until `resume`. The consumer keeps its partitions. */
  pause(): void {
    this.#status.setPaused(true);
  }

  resume(): void {
    this.#status.setPaused(false);
  }

  /** Stops it gracefully, and is then like `wait`. A handler must not await it. */
  stop(): Promise<void> {
    this.#status.stop.abort();
    const ended = this.wait();
    // The failure is in the log, so a caller may leave it unhandled.
    ended.catch(() => {});
    return ended;
  }

  /** Settles when the consumer has ended, as `Client.consume` would. */
  async wait(): Promise<void> {
    const failure = await this.#ended;
    if (failure) throw failure;
  }

  async #run(
    connector: Connector,
    open: Open,
    connectTimeoutMs: number,
    signal?: AbortSignal,
  ): Promise<Error | undefined> {
    const stop = (): void => this.#status.stop.abort();
    if (signal?.aborted) stop();
    signal?.addEventListener("abort", stop);
    const giveUpAt = performance.now() + connectTimeoutMs;
    const error = await keepOpen(connector, open, this.#work, this.#status, giveUpAt).then(
      () => undefined,
      (cause: Error) => cause,
    );
    signal?.removeEventListener("abort", stop);
    this.#wasStopped = this.#status.stop.signal.aborted;
    const unsaved = await this.#status.callbacks.finish();
    const failure = error ?? unsaved;
    this.#isRunning = false;
    if (failure) {
      this.#status.lastError = failure;
      this.#work.logger.error(
        "topicwire: the consumer has failed, and does not try again:",
        failure.message,
      );
    }
    return failure;
  }
}
