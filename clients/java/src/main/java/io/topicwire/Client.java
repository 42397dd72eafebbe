package io.topicwire;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.CallCredentials;
import io.grpc.Channel;
import io.grpc.ChannelCredentials;
import io.grpc.CompositeChannelCredentials;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.topicwire.Subscription.Work;
import io.topicwire.v1.AccessServiceGrpc;
import io.topicwire.v1.GetCallerRequest;
import io.topicwire.v1.ProduceResponse;
import io.topicwire.v1.ProducerServiceGrpc;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.concurrent.ThreadLocalRandom;
import java.util.regex.Pattern;

/** Reaches one topicwire server, or a load balancer in front of several. */
public final class Client implements AutoCloseable {
  private static final long FIRST_DELAY_MS = 100;
  private static final long LONGEST_DELAY_MS = 5000;
  private static final long PROBE_TIMEOUT_MS = 1000;
  private static final long LAST_WORDS_MS = 1000;

  /** As much as a session's window, so that HTTP/2 does not hold up a distant worker. */
  private static final int FLOW_CONTROL_BYTES = 16 << 20;

  private static final Pattern LOCAL =
      Pattern.compile(
          "unix(-abstract)?:.*|(dns:///)?(localhost|127\\.0\\.0\\.1|\\[::1\\])(:\\d+)?");

  private final String address;
  private ChannelCredentials transport = InsecureChannelCredentials.create();
  private Callable<String> token;
  private boolean allowsPlaintextToken;
  private Duration connectTimeout = Duration.ofSeconds(30);
  private ManagedChannel shared;
  private final Set<Consumer> consumers = ConcurrentHashMap.newKeySet();

  public Client(String address) {
    this.address = address;
  }

  /** Such as {@code TlsChannelCredentials.create()}. */
  public Client tls(ChannelCredentials credentials) {
    transport = credentials;
    return this;
  }

  /** It is called for each call, and each time a session opens. */
  public Client token(Callable<String> source) {
    token = source;
    return this;
  }

  /** Lets the token go to another machine without TLS, as where a mesh provides that. */
  public Client allowPlaintextToken() {
    allowsPlaintextToken = true;
    return this;
  }

  /** A consumer that has never reached the server gives up after this. The default is 30 s. */
  public Client connectTimeout(Duration timeout) {
    connectTimeout = timeout;
    return this;
  }

  /**
   * Calls the handler for each record. It stops gracefully when the client is closed, the thread is
   * interrupted, or the JVM shuts down.
   *
   * @throws TopicwireException where no retry can help, or if the last commit of a graceful stop
   *     may not have been stored
   */
  public void consume(Subscription subscription, Handler<TopicRecord> handler) {
    transform(subscription, withoutOutputs(handler));
  }

  /** Like {@link #consume}, and writes the outputs together with the ack. */
  public void transform(Subscription subscription, Transformer<TopicRecord> transformer) {
    new Consumer(subscription.work(one -> transformer.transform(one.get(0)), false)).run();
  }

  /**
   * Like {@link #consume}, with several records at a time. They succeed or fail together, and after
   * a failure they come again in smaller batches, unless {@link Nack#forRecord} names the one at
   * fault.
   */
  public void consumeBatches(Subscription subscription, Handler<List<TopicRecord>> handler) {
    transformBatches(subscription, withoutOutputs(handler));
  }

  public void transformBatches(
      Subscription subscription, Transformer<List<TopicRecord>> transformer) {
    new Consumer(subscription.work(transformer, true)).run();
  }

  /** Returns when all are stored. After an exception, some of them may be. */
  public List<ProduceResponse.Result> produce(Output... outputs) {
    var stub = ProducerServiceGrpc.newBlockingStub(channel());
    List<ProduceResponse.Result> results = new ArrayList<>();
    try {
      for (var request : Output.requests(List.of(outputs))) {
        for (var result : stub.produce(request).getResultsList()) {
          var problem = result.getProblem();
          if (result.hasProblem()) {
            throw new TopicwireException(
                Status.Code.UNKNOWN, problem.getReason(), problem.getMessage(), null);
          }
          results.add(result);
        }
      }
    } catch (StatusRuntimeException error) {
      throw TopicwireException.from(error.getStatus(), error.getTrailers(), address);
    }
    return results;
  }

  /** For the stubs in {@code io.topicwire.v1}. Its calls carry the token. */
  public synchronized Channel channel() {
    if (shared == null) {
      shared = connect();
    }
    return shared;
  }

  /** Returns once every consumer has stopped. Do not call it from a handler. */
  @Override
  public void close() {
    consumers.forEach(consumer -> consumer.stop.complete(null));
    consumers.forEach(consumer -> consumer.stopped.join());
    synchronized (this) {
      if (shared != null) {
        shared.shutdown();
      }
    }
  }

  static Thread daemon(Runnable task) {
    var thread = new Thread(task, "topicwire");
    thread.setDaemon(true);
    return thread;
  }

  private static <T> Transformer<T> withoutOutputs(Handler<T> handler) {
    return input -> {
      handler.handle(input);
      return List.of();
    };
  }

