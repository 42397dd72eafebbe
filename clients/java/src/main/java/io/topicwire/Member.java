package io.topicwire;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.topicwire.Subscription.Work;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.ThreadPoolExecutor;

/**
 * The part of a consumer that outlives a stream, for as long as its sessions take each other's
 * place.
 */
final class Member {
  private static final long LONGEST_WATCH_INTERVAL_MS = 500;

  final ScheduledThreadPoolExecutor thread =
      new ScheduledThreadPoolExecutor(1, Client::daemon, new ThreadPoolExecutor.DiscardPolicy());
  final Writer writer = new Writer(thread);
  final Pool pool;
  final Lease lease;

  Member(Work work, ConsumerStatus status) {
    pool = new Pool(work, writer, thread, () -> status.isPaused() || status.stop.isDone());
    lease = new Lease(pool);
    status.attach(this);
    thread.setRemoveOnCancelPolicy(true);
    repeat(lease::tick, Lease.TICK_MS);
    repeat(
        pool::watch, Math.min(LONGEST_WATCH_INTERVAL_MS, work.maxProcessingTime().toMillis() / 4));
  }

  Future<?> repeat(Runnable action, long millis) {
    long interval = Math.max(millis, 1);
    return thread.scheduleWithFixedDelay(action, interval, interval, MILLISECONDS);
  }

  /** Cancels the handlers, and waits for them. */
  void stop() throws InterruptedException {
    thread.shutdownNow();
    pool.stop(Session.HANDLER_GRACE);
  }
}
