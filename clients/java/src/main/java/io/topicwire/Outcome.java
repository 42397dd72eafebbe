package io.topicwire;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.topicwire.Lanes.Delivery;
import io.topicwire.Subscription.Work;
import io.topicwire.v1.Ack;
import io.topicwire.v1.SubscribeRequest;
import java.nio.ByteBuffer;
import java.nio.CharBuffer;
import java.nio.charset.CodingErrorAction;
import java.time.Duration;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ExecutionException;

/**
 * What has come of one call.
 *
 * @param command its ack with outputs, or its nack; null for a success without outputs
 * @param error null for a success
 * @param blamed the record that the log names for a failure
 */
record Outcome(SubscribeRequest command, Throwable error, TopicRecord blamed) {
  static final int MAX_REASON_BYTES = 2048;
  private static final int MAX_COMMAND_BYTES = 32 << 20;

  /** The most that {@code Acks} adds to the command. */
  private static final int SHARING_BYTES = 5;

  private static final Duration MAX_NACK_DELAY = Duration.ofHours(24);
  private static final Outcome SUCCESS = new Outcome(null, null, null);

  /** Calls the handler. Whatever that throws or returns, this does not throw. */
  static Outcome of(Work work, List<Delivery> deliveries) {
    try {
      List<Output> outputs = work.handler().transform(records(deliveries));
      Objects.requireNonNull(outputs, "the handler returned null, and not a list of outputs");
      return outputs.isEmpty() ? SUCCESS : new Outcome(ack(deliveries, outputs), null, null);
    } catch (CompletionException | ExecutionException wrapper) {
      // A future wraps what its task throws.
      return failure(work, deliveries, wrapper.getCause() instanceof Nack nack ? nack : wrapper);
    } catch (Throwable error) {
      return failure(work, deliveries, error);
    }
  }

  private static List<TopicRecord> records(List<Delivery> deliveries) {
    return deliveries.size() == 1
        ? List.of(deliveries.get(0).record())
        : deliveries.stream().map(Delivery::record).toList();
  }

  static Outcome failure(Work work, List<Delivery> deliveries, Throwable error) {
    var nack = io.topicwire.v1.Nack.newBuilder().addAllIds(Delivery.ids(deliveries));
    nack.setReason(describe(error)).setAsBatch(work.isBatched());
    TopicRecord blamed = deliveries.get(0).record();
    if (error instanceof Nack choice) {
      nack.setDeadLetter(choice.isDeadLetter && work.hasDeadLetters());
      if (choice.delay != null) {
        boolean isLong = choice.delay.compareTo(MAX_NACK_DELAY) > 0;
        nack.setDelay(Subscription.message(isLong ? MAX_NACK_DELAY : choice.delay));
      }
      if (work.isBatched() && deliveries.stream().anyMatch(it -> it.record() == choice.record)) {
        blamed = choice.record;
        nack.setCulpritId(blamed.id());
      }
    }
    return new Outcome(SubscribeRequest.newBuilder().setNack(nack).build(), error, blamed);
  }

  private static SubscribeRequest ack(List<Delivery> deliveries, List<Output> outputs) {
    var ack = Ack.newBuilder();
    deliveries.forEach(it -> ack.addIds(it.record().id()));
    ack.addAllProduce(Output.requests(outputs));
    var request = SubscribeRequest.newBuilder().setAck(ack).build();
    // Protobuf counts in an int, which outputs of over 2 GiB overflow.
    long size = Integer.toUnsignedLong(request.getSerializedSize()) + SHARING_BYTES;
    if (size > MAX_COMMAND_BYTES) {
      throw new IllegalArgumentException(
          "the outputs need an ack of " + size + " bytes, and the limit is " + MAX_COMMAND_BYTES);
    }
    return request;
  }

  /** The error's text, as valid UTF-8 of at most {@link #MAX_REASON_BYTES}. */
  private static String describe(Throwable error) {
    try {
      var bytes = ByteBuffer.allocate(MAX_REASON_BYTES);
      var encoder = UTF_8.newEncoder().onMalformedInput(CodingErrorAction.REPLACE);
      encoder.encode(CharBuffer.wrap(error.toString()), bytes, true);
      return new String(bytes.array(), 0, bytes.position(), UTF_8);
    } catch (Throwable unprintable) {
      return error.getClass().getName() + ", which cannot be printed";
    }
  }
}
