package io.topicwire;

import com.google.protobuf.ByteString;
import io.topicwire.v1.Encode;
import io.topicwire.v1.NewRecord;
import io.topicwire.v1.ProduceRequest;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Optional;

/**
 * A record to write. A null key or value is Kafka's null. A null partition goes by the key, and a
 * null timestamp is the present time. With a null {@code encode}, the bytes are written as they
 * are.
 */
public record Output(
    String topic,
    byte[] key,
    byte[] value,
    List<Header> headers,
    Integer partition,
    Instant timestamp,
    Encode encode) {

  public Output(
      String topic,
      byte[] key,
      byte[] value,
      List<Header> headers,
      Integer partition,
      Instant timestamp) {
    this(topic, key, value, headers, partition, timestamp, null);
  }

  public Output(String topic, byte[] key, byte[] value) {
    this(topic, key, value, List.of());
  }

  public Output(String topic, byte[] key, byte[] value, List<Header> headers) {
    this(topic, key, value, headers, null, null);
  }

  /** Its value is JSON, to be written with the topic's latest schema. */
  public Output encoded() {
    return encoded(Encode.getDefaultInstance());
  }

  public Output encoded(Encode schemas) {
    return new Output(topic, key, value, headers, partition, timestamp, schemas);
  }

  static List<ProduceRequest> requests(List<Output> outputs) {
    List<ProduceRequest> requests = new ArrayList<>(1);
    var run = ProduceRequest.newBuilder();
    for (Output output : outputs) {
      Objects.requireNonNull(output, "an output is null");
      Objects.requireNonNull(output.topic, "an output's topic is null");
      if (run.getRecordsCount() > 0 && !run.getTopic().equals(output.topic)) {
        requests.add(run.build());
        run = ProduceRequest.newBuilder();
      }
      run.setTopic(output.topic).addRecords(output.message());
    }
    if (run.getRecordsCount() > 0) {
      requests.add(run.build());
    }
    return requests;
  }

  private NewRecord message() {
    var message = NewRecord.newBuilder();
    Optional.ofNullable(key).map(ByteString::copyFrom).ifPresent(message::setKeyBytes);
    Optional.ofNullable(value).map(ByteString::copyFrom).ifPresent(message::setValueBytes);
    Optional.ofNullable(partition).ifPresent(message::setPartition);
    Optional.ofNullable(timestamp).map(Instant::toEpochMilli).ifPresent(message::setTimestampMs);
    Optional.ofNullable(encode).ifPresent(message::setEncode);
    headers.forEach(header -> message.addHeaders(header.message()));
    return message.build();
  }
}
