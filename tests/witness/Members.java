import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.FutureTask;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.serialization.StringDeserializer;

/** Native members of consumer groups, with Java's automatic commits, each known by a name. */
final class Members {
  private final String bootstrap;
  private final Map<String, Member> members = new ConcurrentHashMap<>();

  Members(String bootstrap) {
    this.bootstrap = bootstrap;
  }

  private static final class Member {
    final ConcurrentLinkedQueue<Object> seen = new ConcurrentLinkedQueue<>();
    volatile boolean leaving;
    volatile boolean hanging;
    volatile long workMillis;
    FutureTask<Object> task;
  }

  Object join(JsonNode request) {
    String name = request.path("name").asText();
    Map<String, Object> settings = new HashMap<>();
    settings.put("bootstrap.servers", bootstrap);
    settings.put("group.id", request.path("group").asText());
    settings.put("client.id", name);
    settings.put("auto.offset.reset", "earliest");
    settings.putAll(Cluster.settings(request));
    Member member = new Member();
    member.task = new FutureTask<>(() -> consume(member, settings, request));
    members.put(name, member);
    new Thread(member.task).start();
    return true;
  }

  private static Object consume(Member member, Map<String, Object> settings, JsonNode request)
      throws InterruptedException {
    var text = new StringDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, text, text)) {
      if (request.has("classic-pattern")) {
        consumer.subscribe(Pattern.compile(request.get("classic-pattern").asText()));
      } else if (request.has("pattern")) {
        consumer.subscribe(new SubscriptionPattern(request.get("pattern").asText()));
      } else if (request.has("partition")) {
        consumer.assign(List.of(Cluster.partition(request)));
      } else {
        consumer.subscribe(List.of(request.path("topic").asText()));
      }
      while (!member.leaving) {
        if (member.hanging) {
          consumer.pause(consumer.assignment());
        }
        for (var record : consumer.poll(Duration.ofMillis(20))) {
          member.seen.add(List.of(record.topic(), record.partition(), record.offset()));
          if (member.workMillis > 0) {
            Thread.sleep(member.workMillis);
          }
        }
      }
    }
    return member.seen;
  }

  /** The topic, partition and offset of each record so far. */
  Object seen(JsonNode request) {
    return List.copyOf(members.get(request.path("name").asText()).seen);
  }

  Object pace(JsonNode request) {
    members.get(request.path("name").asText()).workMillis = request.path("millis").asLong();
    return true;
  }

  Object hang(JsonNode request) {
    members.get(request.path("name").asText()).hanging = true;
    return true;
  }

  /** Returns all that it saw. */
  Object leave(JsonNode request) throws Exception {
    Member member = members.remove(request.path("name").asText());
    member.leaving = true;
    return member.task.get();
  }
}
