package io.topicwire;

import io.topicwire.Lanes.Delivery;
import java.util.List;

/** One of a pool's workers. It goes from record to record until none is ready. */
final class Runner {
  enum Cancellation {
    REVOKED,
    OVERDUE
  }

  List<Delivery> deliveries;

  /** Null until it runs, and until then {@code began} means nothing. */
  Thread thread;

  long began;

  /** Null until it is overdue. */
  Long giveUpAt;

  boolean isRetired;
  volatile Cancellation cancellation;

  Runner(List<Delivery> deliveries) {
    this.deliveries = deliveries;
  }

  TopicRecord first() {
    return deliveries.get(0).record();
  }

  /** The first cause decides whether a failure is released or nacked. */
  void cancel(Cancellation cause) {
    if (cancellation == null) {
      cancellation = cause;
    }
    if (thread != null) {
      thread.interrupt();
    }
  }
}
