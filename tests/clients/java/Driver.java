import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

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
import java.io.FileOutputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Collections;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.stream.Collectors;

final class Driver {
  private static final Map<String, String> ARGS = new HashMap<>();
  private static FileOutputStream logFile;

  private static int number(String name, int otherwise) {
    return ARGS.containsKey(name) ? Integer.parseInt(ARGS.get(name)) : otherwise;
  }

  private static Duration millis(String name, int otherwise) {
    return Duration.ofMillis(number(name, otherwise));
  }

  private static String show(byte[] data) {
    if (data == null) {
      return "null";
    }
    return data.length > 1000 ? "n" + data.length : "x" + HexFormat.of().formatHex(data);
  }

  private static String order(TopicRecord record) {
    var named = record.headers().stream().filter(it -> it.name().equals("order"));
    return named.map(it -> new String(it.value(), UTF_8)).findFirst().orElse("-");
  }

  private static boolean isIn(String name, TopicRecord record) {
    return List.of(ARGS.getOrDefault(name, "").split(",")).contains(order(record));
  }

  private static boolean isMultiple(String name, TopicRecord record) {
    return ARGS.containsKey(name)
        && position(record) >= 0
        && position(record) % number(name, 0) == 0;
  }

  private static boolean isInRange(String name, TopicRecord record) {
    if (!ARGS.containsKey(name)) {
      return false;
    }
    String[] ends = ARGS.get(name).split("-");
    return Long.parseLong(ends[0]) <= position(record)
        && position(record) <= Long.parseLong(ends[1]);
  }

  /** The order as a number, or -1 if the record has none. */
  private static long position(TopicRecord record) {
    return order(record).equals("-") ? -1 : Long.parseLong(order(record));
  }

  /** It is neither an Exception nor an Error, and asking for its text throws another. */
  private static final class Unprintable extends Throwable {
    private static final long serialVersionUID = 1;

    @Override
    public String getMessage() {
      return Driver.<String, RuntimeException>sneak(new Unprintable());
    }
  }

  @SuppressWarnings("unchecked")
  private static <R, T extends Throwable> R sneak(Throwable thrown) throws T {
    throw (T) thrown;
  }

  private static List<Output> failOddly(TopicRecord record) {
    return switch ((int) (position(record) % 4)) {
      case 0 -> throw new IllegalStateException("é".repeat(20_000_000));
      case 1 -> throw new IllegalStateException("a lone " + (char) 0xd800 + " surrogate");
      case 2 -> sneak(new Unprintable());
      default -> Collections.singletonList(null);
    };
  }

  private static void pause(List<TopicRecord> records) throws InterruptedException {
    if (ARGS.containsKey("busy_ms")) {
      // Unlike a sleep, a join ignores interrupts.
      new CompletableFuture<>().completeOnTimeout(null, number("busy_ms", 0), MILLISECONDS).join();
    }
    if (records.stream().anyMatch(it -> isIn("hang", it))) {
      System.err.println("hangs");
      new CompletableFuture<>().join();
    }
    try {
      if (records.stream().anyMatch(it -> isIn("hold", it))) {
        System.err.println("holds");
        while (Files.exists(Path.of(ARGS.get("hold_file")))) {
          Thread.sleep(20);
        }
      }
      if (ARGS.containsKey("work_ms") && position(records.get(0)) >= number("work_from", -1)) {
        System.err.println("began");
        Thread.sleep(number("work_ms", 0));
      }
    } catch (InterruptedException interrupt) {
      System.err.println("was cancelled");
      throw interrupt;
    }
  }

  private static String line(TopicRecord it, int batchSize) {
    var headers = it.headers().stream().map(header -> header.name() + "=" + show(header.value()));
    var fields =
        List.of(
            order(it),
            it + " " + it.retries() + " " + batchSize,
            show(it.key()),
            show(it.value()),
            it.headers().isEmpty() ? "-" : headers.collect(Collectors.joining(",")),
            it.traceContext().getOrDefault("traceparent", "-"),
            it.valueDecoding().map(decoding -> "" + decoding.getSchemaId()).orElse("-"));
    return String.join(" ", fields) + "\n";
  }

  private static Output output(TopicRecord it) {
    byte[] value =
        ARGS.containsKey("output_bytes") ? new byte[number("output_bytes", 0)] : it.value();
    var output = new Output(ARGS.get("output"), it.key(), value, it.headers());
    return ARGS.containsKey("encode") ? output.encoded() : output;
  }

  private static List<Output> handle(List<TopicRecord> records)
      throws InterruptedException, IOException {
    pause(records);
    if (ARGS.containsKey("outage_file") && Files.exists(Path.of(ARGS.get("outage_file")))) {
      if (records.size() > 1 || !isMultiple("ignore_every", records.get(0))) {
        System.err.println("attempt");
        throw new IllegalStateException("the database is down");
      }
    }
    double failPercent = Double.parseDouble(ARGS.getOrDefault("fail_percent", "0"));
    for (TopicRecord record : records) {
      boolean isBad =
          isIn("fail_always", record)
              || isMultiple("fail_every", record)
              || isInRange("fail_range", record);
      if (isIn("hopeless", record)) {
        throw new CompletionException(Nack.deadLetter("hopeless"));
      } else if (isBad && ARGS.containsKey("name_culprit")) {
        throw Nack.retry("cannot handle " + order(record)).forRecord(record);
      } else if (isBad
          || Math.random() * 100 < failPercent
          || isIn("fail_once", record) && record.retries() == 0) {
        throw new IllegalStateException("cannot handle " + order(record));
      } else if (isIn("throw_oddly", record) && record.retries() == 0) {
        return failOddly(record);
      }
    }
    String lines =
        records.stream().map(it -> line(it, records.size())).collect(Collectors.joining());
    if (logFile != null) {
      logFile.write(lines.getBytes(UTF_8));
    }
    System.out.print(lines);
    return ARGS.containsKey("output") ? records.stream().map(Driver::output).toList() : List.of();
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
            .circuitBreaker(!ARGS.containsKey("no_circuit_breaker"))
            .maxProcessingTime(millis("max_processing_ms", 3_600_000))
            .batches(number("batch_size", 1), millis("batch_wait_ms", 0))
            .merge(extra.build());
    if (!ARGS.containsKey("default_backoff")) {
      subscription.backoff(millis("backoff_ms", 20));
    }
    ARGS.forEach(
        (name, value) -> {
          switch (name) {
            case "group" -> subscription.group(value);
            case "instance_id" -> subscription.instanceId(value);
            case "queue" -> subscription.queue(value);
            case "broadcast" -> subscription.broadcast(value);
            case "start" -> subscription.startAtEarliest();
            case "one_per_key" -> subscription.onePerKey();
            case "order" ->
                subscription.order(Subscription.Order.valueOf(value.toUpperCase(Locale.ROOT)));
            case "retry_topic" -> subscription.retryTopic(value);
            case "dead_letter_topic", "max_attempts" ->
                subscription.deadLetters(
                    ARGS.getOrDefault("dead_letter_topic", ""), number("max_attempts", 0));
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
    if (ARGS.containsKey("log_file")) {
      logFile = new FileOutputStream(ARGS.get("log_file"), true);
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
      // After a SIGTERM, System.exit would block and leave the status to the signal.
      Runtime.getRuntime().halt(1);
    }
  }
}
