package io.topicwire;

import com.google.protobuf.ByteString;

/** A record's header. A null value is Kafka's null. */
public record Header(String name, byte[] value) {
  io.topicwire.v1.Header message() {
    var message = io.topicwire.v1.Header.newBuilder().setKey(name);
    return (value == null ? message : message.setValueBytes(ByteString.copyFrom(value))).build();
  }
}
