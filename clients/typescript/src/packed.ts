// Reads Batch.packed, whose layout docs/writing-a-client.md describes.

import { Buffer } from "node:buffer";
import { crc32 } from "node:zlib";

import { fromBinary } from "@bufbuild/protobuf";
import { status } from "@grpc/grpc-js";

import { TopicwireError } from "./errors.js";
import { type Batch, ConsumedRecordSchema } from "./generated/topicwire/v1/consumer_pb.js";
import { type Header, TopicRecord } from "./records.js";

const BATCH_HEAD = 16;
const RECORD_HEAD = 32;
const HEADER_HEAD = 8;
const NULL = -1;
/** Neighbouring records share a copy of up to so many bytes, as Node's small Buffers share a pool. */
const SHARED_BYTES = 8192;

/** The records of one Batch. Each is made only when it is needed, so that it can die young. */
export class Packed {
  readonly count: number;
  /** The records' delivery ids count up from this. */
  readonly firstId: number;
  readonly #view: DataView;
  /** A handler that keeps a record keeps only this part of its batch. */
  #copy = Buffer.alloc(0);
  #copyStart = 0;
  #copyEnd = 0;
  /** The header names of the last record, which the next one mostly has too. */
  readonly #names: string[] = [];

  constructor(private readonly batch: Batch) {
    const { packed } = batch;
    const view = new DataView(packed.buffer, packed.byteOffset, packed.length);
    if (packed.length < BATCH_HEAD || view.getUint32(0, true) !== crc32(packed.subarray(4))) {
      throw new TopicwireError(status.DATA_LOSS, "", "a batch was damaged on its way here");
    }
    this.#view = view;
    this.count = view.getUint32(4, true);
    this.firstId = Number(view.getBigUint64(8, true));
  }

  record(index: number): TopicRecord {
    const view = this.#view;
    const start = index === 0 ? BATCH_HEAD + 4 * this.count : this.#end(index - 1);
    const end = this.#end(index);
    if (start < this.#copyStart || end > this.#copyEnd) this.#copyFrom(index, start);
    const keyLength = view.getInt32(start + 20, true);
    const valueLength = view.getInt32(start + 24, true);
    const detailsLength = view.getInt32(start + 28, true);
    const valueAt = start + RECORD_HEAD + Math.max(keyLength, 0);
    const detailsAt = valueAt + Math.max(valueLength, 0);
    const encoded = detailsLength > 0 ? this.#field(detailsAt, detailsLength) : null;
    const details = encoded ? fromBinary(ConsumedRecordSchema, encoded) : undefined;
    const { topic, partition } = details?.origin ?? this.batch;
    const timestampMs = view.getInt32(start + 12, true) * 2 ** 32 + view.getUint32(start + 8, true);
    const record = new TopicRecord({
      topic,
      partition,
      offset: details?.origin?.offset ?? view.getBigInt64(start, true),
      timestampMs: timestampMs === NULL ? undefined : timestampMs,
      key: this.#field(start + RECORD_HEAD, keyLength),
      value: this.#field(valueAt, valueLength),
      retries: view.getUint32(start + 16, true),
      keyDecoding: details?.keyDecoding,
      valueDecoding: details?.valueDecoding,
    });
    this.#addHeaders(record.headers, detailsAt + detailsLength, end);
    return record;
  }

  #end(index: number): number {
    return this.#view.getUint32(BATCH_HEAD + 4 * index, true);
  }

  #copyFrom(first: number, start: number): void {
    let last = first;
    while (last + 1 < this.count && this.#end(last + 1) - start <= SHARED_BYTES) last++;
    [this.#copyStart, this.#copyEnd] = [start, this.#end(last)];
    this.#copy = Buffer.allocUnsafeSlow(this.#copyEnd - start);
    this.#copy.set(this.batch.packed.subarray(start, this.#copyEnd));
  }

  #field(at: number, length: number): Buffer | null {
    const start = at - this.#copyStart;
    return length === NULL ? null : this.#copy.subarray(start, start + length);
  }

  #addHeaders(headers: Header[], at: number, end: number): void {
    while (at < end) {
      const nameLength = this.#view.getInt32(at, true);
      const valueLength = this.#view.getInt32(at + 4, true);
      const name = this.#name(headers.length, at + HEADER_HEAD, nameLength);
      at += HEADER_HEAD + nameLength;
      headers.push([name, this.#field(at, valueLength)]);
      at += Math.max(valueLength, 0);
    }
  }

  #name(place: number, at: number, length: number): string {
    const last = this.#names[place];
    const { packed } = this.batch;
    let isSame = last?.length === length;
    for (let index = 0; isSame && index < length; index++) {
      const byte = packed[at + index];
      isSame = byte < 0x80 && byte === last.charCodeAt(index);
    }
    return isSame ? last : (this.#names[place] = String(this.#field(at, length)));
  }
}
