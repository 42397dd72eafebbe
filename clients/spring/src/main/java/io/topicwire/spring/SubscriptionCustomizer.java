package io.topicwire.spring;

import io.topicwire.Subscription;

/** A bean of this type sets what the annotation does not, such as a filter or a callback. */
@FunctionalInterface
public interface SubscriptionCustomizer {
  /** It is called for each listener, before that starts. */
  void customize(String listenerId, Subscription subscription);
}
