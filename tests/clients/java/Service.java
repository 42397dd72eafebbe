import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;

import io.grpc.TlsChannelCredentials;
import io.grpc.util.AdvancedTlsX509KeyManager;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.sdk.OpenTelemetrySdk;
import io.opentelemetry.sdk.metrics.SdkMeterProvider;
import io.opentelemetry.sdk.testing.exporter.InMemoryMetricReader;
import io.opentelemetry.sdk.testing.exporter.InMemorySpanExporter;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.export.SimpleSpanProcessor;
import io.topicwire.Assignment;
import io.topicwire.Client;
import io.topicwire.Output;
import io.topicwire.Partition;
import io.topicwire.RunningConsumer;
import io.topicwire.Subscription;
import io.topicwire.Telemetry;
import io.topicwire.TopicRecord;
import io.topicwire.TopicwireException;
import io.topicwire.v1.CreateTopicRequest;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Scanner;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

final class Service {
  static final Map<String, String> ARGS = new HashMap<>();
  static final InMemorySpanExporter SPANS = InMemorySpanExporter.create();
  static final InMemoryMetricReader METRICS = InMemoryMetricReader.create();
  static final ExecutorService THREADS = Executors.newCachedThreadPool();
  static final AdvancedTlsX509KeyManager KEYS = new AdvancedTlsX509KeyManager();

  static Path file(String name) {
    return Path.of(ARGS.get("files"), name);
  }

  static void print(String format, Object... values) {
    System.out.println(format.formatted(values));
  }

  static String show(List<Partition> partitions) {
    return partitions.stream().map(it -> "" + it.partition()).collect(joining(","));
  }

  static void passGate(String name) throws Exception {
    while (Files.exists(file("hold_" + name))) {
      Thread.sleep(20);
    }
    if (Files.exists(file("fail_" + name))) {
      throw new IOException("the database is down");
    }
  }

  static void handle(TopicRecord record) throws Exception {
    var span = Span.current().getSpanContext();
    print(
        "began %d %d %s",
        record.partition(), record.offset(), span.isValid() ? span.getTraceId() : "-");
    passGate("handler");
    print("handled %d %d", record.partition(), record.offset());
  }

  static Map<Partition, Long> onAssigned(List<Assignment> partitions) throws Exception {
    var starts = partitions.stream().map(it -> it.partition().partition() + "@" + it.offset());
    print("assigned %s", starts.sorted().collect(joining(",")));
    passGate("assigned");
    Map<Partition, Long> offsets = new HashMap<>();
    for (Assignment it : partitions) {
      Path stored = file("offset_" + it.partition().partition());
      if (Files.exists(stored)) {
        offsets.put(it.partition(), Long.valueOf(Files.readString(stored)));
      }
    }
    return offsets;
  }

  static void onRevoked(List<Partition> partitions, boolean lost) throws Exception {
    print("%s %s", lost ? "lost" : "revoked", show(partitions));
    passGate("revoked");
  }

  static void catchUp(RunningConsumer consumer) {
    try {
      consumer.awaitCaughtUp(Duration.ofHours(1));
      print("caught up");
    } catch (Exception error) {
      print("not caught up: %s", error.getMessage());
    }
  }

  static Void watch(Client client, String pattern) throws InterruptedException {
    client.watchTopics(
        pattern,
        it ->
            print(
                "topic %s %s %d",
                it.kind().name().toLowerCase(Locale.ROOT),
                it.topic().getName(),
                it.topic().getPartitionCount()));
    return null;
  }

  static String describeTelemetry() {
    var lines =
        SPANS.getFinishedSpanItems().stream()
            .map(
                it ->
                    "%s %s %s %b"
                        .formatted(
                            it.getName(),
                            it.getKind(),
                            it.getLinks().get(0).getSpanContext().getSpanId(),
                            it.getStatus().getStatusCode() != StatusCode.ERROR)
                        .toLowerCase(Locale.ROOT))
            .toList();
    var metric = METRICS.collectAllMetrics().iterator().next();
    long count =
        metric.getHistogramData().getPoints().stream().mapToLong(it -> it.getCount()).sum();
    return "%s %s %d; %s; %s"
        .formatted(
            metric.getName(), metric.getUnit(), count, lines.get(0), lines.get(lines.size() - 1));
  }

