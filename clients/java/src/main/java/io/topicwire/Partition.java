package io.topicwire;

import io.topicwire.v1.TopicPartition;
import java.util.Comparator;

/** Names a partition. */
public record Partition(String topic, int partition) implements Comparable<Partition> {
  private static final Comparator<Partition> ORDER =
      Comparator.comparing(Partition::topic).thenComparingInt(Partition::partition);

  public static Partition of(TopicRecord record) {
    return new Partition(record.topic(), record.partition());
  }

  @Override
  public int compareTo(Partition other) {
    return ORDER.compare(this, other);
  }

  TopicPartition message() {
    return TopicPartition.newBuilder().setTopic(topic).setPartition(partition).build();
  }
}
