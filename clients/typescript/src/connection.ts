import type { GenService, GenServiceMethods } from "@bufbuild/protobuf/codegenv2";
import {
  type ChannelCredentials,
  Client as GrpcClient,
  connectivityState,
  credentials,
  status,
} from "@grpc/grpc-js";

import { TopicwireError } from "./errors.js";
import { AccessService } from "./generated/topicwire/v1/access_pb.js";
import { type Connection, type Stub, createStub } from "./stubs.js";

export interface ConnectionOptions {
  /** A function is called for each connection, so it can renew a certificate. */
  tls?: ChannelCredentials | (() => ChannelCredentials);
  /** A function is called for each call, and each time a session opens. */
  token?: string | (() => string | Promise<string>);
  /** Lets the token go to another machine without TLS, as where a mesh provides that. */
  allowPlaintextToken?: boolean;
  /**
   * A call waits this long for a server, and so does a consumer that has never reached one. The
   * default is 30 s, but for a consumer from `start` it is to try for ever.
   */
  connectTimeoutMs?: number;
}

const PROBE_TIMEOUT_MS = 1000;
/** The server answers every call sooner. It ends one whose server vanished just as it began. */
const CALL_TIMEOUT_MS = 180_000;
const LOCAL = /^(unix(-abstract)?:.*|(dns:\/\/\/)?(localhost|127\.0\.0\.1|\[::1\])(:\d+)?)$/;
const CHANNEL_OPTIONS = {
  "grpc.keepalive_time_ms": 20_000,
  "grpc.keepalive_timeout_ms": 10_000,
  // The session's `window.maxMessageBytes` is the limit.
  "grpc.max_receive_message_length": -1,
  // The server has the limit, and an ack is checked against it before it is sent.
  "grpc.max_send_message_length": -1,
  // Node.js's default of 64 KiB would be all that crosses the network in a round trip.
  "grpc-node.flow_control_window": 16 << 20,
  // By default the delay between attempts grows to two minutes.
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
  "grpc.dns_min_time_between_resolutions_ms": 1000,
  // Otherwise channels would share one connection, and a session could not leave its instance.
  "grpc.use_local_subchannel_pool": 1,
};

/** Connects to the server, and makes the calls that are not sessions. */
export class Connector {
  #shared?: Connection;
  /** So many calls wait for it to connect. */
  #waiting = 0;

  constructor(
    readonly address: string,
    private readonly options: ConnectionOptions,
  ) {}

  get timeoutMs(): number {
    return this.options.connectTimeoutMs ?? 30_000;
  }

  get shared(): Connection {
    return (this.#shared ??= this.connect());
  }

  close(): void {
    this.#shared?.client.close();
    this.#shared = undefined;
  }

  /** Credentials that have worked before may have been renewed by the next attempt. */
  mayRetry(error: TopicwireError, hasOpened: boolean): boolean {
    const isRenewable = [this.options.token, this.options.tls].some(
      (it) => typeof it === "function",
    );
    return error.isRetriable || (hasOpened && isRenewable && error.code === status.UNAUTHENTICATED);
  }

  /** Waits for a server, and returns a stub for one call. */
  async whenConnected<Methods extends GenServiceMethods>(
    service: GenService<Methods>,
  ): Promise<Stub<Methods>> {
    const isReady = (): boolean =>
      this.shared.client.getChannel().getConnectivityState(false) === connectivityState.READY;
    // A channel keeps the certificate that it was made with, which may have expired.
    if (typeof this.options.tls === "function" && this.#waiting === 0 && !isReady()) this.close();
    const connection = this.shared;
    let waitForReady = isReady();
    if (!waitForReady) {
      this.#waiting++;
      const deadline = Date.now() + this.timeoutMs;
      waitForReady = !(await new Promise((resolve) =>
        connection.client.waitForReady(deadline, resolve),
      ));
      this.#waiting--;
    }
    // Without a connection the call fails at once, and its error says why there is none.
    return createStub(service, connection, { timeoutMs: CALL_TIMEOUT_MS, waitForReady });
  }

  /** Whether an instance answers on a new connection. */
  async probe(): Promise<boolean> {
    let connection;
    try {
      connection = this.connect();
      await createStub(AccessService, connection, { timeoutMs: PROBE_TIMEOUT_MS }).getCaller({});
      return true;
    } catch {
      return false;
    } finally {
      connection?.client.close();
    }
  }

  connect(): Connection {
    const { token, allowPlaintextToken } = this.options;
    const tls = this.#credentials();
    if (token && !(tls._isSecure() || allowPlaintextToken || LOCAL.test(this.address))) {
      const fault = "the token would travel without TLS; set tls, or else allowPlaintextToken";
      throw new TopicwireError(status.INVALID_ARGUMENT, "", `${this.address}: ${fault}`);
    }
    const ask = async (): Promise<string | undefined> => {
      try {
        return typeof token === "function" ? await token() : token;
      } catch (error) {
        throw failed("token", error);
      }
    };
    const client = new GrpcClient(this.address, tls, CHANNEL_OPTIONS);
    return { address: this.address, client, token: ask };
  }

  #credentials(): ChannelCredentials {
    const { tls = credentials.createInsecure() } = this.options;
    try {
      return typeof tls === "function" ? tls() : tls;
    } catch (error) {
      throw failed("tls", error);
    }
  }
}

function failed(option: string, error: unknown): TopicwireError {
  return new TopicwireError(
    status.UNAUTHENTICATED,
    "",
    `the ${option} function has failed: ${error}`,
  );
}
