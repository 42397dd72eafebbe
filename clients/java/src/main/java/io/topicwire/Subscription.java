package io.topicwire;

import static io.topicwire.v1.Order.ORDER_KEY;
import static io.topicwire.v1.Order.ORDER_NONE;
import static io.topicwire.v1.Order.ORDER_PARTITION;
import static io.topicwire.v1.Order.ORDER_UNSPECIFIED;

import io.topicwire.v1.AckMode;
import io.topicwire.v1.Open;
import io.topicwire.v1.RecordFilter;
import io.topicwire.v1.Takeover;
import java.time.Duration;
import java.util.List;

/**
 * What to consume, and how. Without a group, a queue or a broadcast, a consumer reads every
 * partition, and leaves nothing in Kafka.
 */
public final class Subscription {
  private static final int DEFAULT_MAX_MESSAGE_BYTES = 1 << 30;

  private final Open.Builder open = Open.newBuilder().setAckMode(AckMode.ACK_MODE_MANUAL);
  private int concurrency = 1;
  private int batchSize = 100;
  private Duration batchWait = Duration.ofSeconds(1);
  private Duration maxProcessingTime = Duration.ofHours(1);
  private boolean hasCircuitBreaker = true;
  private String instanceId;
  private OnAssigned onAssigned;
  private OnRevoked onRevoked;
  private Handler<List<String>> onTopics;
  private Handler<Notice> onNotice;

  /** Which records a failed record holds back. */
  public enum Order {
    /** Later records pass one that has failed. */
    NONE,
    /** The records of one key are handled one after another. */
    KEY,
    /** The records of one partition are handled one call after another. */
    PARTITION
  }

  private Subscription() {}

  public static Subscription topics(String... names) {
    var subscription = new Subscription();
    subscription.open.getTopicsBuilder().addAllNames(List.of(names));
    return subscription;
  }

  /** A regular expression for a topic's whole name. */
  public static Subscription pattern(String pattern) {
    var subscription = new Subscription();
    subscription.open.getTopicsBuilder().setPattern(pattern);
    return subscription;
  }

  public Subscription group(String id) {
    open.getGroupBuilder().setId(id);
    return this;
  }

  /** Names this worker in its group, so that its restart causes no rebalance. */
  public Subscription instanceId(String id) {
    instanceId = id;
    return this;
  }

  public Subscription queue(String id) {
    open.getQueueBuilder().setId(id);
    return this;
  }

  public Subscription broadcast(String prefix) {
    open.getBroadcastBuilder().setPrefix(prefix);
    return this;
  }

  /** For a new group, or a consumer without one. */
  public Subscription startAtEarliest() {
    open.getStartBuilder().setEarliest(true);
    return this;
  }

  public Subscription startAtLatest() {
    open.getStartBuilder().setLatest(true);
    return this;
  }

  /** How many handlers run at once. The default is 1. */
  public Subscription concurrency(int count) {
    concurrency = count;
    return this;
  }

  /**
   * The default is PARTITION for one handler or for batches, KEY for several handlers of single
   * records, and NONE in a queue or with a retry topic.
   */
  public Subscription order(Order order) {
    open.setOrder(
        switch (order) {
          case NONE -> ORDER_NONE;
          case KEY -> ORDER_KEY;
          case PARTITION -> ORDER_PARTITION;
        });
    return this;
  }

  /** The same as {@link Order#KEY}. */
  public Subscription onePerKey() {
    open.setOnePerKey(true);
    return this;
  }

  public Subscription deadLetters(String topic, int maxAttempts) {
    open.getRetryBuilder().setDeadLetterTopic(topic).setMaxAttempts(maxAttempts);
    return this;
  }

  /** The delays after the first failure, the second, and so on. The last repeats. */
  public Subscription backoff(Duration... steps) {
    List.of(steps).forEach(step -> open.getRetryBuilder().addBackoff(message(step)));
    return this;
  }

  public Subscription retryTopic(String topic) {
    open.getRetryBuilder().setRetryTopic(topic);
    return this;
  }

  /**
   * It keeps an outage, in which most records fail, from using up their attempts. It is on by
   * default.
   */
  public Subscription circuitBreaker(boolean isOn) {
    hasCircuitBreaker = isOn;
    return this;
  }

  public Subscription transactional() {
    open.setTransactional(true);
    return this;
  }

  public Subscription filter(RecordFilter filter) {
    open.setFilter(filter);
    return this;
  }

  public Subscription decode() {
    open.setDecode(true);
    return this;
  }

  /** Return once every record that is in the log now is handled. */
  public Subscription stopAtEnd() {
    open.getEndBuilder().getPositionBuilder().setLatest(true);
    return this;
  }

