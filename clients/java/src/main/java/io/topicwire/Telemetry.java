package io.topicwire;

import io.opentelemetry.api.OpenTelemetry;
import io.opentelemetry.api.common.Attributes;
import io.opentelemetry.api.metrics.DoubleHistogram;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanBuilder;
import io.opentelemetry.api.trace.SpanKind;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.api.trace.Tracer;
import io.opentelemetry.api.trace.propagation.W3CTraceContextPropagator;
import io.opentelemetry.context.Context;
import io.opentelemetry.context.Scope;
import io.opentelemetry.context.propagation.TextMapGetter;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;

/**
 * Gives each call of a handler a span, and records its duration. It needs {@code opentelemetry-api}
 * on the class path.
 */
public final class Telemetry implements Interceptor {
  private static final int MAX_LINKS = 128;
  private static final List<Double> BUCKETS =
      List.of(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0);

  private final Tracer tracer;
  private final DoubleHistogram duration;

  public Telemetry(OpenTelemetry openTelemetry) {
    tracer = openTelemetry.getTracer("topicwire");
    duration =
        openTelemetry
            .getMeter("topicwire")
            .histogramBuilder("messaging.process.duration")
            .setUnit("s")
            .setExplicitBucketBoundariesAdvice(BUCKETS)
            .build();
  }

  @Override
  public <T> T intercept(Call call, Callable<T> handler) throws Exception {
    var labels =
        Attributes.builder()
            .put("messaging.system", "kafka")
            .put("messaging.operation.name", "process")
            .put("messaging.operation.type", "process");
    if (!call.group().isEmpty()) {
      labels.put("messaging.consumer.group.name", call.group());
    }
    String name = "process";
    String topic = call.records().get(0).topic();
    if (call.records().stream().allMatch(it -> it.topic().equals(topic))) {
      name += " " + topic;
      labels.put("messaging.destination.name", topic);
    }
    Span span = start(tracer.spanBuilder(name).setAllAttributes(labels.build()), call);
    long began = System.nanoTime();
    Scope scope = span.makeCurrent();
    try {
      return handler.call();
    } catch (Exception | Error error) {
      // An error's text can quote a record, so only its type is recorded.
      labels.put("error.type", error.getClass().getName());
      span.setAttribute("error.type", error.getClass().getName()).setStatus(StatusCode.ERROR);
      throw error;
    } finally {
      duration.record((System.nanoTime() - began) / 1e9, labels.build());
      scope.close();
      span.end();
    }
  }

  private static Span start(SpanBuilder builder, Call call) {
    var producers = call.records().stream().limit(MAX_LINKS).map(Telemetry::producerOf).toList();
    // The builder leaves out a link that is not valid.
    producers.forEach(it -> builder.addLink(Span.fromContext(it).getSpanContext()));
    if (call.isBatch()) {
      builder.setNoParent().setAttribute("messaging.batch.message_count", call.records().size());
    } else {
      TopicRecord record = call.records().get(0);
      builder.setParent(producers.get(0)).setAttribute("messaging.kafka.offset", record.offset());
      builder.setAttribute("messaging.destination.partition.id", "" + record.partition());
    }
    return builder.setSpanKind(SpanKind.CONSUMER).startSpan();
  }

  private static Context producerOf(TopicRecord record) {
    return W3CTraceContextPropagator.getInstance()
        .extract(Context.root(), record.traceContext(), new MapGetter());
  }

  private static final class MapGetter implements TextMapGetter<Map<String, String>> {
    @Override
    public Iterable<String> keys(Map<String, String> carrier) {
      return carrier.keySet();
    }

    @Override
    public String get(Map<String, String> carrier, String key) {
      return carrier.get(key);
    }
  }
}
