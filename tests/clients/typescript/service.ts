import { existsSync, readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { credentials } from "@grpc/grpc-js";
import { SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";
import { type Histogram, MeterProvider, MetricReader } from "@opentelemetry/sdk-metrics";
import {
  InMemorySpanExporter,
  NodeTracerProvider,
  SimpleSpanProcessor,
} from "@opentelemetry/sdk-trace-node";
import { Client, type Partition, type Subscription } from "topicwire";
import { telemetry } from "topicwire/otel";

const args = Object.fromEntries(process.argv.slice(2).map((it) => it.split("=")));
const file = (name: string): string => `${args.files}/${name}`;
const show = (partitions: Partition[]): string => partitions.map((it) => it.partition).join();

class Reader extends MetricReader {
  async onShutdown(): Promise<void> {}
  async onForceFlush(): Promise<void> {}
}
const [spans, reader] = [new InMemorySpanExporter(), new Reader()];
new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(spans)] }).register();

async function passGate(name: string, signal?: AbortSignal): Promise<void> {
  while (existsSync(file(`hold_${name}`))) await sleep(20, undefined, { signal });
  if (existsSync(file(`fail_${name}`))) throw new Error("the database is down");
}

const [ca, key, cert] = ["ca.pem", "client.key", "client.pem"].map(file);
const client = new Client(args.address, {
  tls:
    args.tls &&
    (() => credentials.createSsl(readFileSync(ca), readFileSync(key), readFileSync(cert))),
  connectTimeoutMs: args.impatient && 1000,
  interceptor: args.otel && telemetry({ meterProvider: new MeterProvider({ readers: [reader] }) }),
});
const subscription: Subscription = {
  pattern: args.pattern,
  start: args.start,
  ...(args.group && { group: args.group }),
  onTopics: (topics) => console.log(`topics ${topics}`),
  onNotice: (notice) => console.log(`notice ${notice.reason}`),
};
if (args.callbacks) {
  subscription.onAssigned = async (partitions) => {
    console.log(`assigned ${partitions.map((it) => `${it.partition}@${it.offset}`).sort()}`);
    await passGate("assigned");
    const stored = (it: Partition): string => file(`offset_${it.partition}`);
    return partitions
      .filter((it) => existsSync(stored(it)))
      .map((it) => ({ ...it, offset: Number(readFileSync(stored(it), "utf8")) }));
  };
  subscription.onRevoked = (partitions, lost) => {
    console.log(`${lost ? "lost" : "revoked"} ${show(partitions)}`);
    return passGate("revoked");
  };
}
const consumer = client.start(subscription, async ({ partition, offset }, signal) => {
  console.log(
    `began ${partition} ${offset} ${trace.getActiveSpan()?.spanContext().traceId ?? "-"}`,
  );
  await passGate("handler", signal);
  console.log(`handled ${partition} ${offset}`);
});

async function watch(pattern: string): Promise<void> {
  for await (const { kind, topic } of client.watchTopics({ pattern })) {
    console.log(`topic ${kind} ${topic?.name ?? ""} ${topic?.partitionCount ?? 0}`);
  }
}

async function describeTelemetry(): Promise<string> {
  const lines = spans
    .getFinishedSpans()
    .map(
      (it) =>
        `${it.name} ${SpanKind[it.kind].toLowerCase()} ${it.links[0].context.spanId} ${it.status.code !== SpanStatusCode.ERROR}`,
    );
  const [{ descriptor, dataPoints }] = (await reader.collect()).resourceMetrics.scopeMetrics[0]
    .metrics;
  const count = dataPoints.map((it) => (it.value as Histogram).count).reduce((a, b) => a + b);
  return `${descriptor.name} ${descriptor.unit} ${count}; ${lines[0]}; ${lines.at(-1)}`;
}

const commands: Record<string, (word: string) => unknown> = {
  status: () =>
    `ready=${consumer.isReady} running=${consumer.isRunning} partitions=${show(consumer.partitions)} topics=${consumer.topics} error=${consumer.lastError?.message ?? "-"}`,
  catch_up: () =>
    void consumer.caughtUp().then(
      () => console.log("caught up"),
      (error) => console.log(`not caught up: ${error.message}`),
    ),
  pause: () => consumer.pause(),
  resume: () => consumer.resume(),
  stop: () => consumer.stop(),
  close: () => client.close(),
  produce: async (topic) => (await client.produce({ topic, value: "v", partition: 0 }))[0].offset,
  create: async (topic) =>
    (await client.createTopic(topic, { partitions: 3, configs: { "retention.ms": "86400001" } }))
      .partitionCount,
  lag: async (group) => (await client.getLag(group)).totalLag,
  groups: async (pattern) => (await client.listGroups({ pattern })).map((it) => it.groupId),
  delete: async (group) => (await client.deleteGroups({ ids: [group] })).results[0].outcome,
  watch: (pattern) => void watch(pattern),
  telemetry: describeTelemetry,
};
for await (const line of createInterface({ input: process.stdin })) {
  const [name, word] = line.split(" ");
  try {
    console.log(`= ${(await commands[name]?.(word)) ?? "ok"}`);
  } catch (error) {
    console.log(`= failed: ${(error as Error).message}`);
  }
}
