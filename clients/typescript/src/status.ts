import { status } from "@grpc/grpc-js";

import { type CallbackOptions, Callbacks } from "./callbacks.js";
import { TopicwireError } from "./errors.js";
import type {
  Assigned,
  Reply,
  SubscribeResponse,
  TopicsMatched,
} from "./generated/topicwire/v1/consumer_pb.js";
import { keyOf } from "./lanes.js";
import type { Member } from "./member.js";
import { type Partition, partitionOf, sorted } from "./partitions.js";
import type { Work } from "./pool.js";
import type { Command } from "./writer.js";

const CATCH_UP_ID = "catch_up";

/** What a consumer knows of itself through all of its sessions, and what its user has asked of it. */
export class Status {
  readonly stop = new AbortController();
  readonly callbacks: Callbacks;
  member?: Member;
  isReady = false;
  lastError?: Error;
  /** It is sorted, and undefined until a session has said which match. */
  topics?: string[];
  /** It is set while a CatchUp waits, and resolves to nothing if its stream ends first. */
  awaited?: Promise<Reply | undefined>;
  #resolve?: (reply?: Reply) => void;
  #isOpen = false;
  #partitions = new Map<string, Partition>();
  /** The topics of the present session, whose events say only what has changed. */
  #matched = new Set<string>();

  constructor(
    options: CallbackOptions,
    private readonly work: Work,
  ) {
    this.callbacks = new Callbacks(
      options,
      work.logger,
      (command) => this.#send(command),
      (error) => (this.lastError = error),
    );
  }

  get partitions(): Partition[] {
    return sorted(this.#partitions.values());
  }

  setPaused(isPaused: boolean): void {
    if (isPaused === this.work.isPaused) return;
    this.work.isPaused = isPaused;
    this.#send({ case: isPaused ? "pause" : "resume", value: { all: true } });
    // A handler must not run inside its caller's `resume`.
    queueMicrotask(() => this.member?.pool.dispatch());
  }

  /** Resolves to false if it must be tried again. Callers share one command. */
  async catchUp(): Promise<boolean> {
    if (this.#isOpen && !this.awaited) {
      this.awaited = new Promise((resolve) => (this.#resolve = resolve));
      this.#send({ case: "catchUp", value: { untilSettled: true } }, CATCH_UP_ID);
    }
    const reply = await this.awaited;
    if (reply?.problem?.reason === "INVALID_ARGUMENT") {
      throw new TopicwireError(
        status.INVALID_ARGUMENT,
        reply.problem.reason,
        reply.problem.message,
      );
    }
    return reply !== undefined && !reply.problem;
  }

  onEvent({ event }: SubscribeResponse): void {
    const { logger } = this.work;
    switch (event.case) {
      case "opened":
        this.#isOpen = true;
        this.#matched.clear();
        if (this.work.isPaused) this.#send({ case: "pause", value: { all: true } });
        return;
      case "readiness": {
        const { ready, problem } = event.value;
        this.isReady = ready;
        if (problem || ready)
          this.lastError =
            problem && new TopicwireError(status.UNAVAILABLE, problem.reason, problem.message);
        return;
      }
      case "topicsMatched":
        return this.#onTopics(event.value);
      case "assigned":
        return this.#onAssigned(event.value);
      case "drained":
        return this.#revoke(event.value.partitions.map(partitionOf), event.value.confirmId);
      case "revoked":
        return this.#revoke(event.value.partitions.map(partitionOf));
      case "notice": {
        const { problem, topic, partition, offset } = event.value;
        const { reason = "", message = "" } = problem ?? {};
        const level = reason === "CIRCUIT_CLOSED" && logger.info ? "info" : "warn";
        logger[level]?.(`topicwire: ${reason}:`, message);
        return this.callbacks.onNotice({
          reason,
          message,
          topic: topic || undefined,
          partition,
          offset,
        });
      }
      case "reply": {
        const { commandId, problem } = event.value;
        if (commandId === CATCH_UP_ID) return this.#answer(event.value);
        if (problem)
          logger.error(`topicwire: a command was refused: ${problem.reason}:`, problem.message);
      }
    }
  }

  endStream(): void {
    this.#isOpen = this.isReady = false;
    this.#answer();
    this.callbacks.endDrains();
  }

  losePartitions(): void {
    if (this.#partitions.size > 0) this.#revoke(this.partitions);
  }

  #onTopics({ added, removed }: TopicsMatched): void {
    removed.forEach((name) => this.#matched.delete(name));
    added.forEach((name) => this.#matched.add(name));
    const topics = [...this.#matched].sort();
    if (topics.join() === this.topics?.join()) return;
    this.topics = topics;
    this.callbacks.onTopics([...topics]);
  }

  #onAssigned({ partitions, confirmId }: Assigned): void {
    // A retry topic is not among the matched ones, and is the server's affair.
    const listed = partitions.filter((it) => this.#matched.has(it.topic));
    listed.forEach((it) => this.#partitions.set(keyOf(it), partitionOf(it)));
    const assigned = listed.map((it) => ({
      ...partitionOf(it),
      offset: it.offset ?? 0n,
      topicId: it.topicId,
    }));
    this.callbacks.onAssigned(assigned, confirmId);
  }

  #revoke(partitions: Partition[], confirmId = 0n): void {
    partitions.forEach((it) => this.#partitions.delete(keyOf(it)));
    if (this.member) this.callbacks.onRevoked(partitions, confirmId, this.member.pool);
  }

  #answer(reply?: Reply): void {
    this.#resolve?.(reply);
    this.awaited = this.#resolve = undefined;
  }

  #send(command: Command, commandId?: string): void {
    if (this.#isOpen) this.member?.writer.send(command, commandId);
  }
}
