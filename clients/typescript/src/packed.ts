// Reads Batch.packed, whose layout docs/writing-a-client.md describes.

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

/** The records' delivery ids count up from `firstId`. */
export interface Unpacked {
  firstId: bigint;
  records: TopicRecord[];
}

export function unpack(batch: Batch): Unpacked {
  const { packed } = batch;
  const view = new DataView(packed.buffer, packed.byteOffset, packed.length);
  if (packed.length < BATCH_HEAD || view.getUint32(0, true) !== crc32(packed.subarray(4))) {
    throw new TopicwireError(status.DATA_LOSS, "", "a batch was damaged on its way here");
  }
  const count = view.getUint32(4, true);
  const records = [];
  for (let index = 0, start = BATCH_HEAD + 4 * count; index < count; index++) {
    const end = view.getUint32(BATCH_HEAD + 4 * index, true);
    records.push(read(batch, view, start, end));
    start = end;
  }
  return { firstId: view.getBigUint64(8, true), records };
}

function read(batch: Batch, view: DataView, start: number, end: number): TopicRecord {
  const body = start + RECORD_HEAD;
  // A handler that keeps the record must not keep the whole batch.
  const own = Buffer.allocUnsafe(end - body);
  own.set(new Uint8Array(view.buffer, view.byteOffset + body, end - body));
  let at = 0;
  const take = (lengthAt: number): Buffer | null => {
    const length = view.getInt32(lengthAt, true);
    return length === NULL ? null : own.subarray(at, (at += length));
  };
  const key = take(start + 20);
  const value = take(start + 24);
  const encoded = view.getInt32(start + 28, true) > 0 ? take(start + 28) : null;
  const details = encoded ? fromBinary(ConsumedRecordSchema, encoded) : undefined;
  const headers: Header[] = [];
  while (at < own.length) {
    const lengths = body + at;
    at += HEADER_HEAD;
    const name = own.toString("utf8", at, (at += view.getInt32(lengths, true)));
    headers.push([name, take(lengths + 4)]);
  }
  const { topic, partition } = details?.origin ?? batch;
  const timestampMs = Number(view.getBigInt64(start + 8, true));
  return new TopicRecord({
    topic,
    partition,
    offset: details?.origin?.offset ?? view.getBigInt64(start, true),
    timestampMs: timestampMs === NULL ? undefined : timestampMs,
    key,
    value,
    headers,
    retries: view.getUint32(start + 16, true),
    keyDecoding: details?.keyDecoding,
    valueDecoding: details?.valueDecoding,
  });
}
