import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerPartitionAssignor.Assignment;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.internals.ConsumerProtocol;
import org.apache.kafka.common.MessageFormatter;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.protocol.ApiMessage;
import org.apache.kafka.common.protocol.MessageUtil;
import org.apache.kafka.common.protocol.types.RawTaggedField;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.coordinator.group.generated.GroupMetadataKey;
import org.apache.kafka.coordinator.group.generated.GroupMetadataValue;
import org.apache.kafka.coordinator.group.generated.OffsetCommitKey;
import org.apache.kafka.coordinator.group.generated.OffsetCommitValue;
import org.apache.kafka.tools.consumer.GroupMetadataMessageFormatter;
import org.apache.kafka.tools.consumer.OffsetsMessageFormatter;

/** The offsets log, as Kafka's own formatters read it and its own classes write it. */
final class OffsetsLog {
  private static final ObjectMapper JSON = new ObjectMapper();

  private OffsetsLog() {}

  /** Each commit and classic group record, with its place. An assignment is decoded too. */
  static Object format(List<ConsumerRecord<byte[], byte[]>> records) throws IOException {
    List<Object> formatted = new ArrayList<>();
    List<MessageFormatter> formatters =
        List.of(new OffsetsMessageFormatter(), new GroupMetadataMessageFormatter());
    for (var record : records) {
      var bytes = new ByteArrayOutputStream();
      var out = new PrintStream(bytes, true, StandardCharsets.UTF_8);
      formatters.forEach(it -> it.writeTo(record, out));
      if (bytes.size() > 0) {
        JsonNode json = JSON.readTree(bytes.toByteArray());
        List<Object> held = new ArrayList<>();
        for (JsonNode member : json.at("/value/data/members")) {
          held.add(partitions(member.path("assignment").binaryValue()));
        }
        formatted.add(List.of(record.partition(), record.offset(), json, held));
      }
    }
    return formatted;
  }

  private static Object partitions(byte[] assignment) {
    if (assignment.length == 0) {
      return List.of();
    }
    var held = ConsumerProtocol.deserializeAssignment(ByteBuffer.wrap(assignment)).partitions();
    return held.stream().map(it -> it.topic() + ":" + it.partition()).sorted().toList();
  }

  /** A commit and a classic group in each of versions 0 to 4, as records to write. */
  static Object everyVersion(JsonNode request) {
    String group = request.path("group").asText();
    List<Object> records = new ArrayList<>();
    for (short version = 0; version <= 4; version++) {
      var key = new OffsetCommitKey().setGroup(group).setTopic("orders").setPartition(version);
      records.add(record(key, commit(version), version));
      records.add(record(new GroupMetadataKey().setGroup(group), generation(version), version));
    }
    return records;
  }

  private static ApiMessage commit(short version) {
    return new OffsetCommitValue()
        .setOffset(5_000_000_000L + version)
        .setLeaderEpoch(version >= 3 ? 7 : -1)
        .setMetadata("é".repeat(100))
        .setCommitTimestamp(1_700_000_000_123L)
        .setExpireTimestamp(version == 1 ? 1_800_000_000_000L : -1)
        .setTopicId(version == 4 ? Uuid.randomUuid() : Uuid.ZERO_UUID);
  }

  private static ApiMessage generation(short version) {
    var held = List.of(new TopicPartition("orders", 2), new TopicPartition("refunds", version));
    var assignment = new Assignment(held, ByteBuffer.wrap(new byte[] {1, 2}));
    var member =
        new GroupMetadataValue.MemberMetadata()
            .setMemberId("worker-1")
            .setGroupInstanceId(version >= 3 ? "static" : null)
            .setClientId("worker")
            .setClientHost("/127.0.0.1")
            .setSubscription(new byte[0])
            .setAssignment(
                Utils.toArray(
                    ConsumerProtocol.serializeAssignment(assignment, (short) (version % 4))));
    if (version == 4) {
      member.unknownTaggedFields().add(new RawTaggedField(9, new byte[3]));
    }
    return new GroupMetadataValue()
        .setProtocolType("consumer")
        .setGeneration(version + 10)
        .setProtocol("range")
        .setLeader("worker-1")
        .setMembers(List.of(member));
  }

  private static Object record(ApiMessage key, ApiMessage value, short version) {
    if (version == 4) {
      value.unknownTaggedFields().add(new RawTaggedField(77, new byte[200]));
    }
    Map<String, Object> record = new HashMap<>();
    record.put("partition", 0);
    record.put("key", MessageUtil.toCoordinatorTypePrefixedBytes(key));
    record.put("value", MessageUtil.toVersionPrefixedBytes(version, value));
    return record;
  }
}
