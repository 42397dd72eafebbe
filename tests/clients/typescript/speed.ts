// Reads COUNT records in a group, and prints the seconds from the first to the last.
// A handler of single records reads each value, and then the process's CPU seconds follow.
// With BATCH_ORDER, BATCH_HANDLERS or BATCH_WORK_MS, the library consumes batches.

import { setTimeout as sleep } from "node:timers/promises";

import kafkajs from "kafkajs";
import { Client, type TopicRecord } from "topicwire";

const [mode, address, topic, group, count] = process.argv.slice(2);
const last = Number(count);
const { BATCH_ORDER, BATCH_HANDLERS, BATCH_WORK_MS } = process.env;
const workMs = Number(BATCH_WORK_MS ?? 0);
let [seen, began] = [0, 0];
let cpuBegan = process.cpuUsage();

async function handle(record: { value: Buffer | null }): Promise<void> {
  if (!record.value?.length) throw new Error("a value is empty");
  if (++seen === 1) [began, cpuBegan] = [performance.now(), process.cpuUsage()];
  if (seen === last) {
    const { user, system } = process.cpuUsage(cpuBegan);
    console.log(`${(performance.now() - began) / 1000}\n${(user + system) / 1e6}`);
    process.exit(0);
  }
}

async function handleBatch(records: TopicRecord[]): Promise<void> {
  began ||= performance.now();
  if (workMs > 0) await sleep(workMs);
  seen += records.length;
  if (seen >= last) {
    console.log((performance.now() - began) / 1000);
    process.exit(0);
  }
}

if (mode === "library" && (BATCH_ORDER || BATCH_HANDLERS || BATCH_WORK_MS)) {
  const order = BATCH_ORDER as "none" | "partition" | undefined;
  const options = { topics: [topic], group, order, concurrency: Number(BATCH_HANDLERS ?? 1) };
  await new Client(address).consumeBatches(options, handleBatch);
} else if (mode === "library") {
  await new Client(address).consume({ topics: [topic], group }, handle);
} else {
  const kafka = new kafkajs.Kafka({ brokers: [address], logLevel: kafkajs.logLevel.NOTHING });
  const consumer = kafka.consumer({ groupId: group });
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    async eachBatch({ batch }) {
      for (const record of batch.messages) await handle(record);
    },
  });
}
