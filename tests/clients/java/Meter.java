import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;

/** Times a number of records, from the first to the last. */
public final class Meter {
  /** Starts a worker on threads of its own, and returns what stops it. */
  public interface Worker {
    AutoCloseable start(String group, Meter meter) throws Exception;
  }

  private final long count;
  private final AtomicLong seen = new AtomicLong();
  private final CountDownLatch done = new CountDownLatch(1);
  private volatile long nanos;
  private volatile long cpuNanos;

  private Meter(long count) {
    this.count = count;
  }

  /**
   * Prints the seconds, and then the CPU seconds. The JVM is warm by then, since the worker has
   * done the same once before, in the group GROUP-warm.
   */
  public static void measure(String[] arguments, Worker worker) throws Exception {
    var warmUp = new Meter(Long.parseLong(arguments[4]));
    var first = worker.start(arguments[3] + "-warm", warmUp);
    warmUp.done.await();
    first.close();
    var meter = new Meter(warmUp.count);
    worker.start(arguments[3], meter);
    meter.done.await();
    System.out.println(meter.nanos / 1e9);
    System.out.println(meter.cpuNanos / 1e9);
    if (!arguments[0].equals("copy")) {
      Runtime.getRuntime().halt(0);
    }
  }

  private boolean isDone() {
    return done.getCount() == 0;
  }

  public void read(byte[] value) {
    if (value.length == 0) {
      throw new IllegalStateException("a value is empty");
    }
    long number = seen.incrementAndGet();
    if (number == 1 || number == count) {
      nanos = System.nanoTime() - nanos;
      cpuNanos =
          ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos() - cpuNanos;
    }
    if (number == count) {
      done.countDown();
    }
  }

  public void readAfterAMillisecond(byte[] value) {
    LockSupport.parkNanos(1_000_000);
    read(value);
  }

  /** Each thread repeats {@code step} until all records are done. */
  public AutoCloseable repeat(int threads, Runnable step) {
    for (int index = 0; index < threads; index++) {
      new Thread(
              () -> {
                while (!isDone()) {
                  step.run();
                }
              })
          .start();
    }
    return () -> {};
  }
}
