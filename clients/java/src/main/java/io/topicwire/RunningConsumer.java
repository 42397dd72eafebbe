package io.topicwire;

import static java.lang.System.Logger.Level.ERROR;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.Status;
import io.topicwire.v1.Reply;
import java.time.Duration;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeoutException;

/**
 * The handle on a consumer, which any thread may use. It keeps the JVM alive until it has ended.
 */
public final class RunningConsumer implements AutoCloseable {
  private static final long CATCH_UP_RETRY_DELAY_MS = 50;

  /** It completes with the consumer's failure, or with null. */
  final CompletableFuture<RuntimeException> ended = new CompletableFuture<>();

  private final ConsumerStatus status;
  private volatile boolean wasStopped;

  RunningConsumer(Reopener reopener, ConsumerStatus status, Duration connectTimeout) {
    this.status = status;
    var thread = new Thread(() -> run(reopener, connectTimeout), "topicwire-consumer");
    thread.setDaemon(false);
    thread.start();
  }

  /** Whether it has a session that reaches Kafka, and has been given its partitions, if any. */
  public boolean isReady() {
    return status.isReady();
  }

  /** It is false once the consumer has stopped or failed, and will not try again. */
  public boolean isRunning() {
    return !ended.isDone();
  }

  public boolean isPaused() {
    return status.isPaused();
  }

  public List<Partition> partitions() {
    return status.partitions();
  }

  /** The topics that match. */
  public List<String> topics() {
    return status.topics();
  }

  /** The last failure of a session or a callback since the consumer last became ready. */
  public Optional<Throwable> lastError() {
    return Optional.ofNullable(status.lastError());
  }

  /**
   * Returns when every record that its partitions have now is handled. It waits through reconnects
   * and rebalances.
   *
   * @throws TopicwireException if the consumer fails or is stopped first
   */
  public void awaitCaughtUp(Duration timeout) throws InterruptedException, TimeoutException {
    long deadline = System.nanoTime() + NANOSECONDS.convert(timeout);
    get(status.earlierCatchUp(), deadline);
    while (isRunning()) {
      Reply reply = get(status.catchUp(), deadline);
      if (reply != null && !reply.hasProblem()) {
        return;
      } else if (reply != null && reply.getProblem().getReason().equals("INVALID_ARGUMENT")) {
        throw TopicwireException.from(Status.Code.INVALID_ARGUMENT, reply.getProblem());
      }
      get(
          new CompletableFuture<>().completeOnTimeout(null, CATCH_UP_RETRY_DELAY_MS, MILLISECONDS),
          deadline);
    }
    throwFailure();
    if (wasStopped) {
      throw new TopicwireException(
          Status.Code.CANCELLED, "", "the consumer was stopped before it had caught up", null);
    }
  }

  /** No handler call begins until {@link #resume}. The consumer keeps its partitions. */
  public void pause() {
    status.setPaused(true);
  }

  public void resume() {
    status.setPaused(false);
  }

  /** Begins a graceful stop, and returns at once. */
  public void stop() {
    status.stop.complete(null);
  }

  /** Returns when the consumer has ended, and throws what {@link Client#consume} would. */
  public void await() throws InterruptedException {
    try {
      ended.get();
    } catch (ExecutionException impossible) {
      throw new IllegalStateException(impossible);
    }
    throwFailure();
  }

  /** Stops it, and is then like {@link #await}. Do not call it from a handler or a callback. */
  @Override
  public void close() {
    stop();
    throwFailure();
  }

  private void throwFailure() {
    RuntimeException failure = ended.join();
    if (failure != null) {
      throw failure;
    }
  }

  private static <T> T get(CompletableFuture<T> future, long deadline)
      throws InterruptedException, TimeoutException {
    try {
      return future.get(deadline - System.nanoTime(), NANOSECONDS);
    } catch (ExecutionException impossible) {
      throw new IllegalStateException(impossible);
    }
  }

  private void run(Reopener reopener, Duration connectTimeout) {
    RuntimeException failure = null;
    try {
      Throwable unsaved;
      try {
        reopener.run(connectTimeout);
      } finally {
        wasStopped = status.stop.isDone();
        unsaved = status.callbacks.finish();
      }
      if (unsaved != null) {
        throw new TopicwireException(
            Status.Code.UNKNOWN, "", "onRevoked has failed: " + unsaved, unsaved);
      }
    } catch (Throwable error) {
      failure = error instanceof RuntimeException own ? own : new IllegalStateException(error);
      status.note(failure);
      Pool.LOG.log(
          ERROR, "the consumer has failed, and does not try again: {0}", failure.getMessage());
    } finally {
      ended.complete(failure);
    }
  }
}
