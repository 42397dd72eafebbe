import com.fasterxml.jackson.databind.JsonNode;
import com.sun.tools.attach.VirtualMachine;
import javax.management.ObjectName;
import javax.management.remote.JMXConnectorFactory;
import javax.management.remote.JMXServiceURL;

/** A broker's own counters, read from its process. */
final class Meters {
  private Meters() {}

  /** The sum of one attribute over the MBeans that match a pattern. */
  static Object sum(JsonNode request) throws Exception {
    VirtualMachine broker = VirtualMachine.attach(request.path("process").asText());
    var address = new JMXServiceURL(broker.startLocalManagementAgent());
    broker.detach();
    try (var connector = JMXConnectorFactory.connect(address)) {
      var meters = connector.getMBeanServerConnection();
      long sum = 0;
      for (var name : meters.queryNames(new ObjectName(request.path("beans").asText()), null)) {
        sum += ((Number) meters.getAttribute(name, request.path("attribute").asText())).longValue();
      }
      return sum;
    }
  }
}
