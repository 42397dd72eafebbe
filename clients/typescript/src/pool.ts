// The global of this name is a getter, which is slow.
import { performance } from "node:perf_hooks";

import type { Failures } from "./failures.js";
import type { Batch } from "./generated/topicwire/v1/consumer_pb.js";
import { type Delivery, Lanes, ids } from "./lanes.js";
import type { Logger } from "./log.js";
import { type Outputs, encodeAck } from "./outputs.js";
import type { TopicRecord } from "./records.js";
import { Turns } from "./turns.js";
import { isPromise, waitAtMost } from "./waiting.js";
import { GRACE_MS, OVERDUE, Runner, type Watchdog } from "./watchdog.js";
import type { Writer } from "./writer.js";

/** What the pools of one consumer share. */
export interface Work {
  handle(records: TopicRecord[], signal: AbortSignal): Outputs | Promise<Outputs>;
  concurrency: number;
  isOrdered: boolean;
  batchSize: number;
  batchWaitMs: number;
  failures: Failures;
  watchdog: Watchdog;
  logger: Logger;
  isPaused: boolean;
}

const REVOKED = new Error("the record's partition has moved, or its session has ended");

const recordOf = (delivery: Delivery): TopicRecord => delivery.record;

const worksOn = (runner: Runner, partitions: Set<string>): boolean =>
  runner.deliveries.some((it) => partitions.has(it.source.partition));

/** Runs handlers on the records of one member, and says what has become of each. */
export class Pool {
  readonly #lanes: Lanes;
  readonly #turns = new Turns(() => this.dispatch());
  #runners = new Set<Runner>();
  #timer?: NodeJS.Timeout;
  #isHalted = false;
  #isSuspended = false;

  /** The pool calls `end` with a fault that must end the consumer. */
  constructor(
    private readonly work: Work,
    private readonly writer: Writer,
    private readonly end: (fault: Error) => void,
  ) {
    this.#lanes = new Lanes(work.isOrdered, work.batchSize, work.batchWaitMs);
  }

  add(batch: Batch): void {
    this.#lanes.add(batch);
    this.dispatch();
  }

  /** Gives back the records that no handler has begun. */
  release(partitions: Set<string>): void {
    const released = ids(this.#lanes.remove(partitions));
    if (released.length > 0) this.writer.send({ case: "release", value: { ids: released } });
  }

  revoke(partitions: Set<string>): void {
    this.release(partitions);
    this.#lanes.forget(partitions);
    for (const runner of this.#runners) {
      if (!runner.isRevoked && worksOn(runner, partitions)) {
        const { record } = runner.deliveries[0];
        this.work.logger.warn(
          `topicwire: aborting the handler of ${record}: it has outlasted a rebalance or a stop`,
        );
        this.#abort(runner);
      }
    }
  }

  /** Resolves once no handler works on these partitions, or they have had their time. */
  async awaitHandlers(partitions: Set<string>): Promise<void> {
    const running = [...this.#runners].filter((runner) => worksOn(runner, partitions));
    await waitAtMost(Promise.all(running.map((runner) => runner.done)), GRACE_MS);
  }

  /** Restarts the ack timeout of every record that is still to be answered. */
  extend(): void {
    const all = ids(this.#lanes.waiting()).concat(this.heldIds());
    if (all.length > 0) this.writer.send({ case: "extend", value: { ids: all } });
  }

  /** The records that handlers work on, even if they have been aborted. */
  heldIds(): bigint[] {
    return [...this.#runners].flatMap((runner) => ids(runner.deliveries));
  }

  /** They need no answer, since the next session sends them again. */
  dropWaiting(): void {
    this.#lanes.clear();
  }

  /** Aborts every handler, and begins no call until `resume`. */
  suspend(): void {
    this.#isSuspended = true;
    this.#runners.forEach((runner) => this.#abort(runner));
  }

  resume(): void {
    this.#isSuspended = false;
    this.dispatch();
  }

  watch(): void {
    for (const runner of this.work.watchdog.check(this.#runners)) {
      this.#fail(runner, OVERDUE);
      this.#runners.delete(runner);
    }
    this.dispatch();
  }

  /** No call begins after this. */
  halt(): void {
    this.#isHalted = true;
    clearTimeout(this.#timer);
  }

  /** Waits for the handlers, so that they do not run beside those of the next session. */
  async stop(): Promise<void> {
    this.halt();
    this.suspend();
    await waitAtMost(Promise.all([...this.#runners].map((runner) => runner.done)), GRACE_MS);
    if (this.#runners.size > 0) {
      this.work.logger.warn("topicwire: handlers are still running after their session has ended");
    }
  }

  #abort(runner: Runner): void {
    runner.isRevoked = true;
    runner.controller.abort(REVOKED);
  }

  /** Returns no records if no call may begin now. Something then calls `dispatch` when one may. */
  #take(now: number): Delivery[] {
    if (this.#isHalted || this.#isSuspended || this.work.isPaused) return [];
    const due = this.#lanes.due();
    if (due <= now) return this.#turns.mayBegin(now) ? this.#lanes.take() : [];
    clearTimeout(this.#timer);
    if (due < Infinity) this.#timer = setTimeout(() => this.dispatch(), Math.max(due - now, 1));
    return [];
  }

  dispatch(): void {
    while (this.#runners.size < this.work.concurrency) {
      const now = performance.now();
      const deliveries = this.#take(now);
      if (deliveries.length === 0) return;
      const runner = new Runner(deliveries, now);
      this.#runners.add(runner);
      runner.done = this.#run(runner)
        .catch(this.end)
        .finally(() => {
          this.#runners.delete(runner);
          this.dispatch();
        });
    }
  }

  async #run(runner: Runner): Promise<void> {
    const { signal } = runner.controller;
    while (runner.deliveries.length > 0) {
      try {
        const records = runner.deliveries.map(recordOf);
        const returned = this.work.handle(records, signal);
        // A plain function's outputs are encoded before another call can reuse their bytes.
        const result = isPromise(returned) ? await returned : returned;
        if (!runner.isGivenUp) this.#succeed(runner, result);
      } catch (error) {
        if (!runner.isGivenUp) this.#fail(runner, error);
      }
      const hadSeveral = runner.deliveries.length > 1;
      runner.since = performance.now();
      runner.deliveries = signal.aborted ? [] : this.#take(runner.since);
      // A batch may have freed more lanes than the next one takes. This call must begin first.
      if (hadSeveral) queueMicrotask(() => this.dispatch());
    }
  }

  #succeed({ deliveries }: Runner, result: unknown): void {
    const isNothing = result === undefined || result === null;
    const ack = isNothing ? undefined : encodeAck(ids(deliveries), result);
    if (ack instanceof TypeError) {
      // Close goes first, or the server would send the released records again.
      this.end(ack);
      return this.#giveBack(deliveries);
    } else if (ack) {
      this.writer.ackWithOutputs(ack);
    } else {
      for (const { id } of deliveries) this.writer.ack(id);
    }
    this.#lanes.finish(deliveries, true);
  }

  #fail({ deliveries, isRevoked, overdueAt }: Runner, error: unknown): void {
    if (isRevoked) return this.#giveBack(deliveries);
    this.#lanes.finish(deliveries, false);
    this.writer.send(this.work.failures.report(deliveries, overdueAt ? OVERDUE : error));
  }

  #giveBack(deliveries: Delivery[]): void {
    this.#lanes.finish(deliveries, false);
    this.writer.send({ case: "release", value: { ids: ids(deliveries) } });
  }
}
