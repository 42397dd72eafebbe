import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.utils.Utils;

/** Gives a client.properties to Java's clients, as Kafka's tools do. */
final class SettingsFile {
  private SettingsFile() {}

  /** Returns "ok" if all three take it and a broker answers, or else why not. */
  static Object connect(JsonNode request) {
    for (String kind : new String[] {"urls", "files"}) {
      String allowed = request.path("allowed").asText();
      System.setProperty("org.apache.kafka.sasl.oauthbearer.allowed." + kind, allowed);
    }
    try {
      var settings = Utils.loadProps(request.path("file").asText());
      var reader = new ByteArrayDeserializer();
      new KafkaConsumer<>(settings, reader, reader).close(CloseOptions.timeout(Duration.ZERO));
      var writer = new ByteArraySerializer();
      new KafkaProducer<>(settings, writer, writer).close(Duration.ZERO);
      var admin = Admin.create(settings);
      try {
        admin.describeCluster().nodes().get(60, TimeUnit.SECONDS);
      } finally {
        admin.close(Duration.ZERO);
      }
      return "ok";
    } catch (Exception error) {
      Throwable cause = error;
      while (cause.getCause() != null) {
        cause = cause.getCause();
      }
      return cause.toString();
    }
  }
}
