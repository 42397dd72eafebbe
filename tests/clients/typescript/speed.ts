// Reads COUNT records in a group, and prints the seconds from the first to the last.
// With BATCH_ORDER, BATCH_HANDLERS or BATCH_WORK_MS, the library consumes batches.

import { setTimeout as sleep } from "node:timers/promises";

import kafkajs from "kafkajs";
import { Client, type TopicRecord } from "topicwire";
import { ConsumerService, type SubscribeResponse } from "topicwire/v1/consumer";

const [mode, address, topic, group, count] = process.argv.slice(2);
const last = Number(count);
const { BATCH_ORDER, BATCH_HANDLERS, BATCH_WORK_MS } = process.env;
const workMs = Number(BATCH_WORK_MS ?? 0);
let [seen, began] = [0, 0];

async function handle(): Promise<void> {
  if (++seen === 1) began = performance.now();
  if (seen === last) {
    console.log((performance.now() - began) / 1000);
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
} else if (mode === "stubs") {
  const stream = await new Client(address).stub(ConsumerService).subscribe();
  const membership = { case: "group", value: { id: group } } as const;
  stream.write({ command: { case: "open", value: { topics: { names: [topic] }, membership } } });
  for await (const { event } of stream as AsyncIterable<SubscribeResponse>) {
    if (event.case !== "batch") continue;
    for (const _ of event.value.records) await handle();
    stream.write({ command: { case: "ack", value: { through: event.value.records.at(-1)?.id } } });
  }
} else {
  const kafka = new kafkajs.Kafka({ brokers: [address], logLevel: kafkajs.logLevel.NOTHING });
  const consumer = kafka.consumer({ groupId: group });
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    async eachBatch({ batch }) {
      for (const _ of batch.messages) await handle();
    },
  });
}
