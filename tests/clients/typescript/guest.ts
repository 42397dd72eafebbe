// A program that has more to do than to consume.

import { throws } from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "topicwire";

const [address, topic, mode] = process.argv.slice(2);
const misspelt = { topics: [topic], groupId: topic };
throws(() => new Client(address).start(misspelt, () => {}), /unknown options: groupId/);
const consumed = new Client(address).consume({ topics: [topic], group: topic }, (record) => {
  console.log(`${record}`);
});
if (mode === "background") {
  setInterval(() => {}, 1000);
  await consumed;
  console.log("stopped");
} else {
  process.once("SIGTERM", () => {});
  await consumed;
  // It outlasts the time after which the signal would be raised again.
  await sleep(4000);
  console.log("cleaned up");
}
