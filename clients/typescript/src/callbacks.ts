import { inspect } from "node:util";

import { keyOf } from "./lanes.js";
import type { Logger } from "./log.js";
import {
  type Assignment,
  type Notice,
  type Partition,
  type PartitionOffset,
  sorted,
} from "./partitions.js";
import type { Pool } from "./pool.js";
import { waitAtMost } from "./waiting.js";
import { GRACE_MS } from "./watchdog.js";
import type { Command } from "./writer.js";

type Offsets = readonly PartitionOffset[] | undefined | void;

/** The callbacks run one after another, in the order of their events. */
export interface CallbackOptions {
  /**
   * It runs before the first record of these partitions, and may return the offsets to begin at.
   * If it throws, they wait, and it is called again.
   */
  onAssigned?: (partitions: Assignment[]) => Offsets | Promise<Offsets>;
  /**
   * It runs after the last handler of these partitions, and before they move. If they are lost,
   * another consumer may have them already.
   */
  onRevoked?: (partitions: Partition[], lost: boolean) => unknown;
  /** It is given all the topics that match, whenever they change. */
  onTopics?: (topics: string[]) => unknown;
  onNotice?: (notice: Notice) => unknown;
}

/** Notices are left out while this many calls wait. The log has them all. */
const MAX_WAITING = 1000;

/** Runs a consumer's callbacks. */
export class Callbacks {
  #last = Promise.resolve();
  #waiting = 0;
  #isFinished = false;
  /** `onAssigned` has succeeded for these, and `onRevoked` has not been called since. */
  #held = new Set<string>();
  /** The server keeps each of these back for the Confirm with this id. */
  #draining = new Map<string, bigint>();
  /** It is set if the last call of `onRevoked` has failed, or has yet to return. */
  #unsaved?: Error;

  constructor(
    private readonly given: CallbackOptions,
    private readonly logger: Logger,
    private readonly send: (command: Command) => void,
    private readonly onFailure: (error: Error) => void,
  ) {}

  onAssigned(assigned: Assignment[], confirmId: bigint): void {
    if (confirmId) this.#enqueue(() => this.#assign(assigned, confirmId));
  }

  /** Without a `confirmId` the partitions have already moved. */
  onRevoked(partitions: Partition[], confirmId: bigint, pool: Pool): void {
    for (const key of partitions.map(keyOf)) {
      if (confirmId) this.#draining.set(key, confirmId);
      else this.#draining.delete(key);
    }
    this.#enqueue(() => this.#revoke(partitions, confirmId, pool));
  }

  onTopics(topics: string[]): void {
    this.#enqueue(() => this.#call("onTopics", () => this.given.onTopics?.(topics)));
  }

  onNotice(notice: Notice): void {
    if (this.#waiting >= MAX_WAITING) return;
    this.#enqueue(() => this.#call("onNotice", () => this.given.onNotice?.(notice)));
  }

  endDrains(): void {
    this.#draining.clear();
  }

  /** Waits for the last calls. Resolves to an error unless the last `onRevoked` has succeeded. */
  async finish(): Promise<Error | undefined> {
    await waitAtMost(this.#last, GRACE_MS);
    this.#isFinished = true;
    return this.#unsaved;
  }

  #enqueue(job: () => Promise<unknown>): void {
    this.#waiting++;
    this.#last = this.#last.then(async () => {
      if (!this.#isFinished) await job();
      this.#waiting--;
    });
  }

  async #assign(assigned: Assignment[], confirmId: bigint): Promise<void> {
    const fresh = assigned.filter((it) => !this.#held.has(keyOf(it)));
    const keys = fresh.map(keyOf);
    let offsets: ReturnType<typeof checked>[] = [];
    const choose = async (): Promise<void> => {
      offsets = ((await this.given.onAssigned?.(fresh)) ?? []).map(checked);
    };
    const failed = fresh.length > 0 && (await this.#call("onAssigned", choose)) !== undefined;
    if (!failed) keys.forEach((key) => this.#held.add(key));
    this.send({ case: "confirm", value: { confirmId, offsets, failed } });
  }

  async #revoke(partitions: Partition[], confirmId: bigint, pool: Pool): Promise<void> {
    const revoked = sorted(partitions.filter((it) => this.#held.delete(keyOf(it))));
    const { onRevoked } = this.given;
    if (onRevoked && revoked.length > 0) {
      this.#unsaved = new Error("onRevoked has not returned");
      // The handlers that are left have been aborted.
      await pool.awaitHandlers(new Set(revoked.map(keyOf)));
      const isLost = revoked.some((it) => this.#draining.get(keyOf(it)) !== confirmId);
      this.#unsaved = await this.#call("onRevoked", () => onRevoked(revoked, isLost));
    }
    if (confirmId) this.send({ case: "confirm", value: { confirmId } });
  }

  /** Resolves to the callback's error, if it has failed. */
  async #call(name: string, callback: () => unknown): Promise<Error | undefined> {
    try {
      await callback();
      return undefined;
    } catch (cause) {
      const error = cause instanceof Error ? cause : new Error(`${name} has failed`, { cause });
      this.logger.error(`topicwire: ${name} has failed:`, cause);
      this.onFailure(error);
      return error;
    }
  }
}

/** An offset that cannot be encoded would break the stream. */
function checked({ topic, partition, offset }: PartitionOffset): Partition & { offset: bigint } {
  const isOffset =
    (typeof offset === "bigint" || Number.isSafeInteger(offset)) &&
    offset >= 0 &&
    offset < 2n ** 63n;
  if (!(
    isOffset &&
    topic &&
    typeof topic === "string" &&
    partition === (partition | 0) &&
    partition >= 0
  )) {
    const given = inspect({ topic, partition, offset });
    throw new RangeError(
      `onAssigned returns topics, partitions and offsets from 0 up, not ${given}`,
    );
  }
  return { topic, partition, offset: BigInt(offset) };
}
