import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Status;
import io.grpc.StatusException;
import io.grpc.stub.BlockingClientCall;
import io.topicwire.v1.*;
import java.util.HashMap;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicLong;

/** A pool of workers on one topicwire session. Put your own code in {@link #work}. */
final class Worker {
  static final int WORKERS = 8;
  static final Set<Status.Code> PASSING =
      Set.of(Status.Code.UNAVAILABLE, Status.Code.RESOURCE_EXHAUSTED, Status.Code.ABORTED);
  static final Open OPEN =
      Open.newBuilder()
          .setTopics(TopicFilter.newBuilder().setPattern(setting("PATTERN", "orders.*")))
          .setGroup(GroupMembership.newBuilder().setId(setting("GROUP", "workers")))
          .setOnePerKey(true)
          .setWindow(Window.newBuilder().setMaxRecords(4 * WORKERS))
          .build();
  static final ExecutorService POOL = Executors.newFixedThreadPool(WORKERS);
  static volatile boolean stopping;
  static volatile Worker current;

  record Place(String topic, int partition) {}

  static void work(Place from, ConsumedRecord record) throws Exception {
    if (record.getValueBytes().toStringUtf8().equals("flaky") && record.getRetries() == 0) {
      throw new IllegalStateException("not yet");
    }
    System.out.println(from.topic + " " + from.partition + " " + record.getOffset());
  }

  final BlockingClientCall<SubscribeRequest, SubscribeResponse> call;

  /** Until when each partition is ours, in epoch milliseconds. */
  final Map<Place, AtomicLong> leases = new HashMap<>();

  Worker(ManagedChannel channel) {
    call = ConsumerServiceGrpc.newBlockingV2Stub(channel).subscribe();
    send(SubscribeRequest.newBuilder().setOpen(OPEN));
  }

  synchronized void send(SubscribeRequest.Builder request) {
    try {
      call.write(request.build());
    } catch (StatusException | InterruptedException ended) {
      // Reading the stream says why.
    }
  }

  void close() {
    send(SubscribeRequest.newBuilder().setClose(Close.getDefaultInstance()));
  }

  void handle(AtomicLong lease, Place from, ConsumedRecord record) {
    if (System.currentTimeMillis() > lease.get()) {
      return;
    }
    var answer = SubscribeRequest.newBuilder();
    try {
      work(from, record);
      answer.setAck(Ack.newBuilder().addIds(record.getId()));
    } catch (Exception error) {
      answer.setNack(Nack.newBuilder().addIds(record.getId()).setReason(error.toString()));
    }
    send(answer);
  }

  void run() throws StatusException, InterruptedException {
    try {
      for (SubscribeResponse event; (event = call.read()) != null; ) {
        for (var it : event.getAssigned().getPartitionsList()) {
          leases.put(new Place(it.getTopic(), it.getPartition()), new AtomicLong(Long.MAX_VALUE));
        }
        var from = new Place(event.getBatch().getTopic(), event.getBatch().getPartition());
        var lease = leases.get(from);
        event
            .getBatch()
            .getRecordsList()
            .forEach(it -> POOL.execute(() -> handle(lease, from, it)));
        long until =
            System.currentTimeMillis() + event.getRevoking().getGrace().getSeconds() * 1000;
        for (var it : event.getRevoking().getPartitionsList()) {
          leases.get(new Place(it.getTopic(), it.getPartition())).set(until);
        }
        for (var it : event.getRevoked().getPartitionsList()) {
          leases.remove(new Place(it.getTopic(), it.getPartition())).set(0);
        }
        if (event.hasNotice()) {
          System.err.println(event.getNotice().getProblem().getMessage());
        }
      }
    } finally {
      leases.values().forEach(lease -> lease.set(0));
    }
  }

  public static void main(String[] args) throws Exception {
    String server = setting("TOPICWIRE_SERVER", "127.0.0.1:50051");
    var builder = Grpc.newChannelBuilder(server, InsecureChannelCredentials.create());
    var channel = builder.keepAliveTime(20, TimeUnit.SECONDS).build();
    var ended = new CompletableFuture<Void>();
    current = new Worker(channel);
    Runnable stop =
        () -> {
          stopping = true;
          current.close();
          ended.join();
        };
    Runtime.getRuntime().addShutdownHook(new Thread(stop));
    try {
      for (long pause = 200; !stopping; pause = Math.min(2 * pause, 5000)) {
        long began = System.currentTimeMillis();
        try {
          current.run();
        } catch (StatusException error) {
          if (!PASSING.contains(error.getStatus().getCode())) {
            throw error;
          }
          System.err.println("opening again: " + error.getMessage());
          pause = System.currentTimeMillis() - began > 30_000 ? 200 : pause;
          Thread.sleep(ThreadLocalRandom.current().nextLong(pause / 2, pause));
          current = new Worker(channel);
        }
      }
    } finally {
      POOL.shutdown();
      channel.shutdownNow();
      ended.complete(null);
    }
  }

  static String setting(String name, String fallback) {
    return System.getenv().getOrDefault(name, fallback);
  }
}
