import type { GenService, GenServiceMethods } from "@bufbuild/protobuf/codegenv2";
import { status } from "@grpc/grpc-js";

import { type ConnectionOptions, Connector } from "./connection.js";
import { Consumer } from "./consumer.js";
import { TopicwireError } from "./errors.js";
import { Failures } from "./failures.js";
import type { Problem } from "./generated/topicwire/v1/common_pb.js";
import { Order } from "./generated/topicwire/v1/consumer_pb.js";
import {
  type DeleteGroupsResponse,
  GroupService,
  type GroupSummary,
} from "./generated/topicwire/v1/group_pb.js";
import { type GroupLag, LagService } from "./generated/topicwire/v1/lag_pb.js";
import {
  type ProduceResponse_Result,
  ProducerService,
} from "./generated/topicwire/v1/producer_pb.js";
import { type Topic, TopicService } from "./generated/topicwire/v1/topic_pb.js";
import { DEFAULT_LOGGER, type Logger } from "./log.js";
import type { Outputs } from "./outputs.js";
import { type Output, type TopicRecord, produceRequests } from "./records.js";
import { stopOnSignal } from "./stopping.js";
import { type Stub, createStub } from "./stubs.js";
import { type BatchSubscription, type Subscription, buildOpen } from "./subscription.js";
import { Watchdog } from "./watchdog.js";
import { type TopicEvent, type WatchOptions, watchTopics } from "./watching.js";

type Result = Outputs | Promise<Outputs>;

/** `signal` aborts when the answer could no longer count. */
export type Handler<Input> = (input: Input, signal: AbortSignal) => Result;

/** One call of a handler. */
export interface Call {
  /** The group, the queue or the broadcast's prefix. */
  group?: string;
  records: TopicRecord[];
  isBatch: boolean;
}

/** It must call `handle` once, and pass on its result. */
export type Interceptor = (call: Call, handle: () => Result) => Result;

export interface ClientOptions extends ConnectionOptions {
  /** The default is `console`, on standard error. */
  logger?: Logger;
  /** It runs around each call of a handler. `telemetry()` from `topicwire/otel` is one. */
  interceptor?: Interceptor;
}

/** A number that is left out is the broker's default. */
export interface NewTopic {
  partitions?: number;
  replicationFactor?: number;
  /** Kafka's settings for the topic, such as `retention.ms`. */
  configs?: Record<string, string>;
  /** Without it, a topic that exists is an error. */
  ifNotExists?: boolean;
}

/** Reaches one topicwire server, or a load balancer in front of several. */
export class Client {
  readonly #connector: Connector;
  readonly #logger: Logger;

  constructor(
    address = "localhost:50051",
    private readonly options: ClientOptions = {},
  ) {
    this.#connector = new Connector(address, options);
    this.#logger = options.logger ?? DEFAULT_LOGGER;
  }

  /**
   * Calls `handler` for each record, until it is stopped. Returning acks the record, together with
   * any outputs that are returned. Throwing nacks it. Rejects with a TopicwireError where no retry
   * can help, and if a stop could not commit; and with a TypeError if the handler returns anything
   * else.
   */
  consume(subscription: Subscription, handler: Handler<TopicRecord>): Promise<void> {
    return this.#consume(subscription, ofRecords(handler), false);
  }

  /** Like `consume`, with several records at a time. A failed batch comes again in parts. */
  consumeBatches(subscription: BatchSubscription, handler: Handler<TopicRecord[]>): Promise<void> {
    return this.#consume(subscription, handler, true);
  }

  /** Like `consume`, but it returns at once, and leaves signals to the program. */
  start(subscription: Subscription, handler: Handler<TopicRecord>): Consumer {
    return this.#start(subscription, ofRecords(handler), false, this.options.connectTimeoutMs);
  }

  startBatches(subscription: BatchSubscription, handler: Handler<TopicRecord[]>): Consumer {
    return this.#start(subscription, handler, true, this.options.connectTimeoutMs);
  }

  /** Resolves when all are stored. After an error, some of them may be. */
  async produce(...outputs: Output[]): Promise<ProduceResponse_Result[]> {
    const all = [];
    for (const request of produceRequests(outputs)) {
      const stub = await this.#connector.whenConnected(ProducerService);
      const { results } = await stub.produce(request);
      throwIfSet(results.find((result) => result.problem)?.problem);
      all.push(results);
    }
    return all.flat();
  }

