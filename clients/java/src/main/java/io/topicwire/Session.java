package io.topicwire;

import static io.topicwire.Pool.LOG;
import static java.lang.System.Logger.Level.ERROR;
import static java.lang.System.Logger.Level.INFO;
import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.Metadata;
import io.grpc.Status;
import io.topicwire.Subscription.Work;
import io.topicwire.v1.Close;
import io.topicwire.v1.ConsumerServiceGrpc;
import io.topicwire.v1.Open;
import io.topicwire.v1.Opened;
import io.topicwire.v1.PartitionOffset;
import io.topicwire.v1.SubscribeRequest;
import io.topicwire.v1.SubscribeResponse;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.ThreadPoolExecutor;

/** One Subscribe stream, from Open to its end. */
final class Session extends ClientCall.Listener<SubscribeResponse> {
  private static final long DEFAULT_ACK_TIMEOUT_MS = 300_000;
  private static final long LONGEST_WATCH_INTERVAL_MS = 500;
  static final Duration HANDLER_GRACE = Duration.ofSeconds(10);

  /** gRPC would wait for ever on a port that accepts connections and says nothing. */
  private static final long HEADERS_TIMEOUT_MS = 20_000;

  private final Work work;
  private final Open.Builder open;
  private final String address;
  private final ScheduledThreadPoolExecutor thread =
      new ScheduledThreadPoolExecutor(1, Client::daemon, new ThreadPoolExecutor.DiscardPolicy());
  private final ClientCall<SubscribeRequest, SubscribeResponse> call;
  private final Writer writer;
  private final Pool pool;
  private final Future<?> silence;

  /** With null for a clean end. */
  final CompletableFuture<TopicwireException> ended = new CompletableFuture<>();

  volatile boolean isOpen;

  /** Whether Close was sent before the stream ended. */
  boolean wasClosed;

  Session(Work work, Channel channel, String address) {
    this.work = work;
    this.address = address;
    open = work.open();
    call = channel.newCall(ConsumerServiceGrpc.getSubscribeMethod(), CallOptions.DEFAULT);
    writer = new Writer(call, thread);
    pool = new Pool(work, writer, thread);
    silence =
        thread.schedule(
            () -> writer.cancel("it does not answer"), HEADERS_TIMEOUT_MS, MILLISECONDS);
  }

  void start() {
    var timeout = open.getWindow().getAckTimeout();
    long millis = Duration.ofSeconds(timeout.getSeconds(), timeout.getNanos()).toMillis();
    repeat(pool::extend, (millis > 0 ? millis : DEFAULT_ACK_TIMEOUT_MS) / 3);
    repeat(
        pool::watch, Math.min(LONGEST_WATCH_INTERVAL_MS, work.maxProcessingTime().toMillis() / 4));
    call.start(this, new Metadata());
    call.request(Integer.MAX_VALUE);
    writer.send(SubscribeRequest.newBuilder().setOpen(open.build()).build());
  }

  private void repeat(Runnable action, long millis) {
    long interval = Math.max(millis, 1);
    thread.scheduleWithFixedDelay(action, interval, interval, MILLISECONDS);
  }

  /** Begins a graceful stop. */
  void close() {
    if (isOpen && !ended.isDone()) {
      wasClosed = true;
      writer.send(SubscribeRequest.newBuilder().setClose(Close.getDefaultInstance()).build());
    } else {
      ended.complete(null);
    }
  }

  /** Call it once the session has ended. */
  void cleanUp() throws InterruptedException {
    thread.shutdownNow();
    pool.stop(HANDLER_GRACE);
  }

  @Override
  public void onHeaders(Metadata headers) {
    silence.cancel(false);
  }

  @Override
  public void onClose(Status status, Metadata trailers) {
    ended.complete(status.isOk() ? null : TopicwireException.from(status, trailers, address));
  }

  @Override
  public void onMessage(SubscribeResponse response) {
    if (ended.isDone()) {
      return;
    }
    switch (response.getEventCase()) {
      case BATCH -> pool.add(response.getBatch());
      case OPENED -> onOpened(response.getOpened());
      case REVOKING -> pool.release(Set.copyOf(response.getRevoking().getPartitionsList()));
      case REVOKED -> pool.revoke(Set.copyOf(response.getRevoked().getPartitionsList()));
      case NOTICE -> {
        var problem = response.getNotice().getProblem();
        var level = problem.getReason().equals("CIRCUIT_CLOSED") ? INFO : WARNING;
        LOG.log(level, "{0}: {1}", problem.getReason(), problem.getMessage());
      }
      case REPLY -> {
        var problem = response.getReply().getProblem();
        if (response.getReply().hasProblem()) {
          LOG.log(
              ERROR, "a command was refused: {0}: {1}", problem.getReason(), problem.getMessage());
        }
      }
      case ASSIGNED, COMMITTED, TOPICS_MATCHED -> {
        if (open.hasBroadcast()) {
          trackOffsets(response);
        }
      }
      default -> {}
    }
  }

  private void onOpened(Opened opened) {
    if (opened.getFeaturesList().contains("order")) {
      isOpen = true;
      LOG.log(INFO, "opened the session {0}", opened.getSessionId());
    } else {
      String fault =
          "the server is older than this library, and cannot keep order; upgrade the server first";
      ended.complete(
          TopicwireException.from(
              Status.FAILED_PRECONDITION.withDescription(fault), null, address));
    }
  }

  private void trackOffsets(SubscribeResponse response) {
    var removed = Set.copyOf(response.getTopicsMatched().getRemovedList());
    var kept = open.getStartOffsetsList().stream().filter(it -> !removed.contains(it.getTopic()));
    Map<List<?>, PartitionOffset> offsets = new HashMap<>();
    kept.forEach(it -> offsets.put(key(it), it));
    response.getAssigned().getPartitionsList().forEach(it -> offsets.put(key(it), it));
    for (var committed : response.getCommitted().getOffsetsList()) {
      String topicId = offsets.getOrDefault(key(committed), committed).getTopicId();
      offsets.put(key(committed), committed.toBuilder().setTopicId(topicId).build());
    }
    if (response.hasAssigned()) {
      // A partition that is not listed was created meanwhile.
      open.clearLast().getStartBuilder().setEarliest(true);
    }
    open.clearStartOffsets().addAllStartOffsets(offsets.values());
  }

  private static List<?> key(PartitionOffset offset) {
    return List.of(offset.getTopic(), offset.getPartition());
  }
}
