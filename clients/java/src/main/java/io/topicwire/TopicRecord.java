package io.topicwire;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.ByteString;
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
  private final ConsumedRecord message;

  /** For a handler's tests that need more than {@link #of} sets. */
  public TopicRecord(String topic, int partition, ConsumedRecord message) {
    this.topic = topic;
    this.partition = partition;
    this.message = message;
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
    return message.hasOrigin() ? message.getOrigin().getTopic() : topic;
  }

  public int partition() {
    return message.hasOrigin() ? message.getOrigin().getPartition() : partition;
  }

  public long offset() {
    return message.hasOrigin() ? message.getOrigin().getOffset() : message.getOffset();
  }

  public Optional<Instant> timestamp() {
    return Optional.of(message.getTimestampMs())
        .filter(millis -> message.hasTimestampMs())
        .map(Instant::ofEpochMilli);
  }

  public byte[] key() {
    return switch (message.getKeyCase()) {
      case KEY_BYTES -> message.getKeyBytes().toByteArray();
      case KEY_TEXT -> message.getKeyText().getBytes(UTF_8);
      case KEY_NOT_SET -> null;
    };
  }

  public byte[] value() {
    ByteString value = valueBytes();
    return value == null ? null : value.toByteArray();
  }

  /** The value as UTF-8, such as the JSON of a decoded one. Null for a null value. */
  public String text() {
    ByteString value = valueBytes();
    return value == null ? null : value.toStringUtf8();
  }

  /** In their order. A name may repeat. */
  public List<Header> headers() {
    return message.getHeadersList().stream().map(Header::from).toList();
  }

  /** Its failed attempts so far. */
  public int retries() {
    return message.getRetries();
  }

  public Optional<Decoding> keyDecoding() {
    return Optional.of(message.getKeyDecoding()).filter(any -> message.hasKeyDecoding());
  }

  /** With decoding: the value's schema, and a problem if it could not be made JSON. */
  public Optional<Decoding> valueDecoding() {
    return Optional.of(message.getValueDecoding()).filter(any -> message.hasValueDecoding());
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
    return message.getId();
  }

  private ByteString valueBytes() {
    return switch (message.getValueCase()) {
      case VALUE_BYTES -> message.getValueBytes();
      case VALUE_TEXT -> message.getValueTextBytes();
      case VALUE_NOT_SET -> null;
    };
  }
}
