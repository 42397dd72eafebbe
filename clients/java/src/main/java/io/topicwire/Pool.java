package io.topicwire;

import static java.lang.System.Logger.Level.WARNING;

import io.topicwire.Subscription.Work;
import io.topicwire.v1.Ack;
import io.topicwire.v1.Batch;
import io.topicwire.v1.Extend;
import io.topicwire.v1.Release;
import io.topicwire.v1.SubscribeRequest;
import io.topicwire.v1.TopicPartition;
import java.time.Duration;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Deque;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;

/** Runs handlers on the records of one session, and says what has become of each. */
final class Pool {
  static final System.Logger LOG = System.getLogger("io.topicwire");
  private static final Duration MAX_NACK_DELAY = Duration.ofHours(24);

  private final Work work;
  private final boolean hasDeadLetters;
  private final Writer writer;
  private final ScheduledExecutorService timers;
  private final ExecutorService threads = Executors.newCachedThreadPool(Client::daemon);
  private final Deque<Delivery> waiting = new ArrayDeque<>();
  private final Set<Runner> runners = new HashSet<>();
  private Future<?> timer;

  /** At {@code due} it stops waiting for a batch to fill. */
  private record Delivery(TopicPartition partition, long due, TopicRecord record) {}

  private enum Cancellation {
    REVOKED,
    OVERDUE
  }

  /** One of the pool's workers. It goes from record to record until none is ready. */
  private static final class Runner {
    List<Delivery> deliveries;
    long began;
    Thread thread;
    volatile Cancellation cancellation;

    void cancel(Cancellation cause) {
      cancellation = cause;
      if (thread != null) {
        thread.interrupt();
      }
    }
  }

  Pool(Work work, Writer writer, ScheduledExecutorService timers) {
    this.work = work;
    this.writer = writer;
    this.timers = timers;
    hasDeadLetters = !work.open().getRetry().getDeadLetterTopic().isEmpty();
  }

  synchronized void add(Batch batch) {
    String topic = batch.getTopic();
    int index = batch.getPartition();
    var partition = TopicPartition.newBuilder().setTopic(topic).setPartition(index).build();
    long due = System.nanoTime() + (batch.getIsolated() ? 0 : work.batchWait().toNanos());
    for (var message : batch.getRecordsList()) {
      waiting.add(new Delivery(partition, due, new TopicRecord(topic, index, message)));
    }
    dispatch();
  }

  /** Gives back the records that no handler has begun. */
  synchronized void release(Set<TopicPartition> partitions) {
    sendRelease(waiting.stream().filter(it -> partitions.contains(it.partition)).toList());
    waiting.removeIf(it -> partitions.contains(it.partition));
    dispatch();
  }

  synchronized void revoke(Set<TopicPartition> partitions) {
    release(partitions);
    for (Runner runner : runners) {
      if (runner.deliveries.stream().anyMatch(it -> partitions.contains(it.partition))) {
        LOG.log(WARNING, "interrupting the handler of {0}: its partition moved", first(runner));
        runner.cancel(Cancellation.REVOKED);
      }
    }
  }

  /** Restarts the ack timeout of every record whose handler is not overdue. */
  synchronized void extend() {
    var extend = Extend.newBuilder().addAllIds(ids(waiting));
    for (Runner runner : runners) {
      if (System.nanoTime() - runner.began < work.maxProcessingTime().toNanos()) {
        extend.addAllIds(ids(runner.deliveries));
      } else if (runner.cancellation == null) {
        LOG.log(WARNING, "interrupting the handler of {0}: it takes too long", first(runner));
        runner.cancel(Cancellation.OVERDUE);
      }
    }
    if (extend.getIdsCount() > 0) {
      writer.send(SubscribeRequest.newBuilder().setExtend(extend));
    }
  }

