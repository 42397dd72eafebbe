package io.topicwire;

import io.topicwire.v1.Batch;
import io.topicwire.v1.TopicPartition;
import java.time.Duration;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.Predicate;

/**
 * Holds the records that no handler has begun, and chooses the next ones. Under partition order
 * each partition has a lane, and otherwise all share one, apart from the records that overtake. The
 * pool's lock guards it.
 */
final class Lanes {
  private final boolean isOrdered;
  private final int batchSize;
  private final long batchWait;
  private final Map<Object, Lane> all = new HashMap<>();

  /** The lanes that have records and are not busy, in the order in which they became so. */
  private final Deque<Lane> free = new ArrayDeque<>();

  /** What the records of one Batch share. At {@code due} they stop waiting for a batch to fill. */
  record Source(TopicPartition partition, Lane lane, long round, boolean isIsolated, long due) {}

  record Delivery(Source source, TopicRecord record) {
    static List<Long> ids(List<Delivery> deliveries) {
      return deliveries.stream().map(it -> it.record.id()).toList();
    }
  }

  /** Holds records in the order in which handlers get them. */
  private static final class Lane {
    final Deque<Delivery> waiting = new ArrayDeque<>();

    /** The server has taken back the records of all lower rounds. */
    long round;

    /** Records up to this id do not wait for a batch to fill. */
    long urgentThrough;

    boolean isBusy;

    void beginRound(long next) {
      round = next;
      waiting.clear();
    }
  }

  Lanes(boolean isOrdered, int batchSize, Duration batchWait) {
    this.isOrdered = isOrdered;
    this.batchSize = batchSize;
    this.batchWait = batchWait.toNanos();
  }

  void add(Batch batch, List<TopicRecord> records) {
    String topic = batch.getTopic();
    int index = batch.getPartition();
    var partition = TopicPartition.newBuilder().setTopic(topic).setPartition(index).build();
    Object key = isOrdered ? partition : batch.getOvertakes();
    Lane lane = all.computeIfAbsent(key, any -> new Lane());
    boolean wasEmpty = lane.waiting.isEmpty();
    if (isOrdered && batch.getRound() < lane.round) {
      return;
    } else if (isOrdered && batch.getRound() > lane.round) {
      lane.beginRound(batch.getRound());
    }
    long due = System.nanoTime() + batchWait;
    var source = new Source(partition, lane, batch.getRound(), batch.getIsolated(), due);
    for (var record : records) {
      lane.waiting.add(new Delivery(source, record));
    }
    if (lane.waiting.isEmpty()) {
      free.remove(lane);
      return;
    }
    if (batch.getUrgent() || batch.getIsolated()) {
      lane.urgentThrough = lane.waiting.getLast().record.id();
    }
    if (wasEmpty && batch.getOvertakes()) {
      free.addFirst(lane);
    } else if (wasEmpty && !lane.isBusy) {
      free.add(lane);
    }
  }

  boolean hasFree() {
    return !free.isEmpty();
  }

  /** For how many nanoseconds the free lanes' records still wait for a batch to fill. */
  long delay() {
    int count = 0;
    long due = free.getFirst().waiting.getFirst().source.due;
    for (Lane lane : free) {
      Delivery first = lane.waiting.getFirst();
      count += lane.waiting.size();
      if (count >= batchSize || first.record.id() <= lane.urgentThrough) {
        return 0;
      } else if (first.source.due - due < 0) {
        due = first.source.due;
      }
    }
    return due - System.nanoTime();
  }

  /** The records for one call, or null if none is ready. The caller owes them a {@link #finish}. */
  List<Delivery> take() {
    if (!hasFree() || delay() > 0) {
      return null;
    }
    Deque<Delivery> front = free.getFirst().waiting;
    Source first = front.getFirst().source;
    List<Delivery> taken = new ArrayList<>(Math.min(batchSize, front.size()));
    while (hasFree() && taken.size() < batchSize && fits(free.getFirst(), first)) {
      Lane lane = free.getFirst();
      do {
        taken.add(lane.waiting.removeFirst());
      } while (taken.size() < batchSize && fits(lane, first));
      lane.isBusy = isOrdered;
      if (lane.isBusy || lane.waiting.isEmpty()) {
        free.removeFirst();
      }
    }
    return taken;
  }

  /** Whether the lane's next record may share a call with those of {@code first}. */
  private static boolean fits(Lane lane, Source first) {
    Delivery next = lane.waiting.peekFirst();
    return next != null && (next.source == first || !next.source.isIsolated && !first.isIsolated);
  }

  /** Frees a call's lanes. Unless it was acked, the server takes back the rest of its rounds. */
  void finish(List<Delivery> deliveries, boolean isAcked) {
    for (Delivery delivery : deliveries) {
      Lane lane = delivery.source.lane;
      if (!lane.isBusy) {
        continue;
      }
      lane.isBusy = false;
      if (!isAcked && lane.round == delivery.source.round) {
        lane.beginRound(lane.round + 1);
      }
      if (!lane.waiting.isEmpty()) {
        free.add(lane);
      }
    }
  }

  /** Takes out the waiting records that match, and returns them. */
  List<Delivery> remove(Predicate<Delivery> matches) {
    List<Delivery> removed = waiting().stream().filter(matches).toList();
    all.values().forEach(lane -> lane.waiting.removeIf(matches));
    free.removeIf(lane -> lane.waiting.isEmpty());
    return removed;
  }

  /** Drops the partitions' empty lanes, since rounds begin anew if one is assigned again. */
  void forget(Set<TopicPartition> partitions) {
    partitions.forEach(all::remove);
  }

  /** Drops the waiting records, and the idle lanes, whose rounds may count a lost nack. */
  void clear() {
    free.clear();
    all.values().removeIf(lane -> !lane.isBusy);
    all.values().forEach(lane -> lane.waiting.clear());
  }

  List<Delivery> waiting() {
    return all.values().stream().flatMap(lane -> lane.waiting.stream()).toList();
  }
}
