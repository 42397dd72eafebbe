import { inspect } from "node:util";

import { durationFromMs } from "@bufbuild/protobuf/wkt";

import { Nack } from "./errors.js";
import type { Open } from "./generated/topicwire/v1/consumer_pb.js";
import { type Delivery, ids } from "./lanes.js";
import { LogLimit, type Logger } from "./log.js";
import type { Command } from "./writer.js";

const MAX_REASON_BYTES = 2048;
const MAX_LOGGED_BYTES = 16_384;
const MAX_DELAY_MS = 24 * 3600 * 1000;

/**
 * Turns what a handler has thrown, which may be any value, into a Nack and a line of the log. A
 * consumer has one, so that a new session brings no new burst of lines.
 */
export class Failures {
  readonly #hasDeadLetters: boolean;
  #failureLines = new LogLimit();
  #deadLetterLines = new LogLimit();

  constructor(
    open: Open,
    private readonly isBatched: boolean,
    private readonly logger: Logger,
  ) {
    this.#hasDeadLetters = Boolean(open.retry?.deadLetterTopic) || open.membership.case === "queue";
  }

  report(deliveries: Delivery[], error: unknown): Command {
    const { delayMs, deadLetter, record } = attempt(() => choiceOf(error)) ?? {};
    const text = attempt(() => describe(error)) ?? "an error whose text cannot be made";
    const reason = cut(text, MAX_REASON_BYTES);
    const culprit = this.isBatched ? deliveries.find((it) => it.record === record) : undefined;
    const others = !culprit && deliveries.length > 1 ? ` and ${deliveries.length - 1} more` : "";
    const subject = `${(culprit ?? deliveries[0]).record}${others}`;
    this.#failureLines.admit((ending) => {
      const shown = text.length > MAX_REASON_BYTES ? reason : (loggable(error) ?? reason);
      const line = `topicwire: the handler failed on ${subject}${ending}:`;
      attempt(() => this.logger.warn(line, shown));
    });
    if (deadLetter && !this.#hasDeadLetters) {
      const line = `topicwire: there is no dead-letter topic for ${subject}, so the record is retried`;
      this.#deadLetterLines.admit((ending) => this.logger.error(line + ending));
    }
    const value = {
      ids: ids(deliveries),
      reason,
      delay: delayMs === undefined ? undefined : durationFromMs(delayMs),
      deadLetter: deadLetter && this.#hasDeadLetters,
      asBatch: this.isBatched,
      culpritId: culprit && BigInt(culprit.id),
    };
    return { case: "nack", value };
  }
}

function attempt<Result>(action: () => Result): Result | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}

/** A failed connection has its news in its cause, or in the errors of an AggregateError. */
function describe(error: unknown): string {
  if (!(error instanceof Error)) return typeof error === "string" ? error : inspect(error);
  const inner: unknown = error instanceof AggregateError ? error.errors[0] : error.cause;
  return inner === undefined ? String(error) : `${error}: ${describe(inner)}`;
}

/** A delay that is no number, such as NaN, is left to the retry policy. */
function choiceOf(error: unknown): Nack["choice"] {
  if (!(error instanceof Nack)) return {};
  const { delayMs = NaN, deadLetter, record } = error.choice;
  const clamped = Math.round(Math.min(Math.max(Number(delayMs), 0), MAX_DELAY_MS));
  return { delayMs: Number.isNaN(clamped) ? undefined : clamped, deadLetter: !!deadLetter, record };
}

/** The logger gets the error itself, with its stack and its causes, unless that is too large. */
function loggable(error: unknown): unknown {
  const text = attempt(() => inspect(error));
  if (text === undefined) return undefined;
  return text.length > MAX_LOGGED_BYTES ? cut(text, MAX_LOGGED_BYTES) : error;
}

/** It cuts between characters, and replaces lone surrogates. */
function cut(text: string, maxBytes: number): string {
  const buffer = Buffer.alloc(maxBytes);
  return buffer.toString("utf8", 0, buffer.write(text.slice(0, maxBytes)));
}
