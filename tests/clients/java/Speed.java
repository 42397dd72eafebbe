import io.topicwire.Client;
import io.topicwire.Nack;
import io.topicwire.Output;
import io.topicwire.Subscription;
import io.topicwire.v1.RecordFilter;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;

/** Times the library on COUNT records. tests/clients/README.md has the modes. */
final class Speed {
  private static void consumeBatches(Client client, Subscription subscription, Meter meter) {
    String order = System.getenv("BATCH_ORDER").toUpperCase(Locale.ROOT);
    subscription.order(Subscription.Order.valueOf(order));
    subscription.concurrency(Integer.parseInt(System.getenv("BATCH_HANDLERS")));
    long work = Long.parseLong(System.getenv("BATCH_WORK_MS"));
    client.consumeBatches(
        subscription,
        records -> {
          if (work > 0) {
            Thread.sleep(work);
          }
          records.forEach(record -> meter.read(record.value()));
        });
  }

  private static void produce(Client client, String topic, Meter meter) {
    var value = new byte[500];
    var outputs = new Output[1000];
    Arrays.setAll(outputs, at -> new Output(topic, Integer.toString(at).getBytes(), value));
    client.produce(outputs).forEach(result -> meter.read(value));
  }

  private static void consume(String mode, Client client, String topic, String group, Meter meter) {
    var subscription = Subscription.topics(topic).group(group);
    switch (mode) {
      case "batches" -> consumeBatches(client, subscription, meter);
      case "pool" ->
          client.consume(
              subscription.concurrency(256), it -> meter.readAfterAMillisecond(it.value()));
      case "copy" ->
          client.transform(
              subscription.transactional(),
              record -> {
                byte[] value = record.value();
                meter.read(value);
                return List.of(new Output(group, record.key(), value));
              });
      case "retry" ->
          client.consume(
              subscription.order(Subscription.Order.NONE),
              record -> {
                if (record.offset() % 100 == 99 && record.retries() == 0) {
                  throw Nack.retryAfter(Duration.ofMillis(10), "once");
                }
                meter.read(record.value());
              });
      default -> {
        var wanted = RecordFilter.newBuilder().addKeyPrefixes("customer-").build();
        client.consume(
            switch (mode) {
              case "queue" -> Subscription.topics(topic).queue(group).concurrency(64);
              case "filter" -> subscription.filter(wanted);
              case "decode" -> subscription.decode();
              default -> subscription;
            },
            record -> meter.read(record.value()));
      }
    }
  }

  public static void main(String[] arguments) throws Exception {
    String mode = arguments[0];
    String topic = arguments[2];
    Meter.measure(
        arguments,
        (group, meter) -> {
          var client = new Client(arguments[1]);
          if (mode.equals("produce")) {
            return meter.repeat(8, () -> produce(client, topic, meter));
          }
          new Thread(() -> consume(mode, client, topic, group, meter)).start();
          return client;
        });
  }
}
