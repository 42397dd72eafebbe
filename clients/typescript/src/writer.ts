import type { MessageInitShape } from "@bufbuild/protobuf";

import type { SubscribeRequestSchema } from "./generated/topicwire/v1/consumer_pb.js";
import type { Journal } from "./takeover.js";

export type Request = MessageInitShape<typeof SubscribeRequestSchema>;
export type Command = NonNullable<Request["command"]>;
export type Write = (request: Request | Uint8Array) => void;

/**
 * All that writes to the present session's stream. It keeps the order of answers, which the server judges
 * by. The window bounds what waits in it.
 */
export class Writer {
  #acks: bigint[] = [];
  #write?: Write;

  constructor(private readonly journal?: Journal) {}

  /** It drops the acks that the last stream has not taken. Without a stream, all is dropped. */
  switchTo(write: Write | undefined): void {
    this.#acks = [];
    this.#write = write;
  }

  /** The acks of one turn of the event loop go together, unless another command parts them. */
  ack(id: bigint): void {
    this.journal?.ack(id);
    if (this.#acks.push(id) === 1) setImmediate(() => this.#flush());
  }

  /** It takes a command, or a whole request that is already encoded. */
  send(command: Command | Uint8Array): void {
    this.#flush();
    this.#write?.(command instanceof Uint8Array ? command : ({ command } as Request));
  }

  #flush(): void {
    if (this.#acks.length > 0) this.send({ case: "ack", value: { ids: this.#acks.splice(0) } });
  }
}
