import type { GenService, GenServiceMethods } from "@bufbuild/protobuf/codegenv2";
import { type ChannelCredentials, Client as GrpcClient, credentials, status } from "@grpc/grpc-js";

import { TopicwireError } from "./errors.js";
import { Failures } from "./failures.js";
import { AccessService } from "./generated/topicwire/v1/access_pb.js";
import { type Open, Order } from "./generated/topicwire/v1/consumer_pb.js";
import {
  type ProduceResponse_Result,
  ProducerService,
} from "./generated/topicwire/v1/producer_pb.js";
import { DEFAULT_LOGGER, type Logger } from "./log.js";
import { Member } from "./member.js";
import type { Outputs } from "./outputs.js";
import type { Work } from "./pool.js";
import { type Output, type TopicRecord, produceRequests } from "./records.js";
import { Session } from "./session.js";
import { type Connection, type Stub, createStub } from "./stubs.js";
import { type BatchSubscription, type Subscription, buildOpen } from "./subscription.js";
import { Watchdog } from "./watchdog.js";

/** `signal` aborts when the answer could no longer count. */
export type Handler<Input> = (input: Input, signal: AbortSignal) => Outputs | Promise<Outputs>;

export interface ClientOptions {
  tls?: ChannelCredentials;
  /** A function is called for each call, and each time a session opens. */
  token?: string | (() => string | Promise<string>);
  /** Lets the token go to another machine without TLS, as where a mesh provides that. */
  allowPlaintextToken?: boolean;
  /** A consumer that has never reached the server gives up after this. The default is 30 s. */
  connectTimeoutMs?: number;
  /** The default is `console`, on standard error. */
  logger?: Logger;
}

const FIRST_DELAY_MS = 100;
const LONGEST_DELAY_MS = 5000;
const PROBE_TIMEOUT_MS = 1000;
const SIGNALS = ["SIGTERM", "SIGINT"];
const LOCAL = /^(unix(-abstract)?:.*|(dns:\/\/\/)?(localhost|127\.0\.0\.1|\[::1\])(:\d+)?)$/;
const CHANNEL_OPTIONS = {
  "grpc.keepalive_time_ms": 20_000,
  "grpc.keepalive_timeout_ms": 10_000,
  // The session's `window.maxMessageBytes` is the limit.
  "grpc.max_receive_message_length": -1,
  // The server has the limit, and an ack is checked against it before it is sent.
  "grpc.max_send_message_length": -1,
  // Node.js's default of 64 KiB would be all that crosses the network in a round trip.
  "grpc-node.flow_control_window": 16 << 20,
  // Otherwise a new channel would inherit an old one's backoff, of up to two minutes.
  "grpc.use_local_subchannel_pool": 1,
};

/** Reaches one topicwire server, or a load balancer in front of several. */
export class Client {
  #shared?: Connection;

  constructor(
    private readonly address = "localhost:50051",
    private readonly options: ClientOptions = {},
  ) {}

  /**
   * Calls `handler` for each record, until it is stopped. Returning acks the record, together with
   * any outputs that are returned. Throwing nacks it. Rejects with a TopicwireError where no retry
   * can help, and if a stop could not commit; and with a TypeError if the handler returns anything
   * else.
   */
  consume(subscription: Subscription, handler: Handler<TopicRecord>): Promise<void> {
    return this.#consume(subscription, (records, signal) => handler(records[0], signal));
  }

  /** Like `consume`, with several records at a time. A failed batch comes again in parts. */
  consumeBatches(subscription: BatchSubscription, handle: Handler<TopicRecord[]>): Promise<void> {
    const { size = 100, waitMs = 1000 } = subscription;
    return this.#consume(subscription, handle, { size, waitMs });
  }

  /** Resolves when all are stored. After an error, some of them may be. */
  async produce(...outputs: Output[]): Promise<ProduceResponse_Result[]> {
    const all = [];
    for (const request of produceRequests(outputs)) {
      const { results } = await this.stub(ProducerService).produce(request);
      const problem = results.find((result) => result.problem)?.problem;
      if (problem) throw new TopicwireError(status.UNKNOWN, problem.reason, problem.message);
      all.push(results);
    }
    return all.flat();
  }

