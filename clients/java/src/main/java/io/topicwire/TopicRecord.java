package io.topicwire;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.topicwire.v1.ConsumedRecord;
import io.topicwire.v1.Decoding;
import java.time.Instant;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;

/**
 * A Kafka record. A null key or value is Kafka's null, and an empty one is empty. A record from the
 * retry topic has the topic, partition and offset where it was first read.
 */
public final class TopicRecord {
  private static final Set<String> TRACE_HEADERS = Set.of("traceparent", "tracestate", "baggage");

  private final String topic;
  private final int partition;
  private final long id;
  private final Packed packed;

  /** For a handler's tests that need more than {@link #of} sets. */
  public TopicRecord(String topic, int partition, ConsumedRecord message) {
    this(topic, partition, message.getId(), Packed.of(message));
  }

  TopicRecord(String topic, int partition, long id, Packed packed) {
    this.topic = topic;
    this.partition = partition;
    this.id = id;
    this.packed = packed;
  }

  /** Makes a record for a handler's tests. */
  public static TopicRecord of(String key, String value, Header... headers) {
    var message = ConsumedRecord.newBuilder();
    Optional.ofNullable(key).ifPresent(message::setKeyText);
    Optional.ofNullable(value).ifPresent(message::setValueText);
    List.of(headers).forEach(header -> message.addHeaders(header.message()));
    return new TopicRecord("test", 0, message.build());
  }

  public String topic() {
    var details = packed.details();
    return details.hasOrigin() ? details.getOrigin().getTopic() : topic;
  }

  public int partition() {
    var details = packed.details();
    return details.hasOrigin() ? details.getOrigin().getPartition() : partition;
  }

  public long offset() {
    var details = packed.details();
    return details.hasOrigin() ? details.getOrigin().getOffset() : packed.offset();
  }

  public Optional<Instant> timestamp() {
    return Optional.of(packed.timestampMs())
        .filter(millis -> millis != Packed.NULL)
        .map(Instant::ofEpochMilli);
  }

  public byte[] key() {
    return packed.key();
  }

  public byte[] value() {
    return packed.value();
  }

  /** The value as UTF-8, such as the JSON of a decoded one. Null for a null value. */
  public String text() {
    byte[] value = value();
    return value == null ? null : new String(value, UTF_8);
  }

  /** In their order. A name may repeat. */
  public List<Header> headers() {
    return packed.headers();
  }

  /** Its failed attempts so far. */
  public int retries() {
    return packed.retries();
  }

  public Optional<Decoding> keyDecoding() {
    return Optional.of(packed.details())
        .filter(ConsumedRecord::hasKeyDecoding)
        .map(ConsumedRecord::getKeyDecoding);
  }

  /** With decoding: the value's schema, and a problem if it could not be made JSON. */
  public Optional<Decoding> valueDecoding() {
    return Optional.of(packed.details())
        .filter(ConsumedRecord::hasValueDecoding)
        .map(ConsumedRecord::getValueDecoding);
  }

  /** The carrier for OpenTelemetry's {@code TextMapPropagator.extract}. */
  public Map<String, String> traceContext() {
    Map<String, String> carrier = new HashMap<>();
    for (Header header : headers()) {
      if (header.value() != null && TRACE_HEADERS.contains(header.name())) {
        carrier.put(header.name(), new String(header.value(), UTF_8));
      }
    }
    return carrier;
  }

  @Override
  public String toString() {
    return topic() + " " + partition() + " " + offset();
  }

  long id() {
    return id;
  }
}
