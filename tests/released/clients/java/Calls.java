import io.grpc.Status;
import io.grpc.TlsChannelCredentials;
import io.topicwire.Client;
import io.topicwire.Handler;
import io.topicwire.Header;
import io.topicwire.Nack;
import io.topicwire.Output;
import io.topicwire.Subscription;
import io.topicwire.TopicRecord;
import io.topicwire.TopicwireException;
import io.topicwire.Transformer;
import io.topicwire.v1.ConsumedRecord;
import io.topicwire.v1.Decoding;
import io.topicwire.v1.GroupServiceGrpc;
import io.topicwire.v1.ListGroupsRequest;
import io.topicwire.v1.Open;
import io.topicwire.v1.ProduceResponse;
import io.topicwire.v1.RecordFilter;
import io.topicwire.v1.Window;
import java.io.IOException;
import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/** Every call and option that the release documents. It is compiled, and never run. */
final class Calls {
  static void handle(TopicRecord record) throws IOException {
    String topic = record.topic();
    int partition = record.partition();
    long offset = record.offset();
    Optional<Instant> timestamp = record.timestamp();
    Map<String, String> carrier = record.traceContext();
    System.out.println(List.of(topic, partition, offset, timestamp, carrier, record.text()));
    System.out.write(record.key());
    System.out.write(record.value());
    for (Header header : record.headers()) {
      System.out.println(header.name() + header.value().length);
    }
    if (record.keyDecoding().or(record::valueDecoding).filter(Decoding::hasProblem).isPresent()) {
      throw Nack.deadLetter("unreadable");
    } else if (record.retries() < 3) {
      throw Nack.retryAfter(Duration.ofSeconds(1), "not yet");
    }
  }

  static void consume(Client client) {
    Subscription orders =
        Subscription.pattern("orders.*")
            .group("billing")
            .startAtEarliest()
            .concurrency(8)
            .onePerKey()
            .deadLetters("billing-dead", 5)
            .backoff(Duration.ofSeconds(1), Duration.ofMinutes(1))
            .retryTopic("billing-retry")
            .filter(RecordFilter.newBuilder().addKeyPrefixes("tenant-7/").build())
            .decode()
            .stopAtEnd()
            .maxProcessingTime(Duration.ofMinutes(10))
            .merge(Open.newBuilder().setWindow(Window.newBuilder().setMaxRecords(5000)).build());
    Handler<TopicRecord> handler = Calls::handle;
    client.consume(orders, handler);
    Transformer<TopicRecord> price =
        order -> List.of(new Output("invoices", order.key(), order.value()));
    client.transform(Subscription.topics("orders").group("pricing").transactional(), price);
    client.consumeBatches(
        Subscription.topics("videos", "images").queue("jobs").batches(10, Duration.ofSeconds(1)),
        records -> handle(records.get(0)));
    client.transformBatches(
        Subscription.topics("settings").broadcast("cache").startAtLatest(),
        records -> List.of(new Output("copies", null, null, records.get(0).headers())));
  }

  static void call(Client client) {
    var output = new Output("orders", null, new byte[0], List.of(), 0, Instant.now());
    try {
      for (ProduceResponse.Result result : client.produce(output, output)) {
        System.out.println(result.getOffset());
      }
    } catch (TopicwireException error) {
      Status.Code code = error.code();
      System.out.println(code + error.reason() + error.isRetriable());
    }
    GroupServiceGrpc.newBlockingStub(client.channel())
        .listGroups(ListGroupsRequest.getDefaultInstance());
  }

  public static void main(String[] args) throws IOException {
    handle(TopicRecord.of("k", "v"));
    handle(TopicRecord.of("k", "v", new Header("source", new byte[0])));
    handle(new TopicRecord("orders", 0, ConsumedRecord.getDefaultInstance()));
    try (var client = new Client("host:443")) {
      consume(
          client
              .tls(TlsChannelCredentials.create())
              .token(() -> "secret")
              .connectTimeout(Duration.ofSeconds(5)));
      call(client);
    }
  }
}
