import {
  type DescMessage,
  type DescService,
  type MessageInitShape,
  type MessageShape,
  create,
  fromBinary,
  toBinary,
} from "@bufbuild/protobuf";
import type { GenService, GenServiceMethods } from "@bufbuild/protobuf/codegenv2";
import {
  type Client,
  type ClientDuplexStream,
  type ClientReadableStream,
  Metadata,
} from "@grpc/grpc-js";

import { convert } from "./errors.js";

type Method<Kind, In extends DescMessage, Out extends DescMessage> = Kind extends "unary"
  ? (request: MessageInitShape<In>) => Promise<MessageShape<Out>>
  : Kind extends "server_streaming"
    ? (request: MessageInitShape<In>) => Promise<ClientReadableStream<MessageShape<Out>>>
    : () => Promise<ClientDuplexStream<MessageInitShape<In>, MessageShape<Out>>>;

/** A generated service's methods. Those that stream resolve to grpc-js's own streams. */
export type Stub<Methods extends GenServiceMethods> = {
  [Name in keyof Methods]: Method<
    Methods[Name]["methodKind"],
    Methods[Name]["input"],
    Methods[Name]["output"]
  >;
};

export interface Connection {
  address: string;
  client: Client;
  token(): Promise<string | undefined>;
}

/** `timeoutMs` limits each unary call. With `waitForReady`, a call outlasts a failure to connect. */
export function createStub<Methods extends GenServiceMethods>(
  service: GenService<Methods>,
  { address, client, token }: Connection,
  { timeoutMs = Infinity, waitForReady = false } = {},
): Stub<Methods> {
  const methods = (service as DescService).methods.map((method) => {
    const path = `/${service.typeName}/${method.name}`;
    // A session encodes some of its requests itself.
    const write = (request: Record<string, unknown> | Uint8Array): Buffer =>
      Buffer.from(
        request instanceof Uint8Array
          ? request
          : toBinary(method.input, create(method.input, request)),
      );
    const read = (bytes: Buffer): object => fromBinary(method.output, bytes);
    const call = async (request: Record<string, unknown>): Promise<unknown> => {
      const [metadata, bearer] = [new Metadata({ waitForReady }), await token()];
      if (bearer) metadata.set("authorization", `Bearer ${bearer.trim()}`);
      switch (method.methodKind) {
        case "unary":
          return new Promise((resolve, reject) => {
            const options = { deadline: Date.now() + timeoutMs };
            client.makeUnaryRequest(
              path,
              write,
              read,
              request,
              metadata,
              options,
              (error, response) => (error ? reject(convert(error, address)) : resolve(response)),
            );
          });
        case "server_streaming":
          return client.makeServerStreamRequest(path, write, read, request, metadata);
        default:
          return client.makeBidiStreamRequest(path, write, read, metadata);
      }
    };
    return [method.localName, call];
  });
  return Object.fromEntries(methods) as Stub<Methods>;
}
