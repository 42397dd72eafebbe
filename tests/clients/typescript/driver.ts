import { readFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";

import { durationFromMs } from "@bufbuild/protobuf/wkt";
import { credentials } from "@grpc/grpc-js";
import {
  Client,
  Nack,
  type Output,
  type Subscription,
  TopicRecord,
  TopicwireError,
} from "topicwire";
import { TopicService } from "topicwire/v1/topic";

const args: Record<string, string | undefined> = Object.fromEntries(
  process.argv.slice(2).map((it) => it.split("=")),
);
const topic = args.topic!;
const number = (name: string) => (args[name] === undefined ? undefined : Number(args[name]));
const show = (data: Buffer | null) => (data === null ? "null" : `x${data.toString("hex")}`);
const order = (record: TopicRecord) => String(new Map(record.headers).get("order") ?? "-");

async function handleBatch(records: TopicRecord[], signal?: AbortSignal): Promise<Output[] | void> {
  if (args.work_ms) {
    console.error("began");
    await sleep(number("work_ms"), undefined, { signal }).catch((error) => {
      console.error("was cancelled");
      throw error;
    });
  }
  for (const record of records) {
    const isIn = (name: string) => args[name]?.split(",").includes(order(record));
    if (isIn("hopeless")) throw new Nack("hopeless", { deadLetter: true });
    if (isIn("fail_always") || (isIn("fail_once") && record.retries === 0)) {
      throw new Error(`cannot handle ${order(record)}`);
    }
  }
  for (const it of records) {
    const headers = it.headers.map(([name, value]) => `${name}=${show(value)}`).join(",") || "-";
    const last = [
      it.traceContext().traceparent ?? "-",
      it.valueDecoding ? (it.valueDecoding.schemaId ?? 0) : "-",
    ];
    console.log(
      [
        order(it),
        it,
        it.retries,
        records.length,
        show(it.key),
        show(it.value),
        headers,
        ...last,
      ].join(" "),
    );
  }
  if (args.output) {
    return records.map(({ key, value, headers }) => ({ topic: args.output!, key, value, headers }));
  }
}

const subscription: Subscription = {
  topics: [topic],
  group: args.group,
  queue: args.queue,
  broadcast: args.broadcast,
  start: args.start as "earliest" | undefined,
  concurrency: number("concurrency"),
  onePerKey: "one_per_key" in args,
  maxAttempts: number("max_attempts"),
  deadLetterTopic: args.dead_letter_topic,
  backoffMs: [number("backoff_ms") ?? 20],
  transactional: "transactional" in args,
  filter: args.key_prefix ? { keyPrefixes: [args.key_prefix] } : undefined,
  decode: "decode" in args,
  stopAtEnd: "stop_at_end" in args,
  maxProcessingTimeMs: number("max_processing_ms"),
  open: {
    window: { ackTimeout: durationFromMs(number("ack_timeout_ms") ?? 300_000) },
    drainTimeout: durationFromMs(number("drain_timeout_ms") ?? 20_000),
  },
};
const [ca, key, cert] = [args.ca, args.key, args.cert].map((path) =>
  path ? readFileSync(path) : null,
);
const client = new Client(args.address, {
  tls: ca ? credentials.createSsl(ca, key, cert) : undefined,
  token: args.token_file && (() => readFile(args.token_file!, "utf8")),
  allowPlaintextToken: "allow_plaintext_token" in args,
  connectTimeoutMs: number("connect_timeout_ms"),
});
try {
  if (args.by_hand) {
    const headers = Object.entries({ order: "7", traceparent: "t" });
    await handleBatch([new TopicRecord({ key: "", value: "v", headers })]);
  } else if (args.produce) {
    const headers = [["a", null] as const, ["a", ""] as const];
    const results = await client.produce(
      { topic, value: "", headers },
      { topic, key: "é", value: null },
    );
    console.log(results.map((it) => it.offset).join(" "));
    console.log(
      (await client.stub(TopicService).listTopics({ topics: { names: [topic] } })).topics[0].name,
    );
  } else if (args.batch_size) {
    const batches = { size: number("batch_size"), waitMs: number("batch_wait_ms") };
    await client.consumeBatches({ ...subscription, ...batches }, handleBatch);
  } else {
    await client.consume(subscription, (record, signal) => handleBatch([record], signal));
  }
} catch (error) {
  if (!(error instanceof TopicwireError)) throw error;
  console.error(`failed with ${error.code} [${error.reason}] ${error.message}`);
  process.exitCode = 1;
} finally {
  client.close();
}
