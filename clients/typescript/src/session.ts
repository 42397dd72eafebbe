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
import { Pool, type Work } from "./pool.js";
import { type Connection, createStub } from "./stubs.js";
import { type Request, Writer } from "./writer.js";

const DEFAULT_ACK_TIMEOUT_MS = 300_000;
/** grpc-js would wait for ever on a port that accepts connections and says nothing. */
const HEADERS_TIMEOUT_MS = 20_000;

/** One Subscribe stream, from Open to its end. */
export class Session {
  isOpen = false;
  hasSentClose = false;
  /** The consumer must end with this, however the stream ends. */
  fault?: Error;

  /** It keeps a broadcast's offsets in `open`, for the next session. */
  constructor(
    private readonly open: Open,
    private readonly work: Work,
  ) {}

  /** Closes the session at `stop`, and returns when the stream has ended. */
  async run(connection: Connection, stop: AbortSignal): Promise<void> {
    const stream = await createStub(ConsumerService, connection).subscribe();
    const writer = new Writer((request) => stream.write(request as Request));
    const pool = new Pool(this.work, writer, (fault) => {
      this.fault ??= fault;
      close();
    });
    const close = (): void => (this.isOpen ? this.#close(pool, writer) : stream.cancel());
    const ackTimeout = this.open.window?.ackTimeout;
    const timeoutMs = (ackTimeout && durationMs(ackTimeout)) || DEFAULT_ACK_TIMEOUT_MS;
    const extending = setInterval(
      () => pool.extend(),
      Math.min(timeoutMs, DEFAULT_ACK_TIMEOUT_MS) / 3,
    );
    const watching = setInterval(() => pool.watch(), this.work.watchdog.intervalMs);
    const silence = setTimeout(() => stream.cancel(), HEADERS_TIMEOUT_MS);
    stream.once("metadata", () => clearTimeout(silence));
    stop.addEventListener("abort", close);
    try {
      writer.send({ case: "open", value: this.open });
      if (stop.aborted) close();
      for await (const response of stream) this.#onEvent(response, pool);
    } catch (error) {
      if (stop.aborted && !this.isOpen) return;
      const isStatus = error instanceof Error && "metadata" in error;
      throw isStatus ? convert(error as unknown as StatusObject, connection.address) : error;
    } finally {
      writer.end();
      stream.on("error", () => {}).cancel();
      stop.removeEventListener("abort", close);
      clearInterval(extending);
      clearInterval(watching);
      clearTimeout(silence);
      await pool.stop();
    }
  }

  /** The server answers with Revoking, at which the pool releases the records that wait. */
  #close(pool: Pool, writer: Writer): void {
    if (this.hasSentClose) return;
    this.hasSentClose = true;
    pool.halt();
    writer.send({ case: "close", value: {} });
  }

  #onEvent({ event }: SubscribeResponse, pool: Pool): void {
    const { logger } = this.work;
    switch (event.case) {
      case "batch":
        return pool.add(event.value);
      case "opened":
        if (!event.value.features.includes("order")) {
          const fault = "the server is older than this library; upgrade the server first";
          throw new TopicwireError(status.FAILED_PRECONDITION, "", fault);
        }
        this.isOpen = true;
        return;
      case "revoking":
        return pool.release(new Set(event.value.partitions.map(keyOf)));
      case "revoked":
        return pool.revoke(new Set(event.value.partitions.map(keyOf)));
      case "notice": {
        const { reason, message } = event.value.problem ?? {};
        const level = reason === "CIRCUIT_CLOSED" && logger.info ? "info" : "warn";
        return logger[level]?.(`topicwire: ${reason}:`, message);
      }
      case "reply": {
        const { problem } = event.value;
        return (
          problem &&
          logger.error(`topicwire: a command was refused: ${problem.reason}:`, problem.message)
        );
      }
      case "topicsMatched":
        return this.#trackOffsets([], event.value.removed);
      case "committed":
        return this.#trackOffsets(event.value.offsets);
      case "assigned":
        if (this.open.membership.case === "broadcast") {
          // A partition that is not listed was created meanwhile.
          this.open.start = create(PositionSchema, { at: { case: "earliest", value: true } });
          this.open.last = 0;
        }
        return this.#trackOffsets(event.value.partitions);
    }
  }

  #trackOffsets(moved: PartitionOffset[], removedTopics: string[] = []): void {
    if (this.open.membership.case !== "broadcast") return;
    const kept = this.open.startOffsets.filter((it) => !removedTopics.includes(it.topic));
    const offsets = new Map(kept.map((it) => [keyOf(it), it]));
    for (const it of moved) {
      it.topicId ||= offsets.get(keyOf(it))?.topicId ?? "";
      offsets.set(keyOf(it), it);
    }
    this.open.startOffsets = [...offsets.values()];
  }
}
