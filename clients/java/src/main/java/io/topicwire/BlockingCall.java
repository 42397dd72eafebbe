package io.topicwire;

/**
 * Runs a consumer for a caller that waits for it, and stops it at an interrupt or the JVM's
 * shutdown.
 */
final class BlockingCall {
  private static final long LAST_WORDS_MS = 1000;

  private BlockingCall() {}

  static void run(RunningConsumer consumer) {
    Thread caller = Thread.currentThread();
    var hook = new Thread(() -> onShutdown(consumer, caller));
    try {
      Runtime.getRuntime().addShutdownHook(hook);
    } catch (IllegalStateException shuttingDown) {
      consumer.stop();
      throw shuttingDown;
    }
    try {
      consumer.await();
    } catch (InterruptedException interrupt) {
      caller.interrupt();
      consumer.close();
    } finally {
      try {
        Runtime.getRuntime().removeShutdownHook(hook);
      } catch (IllegalStateException shuttingDown) {
        // The hook is running, and now returns.
      }
    }
  }

  private static void onShutdown(RunningConsumer consumer, Thread caller) {
    consumer.stop();
    RuntimeException failure = consumer.ended.join();
    if (failure == null) {
      return;
    }
    // The default logging has a shutdown hook too, which has closed its handlers by now.
    System.err.println("ERROR io.topicwire: the stop has failed: " + failure.getMessage());
    try {
      // The JVM halts when this hook returns, and the caller has yet to see the exception.
      caller.join(LAST_WORDS_MS);
    } catch (InterruptedException interrupt) {
      Thread.currentThread().interrupt();
    }
  }
}
