package io.topicwire;

import static java.lang.invoke.MethodHandles.byteArrayViewVarHandle;
import static java.nio.ByteOrder.LITTLE_ENDIAN;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.ByteString;
import com.google.protobuf.InvalidProtocolBufferException;
import io.topicwire.v1.Batch;
import io.topicwire.v1.ConsumedRecord;
import java.io.UncheckedIOException;
import java.lang.invoke.VarHandle;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import java.util.zip.CRC32;

/** One record of {@code Batch.packed}, whose layout docs/writing-a-client.md describes. */
final class Packed {
  static final int NULL = -1;
  private static final int BATCH_HEAD = 16;
  private static final int TIMESTAMP = 8;
  private static final int RETRIES = 16;
  private static final int KEY_LENGTH = 20;
  private static final int VALUE_LENGTH = 24;
  private static final int DETAILS_LENGTH = 28;
  private static final int HEAD = 32;
  private static final int HEADER_HEAD = 8;

  private static final VarHandle INTS = byteArrayViewVarHandle(int[].class, LITTLE_ENDIAN);

  private final byte[] bytes;

  private Packed(byte[] bytes) {
    this.bytes = bytes;
  }

  /**
   * Empty if the batch is damaged. Each record has its own copy, and so does not keep the batch.
   */
  static Optional<List<TopicRecord>> unpack(Batch batch) {
    var packed = batch.getPacked().asReadOnlyByteBuffer().slice().order(LITTLE_ENDIAN);
    if (packed.limit() < BATCH_HEAD || packed.getInt(0) != checksum(packed)) {
      return Optional.empty();
    }
    int count = packed.getInt(4);
    long firstId = packed.getLong(8);
    var records = new ArrayList<TopicRecord>(count);
    packed.position(BATCH_HEAD + Integer.BYTES * count);
    for (int index = 0; index < count; index++) {
      var bytes = new byte[packed.getInt(BATCH_HEAD + Integer.BYTES * index) - packed.position()];
      packed.get(bytes);
      var record = new Packed(bytes);
      records.add(new TopicRecord(batch.getTopic(), batch.getPartition(), firstId + index, record));
    }
    return Optional.of(records);
  }

  private static int checksum(ByteBuffer packed) {
    var checksum = new CRC32();
    checksum.update(packed.duplicate().position(Integer.BYTES));
    return (int) checksum.getValue();
  }

  /** Packs a record that a test has made. The whole message serves as its details. */
  static Packed of(ConsumedRecord message) {
    var key = message.hasKeyText() ? message.getKeyTextBytes() : message.getKeyBytes();
    var value = message.hasValueText() ? message.getValueTextBytes() : message.getValueBytes();
    var head = little(new byte[HEAD]).putLong(message.getOffset());
    head.putLong(message.hasTimestampMs() ? message.getTimestampMs() : NULL);
    head.putInt(message.getRetries());
    head.putInt(message.hasKeyText() || message.hasKeyBytes() ? key.size() : NULL);
    head.putInt(message.hasValueText() || message.hasValueBytes() ? value.size() : NULL);
    head.putInt(message.getSerializedSize());
    var all = ByteString.copyFrom(head.flip()).concat(key).concat(value);
    all = all.concat(message.toByteString());
    for (var header : message.getHeadersList()) {
      var content = header.hasValueText() ? header.getValueTextBytes() : header.getValueBytes();
      var lengths = little(new byte[HEADER_HEAD]).putInt(header.getKeyBytes().size());
      lengths.putInt(header.hasValueText() || header.hasValueBytes() ? content.size() : NULL);
      all = all.concat(ByteString.copyFrom(lengths.flip()));
      all = all.concat(header.getKeyBytes()).concat(content);
    }
    return new Packed(all.toByteArray());
  }

  long offset() {
    return little(bytes).getLong(0);
  }

  long timestampMs() {
    return little(bytes).getLong(TIMESTAMP);
  }

  int retries() {
    return intAt(RETRIES);
  }

  byte[] key() {
    return field(HEAD, KEY_LENGTH);
  }

  byte[] value() {
    return field(valueStart(), VALUE_LENGTH);
  }

  /** It has the origin and the decodings, if the record has any. */
  ConsumedRecord details() {
    if (intAt(DETAILS_LENGTH) == 0) {
      return ConsumedRecord.getDefaultInstance();
    }
    try {
      return ConsumedRecord.parseFrom(field(detailsStart(), DETAILS_LENGTH));
    } catch (InvalidProtocolBufferException error) {
      throw new UncheckedIOException(error);
    }
  }

  List<Header> headers() {
    var headers = new ArrayList<Header>();
    for (int at = after(detailsStart(), DETAILS_LENGTH); at < bytes.length; ) {
      int valueStart = after(at + HEADER_HEAD, at);
      String name = new String(bytes, at + HEADER_HEAD, intAt(at), UTF_8);
      headers.add(new Header(name, field(valueStart, at + Integer.BYTES)));
      at = after(valueStart, at + Integer.BYTES);
    }
    return List.copyOf(headers);
  }

  private int valueStart() {
    return after(HEAD, KEY_LENGTH);
  }

  private int detailsStart() {
    return after(valueStart(), VALUE_LENGTH);
  }

  private int after(int start, int lengthAt) {
    return start + Math.max(intAt(lengthAt), 0);
  }

  private byte[] field(int start, int lengthAt) {
    return intAt(lengthAt) == NULL
        ? null
        : Arrays.copyOfRange(bytes, start, after(start, lengthAt));
  }

  private int intAt(int at) {
    return (int) INTS.get(bytes, at);
  }

  private static ByteBuffer little(byte[] bytes) {
    return ByteBuffer.wrap(bytes).order(LITTLE_ENDIAN);
  }
}
