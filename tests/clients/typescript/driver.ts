import { existsSync, openSync, readFileSync, writeSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";

import { durationFromMs } from "@bufbuild/protobuf/wkt";
import { credentials } from "@grpc/grpc-js";
import {
  Client,
  type Handler,
  Nack,
  type Output,
  stringify,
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
const showValue = (data: Buffer | null) =>
  data && data.length > 1000 ? `n${data.length}` : show(data);
const isListed = (name: string, record: TopicRecord) =>
  args[name]?.split(",").includes(order(record));
const isMultiple = (name: string, record: TopicRecord) =>
  Number(order(record)) % Number(args[name]) === 0;
const logFile = args.log_file === undefined ? undefined : openSync(args.log_file, "a");

function alwaysFails(record: TopicRecord): boolean {
  const [first, last] = args.fail_range?.split("-").map(Number) ?? [NaN, NaN];
  const isInRange = first <= Number(order(record)) && Number(order(record)) <= last;
  return isInRange || isListed("fail_always", record) || isMultiple("fail_every", record);
}

function failOddly(record: TopicRecord): Output[] {
  const isFirstWay = Number(order(record)) % 8 < 4;
  switch (Number(order(record)) % 4) {
    case 0:
      throw new Error("é".repeat(20_000_000));
    case 1:
      throw new Nack("half of a pair: \ud800", { delayMs: NaN });
    case 2: {
      // Every use of a revoked proxy throws, even `instanceof`.
      const { proxy, revoke } = Proxy.revocable({}, {});
      revoke();
      throw isFirstWay ? proxy : null;
    }
    default: {
      const unfit = { topic: args.output ?? topic, value: "", partition: 0.5 };
      return [unfit];
    }
  }
}

function line(record: TopicRecord, batchSize: number): string {
  const { key, value, headers, retries, valueDecoding } = record;
  return [
    order(record),
    record,
    retries,
    batchSize,
    show(key),
    showValue(value),
    headers.map(([name, data]) => `${name}=${show(data)}`).join(",") || "-",
    record.traceContext().traceparent ?? "-",
    valueDecoding ? (valueDecoding.schemaId ?? 0) : "-",
  ].join(" ");
}

function finish(records: TopicRecord[]): (Output | void)[] | void {
  if (args.outage_file && existsSync(args.outage_file)) {
    if (!(records.length === 1 && isMultiple("ignore_every", records[0]))) {
      console.error("attempt");
      throw new Error("the database is down");
    }
  }
  for (const record of records) {
    const [reason, isFirst] = [`cannot handle ${order(record)}`, record.retries === 0];
    if (isListed("hopeless", record)) throw new Nack("hopeless", { deadLetter: true });
    if (isListed("throw_oddly", record) && isFirst) return failOddly(record);
    if (args.name_culprit && alwaysFails(record)) throw new Nack(reason, { record });
    const isUnlucky = Math.random() * 100 < (number("fail_percent") ?? 0);
    if (alwaysFails(record) || (isListed("fail_once", record) && isFirst) || isUnlucky) {
      throw new Error(reason);
    }
  }
  const lines = records.map((it) => line(it, records.length)).join("\n");
  if (logFile !== undefined) writeSync(logFile, `${lines}\n`);
  console.log(lines);
  // @ts-expect-error The types must reject this.
  if (args.return_wrong) return { status: "done" } satisfies ReturnType<Handler<TopicRecord>>;
  if (args.output) {
    const filler = args.output_bytes ? Buffer.alloc(Number(args.output_bytes), "x") : undefined;
    const encode = "encode" in args;
    return records.map((it) => ({
      topic: args.output!,
      key: it.key,
      value: encode ? stringify(it.json()) : (filler ?? it.value),
      headers: it.headers,
      encode,
    }));
  }
  if (args.batch_size) return records.map(() => undefined);
}

async function handleBatch(
  records: TopicRecord[],
  signal?: AbortSignal,
): Promise<(Output | void)[] | void> {
  if (args.busy_ms) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, number("busy_ms"));
  if (records.some((record) => isListed("hang", record))) {
    console.error("hangs");
    await new Promise(() => {});
  }
  try {
    if (records.some((record) => isListed("hold", record))) {
      console.error("holds");
      while (existsSync(args.hold_file!)) await sleep(20, undefined, { signal });
    }
    if (args.work_ms && !(Number(order(records[0])) < Number(args.work_from))) {
      console.error("began");
      await sleep(number("work_ms"), undefined, { signal });
    }
  } catch (error) {
    console.error("was cancelled");
    throw error;
  }
  return finish(records);
}

const scratch = Buffer.alloc(20);

/** It is a plain function, whose outputs all have their order in one buffer. */
function reuse(record: TopicRecord): Output {
  const value = scratch.subarray(0, scratch.write(order(record)));
  return { topic: args.output!, value: record.value, headers: [["order", value]] };
}

const subscription: Subscription = {
  topics: [topic],
  group: args.group,
  instanceId: args.instance_id,
  queue: args.queue,
  broadcast: args.broadcast,
  start: args.start as "earliest" | undefined,
  concurrency: number("concurrency"),
  order: args.order as Subscription["order"],
  circuitBreaker: args.no_circuit_breaker ? false : undefined,
  retryTopic: args.retry_topic,
  onePerKey: "one_per_key" in args,
  maxAttempts: number("max_attempts"),
  deadLetterTopic: args.dead_letter_topic,
  backoffMs: args.default_backoff ? undefined : [number("backoff_ms") ?? 20],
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
    await client.consume(
      subscription,
      args.reuse ? reuse : (record, signal) => handleBatch([record], signal),
    );
  }
} catch (error) {
  if (error instanceof TopicwireError) {
    console.error(`failed with ${error.code} [${error.reason}] ${error.message}`);
  } else if (error instanceof TypeError) {
    console.error(`failed with ${error}`);
  } else {
    throw error;
  }
  process.exitCode = 1;
} finally {
  client.close();
}
