package io.topicwire;

import io.grpc.ClientCall;
import io.topicwire.Lanes.Delivery;
import io.topicwire.v1.Ack;
import io.topicwire.v1.SubscribeRequest;
import java.util.List;
import java.util.concurrent.Executor;

/**
 * Writes to a session's stream, from one thread. It keeps the order of the commands, since the
 * server judges an outage by it. The window bounds what waits here.
 */
final class Writer {
  private final ClientCall<SubscribeRequest, ?> call;
  private final Executor thread;

  /** The last command that waits, if further ids can join it. */
  private Ack.Builder lastAck;

  Writer(ClientCall<SubscribeRequest, ?> call, Executor thread) {
    this.call = call;
    this.thread = thread;
  }

  synchronized void ack(List<Delivery> deliveries) {
    if (lastAck == null) {
      var ack = Ack.newBuilder();
      lastAck = ack;
      thread.execute(() -> call.sendMessage(seal(ack)));
    }
    for (Delivery delivery : deliveries) {
      lastAck.addIds(delivery.record().id());
    }
  }

  synchronized void send(SubscribeRequest request) {
    lastAck = null;
    thread.execute(() -> call.sendMessage(request));
  }

  void cancel(String reason) {
    thread.execute(() -> call.cancel(reason, null));
  }

  private synchronized SubscribeRequest seal(Ack.Builder ack) {
    if (lastAck == ack) {
      lastAck = null;
    }
    return SubscribeRequest.newBuilder().setAck(ack).build();
  }
}
