package io.topicwire;

import static io.topicwire.Pool.LOG;
import static java.lang.System.Logger.Level.ERROR;
import static java.lang.System.Logger.Level.INFO;
import static java.lang.System.Logger.Level.WARNING;

import io.grpc.Status;
import io.topicwire.v1.Assigned;
import io.topicwire.v1.CatchUp;
import io.topicwire.v1.Confirm;
import io.topicwire.v1.Pause;
import io.topicwire.v1.Readiness;
import io.topicwire.v1.Reply;
import io.topicwire.v1.Resume;
import io.topicwire.v1.SubscribeRequest;
import io.topicwire.v1.SubscribeResponse;
import io.topicwire.v1.TopicPartition;
import io.topicwire.v1.TopicsMatched;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.TreeSet;
import java.util.concurrent.CompletableFuture;

/**
 * What a consumer knows of itself through all of its sessions, and what its user has asked of it.
 */
final class ConsumerStatus {
  private static final String CATCH_UP_ID = "catch_up";

  final CompletableFuture<Void> stop = new CompletableFuture<>();
  final Callbacks callbacks;
  private final Set<Partition> partitions = new TreeSet<>();

  /** The topics of the present session, whose events say only what has changed. */
  private final Set<String> matched = new TreeSet<>();

  /** Null until a session has said which match. */
  private volatile List<String> topics;

  private volatile Member member;
  private volatile boolean isReady;
  private volatile boolean isPaused;
  private volatile Throwable lastError;
  private boolean isOpen;

  /** It is set while a CatchUp waits, and completes with null if its stream ends first. */
  private CompletableFuture<Reply> awaited;

  ConsumerStatus(Callbacks.Given given) {
    callbacks = new Callbacks(given, this);
  }

  void attach(Member next) {
    member = next;
  }

  boolean isReady() {
    return isReady && !member.lease.hasLapsed() && !stop.isDone();
  }

  boolean isPaused() {
    return isPaused;
  }

  List<String> topics() {
    return Objects.requireNonNullElse(topics, List.of());
  }

  synchronized List<Partition> partitions() {
    return List.copyOf(partitions);
  }

  Throwable lastError() {
    return lastError;
  }

  void note(Throwable error) {
    lastError = error;
  }

  synchronized void setPaused(boolean value) {
    boolean hasChanged = isPaused != value;
    isPaused = value;
    if (hasChanged && member != null) {
      sendPause();
      member.pool.dispatch();
    }
  }

  synchronized void confirm(Confirm confirm) {
    send(SubscribeRequest.newBuilder().setConfirm(confirm));
  }

  /** One that waits already may have ends from before the caller's request. */
  synchronized CompletableFuture<Reply> earlierCatchUp() {
    return Objects.requireNonNullElse(awaited, CompletableFuture.completedFuture(null));
  }

  /** Callers share one command. */
  synchronized CompletableFuture<Reply> catchUp() {
    if (awaited == null && isOpen) {
      awaited = new CompletableFuture<>();
      send(
          SubscribeRequest.newBuilder()
              .setCommandId(CATCH_UP_ID)
              .setCatchUp(CatchUp.newBuilder().setUntilSettled(true)));
    }
    return earlierCatchUp();
  }

  synchronized void onEvent(SubscribeResponse event) {
    switch (event.getEventCase()) {
      case OPENED -> {
        isOpen = true;
        matched.clear();
        if (isPaused) {
          sendPause();
        }
      }
      case READINESS -> onReadiness(event.getReadiness());
      case TOPICS_MATCHED -> onTopics(event.getTopicsMatched());
      case ASSIGNED -> onAssigned(event.getAssigned());
      case DRAINED ->
          revoke(
              convert(event.getDrained().getPartitionsList()), event.getDrained().getConfirmId());
      case REVOKED -> revoke(convert(event.getRevoked().getPartitionsList()), 0);
      case NOTICE -> {
        var notice = Notice.of(event.getNotice());
        var level = notice.reason().equals("CIRCUIT_CLOSED") ? INFO : WARNING;
        LOG.log(level, "{0}: {1}", notice.reason(), notice.message());
        callbacks.onNotice(notice);
      }
      case REPLY -> onReply(event.getReply());
      default -> {}
    }
  }

  synchronized void endStream() {
    isOpen = false;
    isReady = false;
    answer(null);
    callbacks.endDrains();
  }

  synchronized void losePartitions() {
    if (!partitions.isEmpty()) {
      revoke(partitions(), 0);
    }
  }

  private void onReadiness(Readiness readiness) {
    if (readiness.hasProblem()) {
      lastError = TopicwireException.from(Status.Code.UNAVAILABLE, readiness.getProblem());
    } else if (readiness.getReady()) {
      lastError = null;
    }
    isReady = readiness.getReady();
  }

  private void onTopics(TopicsMatched change) {
    change.getRemovedList().forEach(matched::remove);
    matched.addAll(change.getAddedList());
    var present = List.copyOf(matched);
    if (!present.equals(topics)) {
      topics = present;
      callbacks.onTopics(present);
    }
  }

  private void onAssigned(Assigned event) {
    List<Assignment> assigned = new ArrayList<>();
    for (var it : event.getPartitionsList()) {
      // A retry topic is not among the matched ones, and is the server's affair.
      if (matched.contains(it.getTopic())) {
        var partition = new Partition(it.getTopic(), it.getPartition());
        partitions.add(partition);
        assigned.add(new Assignment(partition, it.getOffset(), it.getTopicId()));
      }
    }
    callbacks.onAssigned(assigned, event.getConfirmId());
  }

  private void onReply(Reply reply) {
    var problem = reply.getProblem();
    if (reply.getCommandId().equals(CATCH_UP_ID)) {
      answer(reply);
    } else if (reply.hasProblem()) {
      LOG.log(ERROR, "a command was refused: {0}: {1}", problem.getReason(), problem.getMessage());
    }
  }

  private void revoke(List<Partition> revoked, long confirmId) {
    revoked.forEach(partitions::remove);
    callbacks.onRevoked(revoked, confirmId, member.pool);
  }

  private void answer(Reply reply) {
    if (awaited != null) {
      awaited.complete(reply);
      awaited = null;
    }
  }

  private void sendPause() {
    var request = SubscribeRequest.newBuilder();
    send(
        isPaused
            ? request.setPause(Pause.newBuilder().setAll(true))
            : request.setResume(Resume.newBuilder().setAll(true)));
  }

  private void send(SubscribeRequest.Builder request) {
    if (isOpen) {
      member.writer.send(request.build());
    }
  }

  private static List<Partition> convert(List<TopicPartition> listed) {
    return listed.stream().map(it -> new Partition(it.getTopic(), it.getPartition())).toList();
  }
}