  /** For a service of `topicwire/v1/*`. Its calls carry the token. */
  stub<Methods extends GenServiceMethods>(service: GenService<Methods>): Stub<Methods> {
    return createStub(service, (this.#shared ??= this.#connect()));
  }

  /** Closes the connection of `produce` and `stub`. Consumers have their own. */
  close(): void {
    this.#shared?.client.close();
    this.#shared = undefined;
  }

  #connect(): Connection {
    const { tls = credentials.createInsecure(), token, allowPlaintextToken } = this.options;
    if (token && !(tls._isSecure() || allowPlaintextToken || LOCAL.test(this.address))) {
      const fault = "the token would travel without TLS; set tls, or else allowPlaintextToken";
      throw new TopicwireError(status.INVALID_ARGUMENT, "", `${this.address}: ${fault}`);
    }
    const ask = async (): Promise<string | undefined> => {
      try {
        return typeof token === "function" ? await token() : token;
      } catch (error) {
        throw new TopicwireError(
          status.UNAUTHENTICATED,
          "",
          `the token function has failed: ${error}`,
        );
      }
    };
    const client = new GrpcClient(this.address, tls, CHANNEL_OPTIONS);
    return { address: this.address, client, token: ask };
  }

  async #consume(
    subscription: Subscription,
    handle: Handler<TopicRecord[]>,
    batches?: { size: number; waitMs: number },
  ): Promise<void> {
    const { concurrency = 1, maxProcessingTimeMs = 3_600_000, signal } = subscription;
    const open = buildOpen(subscription, batches?.size);
    const logger = this.options.logger ?? DEFAULT_LOGGER;
    const work = {
      handle,
      concurrency,
      isOrdered: open.order === Order.PARTITION,
      batchSize: batches?.size ?? 1,
      batchWaitMs: batches?.waitMs ?? 0,
      failures: new Failures(open, batches !== undefined, logger),
      watchdog: new Watchdog(maxProcessingTimeMs, logger),
      logger,
    };
    if (signal) return this.#keepOpen(open, work, signal);
    const controller = new AbortController();
    const stop = (): void => controller.abort();
    SIGNALS.forEach((name) => process.once(name, stop));
    try {
      await this.#keepOpen(open, work, controller.signal);
    } finally {
      SIGNALS.forEach((name) => process.off(name, stop));
    }
  }

  async #keepOpen(open: Open, work: Work, stop: AbortSignal): Promise<void> {
    const giveUpAt = performance.now() + (this.options.connectTimeoutMs ?? 30_000);
    let [hasOpened, delayMs] = [false, FIRST_DELAY_MS];
    let member = new Member(open, work, stop);
    // What broke a stream after Close, until a later session has committed in its place.
    let unfinished: TopicwireError | undefined;
    try {
      while (!member.isStopping) {
        const session = new Session(open, member, work.logger, () => this.#probe());
        const began = performance.now();
        const error = await this.#run(session);
        if (!error && session.isOpen) unfinished = undefined;
        if (!error || member.fault) break;
        const canTakeOver = member.lease.durationMs > 0 && !error.reason;
        if (session.hasSentClose) {
          // Any other end means that the last commit may not have been stored.
          unfinished = error.reason === "SHUTTING_DOWN" ? undefined : error;
          if (!canTakeOver) break;
        }
        hasOpened ||= session.isOpen;
        const isRenewable = hasOpened && typeof this.options.token === "function";
        const needsToken = isRenewable && error.code === status.UNAUTHENTICATED;
        const isUnreachable = !hasOpened && !error.reason && performance.now() > giveUpAt;
        if (isUnreachable || !(error.isRetriable || needsToken)) throw error;
        if (session.departure === "moved" && !error.reason) {
          work.logger.info?.("topicwire: moving to another instance");
          delayMs = FIRST_DELAY_MS;
          continue;
        }
        if (session.isOpen) {
          work.logger.warn("topicwire: the session has ended:", error.message);
        } else if (error.reason || !member.lease.awaitsSession) {
          work.logger.warn("topicwire: no session has opened:", error.message);
        }
        if (session.isOpen && !canTakeOver) {
          await member.stop();
          if (member.fault) break;
          member = new Member(open, work, stop);
        }
        const isOld = performance.now() - began > LONGEST_DELAY_MS;
        const isFresh = (session.isOpen && isOld) || member.lease.awaitsSession;
        delayMs = isFresh ? FIRST_DELAY_MS : Math.min(2 * delayMs, LONGEST_DELAY_MS);
        await member.pause((delayMs * (1 + Math.random())) / 2);
      }
    } finally {
      await member.stop();
    }
    if (member.fault) throw member.fault;
    if (unfinished) throw unfinished;
  }

  /** Resolves to the status of a stream that has not ended well. */
  async #run(session: Session): Promise<TopicwireError | undefined> {
    const connection = this.#connect();
    try {
      await session.run(connection);
      return undefined;
    } catch (error) {
      if (error instanceof TopicwireError) return error;
      throw error;
    } finally {
      connection.client.close();
    }
  }

  async #probe(): Promise<boolean> {
    const connection = this.#connect();
    try {
      await createStub(AccessService, connection, PROBE_TIMEOUT_MS).getCaller({});
      return true;
    } catch {
      return false;
    } finally {
      connection.client.close();
    }
  }
}
