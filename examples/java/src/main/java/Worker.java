import io.topicwire.Client;
import io.topicwire.Subscription;

final class Worker {
  public static void main(String[] args) {
    var orders =
        Subscription.pattern("orders.*")
            .group("billing")
            .concurrency(8)
            .deadLetters("billing-dead", 5);
    var address = System.getenv().getOrDefault("TOPICWIRE_SERVER", "localhost:50051");
    try (var client = new Client(address)) {
      client.consume(orders, record -> System.out.println(record));
    }
  }
}
