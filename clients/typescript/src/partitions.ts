/** Names a partition. A record has these fields too. */
export interface Partition {
  topic: string;
  partition: number;
}

export interface PartitionOffset extends Partition {
  offset: bigint | number;
}

/** A partition that a consumer has just been given. */
export interface Assignment extends Partition {
  /** Where it begins, unless the callback returns another offset. */
  offset: bigint;
  /** It changes when a topic is deleted and created again, which makes stored offsets wrong. */
  topicId: string;
}

/** Something that the session survives. */
export interface Notice extends Partial<Partition> {
  /** A word such as RECORDS_EXPIRED. */
  reason: string;
  message: string;
  offset?: bigint;
}

export function partitionOf({
  topic,
  partition = 0,
}: {
  topic: string;
  partition?: number;
}): Partition {
  return { topic, partition };
}

export function sorted(partitions: Iterable<Partition>): Partition[] {
  const compare = (a: Partition, b: Partition): number =>
    a.topic === b.topic ? a.partition - b.partition : a.topic < b.topic ? -1 : 1;
  return Array.from(partitions, partitionOf).sort(compare);
}
