package io.topicwire.spring;

import java.nio.file.Path;
import java.time.Duration;
import org.springframework.boot.context.properties.ConfigurationProperties;
import org.springframework.boot.context.properties.bind.DefaultValue;

/**
 * The settings under {@code topicwire}. A name that is misspelt fails the start.
 *
 * @param address The server, or a load balancer in front of several.
 * @param tls Whether to connect with TLS, trusting the JVM's roots.
 * @param sslBundle The SSL bundle to connect with. It turns TLS on.
 * @param token The bearer token.
 * @param tokenFile A file that has the token. It is read again for each call and session.
 * @param allowPlaintextToken Whether the token may go to another machine without TLS.
 * @param connectTimeout How long a call, or a listener that has never reached the server, waits for
 *     it. By default a call waits 30 seconds, and a listener for ever.
 * @param autoStartup Whether the listeners start with the application.
 * @param drainTimeout How long a stop or a rebalance waits for running calls. The server's default
 *     is 10 seconds.
 * @param maxProcessingTime How long a call may take before it is interrupted. The default is an
 *     hour.
 */
@ConfigurationProperties(prefix = "topicwire", ignoreUnknownFields = false)
public record TopicwireProperties(
    @DefaultValue("localhost:50051") String address,
    boolean tls,
    String sslBundle,
    String token,
    Path tokenFile,
    boolean allowPlaintextToken,
    Duration connectTimeout,
    @DefaultValue("true") boolean autoStartup,
    Duration drainTimeout,
    Duration maxProcessingTime) {

  /** A record's own text would have the token. */
  @Override
  public String toString() {
    return "TopicwireProperties[address=" + address + "]";
  }
}