  /** Waits for the handlers, so that they do not run beside those of the next session. */
  void stop(Duration grace) throws InterruptedException {
    synchronized (this) {
      waiting.clear();
      runners.forEach(runner -> runner.cancel(Cancellation.REVOKED));
      threads.shutdown();
    }
    if (!threads.awaitTermination(grace.toMillis(), TimeUnit.MILLISECONDS)) {
      LOG.log(WARNING, "handlers are still running after their session has ended");
    }
  }

  /** Gives the runner its next records. Returns false if none is ready. */
  private boolean take(Runner runner) {
    int count = Math.min(waiting.size(), work.batchSize());
    runner.began = System.nanoTime();
    if (count == 0 || count < work.batchSize() && runner.began - waiting.getFirst().due < 0) {
      return false;
    }
    runner.deliveries = new ArrayList<>(count);
    while (runner.deliveries.size() < count) {
      runner.deliveries.add(waiting.removeFirst());
    }
    return true;
  }

  private synchronized void dispatch() {
    while (runners.size() < work.concurrency() && !waiting.isEmpty()) {
      var runner = new Runner();
      if (!take(runner)) {
        if (timer != null) {
          timer.cancel(false);
        }
        long delay = waiting.getFirst().due - System.nanoTime();
        timer = timers.schedule(this::dispatch, delay, TimeUnit.NANOSECONDS);
        return;
      }
      runners.add(runner);
      threads.execute(() -> run(runner));
    }
  }

  private void run(Runner runner) {
    synchronized (this) {
      runner.thread = Thread.currentThread();
      if (runner.cancellation != null) {
        runner.thread.interrupt();
      }
    }
    do {
      handle(runner);
    } while (advance(runner));
  }

  private synchronized boolean advance(Runner runner) {
    // An interrupt that a handler has left behind is not meant for the next record.
    Thread.interrupted();
    if (runner.cancellation == null && take(runner)) {
      return true;
    }
    runners.remove(runner);
    dispatch();
    return false;
  }

  private void handle(Runner runner) {
    var array = new TopicRecord[runner.deliveries.size()];
    for (int at = 0; at < array.length; at++) {
      array[at] = runner.deliveries.get(at).record;
    }
    List<TopicRecord> records = List.of(array);
    try {
      List<Output> outputs = work.handler().transform(records);
      if (outputs.isEmpty()) {
        writer.ack(records);
      } else {
        var ack = Ack.newBuilder().addAllIds(ids(runner.deliveries));
        writer.send(
            SubscribeRequest.newBuilder().setAck(ack.addAllProduce(Output.requests(outputs))));
      }
    } catch (Exception | Error error) {
      fail(runner, error);
    }
  }

  private void fail(Runner runner, Throwable error) {
    if (runner.cancellation == Cancellation.REVOKED) {
      sendRelease(runner.deliveries);
      return;
    } else if (runner.cancellation == Cancellation.OVERDUE) {
      error = new TimeoutException("the handler took longer than maxProcessingTime");
    }
    LOG.log(WARNING, "the handler failed on " + first(runner), error);
    var nack = io.topicwire.v1.Nack.newBuilder().addAllIds(ids(runner.deliveries));
    if (error instanceof Nack choice && choice.delay == null) {
      nack.setDeadLetter(hasDeadLetters);
    } else if (error instanceof Nack choice) {
      boolean isLong = choice.delay.compareTo(MAX_NACK_DELAY) > 0;
      nack.setDelay(Subscription.message(isLong ? MAX_NACK_DELAY : choice.delay));
    }
    writer.send(SubscribeRequest.newBuilder().setNack(nack.setReason(error.toString())));
  }

  private void sendRelease(List<Delivery> deliveries) {
    if (!deliveries.isEmpty()) {
      var release = Release.newBuilder().addAllIds(ids(deliveries));
      writer.send(SubscribeRequest.newBuilder().setRelease(release));
    }
  }

  private static TopicRecord first(Runner runner) {
    return runner.deliveries.get(0).record;
  }

  private static List<Long> ids(Collection<Delivery> deliveries) {
    return deliveries.stream().map(it -> it.record.id()).toList();
  }
}
