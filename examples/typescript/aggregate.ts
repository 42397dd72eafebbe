// Counts the records of each partition of "clicks" in memory, and stores a count when its partition
// is revoked. A count is stored with its offset, so after a crash the rest is counted again.

import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";

import { Client, type Partition } from "topicwire";

interface Total {
  topicId: string;
  next: number;
  count: number;
}

const totals = new Map<number, Total>();
const fileOf = ({ partition }: Partition): string => `clicks-${partition}.json`;

function load(partition: Partition, topicId: string): Total {
  const file = fileOf(partition);
  const stored = existsSync(file) ? (JSON.parse(readFileSync(file, "utf8")) as Total) : undefined;
  return stored?.topicId === topicId ? stored : { topicId, next: 0, count: 0 };
}

function store(partition: Partition): void {
  const file = fileOf(partition);
  writeFileSync(`${file}.new`, JSON.stringify(totals.get(partition.partition)));
  renameSync(`${file}.new`, file);
}

await new Client(process.env.TOPICWIRE_SERVER).consume(
  {
    topics: ["clicks"],
    group: "totals",
    onAssigned: (partitions) =>
      partitions.map((it) => {
        const total = load(it, it.topicId);
        totals.set(it.partition, total);
        return { ...it, offset: total.next };
      }),
    onRevoked: (partitions, lost) => {
      // The next owner of a lost partition may already have stored a later count.
      if (!lost) partitions.forEach(store);
      partitions.forEach((it) => totals.delete(it.partition));
    },
  },
  (record) => {
    const total = totals.get(record.partition) as Total;
    if (record.offset < total.next) return;
    total.next = Number(record.offset) + 1;
    console.log(`${record.partition} has ${++total.count}`);
  },
);
