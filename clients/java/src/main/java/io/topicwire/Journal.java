package io.topicwire;

import com.google.protobuf.ByteString;
import io.topicwire.Lanes.Delivery;
import io.topicwire.v1.Batch;
import io.topicwire.v1.Checkpoint;
import io.topicwire.v1.Takeover;
import java.util.ArrayList;
import java.util.List;

/**
 * What the server has sent since its last Checkpoint, and the acks that it has yet to count. With
 * these the next session takes the place of the last. The pool's lock guards it.
 */
final class Journal {
  private final List<ByteString> receipts = new ArrayList<>();
  private final List<Long> ackedIds = new ArrayList<>();

  void add(Batch batch) {
    receipts.add(batch.getReceipt());
  }

  void ack(List<Delivery> deliveries) {
    for (Delivery delivery : deliveries) {
      ackedIds.add(delivery.record().id());
    }
  }

  void checkpoint(Checkpoint checkpoint) {
    receipts.clear();
    receipts.add(checkpoint.getReceipt());
    ackedIds.subList(0, (int) Math.min(checkpoint.getAckedCount(), ackedIds.size())).clear();
  }

  Takeover takeover(List<Long> heldIds) {
    var takeover = Takeover.newBuilder().setReceipts(ByteString.copyFrom(receipts));
    return takeover.addAllAckedIds(ackedIds).addAllHeldIds(heldIds).build();
  }
}
