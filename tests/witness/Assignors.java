import com.fasterxml.jackson.databind.JsonNode;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.clients.consumer.ConsumerPartitionAssignor.Subscription;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.consumer.RoundRobinAssignor;

/** Says what a Java leader would assign, without a group. */
final class Assignors {
  private Assignors() {}

  /** Returns the topic and number of each partition, by member id. */
  static Object assign(JsonNode request) {
    Map<String, Integer> counts = new HashMap<>();
    for (var topic : request.path("counts").properties()) {
      counts.put(topic.getKey(), topic.getValue().asInt());
    }
    Map<String, Subscription> subscriptions = new HashMap<>();
    for (JsonNode member : request.path("members")) {
      List<String> topics = new ArrayList<>();
      member.path("topics").forEach(topic -> topics.add(topic.asText()));
      var subscription = new Subscription(topics);
      subscription.setGroupInstanceId(
          Optional.of(member.path("instance").asText()).filter(id -> !id.isEmpty()));
      subscriptions.put(member.path("id").asText(), subscription);
    }
    var assigned =
        switch (request.path("assignor").asText()) {
          case "range" -> new RangeAssignor().assign(counts, subscriptions);
          case "roundrobin" -> new RoundRobinAssignor().assign(counts, subscriptions);
          default -> throw new IllegalArgumentException(request.toString());
        };
    Map<String, Object> result = new HashMap<>();
    assigned.forEach(
        (id, held) ->
            result.put(id, held.stream().map(it -> List.of(it.topic(), it.partition())).toList()));
    return result;
  }
}
