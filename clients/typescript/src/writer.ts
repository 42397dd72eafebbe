import type { MessageInitShape } from "@bufbuild/protobuf";

import type { SubscribeRequestSchema } from "./generated/topicwire/v1/consumer_pb.js";

export type Request = MessageInitShape<typeof SubscribeRequestSchema>;

/** All that writes to a session's stream. The window bounds what waits in it. */
export class Writer {
  #acks: bigint[] = [];
  #isEnded = false;

  constructor(private readonly write: (request: Request) => void) {}

  /** The acks of one turn of the event loop go together. */
  ack(id: bigint): void {
    if (this.#acks.push(id) === 1) {
      setImmediate(() => this.send({ case: "ack", value: { ids: this.#acks.splice(0) } }));
    }
  }

  send(command: Request["command"]): void {
    if (!this.#isEnded) this.write({ command } as Request);
  }

  end(): void {
    this.#isEnded = true;
  }
}
