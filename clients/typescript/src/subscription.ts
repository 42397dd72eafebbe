import { type MessageInitShape, create, merge } from "@bufbuild/protobuf";
import { durationFromMs } from "@bufbuild/protobuf/wkt";

import {
  AckMode,
  type Open,
  OpenSchema,
  type RecordFilterSchema,
} from "./generated/topicwire/v1/consumer_pb.js";

const DEFAULT_WINDOW = 500;

/** What to consume, and how. */
export interface Subscription {
  topics?: readonly string[];
  /** A regular expression for a topic's whole name. */
  pattern?: string;
  /** Give exactly one of `group`, `queue` and `broadcast`. */
  group?: string;
  queue?: string;
  /** The prefix of its group. */
  broadcast?: string;
  /** For a new group, or a broadcast. */
  start?: "earliest" | "latest";
  /** How many handlers run at once. The default is 1. */
  concurrency?: number;
  onePerKey?: boolean;
  maxAttempts?: number;
  deadLetterTopic?: string;
  backoffMs?: readonly number[];
  retryTopic?: string;
  transactional?: boolean;
  filter?: MessageInitShape<typeof RecordFilterSchema>;
  decode?: boolean;
  /** Return once every record that is in the log now is handled. */
  stopAtEnd?: boolean;
  /** A handler that takes longer is aborted, and has failed. The default is an hour. */
  maxProcessingTimeMs?: number;
  /** Stops the consumer gracefully. Without one, SIGTERM and SIGINT do. */
  signal?: AbortSignal;
  /** Every other field of the protocol, such as `window` and `drainTimeout`. */
  open?: MessageInitShape<typeof OpenSchema>;
}

export interface BatchSubscription extends Subscription {
  /** The most records in a batch. The default is 100. */
  size?: number;
  /** The longest that a record waits for its batch to fill. The default is a second. */
  waitMs?: number;
}

export function buildOpen(given: Subscription, batchSize: number): Open {
  const { group, queue, broadcast, maxAttempts, deadLetterTopic, backoffMs, retryTopic } = given;
  const capacity = (given.concurrency ?? 1) * batchSize;
  if ([group, queue, broadcast].filter(Boolean).length !== 1) {
    throw new TypeError("give exactly one of group, queue and broadcast");
  } else if (!(capacity >= 1 && batchSize >= 1 && (given.maxProcessingTimeMs ?? 1) > 0)) {
    throw new RangeError("concurrency, size and maxProcessingTimeMs must be above zero");
  }
  const backoff = backoffMs?.map(durationFromMs);
  const hasRetry = maxAttempts || deadLetterTopic || backoff || retryTopic;
  const open = create(OpenSchema, {
    topics: { names: given.topics?.slice(), pattern: given.pattern },
    membership: group
      ? { case: "group", value: { id: group } }
      : queue
        ? { case: "queue", value: { id: queue } }
        : { case: "broadcast", value: { prefix: broadcast } },
    start: given.start && { at: { case: given.start, value: true } },
    ackMode: AckMode.MANUAL,
    // In a queue, what it cannot begin now is left to other workers.
    window: { maxRecords: queue ? capacity : Math.max(DEFAULT_WINDOW, 2 * capacity) },
    retry: hasRetry ? { maxAttempts, deadLetterTopic, backoff, retryTopic } : undefined,
    onePerKey: given.onePerKey,
    transactional: given.transactional,
    filter: given.filter,
    decode: given.decode,
    end: given.stopAtEnd ? { position: { at: { case: "latest", value: true } } } : undefined,
  });
  merge(OpenSchema, open, create(OpenSchema, given.open));
  return open;
}
