import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.regex.Pattern;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.UnsupportedCallbackException;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/**
 * Lets a broker take MSK's tokens, until the time that a test has put in their session token. It
 * logs each, so that the test can check its signature.
 */
public final class IamValidator implements AuthenticateCallbackHandler {
  private static final Pattern EXPIRY = Pattern.compile("Security-Token=until-(\\d+)");

  private record Token(
      String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
      implements OAuthBearerToken {}

  @Override
  public void handle(Callback[] callbacks) throws UnsupportedCallbackException {
    for (Callback any : callbacks) {
      if (!(any instanceof OAuthBearerValidatorCallback callback)) {
        throw new UnsupportedCallbackException(any);
      }
      String value = callback.tokenValue();
      String url = new String(Base64.getUrlDecoder().decode(value), StandardCharsets.UTF_8);
      System.err.println("IAM token " + value);
      var expiry = EXPIRY.matcher(url);
      long now = System.currentTimeMillis();
      long until = expiry.find() ? Long.parseLong(expiry.group(1)) : now + 900_000;
      if (until > now && url.contains("Action=kafka-cluster%3AConnect")) {
        callback.token(new Token(value, Set.of(), until, "iam", null));
      } else {
        callback.error("invalid_token", null, null);
      }
    }
  }

  @Override
  public void configure(Map<String, ?> configs, String name, List<AppConfigurationEntry> jaas) {}

  @Override
  public void close() {}
}
