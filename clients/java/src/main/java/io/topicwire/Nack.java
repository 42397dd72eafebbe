package io.topicwire;

import java.time.Duration;

/** Throw it to choose what becomes of a record that has failed. */
public final class Nack extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** Null for a dead letter. */
  final Duration delay;

  private Nack(String reason, Duration delay) {
    super(reason);
    this.delay = delay;
  }

  public static Nack retryAfter(Duration delay, String reason) {
    return new Nack(reason, delay.isNegative() ? Duration.ZERO : delay);
  }

  /** No retry can help. Without a dead-letter topic it is retried all the same. */
  public static Nack deadLetter(String reason) {
    return new Nack(reason, null);
  }
}