  /** Resolves once the topic can be read and written. */
  async createTopic(name: string, options: NewTopic = {}): Promise<Topic> {
    const { partitions: partitionCount, replicationFactor, ifNotExists } = options;
    const configs = Object.entries(options.configs ?? {}).map(([name, value]) => ({ name, value }));
    const stub = await this.#connector.whenConnected(TopicService);
    const request = { topic: name, partitionCount, replicationFactor, configs, ifNotExists };
    return (await stub.createTopic(request)).topic as Topic;
  }

  /**
   * Yields each topic as "existing", then "synced", and then every change. After a reconnect it
   * yields what has changed meanwhile.
   */
  watchTopics(options: WatchOptions = {}): AsyncGenerator<TopicEvent, void> {
    return watchTopics(this.#connector, this.#logger, options);
  }

  /** A number that is undefined in the result is unknown, and not zero. */
  async getLag(group: string): Promise<GroupLag> {
    const stub = await this.#connector.whenConnected(LagService);
    return (await stub.getLag({ groups: { ids: [group] } })).groups[0];
  }

  /** It rejects if a broker does not answer, since the list would be incomplete. */
  async listGroups({ pattern }: { pattern?: string } = {}): Promise<GroupSummary[]> {
    const request = { groups: pattern === undefined ? undefined : { pattern }, pageToken: "" };
    const pages = [];
    do {
      const page = await (await this.#connector.whenConnected(GroupService)).listGroups(request);
      throwIfSet(page.problems[0]);
      pages.push(page.groups);
      request.pageToken = page.nextPageToken;
    } while (request.pageToken);
    return pages.flat();
  }

  /**
   * Each result says what became of a group. One with members is kept, and so is one that `pattern`
   * takes and that was active in the last 10 minutes.
   */
  async deleteGroups({
    ids,
    pattern,
    dryRun,
  }: {
    ids?: readonly string[];
    pattern?: string;
    dryRun?: boolean;
  }): Promise<DeleteGroupsResponse> {
    const stub = await this.#connector.whenConnected(GroupService);
    return stub.deleteGroups({ groups: { ids: ids?.slice(), pattern }, dryRun });
  }

  /** For a service of `topicwire/v1/*`. Its calls carry the token. */
  stub<Methods extends GenServiceMethods>(service: GenService<Methods>): Stub<Methods> {
    return createStub(service, this.#connector.shared);
  }

  /** Closes the connection of the calls. Consumers have their own, and a later call opens a new one. */
  close(): void {
    this.#connector.close();
  }

  async #consume(
    subscription: BatchSubscription,
    handler: Handler<TopicRecord[]>,
    isBatch: boolean,
  ): Promise<void> {
    const consumer = this.#start(subscription, handler, isBatch, this.#connector.timeoutMs);
    await (subscription.signal ? consumer.wait() : stopOnSignal(consumer));
  }

  #start(
    subscription: BatchSubscription,
    handler: Handler<TopicRecord[]>,
    isBatch: boolean,
    connectTimeoutMs = Infinity,
  ): Consumer {
    const {
      concurrency = 1,
      maxProcessingTimeMs = 3_600_000,
      size = 100,
      waitMs = 1000,
    } = subscription;
    const open = buildOpen(subscription, isBatch ? size : undefined);
    const { interceptor } = this.options;
    const group = subscription.group ?? subscription.queue ?? subscription.broadcast;
    const intercepted: Handler<TopicRecord[]> | undefined =
      interceptor &&
      ((records, signal): Result =>
        interceptor({ group, records, isBatch }, () => handler(records, signal)));
    const work = {
      handle: intercepted ?? handler,
      concurrency,
      isOrdered: open.order === Order.PARTITION,
      batchSize: isBatch ? size : 1,
      batchWaitMs: isBatch ? waitMs : 0,
      failures: new Failures(open, isBatch, this.#logger),
      watchdog: new Watchdog(maxProcessingTimeMs, this.#logger),
      logger: this.#logger,
      isPaused: false,
    };
    return new Consumer(this.#connector, subscription, open, work, connectTimeoutMs);
  }
}

function ofRecords(handler: Handler<TopicRecord>): Handler<TopicRecord[]> {
  return (records, signal) => handler(records[0], signal);
}

function throwIfSet(problem?: Problem): void {
  if (problem) throw new TopicwireError(status.UNKNOWN, problem.reason, problem.message);
}
