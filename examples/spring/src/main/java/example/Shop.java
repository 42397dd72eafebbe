package example;

import io.topicwire.TopicRecord;
import io.topicwire.spring.TopicwireListener;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;

@SpringBootApplication
public class Shop {
  record Order(String product, int quantity) {}

  /** A topic that is created later, such as orders.fr, is read from its first record. */
  @TopicwireListener(pattern = "orders\\..*", group = "${shop.group}", concurrency = "8")
  void ship(Order order, TopicRecord record) {
    System.out.println("shipping " + order + " of " + record.topic());
  }

  /** Every instance hears every change. Its group is deleted when it stops. */
  @TopicwireListener(topics = "settings", broadcast = "shop")
  void configure(String setting) {
    System.out.println("setting " + setting);
  }

  public static void main(String[] arguments) {
    SpringApplication.run(Shop.class, arguments);
  }
}
