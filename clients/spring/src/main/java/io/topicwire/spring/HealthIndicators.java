package io.topicwire.spring;

import io.topicwire.RunningConsumer;
import java.util.LinkedHashMap;
import java.util.Map;
import org.springframework.boot.actuate.health.Health;
import org.springframework.boot.actuate.health.HealthIndicator;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.boot.autoconfigure.condition.ConditionalOnProperty;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;

/**
 * The health indicator {@code topicwire}, which is UP only while every listener is ready. Spring
 * Boot 4 has its types in another package.
 */
final class HealthIndicators {
  private static final String SWITCH = "management.health.topicwire.enabled";

  private HealthIndicators() {}

  private static String status(TopicwireListeners listeners) {
    if (!listeners.isRunning()) {
      return "OUT_OF_SERVICE";
    }
    return listeners.all().values().stream().allMatch(RunningConsumer::isReady) ? "UP" : "DOWN";
  }

  private static Map<String, Object> details(TopicwireListeners listeners) {
    Map<String, Object> all = new LinkedHashMap<>();
    listeners
        .all()
        .forEach(
            (id, consumer) -> {
              Map<String, Object> details = new LinkedHashMap<>();
              details.put("ready", consumer.isReady());
              details.put("running", consumer.isRunning());
              details.put("paused", consumer.isPaused());
              details.put("topics", consumer.topics().size());
              details.put("partitions", consumer.partitions().size());
              consumer.lastError().ifPresent(error -> details.put("error", error.toString()));
              all.put(id, details);
            });
    return all;
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(HealthIndicator.class)
  @ConditionalOnProperty(name = SWITCH, matchIfMissing = true)
  static class ForBoot3 {
    @Bean
    HealthIndicator topicwireHealthIndicator(TopicwireListeners listeners) {
      return () -> Health.status(status(listeners)).withDetails(details(listeners)).build();
    }
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(org.springframework.boot.health.contributor.HealthIndicator.class)
  @ConditionalOnProperty(name = SWITCH, matchIfMissing = true)
  static class ForBoot4 {
    @Bean
    org.springframework.boot.health.contributor.HealthIndicator topicwireHealthIndicator(
        TopicwireListeners listeners) {
      return () ->
          org.springframework.boot.health.contributor.Health.status(status(listeners))
              .withDetails(details(listeners))
              .build();
    }
  }
}
