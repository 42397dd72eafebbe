package io.topicwire;

import java.util.List;

/** A {@link Handler} whose outputs are written together with its ack. */
@FunctionalInterface
public interface Transformer<T> {
  List<Output> transform(T input) throws Exception;
}
