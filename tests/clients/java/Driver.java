import static java.nio.charset.StandardCharsets.UTF_8;

import io.grpc.TlsChannelCredentials;
import io.topicwire.Client;
import io.topicwire.Header;
import io.topicwire.Nack;
import io.topicwire.Output;
import io.topicwire.Subscription;
import io.topicwire.TopicRecord;
import io.topicwire.TopicwireException;
import io.topicwire.v1.ListTopicsRequest;
import io.topicwire.v1.Open;
import io.topicwire.v1.RecordFilter;
import io.topicwire.v1.TopicServiceGrpc;
import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;

final class Driver {
  private static final Map<String, String> ARGS = new HashMap<>();

  private static int number(String name, int otherwise) {
    return ARGS.containsKey(name) ? Integer.parseInt(ARGS.get(name)) : otherwise;
  }

  private static Duration millis(String name, int otherwise) {
    return Duration.ofMillis(number(name, otherwise));
  }

  private static String show(byte[] data) {
    return data == null ? "null" : "x" + HexFormat.of().formatHex(data);
  }

  private static String order(TopicRecord record) {
    var named = record.headers().stream().filter(it -> it.name().equals("order"));
    return named.map(it -> new String(it.value(), UTF_8)).findFirst().orElse("-");
  }

  private static boolean isIn(String name, TopicRecord record) {
    return List.of(ARGS.getOrDefault(name, "").split(",")).contains(order(record));
  }

  private static List<Output> handle(List<TopicRecord> records) throws InterruptedException {
    if (ARGS.containsKey("work_ms")) {
      System.err.println("began");
      try {
        Thread.sleep(number("work_ms", 0));
      } catch (InterruptedException interrupt) {
        System.err.println("was cancelled");
        throw interrupt;
      }
    }
    for (TopicRecord record : records) {
      if (isIn("hopeless", record)) {
        throw Nack.deadLetter("hopeless");
      } else if (isIn("fail_always", record)
          || isIn("fail_once", record) && record.retries() == 0) {
        throw new IllegalStateException("cannot handle " + order(record));
      }
    }
    for (TopicRecord it : records) {
      var headers = it.headers().stream().map(header -> header.name() + "=" + show(header.value()));
      var fields =
          List.of(
              order(it),
              it + " " + it.retries() + " " + records.size(),
              show(it.key()),
              show(it.value()),
              it.headers().isEmpty() ? "-" : headers.collect(Collectors.joining(",")),
              it.traceContext().getOrDefault("traceparent", "-"),
              it.valueDecoding().map(decoding -> "" + decoding.getSchemaId()).orElse("-"));
      System.out.println(String.join(" ", fields));
    }
    var copied = records.stream().filter(any -> ARGS.containsKey("output"));
    return copied
        .map(it -> new Output(ARGS.get("output"), it.key(), it.value(), it.headers()))
        .toList();
  }

  private static Subscription subscription() {
    var extra = Open.newBuilder();
    extra
        .getWindowBuilder()
        .getAckTimeoutBuilder()
        .setSeconds(number("ack_timeout_ms", 300_000) / 1000);
    extra.getDrainTimeoutBuilder().setSeconds(number("drain_timeout_ms", 20_000) / 1000);
    var subscription =
        Subscription.topics(ARGS.get("topic"))
            .concurrency(number("concurrency", 1))
            .backoff(millis("backoff_ms", 20))
            .maxProcessingTime(millis("max_processing_ms", 3_600_000))
            .batches(number("batch_size", 1), millis("batch_wait_ms", 0))
            .merge(extra.build());
    ARGS.forEach(
        (name, value) -> {
          switch (name) {
            case "group" -> subscription.group(value);
            case "queue" -> subscription.queue(value);
            case "broadcast" -> subscription.broadcast(value);
            case "start" -> subscription.startAtEarliest();
            case "one_per_key" -> subscription.onePerKey();
            case "dead_letter_topic" -> subscription.deadLetters(value, number("max_attempts", 0));
            case "transactional" -> subscription.transactional();
            case "key_prefix" ->
                subscription.filter(RecordFilter.newBuilder().addKeyPrefixes(value).build());
            case "decode" -> subscription.decode();
            case "stop_at_end" -> subscription.stopAtEnd();
            default -> {}
          }
        });
    return subscription;
  }

  private static void produce(Client client, String topic) {
    var headers = List.of(new Header("a", null), new Header("a", new byte[0]));
    var first = new Output(topic, null, new byte[0], headers);
    var results = client.produce(first, new Output(topic, "é".getBytes(UTF_8), null));
    System.out.println(results.get(0).getOffset() + " " + results.get(1).getOffset());
    var request = ListTopicsRequest.newBuilder();
    request.getTopicsBuilder().addNames(topic);
    var stub = TopicServiceGrpc.newBlockingStub(client.channel());
    System.out.println(stub.listTopics(request.build()).getTopics(0).getName());
  }

  public static void main(String[] arguments) throws Exception {
    for (String argument : arguments) {
      ARGS.put(argument.split("=")[0], argument.split("=")[1]);
    }
    try (var client = new Client(ARGS.get("address"))) {
      client.connectTimeout(millis("connect_timeout_ms", 30_000));
      if (ARGS.containsKey("ca")) {
        var tls = TlsChannelCredentials.newBuilder().trustManager(new File(ARGS.get("ca")));
        if (ARGS.containsKey("cert")) {
          tls.keyManager(new File(ARGS.get("cert")), new File(ARGS.get("key")));
        }
        client.tls(tls.build());
      }
      if (ARGS.containsKey("token_file")) {
        client.token(() -> Files.readString(Path.of(ARGS.get("token_file"))));
      }
      if (ARGS.containsKey("allow_plaintext_token")) {
        client.allowPlaintextToken();
      }
      if (ARGS.containsKey("by_hand")) {
        var order = new Header("order", "7".getBytes(UTF_8));
        handle(
            List.of(
                TopicRecord.of("", "v", order, new Header("traceparent", "t".getBytes(UTF_8)))));
      } else if (ARGS.containsKey("produce")) {
        produce(client, ARGS.get("topic"));
      } else if (ARGS.containsKey("batch_size")) {
        client.transformBatches(subscription(), Driver::handle);
      } else {
        client.transform(subscription(), record -> handle(List.of(record)));
      }
    } catch (TopicwireException error) {
      System.err.printf(
          "failed with %d [%s] %s%n", error.code().value(), error.reason(), error.getMessage());
      System.exit(1);
    }
  }
}
