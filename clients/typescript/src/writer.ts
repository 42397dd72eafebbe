import type { MessageInitShape } from "@bufbuild/protobuf";

import type { SubscribeRequestSchema } from "./generated/topicwire/v1/consumer_pb.js";

export type Request = MessageInitShape<typeof SubscribeRequestSchema>;
export type Command = NonNullable<Request["command"]>;

/**
 * All that writes to a session's stream. It keeps the order of answers, which the server judges
 * by. The window bounds what waits in it.
 */
export class Writer {
  #acks: bigint[] = [];
  #isEnded = false;

  constructor(private readonly write: (request: Request | Uint8Array) => void) {}

  /** The acks of one turn of the event loop go together, unless another command parts them. */
  ack(id: bigint): void {
    if (this.#acks.push(id) === 1) setImmediate(() => this.#flush());
  }

  /** It takes a command, or a whole request that is already encoded. */
  send(command: Command | Uint8Array): void {
    this.#flush();
    if (this.#isEnded) return;
    this.write(command instanceof Uint8Array ? command : ({ command } as Request));
  }

  end(): void {
    this.#isEnded = true;
  }

  #flush(): void {
    if (this.#acks.length > 0) this.send({ case: "ack", value: { ids: this.#acks.splice(0) } });
  }
}
