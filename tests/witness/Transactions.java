import com.fasterxml.jackson.databind.JsonNode;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Java's side of exactly-once: a reader of committed records, and the usual loop. */
final class Transactions {
  private static final ByteArrayDeserializer BYTES = new ByteArrayDeserializer();

  private Transactions() {}

  /** The header `order` of every committed record, once no transaction is open before the end. */
  static Object orderNumbers(String bootstrap, JsonNode request) {
    Map<String, Object> all = Map.of("bootstrap.servers", bootstrap);
    Map<String, Object> committed =
        Map.of("bootstrap.servers", bootstrap, "isolation.level", "read_committed");
    try (var watermarks = new KafkaConsumer<>(all, BYTES, BYTES);
        var consumer = new KafkaConsumer<>(committed, BYTES, BYTES)) {
      var partitions =
          consumer.partitionsFor(request.path("topic").asText()).stream()
              .map(it -> new TopicPartition(it.topic(), it.partition()))
              .toList();
      var ends = watermarks.endOffsets(partitions);
      consumer.assign(partitions);
      consumer.seekToBeginning(partitions);
      List<Integer> numbers = new ArrayList<>();
      while (partitions.stream().anyMatch(it -> consumer.position(it) < ends.get(it))) {
        for (var record : consumer.poll(Duration.ofMillis(50))) {
          byte[] number = record.headers().lastHeader("order").value();
          numbers.add(Integer.valueOf(new String(number, StandardCharsets.UTF_8)));
        }
      }
      return numbers;
    }
  }

  /**
   * Copies `count` records in transactions of `millis` each. Returns the seconds from the first
   * record to the last commit.
   */
  static Object transform(String bootstrap, JsonNode request) {
    String group = request.path("group").asText();
    String output = request.path("output").asText();
    Map<String, Object> reading = new HashMap<>();
    reading.put("bootstrap.servers", bootstrap);
    reading.put("group.id", group);
    reading.put("auto.offset.reset", "earliest");
    reading.put("enable.auto.commit", false);
    reading.put("isolation.level", "read_committed");
    reading.put("max.poll.records", 10_000);
    reading.put("receive.buffer.bytes", 2 << 20);
    Map<String, Object> writing = new HashMap<>(Cluster.settings(request));
    writing.put("bootstrap.servers", bootstrap);
    writing.put("transactional.id", group);
    var bytes = new ByteArraySerializer();
    try (var consumer = new KafkaConsumer<>(reading, BYTES, BYTES);
        var producer = new KafkaProducer<>(writing, bytes, bytes)) {
      producer.initTransactions();
      consumer.subscribe(List.of(request.path("topic").asText()));
      long left = request.path("count").asLong();
      long began = 0;
      while (left > 0) {
        producer.beginTransaction();
        long due = System.nanoTime() + request.path("millis").asLong() * 1_000_000;
        Map<TopicPartition, OffsetAndMetadata> offsets = new HashMap<>();
        while (left > 0 && (offsets.isEmpty() || System.nanoTime() < due)) {
          var records = consumer.poll(Duration.ofMillis(10));
          if (began == 0 && !records.isEmpty()) {
            began = System.nanoTime();
          }
          records.forEach(it -> producer.send(new ProducerRecord<>(output, it.key(), it.value())));
          offsets.putAll(records.nextOffsets());
          left -= records.count();
        }
        producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
        producer.commitTransaction();
      }
      return (System.nanoTime() - began) / 1e9;
    }
  }
}