  private ManagedChannel connect() {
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

  private boolean probe() {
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

  /** Opens one session after another, until it is stopped. */
  private final class Consumer {
    final CompletableFuture<Void> stop = new CompletableFuture<>();
    final CompletableFuture<Void> stopped = new CompletableFuture<>();
    private final Work work;
    private Member member;
    private boolean wasInterrupted;
    private volatile String stopFailure;

    Consumer(Work work) {
      this.work = work;
    }

    void run() {
      Thread caller = Thread.currentThread();
      var hook = new Thread(() -> onShutdown(caller));
      Runtime.getRuntime().addShutdownHook(hook);
      consumers.add(this);
      member = new Member(work);
      try {
        keepOpen();
      } finally {
        stopMember();
        consumers.remove(this);
        stopped.complete(null);
        try {
          Runtime.getRuntime().removeShutdownHook(hook);
        } catch (IllegalStateException shuttingDown) {
          // The hook is running, and now returns.
        }
        if (wasInterrupted) {
          Thread.currentThread().interrupt();
        }
      }
    }

    private void onShutdown(Thread caller) {
      stop.complete(null);
      stopped.join();
      if (stopFailure == null) {
        return;
      }
      // The default logging has a shutdown hook too, which has closed its handlers by now.
      System.err.println("ERROR io.topicwire: " + stopFailure);
      try {
        // The JVM halts when this hook returns, and the caller has yet to see the exception.
        caller.join(LAST_WORDS_MS);
      } catch (InterruptedException interrupt) {
        Thread.currentThread().interrupt();
      }
    }

    private void keepOpen() {
      Instant giveUpAt = Instant.now().plus(connectTimeout);
      boolean hasOpened = false;
      long delay = FIRST_DELAY_MS;
      // What broke a stream after Close, until a later session has committed in its place.
      TopicwireException unfinished = null;
      while (!(stop.isDone() && member.lease.settled().isDone())) {
        Instant freshAt = Instant.now().plusMillis(LONGEST_DELAY_MS);
        // A channel of its own has no backoff left from earlier attempts.
        ManagedChannel channel = connect();
        var session = new Session(work, member, channel, address, Client.this::probe);
        TopicwireException error = run(session, channel);
        // The server gives that reason only once the last commit is stored.
        if (error == null || session.wasClosed && error.reason().equals("SHUTTING_DOWN")) {
          unfinished = session.isOpen ? null : unfinished;
          break;
        }
        boolean canTakeOver = member.lease.wasGranted() && error.reason().isEmpty();
        if (session.wasClosed) {
          unfinished = error;
          if (!canTakeOver) {
            break;
          }
        }
        hasOpened |= session.isOpen;
        boolean needsToken =
            hasOpened && token != null && error.code() == Status.Code.UNAUTHENTICATED;
        boolean isUnreachable =
            !hasOpened && error.reason().isEmpty() && Instant.now().isAfter(giveUpAt);
        if (isUnreachable || !(error.isRetriable() || needsToken)) {
          throw error;
        }
        if (session.departure == Session.Departure.MOVED && error.reason().isEmpty()) {
          Pool.LOG.log(System.Logger.Level.INFO, "moving to another instance");
          delay = FIRST_DELAY_MS;
          continue;
        }
        boolean awaitsSession = !member.lease.settled().isDone();
        if (session.isOpen || !error.reason().isEmpty() || !awaitsSession) {
          String what = session.isOpen ? "the session has ended" : "no session has opened";
          Pool.LOG.log(System.Logger.Level.WARNING, "{0}: {1}", what, error.getMessage());
        }
        if (session.isOpen && !canTakeOver) {
          stopMember();
          member = new Member(work);
        }
        boolean isFresh =
            session.isOpen && Instant.now().isAfter(freshAt) || !member.lease.settled().isDone();
        delay = isFresh ? FIRST_DELAY_MS : Math.min(2 * delay, LONGEST_DELAY_MS);
        long millis = ThreadLocalRandom.current().nextLong(delay / 2, delay);
        awaitOrStop(new CompletableFuture<>().completeOnTimeout(null, millis, MILLISECONDS));
      }
      if (unfinished != null) {
        stopFailure = "the last commit may not have been stored: " + unfinished.getMessage();
        Pool.LOG.log(System.Logger.Level.ERROR, stopFailure);
        throw unfinished;
      }
    }

    private TopicwireException run(Session session, ManagedChannel channel) {
      session.start();
      awaitOrStop(session.ended);
      session.close();
      TopicwireException error = session.ended.join();
      session.cleanUp();
      channel.shutdownNow();
      return error;
    }

    private void stopMember() {
      try {
        member.stop();
      } catch (InterruptedException interrupt) {
        onInterrupt();
      }
    }

    private void awaitOrStop(CompletableFuture<?> event) {
      try {
        CompletableFuture.anyOf(event, stop).get();
      } catch (InterruptedException | ExecutionException interrupt) {
        onInterrupt();
      }
      // A stop waits while the place is kept, since only the next session can commit.
      CompletableFuture.anyOf(event, member.lease.settled()).join();
    }

    private void onInterrupt() {
      wasInterrupted = true;
      stop.complete(null);
    }
  }
}
