package io.topicwire;

import static io.topicwire.Pool.LOG;
import static java.lang.System.Logger.Level.INFO;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.Metadata;
import io.grpc.Status;
import io.topicwire.Subscription.Work;
import io.topicwire.v1.Batch;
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
import java.util.concurrent.locks.LockSupport;

/** One Subscribe stream, from Open to its end. */
final class Session extends ClientCall.Listener<SubscribeResponse> {
  private static final long DEFAULT_ACK_TIMEOUT_MS = 300_000;
  private static final long PROBES_APART_MS = 200;
  static final Duration HANDLER_GRACE = Duration.ofSeconds(10);

  /** gRPC would wait for ever on a port that accepts connections and says nothing. */
  private static final long HEADERS_TIMEOUT_MS = 20_000;

  /** Why the library has cancelled a stream. */
  enum Departure {
    SILENT,
    MOVED
  }

  private final Open.Builder open;
  private final Member member;
  private final ConsumerStatus consumerStatus;
  private final Connector connector;
  private final ClientCall<SubscribeRequest, SubscribeResponse> call;
  private final Writer writer;
  private final Pool pool;
  private Future<?> silence;
  private Future<?> extending;
  private volatile boolean hasHeaders;

  /** With null for a clean end. */
  final CompletableFuture<TopicwireException> ended = new CompletableFuture<>();

  volatile boolean isOpen;

  /** Whether Close was sent before the stream ended. */
  volatile boolean wasClosed;

  volatile Departure departure;

  Session(Work work, Member member, ConsumerStatus status, Channel channel, Connector connector) {
    this.member = member;
    this.connector = connector;
    consumerStatus = status;
    open = work.open();
    call = channel.newCall(ConsumerServiceGrpc.getSubscribeMethod(), CallOptions.DEFAULT);
    writer = member.writer;
    pool = member.pool;
  }

  void start() {
    silence =
        member.thread.schedule(
            () -> writer.cancel("it does not answer"), HEADERS_TIMEOUT_MS, MILLISECONDS);
    call.start(this, new Metadata());
    call.request(Integer.MAX_VALUE);
    pool.beginStream(call, consumerStatus.partitions());
    member.lease.beginStream(() -> leave(Departure.SILENT));
    if (hasHeaders) {
      member.lease.onHeaders();
    }
    var timeout = open.getWindow().getAckTimeout();
    long millis = Duration.ofSeconds(timeout.getSeconds(), timeout.getNanos()).toMillis();
    extending = member.repeat(pool::extend, (millis > 0 ? millis : DEFAULT_ACK_TIMEOUT_MS) / 3);
  }

  /** Begins a graceful stop. */
  synchronized void close() {
    if (!isOpen) {
      ended.complete(null);
    } else if (departure == null && !ended.isDone()) {
      wasClosed = true;
      writer.send(SubscribeRequest.newBuilder().setClose(Close.getDefaultInstance()).build());
    }
  }

  /** Cancels the stream so that the next takes its place. */
  private synchronized void leave(Departure why) {
    if (departure == null && !ended.isDone()) {
      departure = why;
      writer.cancel(why == Departure.SILENT ? "it does not answer" : "it is stopping");
    }
  }

  private void move() {
    while (!ended.isDone() && !connector.probe()) {
      LockSupport.parkNanos(MILLISECONDS.toNanos(PROBES_APART_MS));
    }
    leave(Departure.MOVED);
  }

  /** Call it once the session has ended. */
  void cleanUp() {
    consumerStatus.endStream();
    silence.cancel(false);
    extending.cancel(false);
    pool.endStream();
    member.lease.endStream(departure == Departure.SILENT);
  }

  @Override
  public void onHeaders(Metadata headers) {
    silence.cancel(false);
    hasHeaders = true;
    member.lease.onHeaders();
  }

  @Override
  public synchronized void onClose(Status status, Metadata trailers) {
    ended.complete(
        status.isOk() ? null : TopicwireException.from(status, trailers, connector.address));
  }

  @Override
  public void onMessage(SubscribeResponse response) {
    if (ended.isDone()) {
      return;
    }
    switch (response.getEventCase()) {
      case BATCH -> onBatch(response.getBatch());
      case CHECKPOINT -> pool.checkpoint(response.getCheckpoint());
      case MOVE -> Client.daemon(this::move).start();
      case OPENED -> onOpened(response.getOpened());
      case REVOKING -> pool.release(Set.copyOf(response.getRevoking().getPartitionsList()));
      case DRAINED -> pool.revoke(Set.copyOf(response.getDrained().getPartitionsList()));
      case REVOKED -> pool.revoke(Set.copyOf(response.getRevoked().getPartitionsList()));
      case ASSIGNED, COMMITTED, TOPICS_MATCHED -> {
        if (!open.hasGroup() && !open.hasQueue()) {
          trackOffsets(response);
        }
      }
      default -> {}
    }
    member.lease.renew(response);
    if (isOpen) {
      consumerStatus.onEvent(response);
    }
  }

  private void onOpened(Opened opened) {
    if (opened.getFeaturesList().contains("readiness")) {
      isOpen = true;
      LOG.log(INFO, "opened the session {0}", opened.getSessionId());
    } else {
      String fault = "the server is older than this library; upgrade the server first";
      fail(Status.FAILED_PRECONDITION.withDescription(fault));
    }
  }

  private void onBatch(Batch batch) {
    Packed.unpack(batch)
        .ifPresentOrElse(
            records -> pool.add(batch, records),
            () -> fail(Status.DATA_LOSS.withDescription("a batch was damaged on its way here")));
  }

  private void fail(Status status) {
    ended.complete(TopicwireException.from(status, null, connector.address));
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
