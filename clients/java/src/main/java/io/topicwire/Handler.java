package io.topicwire;

/**
 * Works on a record, or on a list of them. Returning acks, and throwing nacks. Its thread is
 * interrupted when the answer could no longer count.
 */
@FunctionalInterface
public interface Handler<T> {
  void handle(T input) throws Exception;
}
