// Every call and option that the release documents. It is type-checked, and never run.

import { credentials, status } from "@grpc/grpc-js";
import {
  type BatchSubscription,
  Client,
  type ClientOptions,
  type Handler,
  type Header,
  type Logger,
  Nack,
  type Output,
  type Subscription,
  TopicRecord,
  TopicwireError,
} from "topicwire";
import { GroupService } from "topicwire/v1/group";

async function handle(record: TopicRecord, signal: AbortSignal): Promise<void> {
  const place: [string, number, bigint] = [record.topic, record.partition, record.offset];
  const data: (Buffer | null)[] = [record.key, record.value];
  const headers: Header[] = record.headers;
  const timestampMs: number | undefined = record.timestampMs;
  const carrier: Record<string, string> = record.traceContext();
  console.log(`${record}`, place, data, headers, timestampMs, carrier, record.json());
  signal.throwIfAborted();
  if (record.keyDecoding?.problem || record.valueDecoding?.problem) {
    throw new Nack("unreadable", { deadLetter: true });
  } else if (record.retries < 3) {
    throw new Nack("not yet", { delayMs: 1500 });
  }
}

const price: Handler<TopicRecord> = (order) => ({
  topic: "invoices",
  key: order.key,
  value: "42",
});

async function consume(client: Client): Promise<void> {
  const orders: Subscription = {
    pattern: "orders.*",
    group: "billing",
    start: "earliest",
    concurrency: 8,
    onePerKey: true,
    maxAttempts: 5,
    deadLetterTopic: "billing-dead",
    backoffMs: [500, 60_000],
    retryTopic: "billing-retry",
    filter: { keyPrefixes: ["tenant-7/"] },
    decode: true,
    stopAtEnd: true,
    maxProcessingTimeMs: 600_000,
    signal: new AbortController().signal,
    open: { window: { maxRecords: 5000 }, drainTimeout: { seconds: 30n } },
  };
  await client.consume(orders, handle);
  await client.consume({ topics: ["orders"], group: "pricing", transactional: true }, price);
  const jobs: BatchSubscription = { topics: ["videos"], queue: "jobs", size: 10, waitMs: 200 };
  await client.consumeBatches(jobs, (records) => console.log(records.length));
  await client.consumeBatches(
    { topics: ["settings"], broadcast: "cache", start: "latest" },
    async (records) => records.map(({ value, headers }) => ({ topic: "copies", value, headers })),
  );
}

async function call(client: Client): Promise<void> {
  const output: Output = {
    topic: "orders",
    key: new Uint8Array(1),
    value: null,
    headers: [["source", "web"]],
    partition: 0,
    timestampMs: 1,
  };
  try {
    const [result] = await client.produce(output, { topic: "orders", value: "v" });
    console.log(result.partition, result.offset);
  } catch (error) {
    if (error instanceof TopicwireError && error.code === status.PERMISSION_DENIED) {
      console.log(error.reason.toLowerCase(), error.isRetriable);
    }
  }
  console.log((await client.stub(GroupService).listGroups({})).groups);
  client.close();
}

const logger: Logger = console;
const options: ClientOptions = {
  tls: credentials.createSsl(),
  token: async () => "secret",
  connectTimeoutMs: 5000,
  logger,
};
await handle(new TopicRecord({ value: "v" }), AbortSignal.timeout(1000));
await consume(new Client("host:443", options));
await call(new Client(process.env.TOPICWIRE_SERVER, { token: "secret" }));
await call(new Client());
