import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.FutureTask;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;

/** Members of Streams and share groups. Each hangs at the first record that has a key. */
final class Applications {
  private final String bootstrap;
  private final Map<String, Application> byGroup = new ConcurrentHashMap<>();

  private record Application(CountDownLatch stop, FutureTask<Object> task) {}

  Applications(String bootstrap) {
    this.bootstrap = bootstrap;
  }

  Object start(JsonNode request) {
    String group = request.path("group").asText();
    String topic = request.path("topic").asText();
    boolean isStreams = request.path("type").asText().equals("streams");
    var stop = new CountDownLatch(1);
    var task =
        new FutureTask<>(() -> isStreams ? streams(group, topic, stop) : share(group, topic, stop));
    byGroup.put(group, new Application(stop, task));
    new Thread(task).start();
    return true;
  }

  Object stop(JsonNode request) throws Exception {
    Application application = byGroup.remove(request.path("group").asText());
    application.stop().countDown();
    return application.task().get();
  }

  private Object streams(String group, String topic, CountDownLatch stop) {
    var settings = new Properties();
    settings.put("bootstrap.servers", bootstrap);
    settings.put("application.id", group);
    settings.put("client.id", "application");
    settings.put("group.protocol", "streams");
    settings.put("commit.interval.ms", "100");
    var topology = new StreamsBuilder();
    topology.stream(topic, Consumed.with(Serdes.ByteArray(), Serdes.ByteArray()))
        .filter((key, value) -> key != null)
        .foreach((key, value) -> await(stop));
    try (var streams = new KafkaStreams(topology.build(), settings)) {
      streams.start();
      await(stop);
    }
    return true;
  }

  /** Returns the offsets that it has accepted. */
  private Object share(String group, String topic, CountDownLatch stop) {
    Map<String, Object> settings =
        Map.of("bootstrap.servers", bootstrap, "group.id", group, "client.id", "application");
    var bytes = new ByteArrayDeserializer();
    List<Long> offsets = new ArrayList<>();
    try (var consumer = new KafkaShareConsumer<>(settings, bytes, bytes)) {
      consumer.subscribe(List.of(topic));
      while (stop.getCount() > 0) {
        for (var record : consumer.poll(Duration.ofMillis(50))) {
          if (record.key() != null) {
            await(stop);
          }
          offsets.add(record.offset());
        }
        consumer.commitSync();
      }
    }
    return offsets;
  }

  private static void await(CountDownLatch stop) {
    try {
      stop.await();
    } catch (InterruptedException error) {
      Thread.currentThread().interrupt();
    }
  }
}
