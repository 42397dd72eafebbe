package io.topicwire;

import java.util.List;
import java.util.concurrent.Callable;

/** Runs around each call of a handler. {@link Telemetry} is one. */
public interface Interceptor {
  /** It must call the handler once, and pass on its result. */
  <T> T intercept(Call call, Callable<T> handler) throws Exception;

  /**
   * One call of a handler.
   *
   * @param group the group, the queue or the broadcast's prefix; empty without any
   */
  record Call(String group, List<TopicRecord> records, boolean isBatch) {}
}
