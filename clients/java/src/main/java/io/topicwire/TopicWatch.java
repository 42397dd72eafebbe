package io.topicwire;

import static io.topicwire.Pool.LOG;
import static java.lang.System.Logger.Level.WARNING;

import io.grpc.ManagedChannel;
import io.grpc.StatusRuntimeException;
import io.topicwire.TopicEvent.Kind;
import io.topicwire.v1.Topic;
import io.topicwire.v1.TopicServiceGrpc;
import io.topicwire.v1.WatchTopicsRequest;
import io.topicwire.v1.WatchTopicsResponse;
import java.time.Instant;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ThreadLocalRandom;
import java.util.function.Consumer;

/**
 * Follows topics through reconnects. It turns the list with which each stream begins into the
 * changes since the last.
 */
final class TopicWatch {
  private final Connector connector;
  private final Consumer<TopicEvent> listener;
  private final Map<String, Topic> known = new HashMap<>();

  /** The topics that the present stream has yet to list. */
  private final Set<String> unlisted = new HashSet<>();

  private boolean hasSynced;
  private boolean hasOpened;
  private long delay = Reopener.FIRST_DELAY_MS;

  TopicWatch(Connector connector, Consumer<TopicEvent> listener) {
    this.connector = connector;
    this.listener = listener;
  }

  void run(WatchTopicsRequest request) throws InterruptedException {
    Instant giveUpAt = Instant.now().plus(connector.timeout());
    while (true) {
      TopicwireException error = stream(request);
      if (Thread.interrupted()) {
        throw new InterruptedException();
      }
      boolean isUnreachable =
          !hasOpened && error.reason().isEmpty() && Instant.now().isAfter(giveUpAt);
      if (isUnreachable || !connector.mayRetry(error, hasOpened)) {
        throw error;
      }
      LOG.log(WARNING, "the watch of topics has ended, and begins again: {0}", error.getMessage());
      Thread.sleep(ThreadLocalRandom.current().nextLong(delay / 2, delay));
      delay = Math.min(2 * delay, Reopener.LONGEST_DELAY_MS);
    }
  }

  private TopicwireException stream(WatchTopicsRequest request) {
    unlisted.addAll(known.keySet());
    ManagedChannel channel = connector.connect();
    try {
      var responses = TopicServiceGrpc.newBlockingStub(channel).watchTopics(request);
      while (true) {
        // The listener's own exceptions are not the stream's.
        try {
          if (!responses.hasNext()) {
            return TopicwireException.from(
                io.grpc.Status.UNAVAILABLE.withDescription("the stream has ended"),
                null,
                connector.address);
          }
        } catch (StatusRuntimeException error) {
          return TopicwireException.from(error.getStatus(), error.getTrailers(), connector.address);
        }
        apply(responses.next());
      }
    } finally {
      channel.shutdownNow();
    }
  }

  private void apply(WatchTopicsResponse response) {
    hasOpened = true;
    delay = Reopener.FIRST_DELAY_MS;
    switch (response.getEventCase()) {
      case EXISTING -> put(response.getExisting());
      case CREATED -> put(response.getCreated());
      case CHANGED -> put(response.getChanged());
      case DELETED -> remove(response.getDeleted().getName());
      case SYNCED -> {
        unlisted.forEach(this::remove);
        unlisted.clear();
        if (!hasSynced) {
          hasSynced = true;
          listener.accept(new TopicEvent(Kind.SYNCED, Topic.getDefaultInstance()));
        }
      }
      case STALE ->
          LOG.log(
              WARNING,
              "{0}: {1}",
              response.getStale().getReason(),
              response.getStale().getMessage());
      default -> {}
    }
  }

  private void put(Topic topic) {
    unlisted.remove(topic.getName());
    if (!known.getOrDefault(topic.getName(), topic).getId().equals(topic.getId())) {
      remove(topic.getName());
    }
    Topic old = known.put(topic.getName(), topic);
    if (old == null) {
      listener.accept(new TopicEvent(hasSynced ? Kind.CREATED : Kind.EXISTING, topic));
    } else if (!old.equals(topic)) {
      listener.accept(new TopicEvent(Kind.CHANGED, topic));
    }
  }

  private void remove(String name) {
    listener.accept(new TopicEvent(Kind.DELETED, known.remove(name)));
  }
}
