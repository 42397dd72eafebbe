import io.topicwire.Client;
import io.topicwire.Subscription;
import io.topicwire.TopicRecord;
import java.util.Locale;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Stream;

/**
 * Reads COUNT records in a group, and prints the seconds from the first to the last, and then its
 * CPU seconds. With BATCH_ORDER, BATCH_HANDLERS or BATCH_WORK_MS in the environment, the library
 * reads batches.
 */
final class Speed {
  private static long count;
  private static final int POOL = 256;
  private static final AtomicLong WAITS = new AtomicLong();
  private static long seen;
  private static long began;
  private static long cpuBegan;

  private static long cpuNanos() {
    return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
  }

  private static void handle(TopicRecord record) {
    if (record.value().length == 0) {
      throw new IllegalStateException("a value is empty");
    }
    mark(++seen);
  }

  private static void waitAMillisecond() {
    LockSupport.parkNanos(1_000_000);
    mark(WAITS.incrementAndGet());
  }

  private static void mark(long number) {
    if (number == 1) {
      cpuBegan = cpuNanos();
      began = System.nanoTime();
    } else if (number == count) {
      System.out.println((System.nanoTime() - began) / 1e9);
      System.out.println((cpuNanos() - cpuBegan) / 1e9);
      Runtime.getRuntime().halt(0);
    }
  }

  private static void consumeBatches(Client client, Subscription subscription) {
    var settings = System.getenv();
    String order = settings.getOrDefault("BATCH_ORDER", "partition").toUpperCase(Locale.ROOT);
    subscription.order(Subscription.Order.valueOf(order));
    subscription.concurrency(Integer.parseInt(settings.getOrDefault("BATCH_HANDLERS", "1")));
    long work = Long.parseLong(settings.getOrDefault("BATCH_WORK_MS", "0"));
    client.consumeBatches(
        subscription,
        records -> {
          if (work > 0) {
            Thread.sleep(work);
          }
          synchronized (Speed.class) {
            records.forEach(Speed::handle);
          }
        });
  }

  public static void main(String[] arguments) throws Exception {
    String topic = arguments[2];
    String group = arguments[3];
    count = Long.parseLong(arguments[4]);
    try (var client = new Client(arguments[1])) {
      var subscription = Subscription.topics(topic).group(group);
      if (arguments[0].equals("threads")) {
        Runnable loop = () -> Stream.generate(() -> 0).forEach(any -> waitAMillisecond());
        Stream.generate(() -> new Thread(loop)).limit(POOL).forEach(Thread::start);
      } else if (arguments[0].equals("pool")) {
        client.consume(subscription.concurrency(POOL), record -> waitAMillisecond());
      } else if (Stream.of("BATCH_ORDER", "BATCH_HANDLERS", "BATCH_WORK_MS")
          .anyMatch(System.getenv()::containsKey)) {
        consumeBatches(client, subscription);
      } else {
        client.consume(subscription, Speed::handle);
      }
    }
  }
}
