// JSON whose 64-bit integers keep every digit.

import * as lossless from "lossless-json";

/** Every integer with fewer digits is safe. */
const MANY_DIGITS = /\d{16}/;

export function parse(text: string): unknown {
  // The built-in parser is five times as fast.
  if (!MANY_DIGITS.test(text)) return JSON.parse(text);
  return lossless.parse(text, null, { parseNumber, onDuplicateKey: (it) => it.newValue });
}

/** Like `JSON.stringify`, but it also takes the bigints that `TopicRecord.json` can give. */
export function stringify(value: unknown): string {
  return lossless.stringify(value) ?? "null";
}

function parseNumber(digits: string): number | bigint {
  const number = Number(digits);
  return lossless.isInteger(digits) && !Number.isSafeInteger(number) ? BigInt(digits) : number;
}
