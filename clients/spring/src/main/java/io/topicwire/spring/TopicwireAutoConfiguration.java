package io.topicwire.spring;

import io.grpc.ChannelCredentials;
import io.grpc.TlsChannelCredentials;
import io.opentelemetry.api.OpenTelemetry;
import io.topicwire.Client;
import io.topicwire.Interceptor;
import io.topicwire.Telemetry;
import java.nio.file.Files;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnBean;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.boot.autoconfigure.condition.ConditionalOnMissingBean;
import org.springframework.boot.context.properties.EnableConfigurationProperties;
import org.springframework.boot.ssl.SslBundle;
import org.springframework.boot.ssl.SslBundles;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.context.annotation.Import;
import org.springframework.util.Assert;
import org.springframework.util.StringUtils;

/** Provides a {@link Client}, and runs the methods that have {@link TopicwireListener}. */
@AutoConfiguration(
    afterName = {
      "org.springframework.boot.actuate.autoconfigure.opentelemetry.OpenTelemetryAutoConfiguration",
      "org.springframework.boot.opentelemetry.autoconfigure.OpenTelemetrySdkAutoConfiguration",
      "io.opentelemetry.instrumentation.spring.autoconfigure.OpenTelemetryAutoConfiguration"
    })
@EnableConfigurationProperties(TopicwireProperties.class)
@Import({HealthIndicators.ForBoot3.class, HealthIndicators.ForBoot4.class})
public class TopicwireAutoConfiguration {
  @Bean
  @ConditionalOnMissingBean
  Client topicwireClient(
      TopicwireProperties properties,
      ObjectProvider<SslBundles> bundles,
      ObjectProvider<Interceptor> interceptor) {
    var client = new Client(properties.address()).connectTimeout(properties.connectTimeout());
    if (StringUtils.hasText(properties.sslBundle())) {
      client.tls(credentials(bundles.getObject().getBundle(properties.sslBundle())));
      bundles
          .getObject()
          .addBundleUpdateHandler(
              properties.sslBundle(), renewed -> client.tls(credentials(renewed)));
    } else if (properties.tls()) {
      client.tls(TlsChannelCredentials.create());
    }
    if (StringUtils.hasText(properties.token())) {
      Assert.state(
          properties.tokenFile() == null,
          "set only one of topicwire.token and topicwire.token-file");
      client.token(properties::token);
    } else if (properties.tokenFile() != null) {
      client.token(() -> Files.readString(properties.tokenFile()));
    }
    if (properties.allowPlaintextToken()) {
      client.allowPlaintextToken();
    }
    interceptor.ifAvailable(client::interceptor);
    return client;
  }

  @Bean
  TopicwireListeners topicwireListeners(
      ConfigurableApplicationContext context, Client client, TopicwireProperties properties) {
    return new TopicwireListeners(context, client, properties);
  }

  private static ChannelCredentials credentials(SslBundle bundle) {
    var managers = bundle.getManagers();
    return TlsChannelCredentials.newBuilder()
        .keyManager(managers.getKeyManagers())
        .trustManager(managers.getTrustManagers())
        .build();
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(OpenTelemetry.class)
  static class WithOpenTelemetry {
    @Bean
    @ConditionalOnBean(OpenTelemetry.class)
    @ConditionalOnMissingBean
    Interceptor topicwireTelemetry(OpenTelemetry openTelemetry) {
      return new Telemetry(openTelemetry);
    }
  }
}
