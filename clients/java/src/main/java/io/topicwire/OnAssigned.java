package io.topicwire;

import java.util.List;
import java.util.Map;

/**
 * Runs before the first record of these partitions. If it throws, they wait, and it is called
 * again.
 */
@FunctionalInterface
public interface OnAssigned {
  /** Returns the offsets to begin at. A partition that is left out begins at its own. */
  Map<Partition, Long> assigned(List<Assignment> partitions) throws Exception;
}
