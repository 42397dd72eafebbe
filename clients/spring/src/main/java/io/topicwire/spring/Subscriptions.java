package io.topicwire.spring;

import io.topicwire.Subscription;
import io.topicwire.v1.Open;
import java.time.Duration;
import java.util.Locale;
import java.util.function.Consumer;
import java.util.stream.Stream;
import org.springframework.boot.convert.DurationStyle;
import org.springframework.util.Assert;
import org.springframework.util.StringValueResolver;

/** Turns an annotation and the application's properties into a subscription. */
record Subscriptions(StringValueResolver placeholders, TopicwireProperties properties) {
  Subscription of(TopicwireListener given) {
    String[] topics = list(given.topics()).toArray(String[]::new);
    String pattern = text(given.pattern());
    Assert.state(
        (topics.length == 0) != pattern.isEmpty(), "set exactly one of topics and pattern");
    var subscription =
        pattern.isEmpty() ? Subscription.topics(topics) : Subscription.pattern(pattern);
    long kinds =
        Stream.of(given.group(), given.broadcast(), given.queue())
            .filter(it -> !text(it).isEmpty())
            .count();
    Assert.state(kinds == 1, "set exactly one of group, broadcast and queue");
    ifSet(given.group(), subscription::group);
    ifSet(given.broadcast(), subscription::broadcast);
    ifSet(given.queue(), subscription::queue);
    switch (text(given.start()).toLowerCase(Locale.ROOT)) {
      case "earliest" -> subscription.startAtEarliest();
      case "latest" -> subscription.startAtLatest();
      case "" -> {}
      default -> throw new IllegalStateException("start must be earliest or latest");
    }
    ifSet(given.concurrency(), count -> subscription.concurrency(Integer.parseInt(count)));
    ifSet(
        given.order(),
        order -> subscription.order(Subscription.Order.valueOf(order.toUpperCase(Locale.ROOT))));
    ifSet(
        given.batchSize(),
        size ->
            subscription.batches(
                Integer.parseInt(size), DurationStyle.detectAndParse(text(given.batchWait()))));
    addRetries(subscription, given);
    var rest = Open.newBuilder().setDecode(given.decode()).setTransactional(given.transactional());
    rest.setRequireTopics(given.requireTopics());
    if (properties.drainTimeout() != null) {
      Duration timeout = properties.drainTimeout();
      rest.getDrainTimeoutBuilder().setSeconds(timeout.getSeconds()).setNanos(timeout.getNano());
    }
    if (properties.maxProcessingTime() != null) {
      subscription.maxProcessingTime(properties.maxProcessingTime());
    }
    return subscription.merge(rest.build());
  }

  String text(String value) {
    return placeholders.resolveStringValue(value).strip();
  }

  private void addRetries(Subscription subscription, TopicwireListener given) {
    String attempts = text(given.maxAttempts());
    String deadLetters = text(given.deadLetterTopic());
    // A queue has a dead-letter topic of its own.
    boolean isComplete =
        attempts.isEmpty() == deadLetters.isEmpty()
            || deadLetters.isEmpty() && !text(given.queue()).isEmpty();
    Assert.state(isComplete, "set both maxAttempts and deadLetterTopic, or neither");
    if (!attempts.isEmpty()) {
      subscription.deadLetters(deadLetters, Integer.parseInt(attempts));
    }
    ifSet(given.retryTopic(), subscription::retryTopic);
    subscription.backoff(
        list(given.backoff()).map(DurationStyle::detectAndParse).toArray(Duration[]::new));
  }

  private void ifSet(String value, Consumer<String> action) {
    Stream.of(text(value)).filter(it -> !it.isEmpty()).forEach(action);
  }

  private Stream<String> list(String[] values) {
    return Stream.of(values)
        .flatMap(it -> Stream.of(text(it).split(",")))
        .map(String::strip)
        .filter(it -> !it.isEmpty());
  }
}
