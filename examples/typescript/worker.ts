import { Client } from "topicwire";

const orders = {
  pattern: "orders.*",
  group: "billing",
  concurrency: 8,
  maxAttempts: 5,
  deadLetterTopic: "billing-dead",
};
await new Client(process.env.TOPICWIRE_SERVER).consume(orders, async (record) => {
  console.log(`${record}`);
});
