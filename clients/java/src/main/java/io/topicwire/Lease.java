package io.topicwire;

import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.topicwire.v1.SubscribeResponse;
import java.time.Duration;
import java.util.concurrent.CompletableFuture;

/** Leaves a stream that is silent, and suspends the pool once the place may be another's. */
final class Lease {
  static final long TICK_MS = 250;
  private static final long TICK = MILLISECONDS.toNanos(TICK_MS);

  /** In leases: how long a stream may be silent at first. */
  private static final double FIRST_PATIENCE = 0.5;

  /** In leases: how long headers may take in a hurry. */
  private static final double HURRY = 0.1;

  private final Pool pool;

  /** In nanoseconds. It is zero until a session has opened with takeover. */
  private long duration;

  private long renewedAt;
  private boolean isOpen;
  private boolean hasLapsed;
  private CompletableFuture<Void> settled = CompletableFuture.completedFuture(null);

  /** It cancels the present stream, if there is one. */
  private Runnable leave;

  /** It grows by ticks, so that a pause of the JVM does not look like a silent server. */
  private long silence;

  /** A stream may be silent for this many leases. */
  private double patience = FIRST_PATIENCE;

  /** For this long, the first patience would have been enough. */
  private long calm;

  private boolean isHurried;

  Lease(Pool pool) {
    this.pool = pool;
  }

  synchronized boolean wasGranted() {
    return duration > 0;
  }

  synchronized boolean hasLapsed() {
    return hasLapsed;
  }

  /** It is done, except while the place is kept for a session that has yet to open. */
  synchronized CompletableFuture<Void> settled() {
    return settled;
  }

  synchronized void beginStream(Runnable leave) {
    this.leave = leave;
    silence = 0;
    calm = 0;
    // A load balancer may send this stream to the same frozen instance as the last.
    isHurried = patience > FIRST_PATIENCE && !settled.isDone();
  }

  synchronized void onHeaders() {
    isHurried = false;
  }

  /** It takes every event, after the session has. */
  synchronized void renew(SubscribeResponse event) {
    silence = 0;
    if (event.hasOpened()) {
      var lease = event.getOpened().getLease();
      duration = Duration.ofSeconds(lease.getSeconds(), lease.getNanos()).toNanos();
      isOpen = true;
      settled.complete(null);
    }
    if (isOpen) {
      renewedAt = System.nanoTime();
      if (hasLapsed) {
        hasLapsed = false;
        pool.resume();
      }
    }
  }

  synchronized void endStream(boolean wasSilent) {
    // A slow link or a slow Open must get through in the end.
    if (!isHurried) {
      patience = wasSilent ? 2 * patience : FIRST_PATIENCE;
    }
    if (isOpen && duration > 0 && !hasLapsed) {
      settled = new CompletableFuture<>();
    }
    leave = null;
    isOpen = false;
  }

  synchronized void tick() {
    if (duration == 0) {
      return;
    }
    silence += TICK;
    // Without a session the server's clock runs, so the next tick must not come too late.
    long age = isOpen ? silence : System.nanoTime() + TICK - renewedAt;
    if (age >= duration && !hasLapsed) {
      hasLapsed = true;
      pool.suspend();
      settled.complete(null);
      Pool.LOG.log(WARNING, "the lease has run out, so any running handlers are cancelled");
    }
    calm = silence < FIRST_PATIENCE * duration ? calm + TICK : 0;
    if (calm >= duration) {
      patience = FIRST_PATIENCE;
    }
    if (leave != null && silence >= (isHurried ? HURRY : patience) * duration) {
      leave.run();
    }
  }
}
