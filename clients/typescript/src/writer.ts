import type { MessageInitShape } from "@bufbuild/protobuf";

import { type EncodedAck, encodeAcks, encodeIds } from "./acks.js";
import type { SubscribeRequestSchema } from "./generated/topicwire/v1/consumer_pb.js";
import type { Journal } from "./takeover.js";

export type Request = MessageInitShape<typeof SubscribeRequestSchema>;
export type Command = NonNullable<Request["command"]>;
export type Write = (request: Request | Uint8Array) => void;

/** So many bytes of Acks share a message. They cannot reach a limit that one alone would not. */
const SHARED_BYTES = 128 << 10;

/**
 * All that writes to the present session's stream. It keeps the order of answers, which the server judges
 * by. The acks of one turn of the event loop go together, unless another command parts them.
 */
export class Writer {
  /** These wait, and then the ids. The window bounds both. */
  #acks: EncodedAck[] = [];
  #ids: number[] = [];
  #ackBytes = 0;
  #isDue = false;
  #write?: Write;

  constructor(private readonly journal?: Journal) {}

  /** It drops the acks that the last stream has not taken. Without a stream, all is dropped. */
  switchTo(write: Write | undefined): void {
    [this.#acks, this.#ids, this.#ackBytes] = [[], [], 0];
    this.#write = write;
  }

  ack(id: number): void {
    this.journal?.ack(id);
    this.#ids.push(id);
    this.#flushSoon();
  }

  ackWithOutputs(ack: EncodedAck): void {
    this.#sealIds();
    this.#add(ack);
    this.#flushSoon();
  }

  send(command: Command, commandId?: string): void {
    this.#flush();
    this.#write?.({ command, commandId } as Request);
  }

  #flushSoon(): void {
    if (this.#isDue) return;
    this.#isDue = true;
    setImmediate(() => {
      this.#isDue = false;
      this.#flush();
    });
  }

  #flush(): void {
    this.#sealIds();
    this.#writeAcks();
  }

  #sealIds(): void {
    if (this.#ids.length > 0) this.#add(encodeIds(this.#ids.splice(0)));
  }

  #add(ack: EncodedAck): void {
    if (this.#ackBytes + ack.length > SHARED_BYTES) this.#writeAcks();
    this.#acks.push(ack);
    this.#ackBytes += ack.length;
  }

  #writeAcks(): void {
    const acks = this.#acks.splice(0);
    this.#ackBytes = 0;
    if (acks.length > 0) this.#write?.(encodeAcks(acks));
  }
}
