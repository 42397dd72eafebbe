package io.topicwire;

import com.google.protobuf.ByteString;

/** A record's header. A null value is Kafka's null. */
public record Header(String name, byte[] value) {
  static Header from(io.topicwire.v1.Header message) {
    byte[] value =
        switch (message.getValueCase()) {
          case VALUE_BYTES -> message.getValueBytes().toByteArray();
          case VALUE_TEXT -> message.getValueTextBytes().toByteArray();
          case VALUE_NOT_SET -> null;
        };
    return new Header(message.getKey(), value);
  }

  io.topicwire.v1.Header message() {
    var message = io.topicwire.v1.Header.newBuilder().setKey(name);
    return (value == null ? message : message.setValueBytes(ByteString.copyFrom(value))).build();
  }
}
