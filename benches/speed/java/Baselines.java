import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.Deserializer;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * What Java's library is timed against. It takes the arguments of tests/clients/java/Speed.java.
 */
final class Baselines {
  private static final int POOL = 256;

  private static <K> KafkaConsumer<K, byte[]> consumer(
      String address, String group, Deserializer<K> keys, boolean commits) {
    Map<String, Object> settings =
        Map.of(
            "bootstrap.servers",
            address,
            "group.id",
            group,
            "auto.offset.reset",
            "earliest",
            "enable.auto.commit",
            commits,
            "max.poll.records",
            10_000,
            "receive.buffer.bytes",
            2 << 20);
    return new KafkaConsumer<>(settings, keys, new ByteArrayDeserializer());
  }

  private static AutoCloseable poll(String address, String topic, String group, Meter meter) {
    var consumer = consumer(address, group, new ByteArrayDeserializer(), true);
    consumer.subscribe(List.of(topic));
    return meter.repeat(
        1, () -> consumer.poll(Duration.ofMillis(100)).forEach(it -> meter.read(it.value())));
  }

  /** Keys are text, since Parallel Consumer compares them with {@code equals}. */
  private static AutoCloseable inParallel(String address, String topic, String group, Meter meter) {
    var options =
        ParallelConsumerOptions.<String, byte[]>builder()
            .consumer(consumer(address, group, new StringDeserializer(), false))
            .ordering(ParallelConsumerOptions.ProcessingOrder.KEY)
            .maxConcurrency(POOL)
            .messageBufferSize(10_000)
            .build();
    var processor = ParallelStreamProcessor.createEosStreamProcessor(options);
    processor.subscribe(List.of(topic));
    processor.poll(context -> meter.readAfterAMillisecond(context.value()));
    return processor;
  }

  public static void main(String[] arguments) throws Exception {
    var value = new byte[1];
    Meter.measure(
        arguments,
        (group, meter) ->
            switch (arguments[0]) {
              case "threads" -> meter.repeat(POOL, () -> meter.readAfterAMillisecond(value));
              case "parallel" -> inParallel(arguments[1], arguments[2], group, meter);
              default -> poll(arguments[1], arguments[2], group, meter);
            });
  }
}
