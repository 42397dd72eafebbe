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

  /** It keeps ids without boxing them. */
  private Takeover.Builder acked = Takeover.newBuilder();

  void add(Batch batch) {
    receipts.add(batch.getReceipt());
  }

  void ack(List<Delivery> deliveries) {
    for (int at = 0; at < deliveries.size(); at++) {
      acked.addAckedIds(deliveries.get(at).record().id());
    }
  }

  void checkpoint(Checkpoint checkpoint) {
    receipts.clear();
    receipts.add(checkpoint.getReceipt());
    var uncounted = Takeover.newBuilder();
    for (long at = checkpoint.getAckedCount(); at < acked.getAckedIdsCount(); at++) {
      uncounted.addAckedIds(acked.getAckedIds((int) at));
    }
    acked = uncounted;
  }

  Takeover takeover(List<Long> heldIds) {
    return acked.clone().setReceipts(ByteString.copyFrom(receipts)).addAllHeldIds(heldIds).build();
  }
}
