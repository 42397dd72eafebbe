package io.topicwire;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.grpc.ClientCall;
import io.topicwire.Lanes.Delivery;
import io.topicwire.v1.Ack;
import io.topicwire.v1.Acks;
import io.topicwire.v1.SubscribeRequest;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ScheduledExecutorService;

/**
 * Writes to the present session's stream, from one thread. It keeps the order of the commands,
 * since the server judges an outage by it. The window bounds what waits here.
 */
final class Writer {
  /** While handlers have other records to go on with, an ack waits this long for more. */
  private static final long ACK_LINGER_MS = 1;

  /** So many bytes of Acks share a message. They cannot reach a limit that one alone would not. */
  private static final int SHARED_ACK_BYTES = 128 << 10;

  private final ScheduledExecutorService thread;

  /** Null between sessions, when commands are dropped. */
  private volatile ClientCall<SubscribeRequest, ?> call;

  /** What waits is in these three, in this order. */
  private List<SubscribeRequest> requests = new ArrayList<>();

  private Acks.Builder acks = Acks.newBuilder();
  private Ack.Builder ids = Ack.newBuilder();

  private int ackBytes;
  private boolean isLingering;
  private boolean isFlushing;

  Writer(ScheduledExecutorService thread) {
    this.thread = thread;
  }

  /** The commands that still wait for the last stream are dropped. */
  synchronized void switchTo(ClientCall<SubscribeRequest, ?> next) {
    call = next;
    take();
  }

  synchronized void ack(List<Delivery> deliveries) {
    for (int at = 0; at < deliveries.size(); at++) {
      ids.addIds(deliveries.get(at).record().id());
    }
    linger();
  }

  synchronized void ackWithOutputs(Ack ack) {
    sealIds();
    add(ack);
    linger();
  }

  synchronized void send(SubscribeRequest request) {
    sealIds();
    sealAcks();
    requests.add(request);
    flush();
  }

  synchronized void flush() {
    if (!isFlushing) {
      isFlushing = true;
      thread.execute(this::write);
    }
  }

  synchronized void cancel(String reason) {
    var meant = call;
    flush();
    thread.execute(
        () -> {
          if (meant != null && meant == call) {
            meant.cancel(reason, null);
          }
        });
  }

  private void linger() {
    if (!isLingering) {
      isLingering = true;
      thread.schedule(this::write, ACK_LINGER_MS, MILLISECONDS);
    }
  }

  private void write() {
    ClientCall<SubscribeRequest, ?> meant;
    List<SubscribeRequest> taken;
    synchronized (this) {
      meant = call;
      taken = take();
    }
    for (var request : taken) {
      if (meant != null && meant == call) {
        meant.sendMessage(request);
      }
    }
  }

  private List<SubscribeRequest> take() {
    sealIds();
    sealAcks();
    var taken = requests;
    requests = new ArrayList<>();
    isLingering = false;
    isFlushing = false;
    return taken;
  }

  private void add(Ack ack) {
    if (ackBytes + ack.getSerializedSize() > SHARED_ACK_BYTES) {
      sealAcks();
    }
    acks.addAcks(ack);
    ackBytes += ack.getSerializedSize();
  }

  private void sealIds() {
    if (ids.getIdsCount() > 0) {
      add(ids.build());
      ids = Ack.newBuilder();
    }
  }

  private void sealAcks() {
    if (acks.getAcksCount() > 0) {
      requests.add(SubscribeRequest.newBuilder().setAcks(acks).build());
      acks = Acks.newBuilder();
      ackBytes = 0;
    }
  }
}
