import { type MessageInitShape, clone, create, merge } from "@bufbuild/protobuf";
import { durationFromMs } from "@bufbuild/protobuf/wkt";

import type { CallbackOptions } from "./callbacks.js";
import {
  AckMode,
  type Open,
  OpenSchema,
  Order,
  type RecordFilterSchema,
  RetryPolicySchema,
  TakeoverSchema,
} from "./generated/topicwire/v1/consumer_pb.js";

const MAX_MESSAGE_BYTES = 1 << 30;
const ORDERS = { none: Order.NONE, key: Order.KEY, partition: Order.PARTITION };

/** What to consume, and how. */
export interface Subscription extends CallbackOptions {
  topics?: readonly string[];
  /** A regular expression for a topic's whole name. */
  pattern?: string;
  /** Fail unless every named topic exists, and at least one topic matches. */
  requireTopics?: boolean;
  /**
   * Give at most one of `group`, `queue` and `broadcast`. With none, the consumer reads every
   * partition, and leaves nothing in Kafka.
   */
  group?: string;
  queue?: string;
  /** The prefix of its group. */
  broadcast?: string;
  /** Names this worker in its `group`, so that its restart causes no rebalance. */
  instanceId?: string;
  /** For a new group, or a consumer without one. */
  start?: "earliest" | "latest";
  /** How many handlers run at once. The default is 1. */
  concurrency?: number;
  /**
   * Which records wait for an earlier one. The default is "partition" for one handler or for
   * batches, "key" for several handlers, and "none" in a queue or with a retry topic.
   */
  order?: "none" | "key" | "partition";
  /** The same as `order: "key"`. */
  onePerKey?: boolean;
  /** While most records fail, the server only probes, and counts no attempts. On by default. */
  circuitBreaker?: boolean;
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
  /** Stops the consumer gracefully. Without one, SIGTERM and SIGINT stop `consume`. */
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

const OPTIONS: Record<keyof BatchSubscription, true> = {
  topics: true,
  pattern: true,
  requireTopics: true,
  group: true,
  queue: true,
  broadcast: true,
  instanceId: true,
  start: true,
  concurrency: true,
  order: true,
  onePerKey: true,
  circuitBreaker: true,
  maxAttempts: true,
  deadLetterTopic: true,
  backoffMs: true,
  retryTopic: true,
  transactional: true,
  filter: true,
  decode: true,
  stopAtEnd: true,
  maxProcessingTimeMs: true,
  signal: true,
  open: true,
  size: true,
  waitMs: true,
  onAssigned: true,
  onRevoked: true,
  onTopics: true,
  onNotice: true,
};

/** `batchSize` is undefined if the handler takes single records. */
export function buildOpen(given: Subscription, batchSize?: number): Open {
  const { group, queue, broadcast, maxAttempts, deadLetterTopic, backoffMs, retryTopic } = given;
  const [concurrency, size] = [given.concurrency ?? 1, batchSize ?? 1];
  const capacity = concurrency * size;
  const kinds = [group, queue, broadcast].filter(Boolean).length;
  // With a misspelt `group`, the consumer would have none, and begin at the end.
  const unknown = Object.keys(given).filter((name) => !Object.hasOwn(OPTIONS, name));
  if (unknown.length > 0) throw new TypeError(`unknown options: ${unknown.join(", ")}`);
  // A group that is undefined is more likely a missing setting than a wish for none.
  if (kinds > 1 || (kinds === 0 && ["group", "queue", "broadcast"].some((it) => it in given))) {
    throw new TypeError(
      "give at most one of group, queue and broadcast, and do not leave it empty",
    );
  } else if (given.instanceId !== undefined && !group) {
    throw new TypeError("instanceId needs a group");
  } else if (!(concurrency >= 1 && size >= 1 && (given.maxProcessingTimeMs ?? 1) > 0)) {
    throw new RangeError("concurrency, size and maxProcessingTimeMs must be above zero");
  } else if (given.order !== undefined && !Object.hasOwn(ORDERS, given.order)) {
    throw new RangeError('order must be "none", "key" or "partition"');
  }
  const backoff = backoffMs?.map(durationFromMs);
  const hasRetry = maxAttempts || deadLetterTopic || backoff || retryTopic;
  const open = create(OpenSchema, {
    topics: { names: given.topics?.slice(), pattern: given.pattern },
    membership: group
      ? { case: "group", value: { id: group, instanceId: given.instanceId } }
      : queue
        ? { case: "queue", value: { id: queue } }
        : broadcast
          ? { case: "broadcast", value: { prefix: broadcast } }
          : undefined,
    start: given.start && { at: { case: given.start, value: true } },
    ackMode: AckMode.MANUAL,
    window: {
      // In a queue, what it cannot begin now is left to other workers.
      maxRecords: queue ? capacity : 0,
      maxMessageBytes: MAX_MESSAGE_BYTES,
      concurrency,
    },
    retry: hasRetry ? { maxAttempts, deadLetterTopic, backoff, retryTopic } : undefined,
    order: given.order && ORDERS[given.order],
    onePerKey: given.onePerKey,
    transactional: given.transactional,
    filter: given.filter,
    decode: given.decode,
    requireTopics: given.requireTopics,
    end: given.stopAtEnd ? { position: { at: { case: "latest", value: true } } } : undefined,
  });
  // A merge shares the messages that it adds, and the caller's must not be changed.
  merge(OpenSchema, open, clone(OpenSchema, create(OpenSchema, given.open)));
  open.packed = open.reportReadiness = open.reportPositions = true;
  open.confirmRebalances = Boolean(given.onAssigned || given.onRevoked);
  if (open.window && (open.window.auto || !open.window.maxRecords)) {
    open.window.auto = true;
    open.window.minRecords ||= 2 * capacity;
  }

  if (open.ackMode === AckMode.AUTO) return open;
  if (open.membership.case === "group" && open.partitions.length === 0) {
    open.takeover = create(TakeoverSchema);
  }
  if (given.circuitBreaker ?? true)
    (open.retry ??= create(RetryPolicySchema)).circuitBreaker = true;
  const isChosen = open.order !== Order.UNSPECIFIED || open.onePerKey;
  if (!(isChosen || open.membership.case === "queue" || open.retry?.retryTopic)) {
    open.order = concurrency > 1 && batchSize === undefined ? Order.KEY : Order.PARTITION;
  }
  return open;
}
