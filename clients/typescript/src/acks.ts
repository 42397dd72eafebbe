// Encodes Acks field by field, since protobuf-es takes longer over one than a quick handler does.

import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";

import {
  SubscribeRequestSchema,
  AcksSchema,
  AckSchema,
} from "./generated/topicwire/v1/consumer_pb.js";

export type EncodedAck = Uint8Array;

export function encodeIds(ids: number[]): EncodedAck {
  const writer = new BinaryWriter()
    .tag(AckSchema.field.ids.number, WireType.LengthDelimited)
    .fork();
  for (const id of ids) {
    if (id < 2 ** 32) writer.uint32(id);
    else writer.uint64(id);
  }
  return writer.join().finish();
}

/** Returns a whole SubscribeRequest. */
export function encodeAcks(acks: EncodedAck[]): Uint8Array {
  const writer = new BinaryWriter();
  writer.tag(SubscribeRequestSchema.field.acks.number, WireType.LengthDelimited).fork();
  for (const ack of acks)
    writer.tag(AcksSchema.field.acks.number, WireType.LengthDelimited).bytes(ack);
  return writer.join().finish();
}
