import { type StatusObject, status } from "@grpc/grpc-js";

import type { TopicRecord } from "./records.js";

const RETRIABLE = [status.UNAVAILABLE, status.RESOURCE_EXHAUSTED, status.ABORTED];
/** What gRPC makes of a stream that the network or a proxy has broken. */
const BROKEN = [status.INTERNAL, status.UNKNOWN, status.CANCELLED];

/** A failed call. `reason` is the server's, such as ACCESS_DENIED, or empty if it gave none. */
export class TopicwireError extends Error {
  override name = "TopicwireError";

  constructor(
    readonly code: status,
    readonly reason: string,
    message: string,
  ) {
    super(`${reason || status[code]}: ${message}`);
  }

  get isRetriable(): boolean {
    return RETRIABLE.includes(this.code) || (!this.reason && BROKEN.includes(this.code));
  }
}

/**
 * Throw it to choose what becomes of a record that has failed. A batch handler names the bad one of
 * its records with `record`. The others then come again, and lose no attempt.
 */
export class Nack extends Error {
  override name = "Nack";

  constructor(
    reason: string,
    readonly choice: { delayMs?: number; deadLetter?: boolean; record?: TopicRecord } = {},
  ) {
    super(reason);
  }
}

export function convert(
  { code, details, metadata }: StatusObject,
  address: string,
): TopicwireError {
  const reason = metadata.get("topicwire-reason")[0]?.toString() ?? "";
  return new TopicwireError(code, reason, reason ? details : `${address}: ${details}`);
}