  static void renew() throws Exception {
    KEYS.updateIdentityCredentials(file("client.pem").toFile(), file("client.key").toFile());
  }

  static Object obey(Client client, RunningConsumer consumer, String name, String word)
      throws Exception {
    switch (name) {
      case "catch_up" -> THREADS.execute(() -> catchUp(consumer));
      case "pause" -> consumer.pause();
      case "resume" -> consumer.resume();
      case "stop" -> consumer.close();
      case "close" -> client.close();
      case "renew" -> renew();
      case "watch" -> THREADS.submit(() -> watch(client, word));
      default -> {
        return ask(client, consumer, name, word);
      }
    }
    return "ok";
  }

  static Object ask(Client client, RunningConsumer consumer, String name, String word) {
    return switch (name) {
      case "status" ->
          "ready=%b running=%b partitions=%s topics=%s error=%s"
              .formatted(
                  consumer.isReady(),
                  consumer.isRunning(),
                  show(consumer.partitions()),
                  String.join(",", consumer.topics()),
                  consumer.lastError().map(Throwable::getMessage).orElse("-"));
      case "produce" ->
          client
              .produce(new Output(word, null, "v".getBytes(UTF_8), List.of(), 0, null))
              .get(0)
              .getOffset();
      case "create" -> {
        var request = CreateTopicRequest.newBuilder().setTopic(word).setPartitionCount(3);
        request.addConfigsBuilder().setName("retention.ms").setValue("86400001");
        yield client.createTopic(request.build()).getPartitionCount();
      }
      case "lag" -> client.getLag(word).getTotalLag();
      case "groups" ->
          client.listGroups(word).stream().map(it -> it.getGroupId()).collect(joining(","));
      case "delete" -> client.deleteGroups(word).getResults(0).getOutcomeValue();
      default -> describeTelemetry();
    };
  }

  static Client newClient() throws Exception {
    var client = new Client(ARGS.get("address"));
    if (ARGS.containsKey("tls")) {
      renew();
      client.tls(
          TlsChannelCredentials.newBuilder()
              .trustManager(file("ca.pem").toFile())
              .keyManager(KEYS)
              .build());
    }
    if (ARGS.containsKey("impatient")) {
      client.connectTimeout(Duration.ofSeconds(1));
    }
    if (ARGS.containsKey("otel")) {
      var tracers = SdkTracerProvider.builder().addSpanProcessor(SimpleSpanProcessor.create(SPANS));
      var meters = SdkMeterProvider.builder().registerMetricReader(METRICS);
      client.interceptor(
          new Telemetry(
              OpenTelemetrySdk.builder()
                  .setTracerProvider(tracers.build())
                  .setMeterProvider(meters.build())
                  .build()));
    }
    return client;
  }

  public static void main(String[] arguments) throws Exception {
    for (String argument : arguments) {
      ARGS.put(argument.split("=", 2)[0], argument.split("=", 2)[1]);
    }
    var subscription =
        Subscription.pattern(ARGS.get("pattern"))
            .onTopics(topics -> print("topics %s", String.join(",", topics)))
            .onNotice(notice -> print("notice %s", notice.reason()));
    if (ARGS.containsKey("group")) {
      subscription.group(ARGS.get("group"));
    }
    if (ARGS.containsKey("start")) {
      subscription.startAtEarliest();
    }
    if (ARGS.containsKey("callbacks")) {
      subscription.onAssigned(Service::onAssigned).onRevoked(Service::onRevoked);
    }
    var client = newClient();
    var consumer = client.start(subscription, Service::handle);
    for (var lines = new Scanner(System.in, UTF_8); lines.hasNextLine(); ) {
      String[] words = (lines.nextLine() + " -").split(" ");
      try {
        print("= %s", obey(client, consumer, words[0], words[1]));
      } catch (TopicwireException error) {
        print("= failed: %s", error.getMessage());
      }
    }
  }
}
