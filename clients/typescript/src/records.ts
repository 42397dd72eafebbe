// The global of this name is a getter, which is slow.
import { Buffer } from "node:buffer";

import type { MessageInitShape } from "@bufbuild/protobuf";

import type { Decoding } from "./generated/topicwire/v1/consumer_pb.js";
import type { EncodeSchema, NewRecordSchema } from "./generated/topicwire/v1/producer_pb.js";
import { parse } from "./json.js";

/** Text stands for its UTF-8, and null for Kafka's null. */
type Data = Uint8Array | string | null;
export type Header<Value = Buffer | null> = readonly [name: string, value: Value];

/** A record to write. */
export interface Output {
  topic: string;
  value: Data;
  key?: Data;
  headers?: readonly Header<Data>[];
  partition?: number;
  timestampMs?: number;
  /** The value is JSON, to be written with the topic's latest schema, or with those named here. */
  encode?: boolean | MessageInitShape<typeof EncodeSchema>;
}

type Fields = Partial<Omit<TopicRecord, "key" | "value" | "headers">> &
  Partial<Pick<Output, "key" | "value" | "headers">>;

const TRACE_HEADERS = ["traceparent", "tracestate", "baggage"];

/**
 * A Kafka record. A null key or value is Kafka's null, and an empty one is empty. A record from
 * the retry topic has the topic, partition and offset where it was first read.
 */
export class TopicRecord {
  readonly topic: string;
  readonly partition: number;
  readonly offset: bigint;
  readonly timestampMs?: number;
  readonly key: Buffer | null;
  readonly value: Buffer | null;
  /** In their order. A name may repeat. */
  readonly headers: Header[];
  /** Its failed attempts so far. */
  readonly retries: number;
  readonly keyDecoding?: Decoding;
  /** With `decode`: the value's schema, and a `problem` if it could not be made JSON. */
  readonly valueDecoding?: Decoding;

  /** A handler's tests need give only the fields that it reads. */
  constructor(fields: Fields = {}) {
    this.topic = fields.topic ?? "test";
    this.partition = fields.partition ?? 0;
    this.offset = fields.offset ?? 0n;
    this.timestampMs = fields.timestampMs;
    this.key = toBuffer(fields.key);
    this.value = toBuffer(fields.value);
    this.headers = fields.headers?.map(([name, value]) => [name, toBuffer(value)]) ?? [];
    this.retries = fields.retries ?? 0;
    this.keyDecoding = fields.keyDecoding;
    this.valueDecoding = fields.valueDecoding;
  }

  /** For OpenTelemetry's `propagation.extract`. */
  traceContext(): Record<string, string> {
    const found = this.headers.filter(([name, value]) => value && TRACE_HEADERS.includes(name));
    return Object.fromEntries(found.map(([name, value]) => [name, String(value)]));
  }

  /** The value, parsed. An integer that a number cannot hold is a bigint. Null for a null value. */
  json(): unknown {
    return this.value && parse(this.value.toString());
  }

  toString(): string {
    return `${this.topic} ${this.partition} ${this.offset}`;
  }
}

type NewRecord = MessageInitShape<typeof NewRecordSchema>;

export function produceRequests(
  outputs: readonly Output[],
): { topic: string; records: NewRecord[] }[] {
  const requests: { topic: string; records: NewRecord[] }[] = [];
  for (const output of outputs) {
    if (typeof output?.topic !== "string") {
      throw new TypeError("an output needs a topic");
    }
    if (requests.at(-1)?.topic !== output.topic)
      requests.push({ topic: output.topic, records: [] });
    requests.at(-1)?.records.push({
      key: oneOf("keyBytes", output.key),
      value: oneOf("valueBytes", output.value),
      headers: output.headers?.map(([key, value]) => ({ key, value: oneOf("valueBytes", value) })),
      partition: output.partition,
      timestampMs: output.timestampMs === undefined ? undefined : BigInt(output.timestampMs),
      encode: output.encode === true ? {} : output.encode || undefined,
    });
  }
  return requests;
}

function oneOf<Case>(name: Case, data?: Data): { case: Case; value: Buffer } | undefined {
  const value = toBuffer(data);
  return value ? { case: name, value } : undefined;
}

function toBuffer(data?: Data): Buffer | null {
  if (data === undefined || data === null) return null;
  if (typeof data === "string") return Buffer.from(data);
  return Buffer.isBuffer(data) ? data : Buffer.from(data.buffer, data.byteOffset, data.byteLength);
}