  /**
   * A handler that takes longer is interrupted, and has failed. If it has not returned 10 seconds
   * later, or after as long again if that is less, its place goes to another. The default is an
   * hour.
   */
  public Subscription maxProcessingTime(Duration limit) {
    maxProcessingTime = limit;
    return this;
  }

  /** For a handler of lists. The defaults are 100 records and one second. */
  public Subscription batches(int size, Duration wait) {
    batchSize = size;
    batchWait = wait;
    return this;
  }

  /** Fail unless every named topic exists, and at least one topic matches. */
  public Subscription requireTopics() {
    open.setRequireTopics(true);
    return this;
  }

  /** The callbacks run one after another on a thread of their own, in the order of their events. */
  public Subscription onAssigned(OnAssigned callback) {
    onAssigned = callback;
    return this;
  }

  public Subscription onRevoked(OnRevoked callback) {
    onRevoked = callback;
    return this;
  }

  /** It is given all the topics that match, whenever they change. */
  public Subscription onTopics(Handler<List<String>> callback) {
    onTopics = callback;
    return this;
  }

  public Subscription onNotice(Handler<Notice> callback) {
    onNotice = callback;
    return this;
  }

  /** Sets any other field of the protocol, such as the window and the drain timeout. */
  public Subscription merge(Open fields) {
    open.mergeFrom(fields);
    return this;
  }

  Callbacks.Given callbacks() {
    return new Callbacks.Given(onAssigned, onRevoked, onTopics, onNotice);
  }

  /** The group, the queue or the broadcast's prefix, of which at most one is set. */
  String groupName() {
    return open.getGroup().getId() + open.getQueue().getId() + open.getBroadcast().getPrefix();
  }

  Work work(Transformer<List<TopicRecord>> handler, boolean isBatched) {
    int size = isBatched ? batchSize : 1;
    if (instanceId != null && !open.hasGroup()) {
      throw new IllegalArgumentException("instanceId needs a group");
    } else if (concurrency < 1 || size < 1 || maxProcessingTime.toMillis() < 1) {
      throw new IllegalArgumentException(
          "the concurrency, the batch size and maxProcessingTime must be above zero");
    }
    var complete = open.clone().setPacked(true).setReportReadiness(true).setReportPositions(true);
    complete.setConfirmRebalances(onAssigned != null || onRevoked != null);
    if (instanceId != null) {
      complete.getGroupBuilder().setInstanceId(instanceId);
    }
    int capacity = concurrency * size;
    var window = complete.getWindowBuilder();
    if (open.hasQueue() && window.getMaxRecords() == 0) {
      // What it cannot begin now is left to other workers.
      window.setMaxRecords(capacity);
    } else if (window.getAuto() || window.getMaxRecords() == 0) {
      window.setAuto(true);
      window.setMinRecords(window.getMinRecords() == 0 ? 2 * capacity : window.getMinRecords());
    }
    if (complete.getWindow().getMaxMessageBytes() == 0) {
      complete.getWindowBuilder().setMaxMessageBytes(DEFAULT_MAX_MESSAGE_BYTES);
    }
    if (complete.getWindow().getConcurrency() == 0) {
      complete.getWindowBuilder().setConcurrency(concurrency);
    }
    if (open.getAckMode() != AckMode.ACK_MODE_AUTO) {
      boolean isChosen = open.getOrder() != ORDER_UNSPECIFIED || open.getOnePerKey();
      if (!isChosen && !open.hasQueue() && open.getRetry().getRetryTopic().isEmpty()) {
        complete.setOrder(isBatched || concurrency == 1 ? ORDER_PARTITION : ORDER_KEY);
      }
      if (open.hasGroup() && open.getPartitionsCount() == 0) {
        complete.setTakeover(Takeover.getDefaultInstance());
      }
      if (hasCircuitBreaker) {
        complete.getRetryBuilder().setCircuitBreaker(true);
      }
    }
    boolean hasDeadLetters = open.hasQueue() || !open.getRetry().getDeadLetterTopic().isEmpty();
    return new Work(
        handler,
        complete,
        concurrency,
        isBatched,
        size,
        batchWait,
        maxProcessingTime,
        hasDeadLetters,
        new FailureLog());
  }

  static com.google.protobuf.Duration message(Duration duration) {
    var message = com.google.protobuf.Duration.newBuilder();
    return message.setSeconds(duration.getSeconds()).setNanos(duration.getNano()).build();
  }

  /**
   * What the sessions of one consumer share. Without a group's commits to go on from, each keeps
   * offsets in {@code open} for the next.
   */
  record Work(
      Transformer<List<TopicRecord>> handler,
      Open.Builder open,
      int concurrency,
      boolean isBatched,
      int batchSize,
      Duration batchWait,
      Duration maxProcessingTime,
      boolean hasDeadLetters,
      FailureLog log) {}
}
