// Hears every record of the matching topics, and misses none across a reconnect.

import { Client } from "topicwire";

const settings = { pattern: "settings.*", broadcast: "listeners", start: "earliest" } as const;
await new Client(process.env.TOPICWIRE_SERVER).consume(settings, (record) => {
  console.log(`${record}`);
});
