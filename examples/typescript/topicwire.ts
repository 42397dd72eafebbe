// What the worker and the listener share: the client, closing on a signal, and opening again.

import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import type { ProtoGrpcType } from "./generated/consumer";
import type { Open } from "./generated/topicwire/v1/Open";
import type { SubscribeRequest } from "./generated/topicwire/v1/SubscribeRequest";
import type { SubscribeResponse__Output } from "./generated/topicwire/v1/SubscribeResponse";

export type Stream = grpc.ClientDuplexStream<SubscribeRequest, SubscribeResponse__Output>;
export type Events = AsyncIterable<SubscribeResponse__Output>;

const PASSING = [grpc.status.UNAVAILABLE, grpc.status.RESOURCE_EXHAUSTED, grpc.status.ABORTED];

const includeDirs = [join(__dirname, "../../../proto")];
const options = { includeDirs, longs: String, defaults: true, oneofs: true };
const api = grpc.loadPackageDefinition(loadSync("topicwire/v1/consumer.proto", options));
const client = new (api as unknown as ProtoGrpcType).topicwire.v1.ConsumerService(
  process.env.TOPICWIRE_SERVER ?? "127.0.0.1:50051",
  grpc.credentials.createInsecure(),
  { "grpc.keepalive_time_ms": 20_000 },
);

/** Runs one session after another, until SIGTERM or a failure that needs a person. */
export async function subscribe(
  open: () => Open,
  session: (stream: Stream) => Promise<void>,
): Promise<void> {
  let stream: Stream | undefined;
  let stopping = false;
  for (const signal of ["SIGTERM", "SIGINT"]) {
    process.once(signal, () => {
      stopping = true;
      stream?.write({ close: {} });
    });
  }
  for (let pause = 200; ; pause = Math.min(2 * pause, 5000)) {
    if (stopping) return client.close();
    const began = Date.now();
    try {
      stream = client.Subscribe();
      stream.write({ open: open() });
      await session(stream);
    } catch (error) {
      if (!PASSING.includes((error as grpc.ServiceError).code)) throw error;
      console.error(`opening again: ${(error as Error).message}`);
      stream = undefined;
      if (Date.now() - began > 30_000) pause = 200;
      await sleep((pause * (1 + Math.random())) / 2);
    }
  }
}

export function keyOf(it: { topic: string; partition?: number }): string {
  return `${it.topic} ${it.partition}`;
}
