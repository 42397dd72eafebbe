import { setTimeout as sleep } from "node:timers/promises";

import { create } from "@bufbuild/protobuf";
import { durationMs } from "@bufbuild/protobuf/wkt";
import { type StatusObject, status } from "@grpc/grpc-js";

import { TopicwireError, convert } from "./errors.js";
import { type PartitionOffset, PositionSchema } from "./generated/topicwire/v1/common_pb.js";
import {
  ConsumerService,
  type Open,
  type SubscribeResponse,
} from "./generated/topicwire/v1/consumer_pb.js";
import { keyOf } from "./lanes.js";
import type { Member } from "./member.js";
import type { Status } from "./status.js";
import { type Connection, createStub } from "./stubs.js";
import type { Request } from "./writer.js";

const DEFAULT_ACK_TIMEOUT_MS = 300_000;
/** grpc-js would wait for ever on a port that accepts connections and says nothing. */
const HEADERS_TIMEOUT_MS = 20_000;
const PROBES_APART_MS = 200;

/** One Subscribe stream, from Open to its end. */
export class Session {
  isOpen = false;
  hasSentClose = false;
  /** Why the library has cancelled the stream. */
  departure?: "silent" | "moved";
  /** It is unset unless the stream runs. */
  #cancel?: () => void;

  /**
   * Without a group's commits to go on from, it keeps offsets in `open` for the next session.
   * `probe` says whether an instance answers on a new connection.
   */
  constructor(
    private readonly open: Open,
    private readonly member: Member,
    private readonly consumerStatus: Status,
    private readonly probe: () => Promise<boolean>,
  ) {}

  /** Closes the session when its member stops, and returns when the stream has ended. */
  async run(connection: Connection): Promise<void> {
    const { member } = this;
    const stream = await createStub(ConsumerService, connection).subscribe();
    const ackTimeout = this.open.window?.ackTimeout;
    const timeoutMs = (ackTimeout && durationMs(ackTimeout)) || DEFAULT_ACK_TIMEOUT_MS;
    const extending = setInterval(
      () => member.pool.extend(),
      Math.min(timeoutMs, DEFAULT_ACK_TIMEOUT_MS) / 3,
    );
    const silence = setTimeout(() => stream.cancel(), HEADERS_TIMEOUT_MS);
    stream.once("metadata", () => {
      clearTimeout(silence);
      member.lease.onHeaders();
    });
    this.#cancel = (): void => stream.cancel();
    member.onStopping = (): void => (this.isOpen ? this.#close() : stream.cancel());
    try {
      member.beginStream(
        (request) => stream.write(request as Request),
        this.consumerStatus.partitions,
      );
      member.lease.beginStream(() => this.#leave("silent"));
      member.checkStopping();
      for await (const response of stream) {
        this.#onEvent(response);
        member.lease.renew();
        this.consumerStatus.onEvent(response);
      }
    } catch (error) {
      if (member.isStopping && !this.isOpen) return;
      if (!(error instanceof Error && "metadata" in error)) throw error;
      const failure = convert(error as unknown as StatusObject, connection.address);
      if (failure.reason || this.departure !== "silent") throw failure;
      throw new TopicwireError(status.UNAVAILABLE, "", `${connection.address}: it does not answer`);
    } finally {
      this.#cancel = undefined;
      this.consumerStatus.endStream();
      member.endStream(this.departure === "silent");
      stream.on("error", () => {}).cancel();
      clearInterval(extending);
      clearTimeout(silence);
    }
  }

  /** The server answers with Revoking, at which the pool releases the records that wait. */
  #close(): void {
    if (this.hasSentClose || this.departure) return;
    this.hasSentClose = true;
    this.member.pool.halt();
    this.member.writer.send({ case: "close", value: {} });
  }

  /** Cancels the stream so that the next takes its place. */
  #leave(why: "silent" | "moved"): void {
    if (!this.#cancel || this.departure) return;
    this.departure = why;
    this.#cancel();
  }

  async #move(): Promise<void> {
    while (this.#cancel && !(await this.probe())) {
      await sleep(PROBES_APART_MS);
    }
    this.#leave("moved");
  }

  #onEvent({ event }: SubscribeResponse): void {
    const { journal, lease, pool } = this.member;
    switch (event.case) {
      case "batch":
        journal?.receive(event.value.receipt);
        return pool.add(event.value);
      case "checkpoint":
        return journal?.checkpoint(event.value);
      case "move":
        return void this.#move();
      case "opened":
        if (!event.value.features.includes("readiness")) {
          const fault = "the server is older than this library; upgrade the server first";
          throw new TopicwireError(status.FAILED_PRECONDITION, "", fault);
        }
        this.isOpen = true;
        lease.grant(event.value.lease ? durationMs(event.value.lease) : 0);
        return this.member.checkStopping();
      case "revoking":
        return pool.release(new Set(event.value.partitions.map(keyOf)));
      case "drained":
      case "revoked":
        return pool.revoke(new Set(event.value.partitions.map(keyOf)));
      case "topicsMatched":
        return this.#trackOffsets([], event.value.removed);
      case "committed":
        return this.#trackOffsets(event.value.offsets);
      case "assigned":
        if (this.#resumes) {
          // A partition that is not listed was created meanwhile.
          this.open.start = create(PositionSchema, { at: { case: "earliest", value: true } });
          this.open.last = 0;
        }
        return this.#trackOffsets(event.value.partitions);
    }
  }

  get #resumes(): boolean {
    return ["broadcast", undefined].includes(this.open.membership.case);
  }

  #trackOffsets(moved: PartitionOffset[], removedTopics: string[] = []): void {
    if (!this.#resumes) return;
    const kept = this.open.startOffsets.filter((it) => !removedTopics.includes(it.topic));
    const offsets = new Map(kept.map((it) => [keyOf(it), it]));
    for (const it of moved) {
      it.topicId ||= offsets.get(keyOf(it))?.topicId ?? "";
      offsets.set(keyOf(it), it);
    }
    this.open.startOffsets = [...offsets.values()];
  }
}
