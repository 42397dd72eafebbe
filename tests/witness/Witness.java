import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
import java.util.Map;

/**
 * Lets the tests drive Kafka's own Java clients. It prints its port, and answers one line of JSON
 * on each connection. It ends when its standard input does.
 */
public final class Witness {
  private static final ObjectMapper JSON = new ObjectMapper();

  private final String bootstrap;
  private final Cluster cluster;
  private final Records records;
  private final Members members;
  private final Applications applications;

  private Witness(String bootstrap) {
    this.bootstrap = bootstrap;
    cluster = new Cluster(bootstrap);
    records = new Records(bootstrap);
    members = new Members(bootstrap);
    applications = new Applications(bootstrap);
  }

  public static void main(String[] args) throws IOException {
    Witness witness = new Witness(args[0]);
    ServerSocket server = new ServerSocket(0, 128, InetAddress.getLoopbackAddress());
    new Thread(() -> witness.accept(server)).start();
    System.out.println(server.getLocalPort());
    System.in.readAllBytes();
    Runtime.getRuntime().halt(0);
  }

  private void accept(ServerSocket server) {
    try {
      while (true) {
        Socket socket = server.accept();
        new Thread(() -> answer(socket)).start();
      }
    } catch (IOException error) {
      throw new IllegalStateException(error);
    }
  }

  private void answer(Socket socket) {
    try (socket) {
      var reader = new InputStreamReader(socket.getInputStream(), StandardCharsets.UTF_8);
      JsonNode request = JSON.readTree(new BufferedReader(reader).readLine());
      Object reply;
      try {
        reply = Collections.singletonMap("ok", run(request));
      } catch (Exception error) {
        reply = Map.of("error", error.toString());
      }
      socket.getOutputStream().write(JSON.writeValueAsBytes(reply));
    } catch (IOException error) {
      error.printStackTrace();
    }
  }

  private Object run(JsonNode request) throws Exception {
    return switch (request.path("op").asText()) {
      case "create" -> cluster.create(request);
      case "create-many" -> cluster.createMany(request);
      case "delete" -> cluster.delete(request);
      case "grow" -> cluster.grow(request);
      case "trim" -> cluster.trim(request);
      case "topics" -> cluster.topics();
      case "groups" -> cluster.groups();
      case "describe" -> cluster.describe(request);
      case "offsets" -> cluster.offsets(request);
      case "commit" -> cluster.commit(request);
      case "create-idle-groups" -> cluster.createIdleGroups(request);
      case "delete-groups" -> cluster.deleteGroups(request);
      case "deny" -> cluster.deny(request);
      case "forget-acls" -> cluster.forgetAcls(request);
      case "allow" -> cluster.allow(request);
      case "scram" -> cluster.scram(request);
      case "quota" -> cluster.quota(request);
      case "meter" -> Meters.sum(request);
      case "connect" -> SettingsFile.connect(request);
      case "elect" -> cluster.electPreferredLeaders();
      case "elect-unclean" -> cluster.electUncleanly(request);
      case "replicas" -> cluster.replicas(request);
      case "configure" -> cluster.configure(request);
      case "queue-lag" -> cluster.queueLag(request);
      case "log" -> OffsetsLog.format(records.readAll("__consumer_offsets"));
      case "versions" -> OffsetsLog.everyVersion(request);
      case "impostor" -> Impostor.join(bootstrap, request);
      case "assign" -> Assignors.assign(request);
      case "write" -> records.write(request);
      case "orders" -> records.writeOrders(request);
      case "end" -> records.endTransaction(request);
      case "forge" -> records.forge(request);
      case "segment" -> Segments.generate(request);
      case "drain" -> records.drain(request);
      case "read" -> records.read(request);
      case "order-numbers" -> Transactions.orderNumbers(bootstrap, request);
      case "transform" -> Transactions.transform(bootstrap, request);
      case "join" -> members.join(request);
      case "seen" -> members.seen(request);
      case "pace" -> members.pace(request);
      case "hang" -> members.hang(request);
      case "leave" -> members.leave(request);
      case "start-application" -> applications.start(request);
      case "stop-application" -> applications.stop(request);
      default -> throw new IllegalArgumentException(request.toString());
    };
  }
}
