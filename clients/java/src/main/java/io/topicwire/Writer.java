package io.topicwire;

import io.grpc.ClientCall;
import io.topicwire.v1.Ack;
import io.topicwire.v1.SubscribeRequest;
import java.util.List;
import java.util.concurrent.Executor;

/** Writes to a session's stream, from one thread. The window bounds what waits here. */
final class Writer {
  private final ClientCall<SubscribeRequest, ?> call;
  private final Executor thread;
  private Ack.Builder acks = Ack.newBuilder();

  Writer(ClientCall<SubscribeRequest, ?> call, Executor thread) {
    this.call = call;
    this.thread = thread;
  }

  synchronized void ack(List<TopicRecord> records) {
    if (acks.getIdsCount() == 0) {
      thread.execute(() -> call.sendMessage(SubscribeRequest.newBuilder().setAck(take()).build()));
    }
    for (TopicRecord record : records) {
      acks.addIds(record.id());
    }
  }

  void send(SubscribeRequest.Builder request) {
    thread.execute(() -> call.sendMessage(request.build()));
  }

  void cancel(String reason) {
    thread.execute(() -> call.cancel(reason, null));
  }

  private synchronized Ack.Builder take() {
    Ack.Builder taken = acks;
    acks = Ack.newBuilder();
    return taken;
  }
}
