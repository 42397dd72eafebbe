package io.topicwire;

import static java.lang.System.Logger.Level.ERROR;
import static java.util.concurrent.TimeUnit.SECONDS;
import static java.util.stream.Collectors.toSet;

import io.topicwire.v1.Confirm;
import java.util.Collection;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeoutException;

/** Runs a consumer's callbacks one after another, in the order of their events. */
final class Callbacks {
  /** Notices are left out while this many calls wait. The log has them all. */
  private static final int MAX_WAITING = 1000;

  /** Each may be null. */
  record Given(
      OnAssigned onAssigned,
      OnRevoked onRevoked,
      Handler<List<String>> onTopics,
      Handler<Notice> onNotice) {}

  private final Given given;
  private final ConsumerStatus status;
  private final ThreadPoolExecutor thread =
      new ThreadPoolExecutor(
          0,
          1,
          1,
          SECONDS,
          new LinkedBlockingQueue<>(),
          Client::daemon,
          new ThreadPoolExecutor.DiscardPolicy());

  /**
   * {@code onAssigned} has succeeded for these, and {@code onRevoked} has not been called since.
   */
  private final Set<Partition> held = new HashSet<>();

  /** The server keeps each of these back for the Confirm with this id. */
  private final Map<Partition, Long> draining = new ConcurrentHashMap<>();

  /** It is set if the last call of {@code onRevoked} has failed, or has yet to return. */
  private volatile Throwable unsaved;

  Callbacks(Given given, ConsumerStatus status) {
    this.given = given;
    this.status = status;
  }

  void onAssigned(List<Assignment> assigned, long confirmId) {
    if (confirmId != 0) {
      thread.execute(() -> assign(assigned, confirmId));
    }
  }

  /** Without a {@code confirmId} the partitions have already moved. */
  void onRevoked(Collection<Partition> partitions, long confirmId, Pool pool) {
    partitions.forEach(it -> draining.compute(it, (key, old) -> confirmId == 0 ? null : confirmId));
    thread.execute(() -> revoke(partitions, confirmId, pool));
  }

  void onTopics(List<String> topics) {
    tell("onTopics", given.onTopics, topics);
  }

  void onNotice(Notice notice) {
    if (thread.getQueue().size() < MAX_WAITING) {
      tell("onNotice", given.onNotice, notice);
    }
  }

  void endDrains() {
    draining.clear();
  }

  /** Waits for the last calls. Returns an error unless the last {@code onRevoked} has succeeded. */
  Throwable finish() throws InterruptedException {
    thread.shutdown();
    thread.awaitTermination(Session.HANDLER_GRACE.toSeconds(), SECONDS);
    Throwable failure = unsaved;
    thread.shutdownNow();
    return failure;
  }

  private <T> void tell(String name, Handler<T> callback, T value) {
    if (callback != null) {
      thread.execute(() -> call(name, () -> callback.handle(value)));
    }
  }

  private void assign(List<Assignment> assigned, long confirmId) {
    var fresh = assigned.stream().filter(it -> !held.contains(it.partition())).toList();
    var confirm = Confirm.newBuilder().setConfirmId(confirmId);
    if (given.onAssigned != null && !fresh.isEmpty()) {
      confirm.setFailed(
          null != call("onAssigned", () -> addOffsets(confirm, given.onAssigned.assigned(fresh))));
    }
    if (!confirm.getFailed()) {
      fresh.forEach(it -> held.add(it.partition()));
    }
    status.confirm(confirm.build());
  }

  private static void addOffsets(Confirm.Builder confirm, Map<Partition, Long> offsets) {
    Objects.requireNonNullElse(offsets, Map.<Partition, Long>of())
        .forEach(
            (it, offset) -> {
              if (offset == null || offset < 0 || it.partition() < 0 || it.topic().isEmpty()) {
                throw new IllegalArgumentException(it + " cannot begin at the offset " + offset);
              }
              confirm
                  .addOffsetsBuilder()
                  .setTopic(it.topic())
                  .setPartition(it.partition())
                  .setOffset(offset);
            });
  }

  private void revoke(Collection<Partition> partitions, long confirmId, Pool pool) {
    var revoked = partitions.stream().filter(held::contains).sorted().toList();
    revoked.forEach(held::remove);
    if (given.onRevoked != null && !revoked.isEmpty()) {
      unsaved = new TimeoutException("onRevoked has not returned");
      unsaved =
          call(
              "onRevoked",
              () -> {
                // The handlers that are left have been interrupted.
                pool.awaitHandlers(
                    revoked.stream().map(Partition::message).collect(toSet()),
                    Session.HANDLER_GRACE);
                boolean isLost =
                    revoked.stream().anyMatch(it -> !Objects.equals(draining.get(it), confirmId));
                given.onRevoked.revoked(revoked, isLost);
              });
    }
    if (confirmId != 0) {
      status.confirm(Confirm.newBuilder().setConfirmId(confirmId).build());
    }
  }

  /** Returns the callback's error, or null. */
  private Throwable call(String name, Job job) {
    try {
      job.run();
      return null;
    } catch (Throwable error) {
      Pool.LOG.log(ERROR, name + " has failed", error);
      status.note(error);
      return error;
    }
  }

  private interface Job {
    void run() throws Exception;
  }
}
