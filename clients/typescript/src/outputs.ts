import { create, toBinary } from "@bufbuild/protobuf";

import { AckSchema } from "./generated/topicwire/v1/consumer_pb.js";
import { type Output, produceRequests } from "./records.js";

export type Outputs = Output | readonly (Output | void)[] | void;

/** The server ends a session that sends a larger command. */
const MAX_COMMAND_BYTES = 32 << 20;
const ACK_FRAMING = 10;

/**
 * Turns what a handler has returned into an Ack, if it has outputs. It is encoded here, since an
 * error inside the stream would end the session. An error that is thrown is a failure of the call.
 * One that is returned is a mistake in the program, which no retry can mend.
 */
export function encodeAck(ids: bigint[], result: unknown): Uint8Array | TypeError | undefined {
  const items: unknown[] = Array.isArray(result) ? Array.from(result) : [result];
  const isNull = (item: unknown): boolean => item === undefined || item === null;
  const wrong = items.find((it) => !isNull(it) && !(typeof it === "object" && "topic" in it!));
  if (wrong !== undefined) {
    const kind = typeof wrong === "object" ? "an object without a topic" : `a ${typeof wrong}`;
    const what = Array.isArray(result) ? `an array with ${kind}` : kind;
    return new TypeError(`a handler returns nothing or outputs, not ${what}`);
  }
  // `Promise.all` gives undefined for each call that has no output.
  const outputs = items.filter((it) => !isNull(it)) as Output[];
  if (outputs.length === 0) return undefined;
  const bytes = toBinary(AckSchema, create(AckSchema, { ids, produce: produceRequests(outputs) }));
  if (bytes.length + ACK_FRAMING > MAX_COMMAND_BYTES) {
    throw new Error(
      `the outputs take ${bytes.length} bytes, and the limit is ${MAX_COMMAND_BYTES}`,
    );
  }
  return bytes;
}
