// A pool of workers on one topicwire session. Put your own code in `work`.

import type { ConsumedRecord__Output as ConsumedRecord } from "./generated/topicwire/v1/ConsumedRecord";
import { type Events, type Stream, keyOf, subscribe } from "./topicwire";

const WORKERS = 8;
const OPEN = {
  topics: { pattern: process.env.PATTERN ?? "orders.*" },
  group: { id: process.env.GROUP ?? "workers" },
  onePerKey: true,
  window: { maxRecords: 4 * WORKERS },
};

async function work(from: string, record: ConsumedRecord): Promise<void> {
  if (record.valueBytes?.toString() === "flaky" && record.retries === 0) throw new Error("not yet");
  console.log(`${from} ${record.offset}`);
}

/** Until when a partition is ours. */
type Lease = { until: number };

const waiting: (() => Promise<void>)[] = [];
let busy = 0;

async function submit(job: () => Promise<void>): Promise<void> {
  waiting.push(job);
  if (busy === WORKERS) return;
  busy++;
  while (waiting.length > 0) await waiting.shift()?.();
  busy--;
}

async function session(stream: Stream): Promise<void> {
  const leases = new Map<string, Lease>();
  const handle = async (lease: Lease, from: string, record: ConsumedRecord): Promise<void> => {
    if (Date.now() > lease.until) return;
    const ids = [record.id];
    const answer = await work(from, record).then(
      () => ({ ack: { ids } }),
      (error: unknown) => ({ nack: { ids, reason: String(error) } }),
    );
    if (stream.writable) stream.write(answer);
  };
  try {
    for await (const { assigned, batch, revoking, revoked, notice } of stream as Events) {
      assigned?.partitions.forEach((it) => leases.set(keyOf(it), { until: Infinity }));
      if (batch) {
        const [from, lease] = [keyOf(batch), leases.get(keyOf(batch))!];
        batch.records.forEach((record) => submit(() => handle(lease, from, record)));
      }
      for (const it of revoking?.partitions ?? []) {
        leases.get(keyOf(it))!.until = Date.now() + Number(revoking?.grace?.seconds) * 1000;
      }
      for (const it of revoked?.partitions ?? []) {
        leases.get(keyOf(it))!.until = 0;
        leases.delete(keyOf(it));
      }
      if (notice) console.error(notice.problem?.message);
    }
  } finally {
    leases.forEach((lease) => (lease.until = 0));
  }
}

void subscribe(() => OPEN, session);
