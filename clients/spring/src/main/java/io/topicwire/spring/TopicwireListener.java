package io.topicwire.spring;

import java.lang.annotation.Documented;
import java.lang.annotation.ElementType;
import java.lang.annotation.Retention;
import java.lang.annotation.RetentionPolicy;
import java.lang.annotation.Target;

/**
 * Calls a bean's method for each record. Returning acks the record, and throwing nacks it.
 *
 * <p>The method takes the record's value, a {@link io.topicwire.TopicRecord}, or both. A value is a
 * {@code String}, a {@code byte[]}, or any type that the application's Jackson reads from JSON. It
 * returns nothing, or the {@link io.topicwire.Output} or list of them to write with the ack.
 *
 * <p>Each text may have placeholders such as <code>${orders.group}</code>. An attribute that is
 * left out has the default of {@link io.topicwire.Subscription}.
 */
@Documented
@Retention(RetentionPolicy.RUNTIME)
@Target({ElementType.METHOD, ElementType.ANNOTATION_TYPE})
public @interface TopicwireListener {
  /**
   * Names it in {@link TopicwireListeners} and in the health details. The default is {@code
   * bean.method}.
   */
  String id() default "";

  /** Set this or {@link #pattern}. A text may have several names, with commas between them. */
  String[] topics() default {};

  /** A regular expression for a topic's whole name. */
  String pattern() default "";

  /** Set exactly one of this, {@link #broadcast} and {@link #queue}. */
  String group() default "";

  /**
   * Every instance gets every record, in a group with this prefix that is deleted when it stops.
   */
  String broadcast() default "";

  String queue() default "";

  /** {@code earliest} or {@code latest}: where a new group or a broadcast begins. */
  String start() default "";

  /** How many calls run at once. */
  String concurrency() default "";

  /** {@code partition}, {@code key} or {@code none}. */
  String order() default "";

  /** It goes together with {@link #deadLetterTopic}. Without them a record is retried for ever. */
  String maxAttempts() default "";

  String deadLetterTopic() default "";

  String retryTopic() default "";

  /** Durations such as {@code 500ms}: the delays after the first failure, the second, and so on. */
  String[] backoff() default {};

  /** With it, each parameter is a list of up to this many. */
  String batchSize() default "";

  /** How long a record waits for its batch to fill. */
  String batchWait() default "1s";

  /** The server turns values in Schema Registry's formats into JSON. */
  boolean decode() default false;

  boolean transactional() default false;

  boolean requireTopics() default false;
}
