package conformance;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.topicwire.Assignment;
import io.topicwire.OnAssigned;
import io.topicwire.OnRevoked;
import io.topicwire.Output;
import io.topicwire.Partition;
import io.topicwire.TopicRecord;
import io.topicwire.spring.TopicwireListener;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.aopalliance.intercept.MethodInterceptor;
import org.springframework.aop.Advisor;
import org.springframework.aop.support.DefaultPointcutAdvisor;
import org.springframework.aop.support.annotation.AnnotationMatchingPointcut;
import org.springframework.beans.factory.DisposableBean;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.beans.factory.config.BeanDefinition;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Profile;
import org.springframework.context.annotation.Role;
import org.springframework.context.event.ContextClosedEvent;
import org.springframework.context.event.EventListener;
import org.springframework.stereotype.Component;

/**
 * An application with no web server, whose listener is behind a proxy as a transactional one is.
 */
@SpringBootApplication(proxyBeanMethods = false)
public class Ledger {
  record Payment(String accountId, int amount) {}

  @Component
  static class Payments implements OnAssigned, OnRevoked {
    @Value("${hold}")
    String hold;

    @TopicwireListener(
        topics = "${topic}",
        group = "${topic}",
        maxAttempts = "9",
        deadLetterTopic = "${topic}.dead",
        batchSize = "10",
        batchWait = "10ms")
    public List<Output> book(List<Payment> payments, List<TopicRecord> records) throws Exception {
      System.out.println("> began " + payments);
      while (Files.exists(Path.of(hold))) {
        Thread.sleep(20);
      }
      String topic = records.get(0).topic() + ".booked";
      return payments.stream()
          .map(it -> new Output(topic, null, it.accountId.getBytes(UTF_8)))
          .toList();
    }

    @Override
    public Map<Partition, Long> assigned(List<Assignment> partitions) {
      return Map.of(partitions.get(0).partition(), 1L);
    }

    @Override
    public void revoked(List<Partition> partitions, boolean lost) {
      System.out.println("> revoked " + lost);
    }
  }

  @Component
  @Profile("future")
  static class Future {
    @TopicwireListener(topics = "${topic}", group = "${topic}")
    public CompletableFuture<Void> later(String value) {
      return new CompletableFuture<>();
    }
  }

  @Component
  @Profile("final")
  static class Final {
    @TopicwireListener(topics = "${topic}", group = "${topic}")
    public final void onProxy(String value) {}
  }

  @Bean
  @Role(BeanDefinition.ROLE_INFRASTRUCTURE)
  static Advisor transactions() {
    MethodInterceptor commit =
        call -> {
          Object result = call.proceed();
          System.out.println("> committed");
          return result;
        };
    return new DefaultPointcutAdvisor(
        AnnotationMatchingPointcut.forMethodAnnotation(TopicwireListener.class), commit);
  }

  @Bean
  DisposableBean database() {
    return () -> System.out.println("> the database has closed");
  }

  @EventListener(ContextClosedEvent.class)
  void onClose() {
    System.out.println("> closing");
  }

  public static void main(String[] arguments) {
    SpringApplication.run(Ledger.class, arguments);
  }
}
