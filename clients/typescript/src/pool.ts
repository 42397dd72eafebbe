import { setTimeout as sleep } from "node:timers/promises";

import { durationFromMs } from "@bufbuild/protobuf/wkt";

import { Nack } from "./errors.js";
import type { Batch } from "./generated/topicwire/v1/consumer_pb.js";
import { type Output, type TopicRecord, produceRequests, wrap } from "./records.js";
import type { Writer } from "./writer.js";

export type Logger = Pick<Console, "warn" | "error">;
export type Outputs = Output | readonly Output[] | void;

export interface Work {
  handle(records: TopicRecord[], signal: AbortSignal): Outputs | Promise<Outputs>;
  concurrency: number;
  batchSize: number;
  batchWaitMs: number;
  maxProcessingTimeMs: number;
  hasDeadLetters: boolean;
  logger: Logger;
}

interface Delivery {
  id: bigint;
  partition: string;
  /** When it stops waiting for a batch to fill. */
  due: number;
  record: TopicRecord;
}

/** One of the pool's workers. It goes from record to record until none is ready. */
interface Runner {
  deliveries: Delivery[];
  began: number;
  controller: AbortController;
  done?: Promise<void>;
}

const REVOKED = new Error("the record's partition has moved, or its session has ended");
const OVERDUE = new Error("the handler took longer than maxProcessingTimeMs");
const MAX_NACK_DELAY_MS = 24 * 3600 * 1000;

export function keyOf({ topic, partition }: { topic: string; partition?: number }): string {
  return `${topic} ${partition}`;
}

function ids(deliveries: Delivery[]): bigint[] {
  return deliveries.map((it) => it.id);
}

/** Runs handlers on the records of one session, and says what has become of each. */
export class Pool {
  #waiting: Delivery[] = [];
  /** Of the first in `#waiting` that is not taken. Shifting a long array is slow. */
  #next = 0;
  #runners = new Set<Runner>();
  #timer?: NodeJS.Timeout;

  constructor(
    private readonly work: Work,
    private readonly writer: Writer,
  ) {}

  add(batch: Batch): void {
    const partition = keyOf(batch);
    const due = performance.now() + (batch.isolated ? 0 : this.work.batchWaitMs);
    if (2 * this.#next >= this.#waiting.length) this.#keep(() => true);
    for (const message of batch.records) {
      this.#waiting.push({ id: message.id, partition, due, record: wrap(batch, message) });
    }
    this.#dispatch();
  }

  /** Gives back the records that no handler has begun. */
  release(partitions: Set<string>): void {
    const released = this.#waiting.slice(this.#next).filter((it) => partitions.has(it.partition));
    if (released.length === 0) return;
    this.writer.send({ case: "release", value: { ids: ids(released) } });
    this.#keep((it) => !partitions.has(it.partition));
    this.#dispatch();
  }

  revoke(partitions: Set<string>): void {
    this.release(partitions);
    for (const runner of this.#runners) {
      if (runner.deliveries.some((it) => partitions.has(it.partition)))
        this.#abort(runner, REVOKED);
    }
  }

  /** Restarts the ack timeout of every record whose handler is not overdue. */
  extend(): void {
    const extended = [this.#waiting.slice(this.#next)];
    for (const runner of this.#runners) {
      const isOverdue = performance.now() - runner.began >= this.work.maxProcessingTimeMs;
      if (isOverdue) this.#abort(runner, OVERDUE);
      else extended.push(runner.deliveries);
    }
    const all = ids(extended.flat());
    if (all.length > 0) this.writer.send({ case: "extend", value: { ids: all } });
  }

  /** Waits for the handlers, so that they do not run beside those of the next session. */
  async stop(graceMs: number): Promise<void> {
    this.#keep(() => false);
    clearTimeout(this.#timer);
    this.#runners.forEach((runner) => runner.controller.abort(REVOKED));
    const timer = new AbortController();
    const all = Promise.all([...this.#runners].map((runner) => runner.done));
    await Promise.race([all, sleep(graceMs, undefined, { signal: timer.signal })]);
    timer.abort();
    if (this.#runners.size > 0) {
      this.work.logger.warn("topicwire: handlers are still running after their session has ended");
    }
  }

  #keep(isKept: (delivery: Delivery) => boolean): void {
    this.#waiting = this.#waiting.slice(this.#next).filter(isKept);
    this.#next = 0;
  }

  #abort({ controller, deliveries }: Runner, cause: Error): void {
    if (controller.signal.aborted) return;
    this.work.logger.warn(
      `topicwire: aborting the handler of ${deliveries[0].record}: ${cause.message}`,
    );
    controller.abort(cause);
  }

  #take(): Delivery[] {
    const count = Math.min(this.#waiting.length - this.#next, this.work.batchSize);
    const isShort = count < this.work.batchSize;
    if (count === 0 || (isShort && performance.now() < this.#waiting[this.#next].due)) return [];
    this.#next += count;
    return this.#waiting.slice(this.#next - count, this.#next);
  }

  #dispatch(): void {
    while (this.#runners.size < this.work.concurrency && this.#next < this.#waiting.length) {
      const deliveries = this.#take();
      if (deliveries.length === 0) {
        clearTimeout(this.#timer);
        const delay = this.#waiting[this.#next].due - performance.now();
        this.#timer = setTimeout(() => this.#dispatch(), Math.max(delay, 1));
        return;
      }
      const runner: Runner = { deliveries, began: 0, controller: new AbortController() };
      this.#runners.add(runner);
      runner.done = this.#run(runner).finally(() => {
        this.#runners.delete(runner);
        this.#dispatch();
      });
    }
  }

  async #run(runner: Runner): Promise<void> {
    const { signal } = runner.controller;
    while (runner.deliveries.length > 0) {
      const { deliveries } = runner;
      runner.began = performance.now();
      try {
        const outputs = await this.work.handle(
          deliveries.map((it) => it.record),
          signal,
        );
        if (outputs === undefined || outputs === null) {
          for (const { id } of deliveries) this.writer.ack(id);
        } else {
          const produce = produceRequests([outputs].flat());
          this.writer.send({ case: "ack", value: { ids: ids(deliveries), produce } });
        }
      } catch (error) {
        this.#fail(deliveries, signal.aborted ? signal.reason : error);
      }
      runner.deliveries = signal.aborted ? [] : this.#take();
    }
  }

  #fail(deliveries: Delivery[], error: unknown): void {
    if (error === REVOKED) {
      return this.writer.send({ case: "release", value: { ids: ids(deliveries) } });
    }
    this.work.logger.warn(`topicwire: the handler failed on ${deliveries[0].record}:`, error);
    const { delayMs, deadLetter } = error instanceof Nack ? error.choice : {};
    const clamp = (millis: number): number => Math.min(Math.max(millis, 0), MAX_NACK_DELAY_MS);
    const value = {
      ids: ids(deliveries),
      reason: String(error),
      delay: delayMs === undefined ? undefined : durationFromMs(clamp(delayMs)),
      deadLetter: deadLetter && this.work.hasDeadLetters,
    };
    this.writer.send({ case: "nack", value });
  }
}
