import com.fasterxml.jackson.databind.JsonNode;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Future;
import java.util.zip.CRC32C;
import org.apache.kafka.clients.consumer.ConsumerGroupMetadata;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Writes and reads records. Keys and values travel as base64. */
final class Records {
  private final String bootstrap;
  private final Map<String, KafkaProducer<byte[], byte[]>> transactions = new ConcurrentHashMap<>();

  Records(String bootstrap) {
    this.bootstrap = bootstrap;
  }

  /**
   * Returns each record's partition and offset. A transaction stays open until it is ended, and may
   * commit one offset for a group.
   */
  Object write(JsonNode request) throws Exception {
    var producer = producer(request);
    Object transaction = Cluster.settings(request).get("transactional.id");
    if (transaction != null) {
      producer.initTransactions();
      producer.beginTransaction();
      transactions.put(transaction.toString(), producer);
    }
    List<Future<RecordMetadata>> sent = new ArrayList<>();
    for (JsonNode record : request.path("records")) {
      sent.add(producer.send(record(request.path("topic").asText(), record)));
    }
    if (request.has("group")) {
      var partition = Cluster.partition(request);
      var offset = new OffsetAndMetadata(request.path("offset").asLong());
      producer.sendOffsetsToTransaction(Map.of(partition, offset), nonMember(request));
    }
    producer.flush();
    List<Object> places = new ArrayList<>();
    for (var result : sent) {
      places.add(List.of(result.get().partition(), result.get().offset()));
    }
    if (transaction == null) {
      producer.close();
    }
    return places;
  }

  /**
   * Writes JSON orders, numbered from `first`, with a key for each customer and two headers.
   * `padding` adds spaces to the key, the value or a header, and `partitions` spreads them evenly.
   */
  Object writeOrders(JsonNode request) throws Exception {
    String topic = request.path("topic").asText();
    int first = request.path("first").asInt();
    int partitions = request.path("partitions").asInt();
    JsonNode padding = request.path("padding");
    List<Future<RecordMetadata>> sent = new ArrayList<>();
    try (var producer = producer(request)) {
      for (int number = first; number < first + request.path("count").asInt(); number++) {
        String customer = "customer-" + number % 997;
        String value = "{\"order\":" + number + ",\"customer\":\"" + customer + "\"}";
        var record =
            new ProducerRecord<>(
                topic,
                partitions == 0 ? null : Integer.valueOf(number % partitions),
                padded(customer, padding.path("key").asInt()),
                padded(value, padding.path("value").asInt()));
        record.headers().add("content-type", padded("application/json", 0));
        record.headers().add("order", padded("" + number, padding.path("header").asInt()));
        sent.add(producer.send(record));
      }
    }
    for (var result : sent) {
      result.get();
    }
    return sent.size();
  }

  private static byte[] padded(String text, int spaces) {
    return (text + " ".repeat(spaces)).getBytes(StandardCharsets.UTF_8);
  }

  private KafkaProducer<byte[], byte[]> producer(JsonNode request) {
    Map<String, Object> settings = new HashMap<>();
    settings.put("bootstrap.servers", bootstrap);
    settings.put("max.request.size", 20_000_000);
    settings.put("batch.size", 200_000);
    settings.put("retry.backoff.ms", 10);
    // A partition that has just been created can refuse the first batch and take the second.
    settings.put("max.in.flight.requests.per.connection", 1);
    settings.putAll(Cluster.settings(request));
    var bytes = new ByteArraySerializer();
    return new KafkaProducer<>(settings, bytes, bytes);
  }

