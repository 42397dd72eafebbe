// Hears every record of the matching topics, and misses none across a reconnect.

import type { Open } from "./generated/topicwire/v1/Open";
import type { PartitionOffset } from "./generated/topicwire/v1/PartitionOffset";
import { type Events, type Stream, keyOf, subscribe } from "./topicwire";

/** The next record to hear in each partition. Unset until the first session is ready. */
let places: Map<string, PartitionOffset> | undefined;

function open(): Open {
  return {
    topics: { pattern: process.env.PATTERN ?? "orders.*" },
    broadcast: { prefix: process.env.GROUP ?? "listeners" },
    // A partition that is not listed was created while we were away.
    ...(places && { startOffsets: [...places.values()], start: { earliest: true } }),
  };
}

async function session(stream: Stream): Promise<void> {
  for await (const { assigned, topicsMatched, batch, notice } of stream as Events) {
    if (assigned) {
      const known = (places ??= new Map());
      assigned.partitions.forEach((it) => known.set(keyOf(it), it));
      console.error(`listening to ${known.size} partitions`);
    }
    places?.forEach((it, key) => topicsMatched?.removed.includes(it.topic!) && places?.delete(key));
    for (const record of batch?.records ?? []) {
      console.log(`${keyOf(batch!)} ${record.offset}`);
      places!.get(keyOf(batch!))!.offset = String(BigInt(record.offset!) + 1n);
    }
    if (notice) console.error(notice.problem?.message);
  }
}

void subscribe(open, session);
