package io.topicwire;

import java.util.List;

/** Runs after the last handler of these partitions, and before they move. */
@FunctionalInterface
public interface OnRevoked {
  /** If they are lost, another consumer may have them already. */
  void revoked(List<Partition> partitions, boolean lost) throws Exception;
}
