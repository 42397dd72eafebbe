package io.topicwire;

import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.ClientCall;
import io.topicwire.Lanes.Delivery;
import io.topicwire.Runner.Cancellation;
import io.topicwire.Subscription.Work;
import io.topicwire.v1.Batch;
import io.topicwire.v1.Checkpoint;
import io.topicwire.v1.Extend;
import io.topicwire.v1.Order;
import io.topicwire.v1.Release;
import io.topicwire.v1.SubscribeRequest;
import io.topicwire.v1.TopicPartition;
import java.time.Duration;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeoutException;
import java.util.function.BooleanSupplier;

/** Runs handlers on the records of one member, and says what has become of each. */
final class Pool {
  static final System.Logger LOG = System.getLogger("io.topicwire");

  private final Work work;
  private final Writer writer;
  private final ScheduledExecutorService timers;
  private final ExecutorService threads = Executors.newCachedThreadPool(Client::daemon);
  private final BooleanSupplier beginsNothing;
  private final Lanes lanes;
  private final Watch watch;
  private final Set<Runner> runners = new HashSet<>();
  private Future<?> timer;
  private boolean isSuspended;

  /** Null without takeover. */
  private final Journal journal;

  Pool(Work work, Writer writer, ScheduledExecutorService timers, BooleanSupplier beginsNothing) {
    this.beginsNothing = beginsNothing;
    this.work = work;
    this.writer = writer;
    this.timers = timers;
    boolean isOrdered = work.open().getOrder() == Order.ORDER_PARTITION;
    lanes = new Lanes(isOrdered, work.batchSize(), work.batchWait());
    watch = new Watch(work);
    journal = work.open().hasTakeover() ? new Journal() : null;
  }

  /** It holds the lock throughout, so each answer is either in the Takeover or follows it. */
  synchronized void beginStream(ClientCall<SubscribeRequest, ?> call, List<Partition> partitions) {
    lanes.clear();
    var open = work.open().clone();
    if (journal != null) {
      open.setTakeover(journal.takeover(heldIds()));
      partitions.forEach(it -> open.getTakeoverBuilder().addPartitions(it.message()));
    }
    writer.switchTo(call);
    writer.send(SubscribeRequest.newBuilder().setOpen(open).build());
  }

  /** The waiting records need no answer, since the next session sends them again. */
  synchronized void endStream() {
    writer.switchTo(null);
    lanes.clear();
  }

  synchronized void checkpoint(Checkpoint checkpoint) {
    if (journal != null) {
      journal.checkpoint(checkpoint);
    }
  }

  synchronized void add(Batch batch, List<TopicRecord> records) {
    if (journal != null) {
      journal.add(batch);
    }
    lanes.add(batch, records);
    dispatch();
  }

  /** Gives back the records that no handler has begun. */
  synchronized void release(Set<TopicPartition> partitions) {
    sendRelease(lanes.remove(it -> partitions.contains(it.source().partition())));
    dispatch();
  }

  synchronized void revoke(Set<TopicPartition> partitions) {
    release(partitions);
    lanes.forget(partitions);
    for (Runner runner : runners) {
      if (runner.cancellation != Cancellation.REVOKED && runner.worksOn(partitions)) {
        LOG.log(
            WARNING,
            "interrupting the handler of {0}: it has outlasted a rebalance or a stop",
            runner.first());
        runner.cancel(Cancellation.REVOKED);
      }
    }
  }

  /** Returns once no handler works on these partitions, or the time is over. */
  synchronized void awaitHandlers(Set<TopicPartition> partitions, Duration limit)
      throws InterruptedException {
    await(() -> runners.stream().noneMatch(it -> it.worksOn(partitions)), limit);
  }

  /** Restarts the ack timeout of every record that the pool has yet to answer. */
  synchronized void extend() {
    var extend = Extend.newBuilder().addAllIds(Delivery.ids(lanes.waiting())).addAllIds(heldIds());
    if (extend.getIdsCount() > 0) {
      writer.send(SubscribeRequest.newBuilder().setExtend(extend).build());
    }
  }

  /** Answers for the handlers that ignore their interrupt. Nothing can end their threads. */
  synchronized void watch() {
    for (Runner runner : watch.check(runners)) {
      answerCancelled(runner);
      retire(runner);
      dispatch();
    }
  }

