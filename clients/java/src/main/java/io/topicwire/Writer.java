package io.topicwire;

import io.grpc.ClientCall;
import io.topicwire.Lanes.Delivery;
import io.topicwire.v1.Ack;
import io.topicwire.v1.SubscribeRequest;
import java.util.List;
import java.util.concurrent.Executor;
import java.util.function.Consumer;

/**
 * Writes to the present session's stream, from one thread. It keeps the order of the commands,
 * since the server judges an outage by it. The window bounds what waits here.
 */
final class Writer {
  private final Executor thread;

  /** Null between sessions, when commands are dropped. */
  private volatile ClientCall<SubscribeRequest, ?> call;

  /** The last command that waits, if further ids can join it. */
  private Ack.Builder lastAck;

  Writer(Executor thread) {
    this.thread = thread;
  }

  /** The commands that still wait for the last stream are dropped. */
  synchronized void switchTo(ClientCall<SubscribeRequest, ?> next) {
    call = next;
    lastAck = null;
  }

  synchronized void ack(List<Delivery> deliveries) {
    if (lastAck == null) {
      var ack = Ack.newBuilder();
      lastAck = ack;
      execute(it -> it.sendMessage(seal(ack)));
    }
    for (Delivery delivery : deliveries) {
      lastAck.addIds(delivery.record().id());
    }
  }

  synchronized void send(SubscribeRequest request) {
    lastAck = null;
    execute(it -> it.sendMessage(request));
  }

  void cancel(String reason) {
    execute(it -> it.cancel(reason, null));
  }

  private void execute(Consumer<ClientCall<SubscribeRequest, ?>> action) {
    var meant = call;
    thread.execute(
        () -> {
          if (meant != null && meant == call) {
            action.accept(meant);
          }
        });
  }

  private synchronized SubscribeRequest seal(Ack.Builder ack) {
    if (lastAck == ack) {
      lastAck = null;
    }
    return SubscribeRequest.newBuilder().setAck(ack).build();
  }
}
