package io.topicwire.spring;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.ObjectMapper;
import io.topicwire.Nack;
import io.topicwire.TopicRecord;
import io.topicwire.v1.Decoding;
import java.lang.reflect.Type;
import java.nio.ByteBuffer;
import java.util.function.Function;
import org.springframework.context.ApplicationContext;
import org.springframework.core.ResolvableType;
import org.springframework.util.Assert;
import org.springframework.util.ClassUtils;
import org.springframework.util.function.ThrowingFunction;

/** Turns a record into what a listener's parameter takes. */
final class Payloads {
  private Payloads() {}

  static Function<TopicRecord, Object> reader(ResolvableType type, ApplicationContext context) {
    Class<?> raw = type.toClass();
    if (raw == TopicRecord.class) {
      return record -> record;
    } else if (raw == byte[].class) {
      return TopicRecord::value;
    }
    ThrowingFunction<byte[], Object> parse =
        raw == String.class ? Payloads::text : json(type, context);
    return record -> {
      byte[] value = record.value();
      try {
        var decoding = record.valueDecoding().filter(Decoding::hasProblem);
        Assert.state(decoding.isEmpty(), () -> decoding.orElseThrow().getProblem().getMessage());
        Object payload = value == null ? null : parse.applyWithException(value);
        Assert.state(payload != null || !raw.isPrimitive(), "it is null");
        return payload;
      } catch (Exception error) {
        // No retry can mend a value. Without a dead-letter topic it is retried all the same.
        var nack =
            Nack.deadLetter("the value cannot be read as " + type + ": " + error.getMessage());
        nack.initCause(error);
        throw nack.forRecord(record);
      }
    };
  }

  /** Unlike {@code new String}, it fails for bytes that are not UTF-8. */
  private static Object text(byte[] value) throws Exception {
    return UTF_8.newDecoder().decode(ByteBuffer.wrap(value)).toString();
  }

  private static ThrowingFunction<byte[], Object> json(
      ResolvableType type, ApplicationContext context) {
    ThrowingFunction<byte[], Object> parse = null;
    if (ClassUtils.isPresent("tools.jackson.databind.json.JsonMapper", context.getClassLoader())) {
      parse = Jackson3.parser(type.getType(), context);
    }
    if (parse == null
        && ClassUtils.isPresent(
            "com.fasterxml.jackson.databind.ObjectMapper", context.getClassLoader())) {
      parse = Jackson2.parser(type.getType(), context);
    }
    Assert.state(
        parse != null,
        () ->
            "the application has no Jackson mapper to read "
                + type
                + " with; add Spring Boot's starter for JSON");
    return parse;
  }

  /** Each is a class of its own, so that it is loaded only if the application has that Jackson. */
  private static final class Jackson2 {
    static ThrowingFunction<byte[], Object> parser(Type type, ApplicationContext context) {
      var mapper = context.getBeanProvider(ObjectMapper.class).getIfAvailable();
      return mapper == null ? null : mapper.readerFor(mapper.constructType(type))::readValue;
    }
  }

  private static final class Jackson3 {
    static ThrowingFunction<byte[], Object> parser(Type type, ApplicationContext context) {
      var mapper =
          context.getBeanProvider(tools.jackson.databind.json.JsonMapper.class).getIfAvailable();
      return mapper == null ? null : mapper.readerFor(mapper.constructType(type))::readValue;
    }
  }
}
