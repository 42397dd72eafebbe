import { setTimeout as sleep } from "node:timers/promises";

import { equals } from "@bufbuild/protobuf";
import type { StatusObject } from "@grpc/grpc-js";

import type { Connector } from "./connection.js";
import { TopicwireError, convert } from "./errors.js";
import {
  type Topic,
  TopicSchema,
  TopicService,
  type WatchTopicsResponse,
} from "./generated/topicwire/v1/topic_pb.js";
import type { Logger } from "./log.js";
import { FIRST_DELAY_MS, LONGEST_DELAY_MS } from "./reopening.js";
import { createStub } from "./stubs.js";

export type TopicEvent =
  | { kind: "existing" | "created" | "changed" | "deleted"; topic: Topic }
  | { kind: "synced"; topic?: undefined };

export interface WatchOptions {
  /** A regular expression for a topic's whole name. The default is every topic. */
  pattern?: string;
  /** It ends the watch. */
  signal?: AbortSignal;
}

/** Turns the list with which each stream begins into the changes since the last stream. */
class KnownTopics {
  #topics = new Map<string, Topic>();
  /** The topics that the present stream has yet to list. */
  #unlisted = new Map<string, Topic>();
  #hasSynced = false;

  beginStream(): void {
    this.#unlisted = new Map(this.#topics);
  }

  *apply({ event }: WatchTopicsResponse): Generator<TopicEvent> {
    switch (event.case) {
      case "existing":
      case "created":
      case "changed":
        return yield* this.#put(event.value);
      case "deleted":
        return yield this.#remove(event.value);
      case "synced":
        for (const topic of this.#unlisted.values()) yield this.#remove(topic);
        this.#unlisted.clear();
        if (!this.#hasSynced) yield { kind: "synced" };
        this.#hasSynced = true;
    }
  }

  *#put(topic: Topic): Generator<TopicEvent> {
    const old = this.#topics.get(topic.name);
    if (old && old.id !== topic.id) yield this.#remove(old);
    this.#unlisted.delete(topic.name);
    this.#topics.set(topic.name, topic);
    if (old?.id !== topic.id) yield { kind: this.#hasSynced ? "created" : "existing", topic };
    else if (!equals(TopicSchema, old, topic)) yield { kind: "changed", topic };
  }

  #remove(topic: Topic): TopicEvent {
    this.#topics.delete(topic.name);
    return { kind: "deleted", topic };
  }
}

export async function* watchTopics(
  connector: Connector,
  logger: Logger,
  { pattern, signal }: WatchOptions,
): AsyncGenerator<TopicEvent, void> {
  const [known, giveUpAt] = [new KnownTopics(), performance.now() + connector.timeoutMs];
  let [hasOpened, delayMs] = [false, FIRST_DELAY_MS];
  while (!signal?.aborted) {
    known.beginStream();
    try {
      for await (const response of stream(connector, { pattern, signal })) {
        [hasOpened, delayMs] = [true, FIRST_DELAY_MS];
        const { event } = response;
        if (event.case === "stale")
          logger.warn(`topicwire: ${event.value.reason}:`, event.value.message);
        yield* known.apply(response);
      }
    } catch (cause) {
      if (signal?.aborted) return;
      if (!(cause instanceof TopicwireError || (cause instanceof Error && "metadata" in cause)))
        throw cause;
      const error =
        cause instanceof TopicwireError
          ? cause
          : convert(cause as unknown as StatusObject, connector.address);
      const isUnreachable = !hasOpened && !error.reason && performance.now() > giveUpAt;
      if (isUnreachable || !connector.mayRetry(error, hasOpened)) throw error;
      logger.warn("topicwire: the watch of topics has ended, and begins again:", error.message);
    }
    // Only an abort rejects it, which ends the loop.
    await sleep((delayMs * (1 + Math.random())) / 2, undefined, { signal }).catch(() => {});
    delayMs = Math.min(2 * delayMs, LONGEST_DELAY_MS);
  }
}

async function* stream(
  connector: Connector,
  { pattern, signal }: WatchOptions,
): AsyncGenerator<WatchTopicsResponse> {
  const connection = connector.connect();
  let cancel = (): void => {};
  try {
    const topics = pattern === undefined ? undefined : { pattern };
    const responses = await createStub(TopicService, connection).watchTopics({ topics });
    cancel = (): void => responses.on("error", () => {}).cancel();
    signal?.addEventListener("abort", cancel);
    if (!signal?.aborted) yield* responses;
  } finally {
    signal?.removeEventListener("abort", cancel);
    cancel();
    connection.client.close();
  }
}
