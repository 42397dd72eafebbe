import com.fasterxml.jackson.databind.JsonNode;
import com.sun.tools.attach.VirtualMachine;
import javax.management.ObjectName;
import javax.management.remote.JMXConnectorFactory;
import javax.management.remote.JMXServiceURL;

/** A broker's own counters, read from its process. */
final class Meters {
  private Meters() {}

  /** The bytes of one topic that it has sent to consumers. */
  static Object bytesOut(JsonNode request) throws Exception {
    VirtualMachine broker = VirtualMachine.attach(request.path("process").asText());
    var address = new JMXServiceURL(broker.startLocalManagementAgent());
    broker.detach();
    String topic = request.path("topic").asText();
    var name =
        new ObjectName("kafka.server:type=BrokerTopicMetrics,name=BytesOutPerSec,topic=" + topic);
    try (var connector = JMXConnectorFactory.connect(address)) {
      var meters = connector.getMBeanServerConnection();
      return meters.isRegistered(name) ? meters.getAttribute(name, "Count") : 0;
    }
  }
}