  /** Cancels every handler, and begins no call until {@link #resume}. */
  synchronized void suspend() {
    isSuspended = true;
    runners.forEach(runner -> runner.cancel(Cancellation.REVOKED));
  }

  synchronized void resume() {
    isSuspended = false;
    dispatch();
  }

  /** Waits for the handlers, so that they do not run beside those of the next pool. */
  synchronized void stop(Duration grace) throws InterruptedException {
    lanes.clear();
    suspend();
    threads.shutdown();
    await(runners::isEmpty, grace);
    if (!runners.isEmpty()) {
      LOG.log(WARNING, "handlers are still running after their session has ended");
    }
  }

  private void await(BooleanSupplier condition, Duration limit) throws InterruptedException {
    long deadline = System.nanoTime() + limit.toNanos();
    while (!condition.getAsBoolean() && deadline - System.nanoTime() > 0) {
      NANOSECONDS.timedWait(this, deadline - System.nanoTime());
    }
  }

  /** The records that handlers work on, even if they have been cancelled. */
  private List<Long> heldIds() {
    return Delivery.ids(runners.stream().flatMap(it -> it.deliveries.stream()).toList());
  }

  synchronized void dispatch() {
    if (isSuspended || beginsNothing.getAsBoolean()) {
      return;
    }
    while (runners.size() < work.concurrency() && lanes.hasFree() && !threads.isShutdown()) {
      List<Delivery> deliveries = lanes.take();
      if (deliveries == null) {
        if (timer != null) {
          timer.cancel(false);
        }
        timer = timers.schedule(this::dispatch, lanes.delay(), NANOSECONDS);
        return;
      }
      var runner = new Runner(deliveries);
      runners.add(runner);
      threads.execute(() -> run(runner));
    }
  }

  private void run(Runner runner) {
    synchronized (this) {
      runner.thread = Thread.currentThread();
      runner.began = System.nanoTime();
      if (runner.cancellation != null) {
        runner.thread.interrupt();
      }
    }
    Outcome outcome;
    do {
      outcome = Outcome.of(work, runner.deliveries);
      // Logging runs the error's own code, so it must not hold the lock.
      if (outcome.error() != null && runner.cancellation == null) {
        work.log().failed(outcome);
      }
    } while (advance(runner, outcome));
  }

  /** Answers the runner's call, and gives it its next records. Returns false if it has none. */
  private synchronized boolean advance(Runner runner, Outcome outcome) {
    // An interrupt that a handler has left behind is not meant for the next record.
    Thread.interrupted();
    if (runner.isRetired) {
      return false;
    } else if (outcome.error() != null && runner.cancellation != null) {
      answerCancelled(runner);
    } else {
      answer(runner, outcome);
    }
    List<Delivery> next =
        runner.cancellation == null && !beginsNothing.getAsBoolean() ? lanes.take() : null;
    if (next == null) {
      retire(runner);
    } else {
      runner.deliveries = next;
      runner.began = System.nanoTime();
    }
    dispatch();
    return next != null;
  }

  private void retire(Runner runner) {
    runner.isRetired = true;
    runners.remove(runner);
    // The next records may wait for its acks.
    writer.flush();
    notifyAll();
  }

  private void answer(Runner runner, Outcome outcome) {
    if (outcome.command() == null) {
      writer.ack(runner.deliveries);
      if (journal != null) {
        journal.ack(runner.deliveries);
      }
    } else if (outcome.command().hasAck()) {
      writer.ackWithOutputs(outcome.command().getAck());
    } else {
      writer.send(outcome.command());
    }
    lanes.finish(runner.deliveries, outcome.error() == null);
  }

  private void answerCancelled(Runner runner) {
    if (runner.cancellation == Cancellation.REVOKED) {
      sendRelease(runner.deliveries);
      lanes.finish(runner.deliveries, false);
      return;
    }
    var error = new TimeoutException("the handler took longer than maxProcessingTime");
    // The trace shows where a handler that is given up is stuck.
    error.setStackTrace(runner.thread.getStackTrace());
    var outcome = Outcome.failure(work, runner.deliveries, error);
    work.log().failed(outcome);
    answer(runner, outcome);
  }

  private void sendRelease(List<Delivery> deliveries) {
    if (!deliveries.isEmpty()) {
      var release = Release.newBuilder().addAllIds(Delivery.ids(deliveries));
      writer.send(SubscribeRequest.newBuilder().setRelease(release).build());
    }
  }
}
