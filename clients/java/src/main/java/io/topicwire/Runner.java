package io.topicwire;

import io.topicwire.Lanes.Delivery;
import io.topicwire.v1.TopicPartition;
import java.util.List;
import java.util.Set;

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

  boolean worksOn(Set<TopicPartition> partitions) {
    return deliveries.stream().anyMatch(it -> partitions.contains(it.source().partition()));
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
