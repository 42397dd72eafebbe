package io.topicwire;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.MINUTES;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.CallCredentials;
import io.grpc.CallOptions;
import io.grpc.ChannelCredentials;
import io.grpc.CompositeChannelCredentials;
import io.grpc.ConnectivityState;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.TlsChannelCredentials;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.stub.ClientCalls;
import io.topicwire.v1.AccessServiceGrpc;
import io.topicwire.v1.GetCallerRequest;
import java.time.Duration;
import java.time.Instant;
import java.util.Objects;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executor;
import java.util.regex.Pattern;

/** Connects to the server, and makes the calls that are not sessions. */
final class Connector {
  private static final long PROBE_TIMEOUT_MS = 1000;
  private static final long RECONNECT_INTERVAL_MS = 500;

  /** The server answers every call sooner. It ends one whose server vanished just as it began. */
  private static final long CALL_TIMEOUT_MINUTES = 3;

  /** As much as a session's window, so that HTTP/2 does not hold up a distant worker. */
  private static final int FLOW_CONTROL_BYTES = 16 << 20;

  private static final Pattern LOCAL =
      Pattern.compile(
          "unix(-abstract)?:.*|(dns:///)?(localhost|127\\.0\\.0\\.1|\\[::1\\])(:\\d+)?");

  final String address;
  volatile ChannelCredentials transport = InsecureChannelCredentials.create();
  Callable<String> token;
  boolean allowsPlaintextToken;

  /** Null unless the user has set it. */
  Duration connectTimeout;

  private ManagedChannel shared;

  Connector(String address) {
    this.address = address;
  }

  Duration timeout() {
    return Objects.requireNonNullElse(connectTimeout, Duration.ofSeconds(30));
  }

  synchronized ManagedChannel shared() {
    if (shared == null) {
      shared = connect();
    }
    return shared;
  }

  synchronized void close() {
    if (shared != null) {
      shared.shutdown();
      shared = null;
    }
  }

  /** Credentials that have worked before may have been renewed by the next attempt. */
  boolean mayRetry(TopicwireException error, boolean hasOpened) {
    boolean isRenewable =
        token != null
            || transport instanceof TlsChannelCredentials tls && tls.getKeyManagers() != null;
    return error.isRetriable()
        || hasOpened && isRenewable && error.code() == Status.Code.UNAUTHENTICATED;
  }

  /** It waits for a server, and then sends the request once. */
  <Q, R> R call(MethodDescriptor<Q, R> method, Q request) {
    ManagedChannel channel = shared();
    // Without a connection the call fails at once, and its error says why there is none.
    var options =
        waitForServer(channel) ? CallOptions.DEFAULT.withWaitForReady() : CallOptions.DEFAULT;
    try {
      return ClientCalls.blockingUnaryCall(
          channel, method, options.withDeadlineAfter(CALL_TIMEOUT_MINUTES, MINUTES), request);
    } catch (StatusRuntimeException error) {
      throw TopicwireException.from(error.getStatus(), error.getTrailers(), address);
    }
  }

  private boolean waitForServer(ManagedChannel channel) {
    Instant giveUpAt = Instant.now().plus(timeout());
    ConnectivityState state;
    try {
      while ((state = channel.getState(true)) != ConnectivityState.READY
          && !channel.isShutdown()
          && Instant.now().isBefore(giveUpAt)) {
        var changed = new CountDownLatch(1);
        channel.notifyWhenStateChanged(state, changed::countDown);
        if (!changed.await(RECONNECT_INTERVAL_MS, MILLISECONDS)) {
          // The delay between gRPC's own attempts grows to two minutes, and cannot be set.
          channel.resetConnectBackoff();
        }
      }
    } catch (InterruptedException interrupt) {
      Thread.currentThread().interrupt();
      return false;
    }
    return state == ConnectivityState.READY;
  }

  ManagedChannel connect() {
    boolean isExposed =
        transport instanceof InsecureChannelCredentials && !LOCAL.matcher(address).matches();
    if (token != null && isExposed && !allowsPlaintextToken) {
      String fault = "the token would travel without TLS; call tls, or else allowPlaintextToken";
      throw new TopicwireException(Status.Code.INVALID_ARGUMENT, "", address + ": " + fault, null);
    }
    var credentials =
        token == null
            ? transport
            : CompositeChannelCredentials.create(transport, new Bearer(token));
    var builder = Grpc.newChannelBuilder(address, credentials);
    if (builder instanceof NettyChannelBuilder netty) {
      netty.flowControlWindow(FLOW_CONTROL_BYTES);
    }
    return builder
        .keepAliveTime(20, SECONDS)
        .keepAliveTimeout(10, SECONDS)
        // The session's window.max_message_bytes is the limit.
        .maxInboundMessageSize(Integer.MAX_VALUE)
        .build();
  }

  /** Whether an instance answers on a new connection. */
  boolean probe() {
    ManagedChannel channel = connect();
    try {
      AccessServiceGrpc.newBlockingStub(channel)
          .withDeadlineAfter(PROBE_TIMEOUT_MS, MILLISECONDS)
          .getCaller(GetCallerRequest.getDefaultInstance());
      return true;
    } catch (StatusRuntimeException failure) {
      return false;
    } finally {
      channel.shutdownNow();
    }
  }

  private static final class Bearer extends CallCredentials {
    private static final Metadata.Key<String> KEY =
        Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER);
    private final Callable<String> token;

    Bearer(Callable<String> token) {
      this.token = token;
    }

    @Override
    public void applyRequestMetadata(RequestInfo info, Executor executor, MetadataApplier applier) {
      executor.execute(
          () -> {
            try {
              var headers = new Metadata();
              headers.put(KEY, "Bearer " + token.call().strip());
              applier.apply(headers);
            } catch (Exception error) {
              applier.fail(
                  Status.UNAUTHENTICATED
                      .withDescription("the token function has failed")
                      .withCause(error));
            }
          });
    }
  }
}