  private ConsumerGroupMetadata nonMember(JsonNode request) {
    Map<String, Object> settings =
        Map.of("bootstrap.servers", bootstrap, "group.id", request.path("group").asText());
    var bytes = new ByteArrayDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
      return consumer.groupMetadata();
    }
  }

  private static ProducerRecord<byte[], byte[]> record(String topic, JsonNode given)
      throws IOException {
    var record =
        new ProducerRecord<>(
            topic,
            given.has("partition") ? Integer.valueOf(given.get("partition").asInt()) : null,
            given.has("timestamp") ? Long.valueOf(given.get("timestamp").asLong()) : null,
            given.path("key").binaryValue(),
            given.has("size")
                ? new byte[given.get("size").asInt()]
                : given.path("value").binaryValue());
    for (JsonNode header : given.path("headers")) {
      record.headers().add(header.get(0).asText(), header.get(1).binaryValue());
    }
    return record;
  }

  Object endTransaction(JsonNode request) {
    try (var producer = transactions.remove(request.path("transaction").asText())) {
      if (request.path("commit").asBoolean()) {
        producer.commitTransaction();
      } else {
        producer.abortTransaction();
      }
    }
    return true;
  }

  /** Sends the bytes of one record to partition 0 as they are. Returns Kafka's error code. */
  Object forge(JsonNode request) throws IOException {
    byte[] record = request.path("record").binaryValue();
    byte[] topic = request.path("topic").asText().getBytes(StandardCharsets.UTF_8);
    long now = System.currentTimeMillis();

    ByteBuffer checked = ByteBuffer.allocate(40 + record.length);
    checked.putShort((short) 0).putInt(0).putLong(now).putLong(now);
    checked.putLong(-1).putShort((short) -1).putInt(-1).putInt(1).put(record);
    CRC32C crc = new CRC32C();
    crc.update(checked.array());

    // A Produce request of version 3, around a record batch of version 2.
    ByteBuffer body = ByteBuffer.allocate(200 + topic.length + record.length);
    body.putShort((short) 0).putShort((short) 3).putInt(1).putShort((short) 0);
    body.putShort((short) -1).putShort((short) -1).putInt(30_000);
    body.putInt(1).putShort((short) topic.length).put(topic).putInt(1).putInt(0);
    body.putInt(21 + checked.capacity()).putLong(0).putInt(9 + checked.capacity());
    body.putInt(-1).put((byte) 2).putInt((int) crc.getValue()).put(checked.array());

    String[] address = bootstrap.split(":");
    try (Socket socket = new Socket(address[0], Integer.parseInt(address[1]))) {
      var out = new DataOutputStream(socket.getOutputStream());
      out.writeInt(body.position());
      out.write(body.array(), 0, body.position());
      var in = new DataInputStream(socket.getInputStream());
      in.skipNBytes(22 + topic.length);
      return in.readShort();
    }
  }

  /**
   * Reads `count` records in a group, as fast as it can. Returns the seconds from the first record
   * on, and the bytes of all values.
   */
  Object drain(JsonNode request) {
    Map<String, Object> settings = new HashMap<>(Cluster.settings(request));
    settings.put("bootstrap.servers", bootstrap);
    var bytes = new ByteArrayDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
      consumer.subscribe(List.of(request.path("topic").asText()));
      long count = request.path("count").asLong();
      long began = 0;
      long valueBytes = 0;
      while (count > 0) {
        var records = consumer.poll(Duration.ofSeconds(1));
        if (began == 0 && !records.isEmpty()) {
          began = System.nanoTime();
        }
        for (var record : records) {
          valueBytes += record.value().length;
          count--;
        }
      }
      return List.of((System.nanoTime() - began) / 1e9, valueBytes);
    }
  }

  /** Every committed record of a topic. */
  Object read(JsonNode request) {
    return readAll(request.path("topic").asText()).stream().map(Records::describe).toList();
  }

  List<ConsumerRecord<byte[], byte[]>> readAll(String topic) {
    Map<String, Object> settings =
        Map.of("bootstrap.servers", bootstrap, "isolation.level", "read_committed");
    var bytes = new ByteArrayDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
      var partitions =
          consumer.partitionsFor(topic).stream()
              .map(it -> new TopicPartition(it.topic(), it.partition()))
              .toList();
      consumer.assign(partitions);
      consumer.seekToBeginning(partitions);
      var ends = consumer.endOffsets(partitions);
      List<ConsumerRecord<byte[], byte[]>> read = new ArrayList<>();
      while (partitions.stream().anyMatch(it -> consumer.position(it) < ends.get(it))) {
        consumer.poll(Duration.ofMillis(50)).forEach(read::add);
      }
      return read;
    }
  }

  private static Object describe(ConsumerRecord<byte[], byte[]> record) {
    var headers = Arrays.stream(record.headers().toArray());
    Map<String, Object> fields = new HashMap<>();
    fields.put("partition", record.partition());
    fields.put("offset", record.offset());
    fields.put("timestamp", record.timestamp() == -1 ? null : record.timestamp());
    fields.put("key", record.key());
    fields.put("value", record.value());
    fields.put("headers", headers.map(it -> Arrays.<Object>asList(it.key(), it.value())).toList());
    return fields;
  }
}
