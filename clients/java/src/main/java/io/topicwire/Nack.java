package io.topicwire;

import java.time.Duration;

/** Throw it to choose what becomes of a record that has failed. */
public final class Nack extends RuntimeException {
  private static final long serialVersionUID = 2;

  /** Null goes by the subscription's backoff. */
  final Duration delay;

  final boolean isDeadLetter;
  final transient TopicRecord record;

  private Nack(String reason, Duration delay, boolean isDeadLetter, TopicRecord record) {
    super(reason);
    this.delay = delay;
    this.isDeadLetter = isDeadLetter;
    this.record = record;
  }

  /** The record is retried after the subscription's backoff, as for any other exception. */
  public static Nack retry(String reason) {
    return new Nack(reason, null, false, null);
  }

  public static Nack retryAfter(Duration delay, String reason) {
    return new Nack(reason, delay.isNegative() ? Duration.ZERO : delay, false, null);
  }

  /** No retry can help. Without a dead-letter topic or a queue, it is retried all the same. */
  public static Nack deadLetter(String reason) {
    return new Nack(reason, null, true, null);
  }

  /**
   * Returns a copy that names the one record of a batch that is at fault. The others come again,
   * and lose no attempt. Without it, the server finds that record by splitting the batch.
   */
  public Nack forRecord(TopicRecord culprit) {
    var named = new Nack(getMessage(), delay, isDeadLetter, culprit);
    if (getCause() != null) {
      named.initCause(getCause());
    }
    return named;
  }
}
