import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.List;
import java.util.Random;
import org.apache.kafka.common.compress.Compression;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.internals.RecordHeader;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.common.record.internal.ControlRecordType;
import org.apache.kafka.common.record.internal.EndTransactionMarker;
import org.apache.kafka.common.record.internal.MemoryRecords;

/** Generates a log segment in every message format and codec. Brokers no longer write some. */
final class Segments {
  private static final List<String> CODECS = List.of("none", "gzip", "snappy", "lz4", "zstd");
  private static final int BATCHES_OF_EACH_KIND = 6;
  private static final short PRODUCER_EPOCH = 0;

  private final Random random;
  private final FileChannel file;
  private long nextOffset;

  private Segments(Random random, FileChannel file) {
    this.random = random;
    this.file = file;
  }

  /** Returns the log's end offset. */
  static Object generate(JsonNode request) throws IOException {
    Path path = Path.of(request.path("path").asText());
    try (var file = FileChannel.open(path, StandardOpenOption.WRITE)) {
      var segment = new Segments(new Random(request.path("seed").asLong()), file);
      for (byte magic = 0; magic <= 2; magic++) {
        for (String codec : CODECS.subList(0, magic == 2 ? 5 : 4)) {
          for (int count = 0; count < BATCHES_OF_EACH_KIND; count++) {
            segment.batch(magic, codec, -1);
          }
        }
      }
      segment.transactions();
      return segment.nextOffset;
    }
  }

  /** Pairs that overlap, of which each may be aborted. */
  private void transactions() throws IOException {
    long producer = 1000;
    for (String codec : CODECS) {
      List<Long> pair = List.of(producer++, producer++);
      for (long id : pair) {
        batch((byte) 2, codec, id);
      }
      for (long id : pair) {
        var outcome = id % 3 == 0 ? ControlRecordType.COMMIT : ControlRecordType.ABORT;
        var marker = new EndTransactionMarker(outcome, 0);
        long now = System.currentTimeMillis();
        MemoryRecords.withEndTransactionMarker(nextOffset++, now, 0, id, PRODUCER_EPOCH, marker)
            .writeFullyTo(file);
        batch((byte) 2, codec, -1);
      }
    }
  }

  /** Its offsets have gaps, as after compaction. `producer` is -1 outside a transaction. */
  private void batch(byte magic, String codec, long producer) throws IOException {
    boolean isTransactional = producer >= 0;
    boolean isStampedByBroker = magic > 0 && random.nextInt(3) == 0;
    long now = System.currentTimeMillis();
    var builder =
        MemoryRecords.builder(
            ByteBuffer.allocate(1024),
            magic,
            Compression.of(codec).build(),
            isStampedByBroker ? TimestampType.LOG_APPEND_TIME : TimestampType.CREATE_TIME,
            nextOffset,
            isStampedByBroker ? now : -1,
            producer,
            isTransactional ? PRODUCER_EPOCH : -1,
            isTransactional ? 0 : -1,
            isTransactional,
            magic == 2 ? 0 : -1);
    for (int left = 1 + random.nextInt(30); left > 0; left--) {
      nextOffset += random.nextInt(4) == 0 ? random.nextInt(300) : 0;
      var headers = new Header[magic == 2 ? random.nextInt(4) : 0];
      for (int index = 0; index < headers.length; index++) {
        headers[index] = new RecordHeader("é".repeat(random.nextInt(3)), bytes());
      }
      long timestamp = random.nextInt(20) == 0 ? -1 : now - random.nextInt(1_000_000);
      builder.appendWithOffset(nextOffset++, timestamp, bytes(), bytes(), headers);
    }
    if (magic == 2 && random.nextBoolean()) {
      nextOffset += 5;
      builder.overrideLastOffset(nextOffset - 1);
    }
    builder.build().writeFullyTo(file);
  }

  /** Null, empty, short, or longer than a block of any codec. */
  private byte[] bytes() {
    int kind = random.nextInt(100);
    if (kind < 10) {
      return null;
    }
    byte[] bytes = new byte[kind < 20 ? 0 : random.nextInt(kind < 99 ? 200 : 150_000)];
    for (int index = 0; index < bytes.length; index++) {
      bytes[index] = (byte) (random.nextInt(4) * 85);
    }
    return bytes;
  }
}
