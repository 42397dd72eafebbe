package io.topicwire.spring;

import io.topicwire.Client;
import io.topicwire.OnAssigned;
import io.topicwire.OnRevoked;
import io.topicwire.RunningConsumer;
import java.lang.reflect.Method;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.function.Supplier;
import org.springframework.aop.framework.autoproxy.AutoProxyUtils;
import org.springframework.aop.scope.ScopedProxyUtils;
import org.springframework.beans.factory.config.EmbeddedValueResolver;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.context.SmartLifecycle;
import org.springframework.core.MethodIntrospector;
import org.springframework.core.annotation.AnnotatedElementUtils;
import org.springframework.util.Assert;
import org.springframework.util.ClassUtils;

/**
 * Starts the listeners once the application's other beans have started, and stops them before any
 * of those stops.
 */
public final class TopicwireListeners implements SmartLifecycle {
  /**
   * It is later than the web server's phases, and leaves room for beans that must be later still.
   */
  public static final int PHASE = Integer.MAX_VALUE - 100;

  private final ConfigurableApplicationContext context;
  private final Client client;
  private final Subscriptions subscriptions;
  private volatile Map<String, RunningConsumer> consumers = Map.of();
  private volatile boolean isRunning;

  TopicwireListeners(
      ConfigurableApplicationContext context, Client client, TopicwireProperties properties) {
    this.context = context;
    this.client = client;
    subscriptions =
        new Subscriptions(new EmbeddedValueResolver(context.getBeanFactory()), properties);
  }

  /** The handle on a listener, with which to pause it or to wait until it has caught up. */
  public RunningConsumer get(String id) {
    RunningConsumer consumer = consumers.get(id);
    Assert.isTrue(
        consumer != null, () -> "no listener " + id + " has started, only " + consumers.keySet());
    return consumer;
  }

  /** By their ids. */
  public Map<String, RunningConsumer> all() {
    return consumers;
  }

  @Override
  public synchronized void start() {
    if (isRunning) {
      return;
    }
    // All are checked before any starts.
    Map<String, Supplier<RunningConsumer>> listeners = new TreeMap<>();
    for (String name : context.getBeanNamesForType(Object.class)) {
      annotatedMethods(name)
          .forEach((method, annotation) -> add(listeners, name, method, annotation));
    }
    Map<String, RunningConsumer> started = new TreeMap<>();
    try {
      listeners.forEach((id, listener) -> started.put(id, listener.get()));
    } catch (RuntimeException error) {
      stopAll(started);
      throw error;
    }
    consumers = Collections.unmodifiableMap(started);
    isRunning = true;
  }

  /** It blocks, so that Spring's own limit for a phase cannot close a bean under a running call. */
  @Override
  public synchronized void stop() {
    isRunning = false;
    stopAll(consumers);
  }

  @Override
  public boolean isRunning() {
    return isRunning;
  }

  @Override
  public boolean isAutoStartup() {
    return subscriptions.properties().autoStartup();
  }

  @Override
  public int getPhase() {
    return PHASE;
  }

  private static void stopAll(Map<String, RunningConsumer> running) {
    running.values().forEach(RunningConsumer::stop);
    for (RunningConsumer consumer : running.values()) {
      try {
        consumer.close();
      } catch (RuntimeException logged) {
        // The consumer has logged its failure, and the others must still be waited for.
      }
    }
  }

  private Map<Method, TopicwireListener> annotatedMethods(String beanName) {
    Class<?> type = AutoProxyUtils.determineTargetClass(context.getBeanFactory(), beanName);
    // Spring's own beans may name classes that the application does not have.
    if (type == null
        || ScopedProxyUtils.isScopedTarget(beanName)
        || type.getName().startsWith("org.springframework.")) {
      return Map.of();
    }
    MethodIntrospector.MetadataLookup<TopicwireListener> lookup =
        method -> AnnotatedElementUtils.findMergedAnnotation(method, TopicwireListener.class);
    return MethodIntrospector.selectMethods(ClassUtils.getUserClass(type), lookup);
  }

  private void add(
      Map<String, Supplier<RunningConsumer>> listeners,
      String beanName,
      Method method,
      TopicwireListener annotation) {
    try {
      String id =
          annotation.id().isEmpty()
              ? beanName + "." + method.getName()
              : subscriptions.text(annotation.id());
      Assert.state(
          !listeners.containsKey(id), () -> "another listener has the id " + id + "; set id");
      Object bean = context.getBean(beanName);
      var subscription = subscriptions.of(annotation);
      // A queue's workers share their partitions, so nothing is assigned to one.
      boolean hasPartitions = subscriptions.text(annotation.queue()).isEmpty();
      if (hasPartitions && bean instanceof OnAssigned callback) {
        subscription.onAssigned(callback);
      }
      if (hasPartitions && bean instanceof OnRevoked callback) {
        subscription.onRevoked(callback);
      }
      context
          .getBeanProvider(SubscriptionCustomizer.class)
          .orderedStream()
          .forEach(it -> it.customize(id, subscription));
      boolean isBatched = !subscriptions.text(annotation.batchSize()).isEmpty();
      var handler = new ListenerMethod(bean, method, isBatched, context);
      listeners.put(
          id,
          () ->
              isBatched
                  ? client.startTransformBatches(subscription, handler)
                  : client.startTransform(
                      subscription, record -> handler.transform(List.of(record))));
    } catch (IllegalStateException | IllegalArgumentException mistake) {
      throw new IllegalStateException(
          "@TopicwireListener on " + method + ": " + mistake.getMessage(), mistake);
    }
  }
}
