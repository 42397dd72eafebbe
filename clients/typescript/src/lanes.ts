import { Fifo } from "./fifo.js";
import type { Batch } from "./generated/topicwire/v1/consumer_pb.js";
import { Packed } from "./packed.js";
import type { TopicRecord } from "./records.js";

interface Lane {
  waiting: Fifo<Delivery>;
  /** Records of lower rounds have been taken back by the server. */
  round: bigint;
  isBusy: boolean;
  /** Records up to this delivery id do not wait for a batch to fill. */
  urgentThrough: number;
}

/** What the records of one Batch event share. */
interface Source {
  partition: string;
  lane: Lane;
  round: bigint;
  /** When they stop waiting for a batch to fill. */
  due: number;
  isIsolated: boolean;
  packed: Packed;
}

export class Delivery {
  #record?: TopicRecord;

  constructor(
    readonly id: number,
    readonly source: Source,
  ) {}

  get record(): TopicRecord {
    const { packed } = this.source;
    return (this.#record ??= packed.record(this.id - packed.firstId));
  }
}

export function keyOf({ topic, partition }: { topic: string; partition?: number }): string {
  return `${topic} ${partition}`;
}

export function ids(deliveries: Delivery[]): bigint[] {
  return deliveries.map((it) => BigInt(it.id));
}

/**
 * Keeps the records that wait for a handler, and decides which of them go next. With
 * ORDER_PARTITION each partition has a lane, and otherwise all share one, apart from the records
 * that overtake.
 */
export class Lanes {
  #lanes = new Map<string, Lane>();
  /** These are exactly the lanes that have records and are not busy. */
  #free = new Fifo<Lane>();

  constructor(
    private readonly isOrdered: boolean,
    private readonly size: number,
    private readonly waitMs: number,
  ) {}

  add(batch: Batch): void {
    const { round, isolated, overtakes } = batch;
    const packed = new Packed(batch);
    const partition = keyOf(batch);
    const lane = this.#laneOf(this.isOrdered ? partition : String(overtakes));
    if (this.isOrdered && round > lane.round) {
      this.#remove(lane, () => true);
      lane.round = round;
    }
    if (round < lane.round || packed.count === 0) return;
    if (lane.waiting.length === 0 && !lane.isBusy) {
      const overtaken = overtakes ? this.#free.remove(() => true) : [];
      for (const it of [lane, ...overtaken]) this.#free.push(it);
    }
    const due = performance.now() + this.waitMs;
    const source = { partition, lane, round, due, isIsolated: isolated, packed };
    const endId = packed.firstId + packed.count;
    for (let id = packed.firstId; id < endId; id++) lane.waiting.push(new Delivery(id, source));
    if (batch.urgent || isolated) lane.urgentThrough = endId - 1;
  }

  /** When the next call may begin. It is infinite if no free lane has records. */
  due(): number {
    let due = Infinity;
    for (let index = 0, count = 0; index < this.#free.length; index++) {
      const { waiting, urgentThrough } = this.#free.at(index);
      count += waiting.length;
      if (count >= this.size || waiting.at(0).id <= urgentThrough) return -Infinity;
      due = Math.min(due, waiting.at(0).source.due);
    }
    return due;
  }

  /** Returns the next call's records, once it is due. Give them to `finish` when it ends. */
  take(): Delivery[] {
    if (this.size > 1) return this.#takeBatch();
    const lane = this.#free.at(0);
    const taken = [lane.waiting.shift()];
    this.#onTaken(lane);
    return taken;
  }

  #takeBatch(): Delivery[] {
    const taken: Delivery[] = [];
    const first = this.#free.at(0).waiting.at(0).source;
    const fits = ({ source }: Delivery): boolean =>
      source === first || !(source.isIsolated || first.isIsolated);
    while (this.#free.length > 0 && taken.length < this.size) {
      const lane = this.#free.at(0);
      const { waiting } = lane;
      if (!fits(waiting.at(0))) break;
      do taken.push(waiting.shift());
      while (taken.length < this.size && waiting.length > 0 && fits(waiting.at(0)));
      this.#onTaken(lane);
    }
    return taken;
  }

  #onTaken(lane: Lane): void {
    lane.isBusy = this.isOrdered;
    if (lane.isBusy || lane.waiting.length === 0) this.#free.shift();
  }

  finish(deliveries: Delivery[], isAcked: boolean): void {
    for (const { source } of deliveries) {
      const { lane } = source;
      if (!lane.isBusy) continue;
      // The server takes back what follows a nack or a release, unless it already has.
      if (!isAcked && source.round === lane.round) {
        lane.waiting.clear();
        lane.round++;
      }
      lane.isBusy = false;
      if (lane.waiting.length > 0) this.#free.push(lane);
    }
  }

  waiting(): Delivery[] {
    return [...this.#lanes.values()].flatMap((lane) => lane.waiting.toArray());
  }

  /** Takes out the waiting records of these partitions. */
  remove(partitions: Set<string>): Delivery[] {
    return [...this.#lanes.values()].flatMap((lane) =>
      this.#remove(lane, (it) => partitions.has(it.source.partition)),
    );
  }

  /** Call it after `remove`. A partition that comes back begins its rounds anew. */
  forget(partitions: Set<string>): void {
    partitions.forEach((key) => this.#lanes.delete(key));
  }

  /** Drops the waiting records, and the idle lanes, whose rounds may count a lost nack. */
  clear(): void {
    this.#free.clear();
    for (const [key, lane] of this.#lanes) {
      lane.waiting.clear();
      if (!lane.isBusy) this.#lanes.delete(key);
    }
  }

  #laneOf(key: string): Lane {
    let lane = this.#lanes.get(key);
    if (!lane) {
      lane = { waiting: new Fifo(), round: 0n, isBusy: false, urgentThrough: 0 };
      this.#lanes.set(key, lane);
    }
    return lane;
  }

  #remove(lane: Lane, matches: (delivery: Delivery) => boolean): Delivery[] {
    const removed = lane.waiting.remove(matches);
    if (removed.length > 0 && lane.waiting.length === 0) this.#free.remove((it) => it === lane);
    return removed;
  }
}
