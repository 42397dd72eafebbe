import com.fasterxml.jackson.databind.JsonNode;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.util.List;
import org.apache.kafka.common.message.JoinGroupRequestData;
import org.apache.kafka.common.message.SyncGroupRequestData;
import org.apache.kafka.common.requests.AbstractRequest;
import org.apache.kafka.common.requests.AbstractResponse;
import org.apache.kafka.common.requests.JoinGroupRequest;
import org.apache.kafka.common.requests.JoinGroupResponse;
import org.apache.kafka.common.requests.RequestHeader;
import org.apache.kafka.common.requests.SyncGroupRequest;
import org.apache.kafka.common.requests.SyncGroupResponse;
import org.apache.kafka.common.utils.Utils;

/** A lone member of any protocol, with any bytes as its assignment, that never says more. */
final class Impostor {
  private static final short VERSION = 3;

  private Impostor() {}

  /** Returns the name of Kafka's error, which is NONE once the group is stable. */
  static Object join(String bootstrap, JsonNode request) throws IOException {
    String group = request.path("group").asText();
    var join =
        new JoinGroupRequestData()
            .setGroupId(group)
            .setProtocolType(request.path("protocol").asText())
            .setSessionTimeoutMs(request.path("session_ms").asInt())
            .setRebalanceTimeoutMs(60_000);
    join.protocols().add(new JoinGroupRequestData.JoinGroupRequestProtocol().setName("range"));
    var joined = (JoinGroupResponse) send(bootstrap, new JoinGroupRequest(join, VERSION));
    if (joined.data().errorCode() != 0) {
      return joined.error().name();
    }
    var assignment =
        new SyncGroupRequestData.SyncGroupRequestAssignment()
            .setMemberId(joined.data().memberId())
            .setAssignment(request.path("assignment").binaryValue());
    var sync =
        new SyncGroupRequestData()
            .setGroupId(group)
            .setGenerationId(joined.data().generationId())
            .setMemberId(joined.data().memberId())
            .setAssignments(List.of(assignment));
    var synced = (SyncGroupResponse) send(bootstrap, new SyncGroupRequest(sync, VERSION));
    return synced.error().name();
  }

  private static AbstractResponse send(String bootstrap, AbstractRequest request)
      throws IOException {
    var header = new RequestHeader(request.apiKey(), request.version(), "impostor", 1);
    byte[] bytes = Utils.toArray(request.serializeWithHeader(header));
    String[] address = bootstrap.split(":");
    try (Socket socket = new Socket(address[0], Integer.parseInt(address[1]))) {
      var out = new DataOutputStream(socket.getOutputStream());
      out.writeInt(bytes.length);
      out.write(bytes);
      var in = new DataInputStream(socket.getInputStream());
      return AbstractResponse.parseResponse(ByteBuffer.wrap(in.readNBytes(in.readInt())), header);
    }
  }
}
