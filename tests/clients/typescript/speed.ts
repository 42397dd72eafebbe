// Handles COUNT records, and prints the seconds from the first to the last, and then its CPU seconds.
// tests/clients/README.md has the modes.

import { setTimeout as sleep } from "node:timers/promises";

import kafkajs from "kafkajs";
import { Client, Nack, type TopicRecord } from "topicwire";

const [mode, address, topic, group, count] = process.argv.slice(2);
const last = Number(count);
const { BATCH_ORDER, BATCH_HANDLERS, BATCH_WORK_MS } = process.env;
const workMs = Number(BATCH_WORK_MS);
const client = new Client(address);
const subscription = { topics: [topic], group };
let [seen, began] = [0, 0];
let cpuBegan = process.cpuUsage();

function read(record: { value: Buffer | null }): void {
  if (!record.value?.length) throw new Error("a value is empty");
  if (++seen === 1) [began, cpuBegan] = [performance.now(), process.cpuUsage()];
  if (seen === last) {
    const { user, system } = process.cpuUsage(cpuBegan);
    console.log(`${(performance.now() - began) / 1000}\n${(user + system) / 1e6}`);
    if (mode !== "copy") process.exit(0);
  }
}

async function handle(record: { value: Buffer | null }): Promise<void> {
  read(record);
}

async function handleBatch(records: TopicRecord[]): Promise<void> {
  if (workMs > 0) await sleep(workMs);
  records.forEach(read);
}

async function produce(): Promise<void> {
  const value = Buffer.alloc(500);
  for (;;) {
    const outputs = Array.from({ length: 1000 }, (_, key) => ({ topic, key: `${key}`, value }));
    await client.produce(...outputs);
    outputs.forEach(read);
  }
}

if (mode === "native") {
  const kafka = new kafkajs.Kafka({ brokers: [address], logLevel: kafkajs.logLevel.NOTHING });
  const consumer = kafka.consumer({ groupId: group });
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    async eachBatch({ batch }) {
      for (const record of batch.messages) await handle(record);
    },
  });
} else if (mode === "batches") {
  const order = BATCH_ORDER as "none" | "partition";
  const concurrency = Number(BATCH_HANDLERS);
  await client.consumeBatches({ ...subscription, order, concurrency }, handleBatch);
} else if (mode === "copy") {
  await client.consume({ ...subscription, transactional: true }, async (record) => {
    read(record);
    return { topic: group, key: record.key, value: record.value };
  });
} else if (mode === "retry") {
  await client.consume({ ...subscription, order: "none" }, async (record) => {
    if (record.offset % 100n === 99n && !record.retries) throw new Nack("once", { delayMs: 10 });
    read(record);
  });
} else if (mode === "queue") {
  await client.consume({ topics: [topic], queue: group, concurrency: 64 }, handle);
} else if (mode === "produce") {
  await Promise.all(Array.from({ length: 8 }, produce));
} else {
  const filter = mode === "filter" ? { keyPrefixes: ["customer-"] } : undefined;
  await client.consume({ ...subscription, filter, decode: mode === "decode" }, handle);
}
