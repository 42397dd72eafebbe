package io.topicwire;

import io.grpc.Channel;
import io.grpc.ChannelCredentials;
import io.grpc.Status;
import io.topicwire.v1.CreateTopicRequest;
import io.topicwire.v1.DeleteGroupsRequest;
import io.topicwire.v1.DeleteGroupsResponse;
import io.topicwire.v1.GetLagRequest;
import io.topicwire.v1.GroupFilter;
import io.topicwire.v1.GroupLag;
import io.topicwire.v1.GroupServiceGrpc;
import io.topicwire.v1.GroupSummary;
import io.topicwire.v1.LagServiceGrpc;
import io.topicwire.v1.ListGroupsRequest;
import io.topicwire.v1.ProduceResponse;
import io.topicwire.v1.ProducerServiceGrpc;
import io.topicwire.v1.Topic;
import io.topicwire.v1.TopicServiceGrpc;
import io.topicwire.v1.WatchTopicsRequest;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;

/** Reaches one topicwire server, or a load balancer in front of several. */
public final class Client implements AutoCloseable {
  private final Connector connector;
  private final Set<RunningConsumer> consumers = ConcurrentHashMap.newKeySet();
  private Interceptor interceptor;

  public Client(String address) {
    connector = new Connector(address);
  }

  /**
   * Such as {@code TlsChannelCredentials.create()}. To renew a certificate, call this again, or
   * give a key manager that renews it.
   */
  public Client tls(ChannelCredentials credentials) {
    connector.transport = credentials;
    connector.close();
    return this;
  }

  /** It is called for each call, and each time a session opens. */
  public Client token(Callable<String> source) {
    connector.token = source;
    return this;
  }

  /** Lets the token go to another machine without TLS, as where a mesh provides that. */
  public Client allowPlaintextToken() {
    connector.allowsPlaintextToken = true;
    return this;
  }

  /**
   * A call waits this long for a server, and so does a consumer that has never reached one. The
   * default is 30 s, but for a consumer from {@link #start} it is to try for ever.
   */
  public Client connectTimeout(Duration timeout) {
    connector.connectTimeout = timeout;
    return this;
  }

  /** Such as {@code new Telemetry(openTelemetry)}. */
  public Client interceptor(Interceptor around) {
    interceptor = around;
    return this;
  }

  /**
   * Calls the handler for each record. It stops gracefully when the client is closed, the thread is
   * interrupted, or the JVM shuts down.
   *
   * @throws TopicwireException where no retry can help, or if the last commit of a graceful stop
   *     may not have been stored
   */
  public void consume(Subscription subscription, Handler<TopicRecord> handler) {
    transform(subscription, withoutOutputs(handler));
  }

  /** Like {@link #consume}, and writes the outputs together with the ack. */
  public void transform(Subscription subscription, Transformer<TopicRecord> transformer) {
    BlockingCall.run(start(subscription, ofRecords(transformer), false, connector.timeout()));
  }

  /**
   * Like {@link #consume}, with several records at a time. They succeed or fail together, and after
   * a failure they come again in smaller batches, unless {@link Nack#forRecord} names the one at
   * fault.
   */
  public void consumeBatches(Subscription subscription, Handler<List<TopicRecord>> handler) {
    transformBatches(subscription, withoutOutputs(handler));
  }

  public void transformBatches(
      Subscription subscription, Transformer<List<TopicRecord>> transformer) {
    BlockingCall.run(start(subscription, transformer, true, connector.timeout()));
  }

  /**
   * Like {@link #consume}, but it returns at once. It has no shutdown hook, so the program decides
   * when the consumer stops.
   */
  public RunningConsumer start(Subscription subscription, Handler<TopicRecord> handler) {
    return startTransform(subscription, withoutOutputs(handler));
  }

  public RunningConsumer startTransform(
      Subscription subscription, Transformer<TopicRecord> transformer) {
    return start(subscription, ofRecords(transformer), false, connector.connectTimeout);
  }

  public RunningConsumer startBatches(
      Subscription subscription, Handler<List<TopicRecord>> handler) {
    return startTransformBatches(subscription, withoutOutputs(handler));
  }

  public RunningConsumer startTransformBatches(
      Subscription subscription, Transformer<List<TopicRecord>> transformer) {
    return start(subscription, transformer, true, connector.connectTimeout);
  }

  /** Returns when all are stored. After an exception, some of them may be. */
  public List<ProduceResponse.Result> produce(Output... outputs) {
    List<ProduceResponse.Result> results = new ArrayList<>();
    for (var request : Output.requests(List.of(outputs))) {
      var response = connector.call(ProducerServiceGrpc.getProduceMethod(), request);
      for (var result : response.getResultsList()) {
        if (result.hasProblem()) {
          throw TopicwireException.from(Status.Code.UNKNOWN, result.getProblem());
        }
        results.add(result);
      }
    }
    return results;
  }

  /** It fails if the topic exists. */
  public Topic createTopic(String name, int partitions) {
    if (partitions < 0) {
      throw new IllegalArgumentException(
          "partitions must be above 0, or 0 for the broker's default");
    }
    return createTopic(
        CreateTopicRequest.newBuilder().setTopic(name).setPartitionCount(partitions).build());
  }

  /** The request also takes a replication factor, Kafka's settings and {@code ifNotExists}. */
  public Topic createTopic(CreateTopicRequest request) {
    return connector.call(TopicServiceGrpc.getCreateTopicMethod(), request).getTopic();
  }

  /**
   * Follows the topics whose whole name matches the regular expression, until the thread is
   * interrupted. After a reconnect it gives what has changed meanwhile.
   */
  public void watchTopics(String pattern, Consumer<TopicEvent> listener)
      throws InterruptedException {
    var request = WatchTopicsRequest.newBuilder();
    request.getTopicsBuilder().setPattern(pattern);
    new TopicWatch(connector, listener).run(request.build());
  }

  /** A number that is unset in the result is unknown, and not zero. */
  public GroupLag getLag(String group) {
    var request = GetLagRequest.newBuilder().setGroups(GroupFilter.newBuilder().addIds(group));
    return connector.call(LagServiceGrpc.getGetLagMethod(), request.build()).getGroups(0);
  }

  /**
   * The groups whose whole id matches the regular expression. It fails if a broker does not answer,
   * since the list would be incomplete.
   */
  public List<GroupSummary> listGroups(String pattern) {
    var request =
        ListGroupsRequest.newBuilder().setGroups(GroupFilter.newBuilder().setPattern(pattern));
    List<GroupSummary> groups = new ArrayList<>();
    do {
      var page = connector.call(GroupServiceGrpc.getListGroupsMethod(), request.build());
      if (page.getProblemsCount() > 0) {
        throw TopicwireException.from(Status.Code.UNKNOWN, page.getProblems(0));
      }
      groups.addAll(page.getGroupsList());
      request.setPageToken(page.getNextPageToken());
    } while (!request.getPageToken().isEmpty());
    return groups;
  }

  /** Each result says what became of a group. One with members is kept. */
  public DeleteGroupsResponse deleteGroups(String... ids) {
    var groups = GroupFilter.newBuilder().addAllIds(List.of(ids));
    return deleteGroups(DeleteGroupsRequest.newBuilder().setGroups(groups).build());
  }

  /** The request also takes a pattern, and can ask for a dry run. */
  public DeleteGroupsResponse deleteGroups(DeleteGroupsRequest request) {
    return connector.call(GroupServiceGrpc.getDeleteGroupsMethod(), request);
  }

  /** For the stubs in {@code io.topicwire.v1}. Its calls carry the token. */
  public Channel channel() {
    return connector.shared();
  }

  /** Returns once every consumer has stopped. Do not call it from a handler. */
  @Override
  public void close() {
    var running = List.copyOf(consumers);
    running.forEach(RunningConsumer::stop);
    running.forEach(consumer -> consumer.ended.join());
    connector.close();
  }

  static Thread daemon(Runnable task) {
    var thread = new Thread(task, "topicwire");
    thread.setDaemon(true);
    return thread;
  }

  private static <T> Transformer<T> withoutOutputs(Handler<T> handler) {
    return input -> {
      handler.handle(input);
      return List.of();
    };
  }

  private static Transformer<List<TopicRecord>> ofRecords(Transformer<TopicRecord> transformer) {
    return one -> transformer.transform(one.get(0));
  }

  private RunningConsumer start(
      Subscription subscription,
      Transformer<List<TopicRecord>> handler,
      boolean isBatched,
      Duration connectTimeout) {
    String group = subscription.groupName();
    Interceptor around = interceptor;
    Transformer<List<TopicRecord>> intercepted =
        records ->
            around.intercept(
                new Interceptor.Call(group, records, isBatched), () -> handler.transform(records));
    var work = subscription.work(around == null ? handler : intercepted, isBatched);
    var status = new ConsumerStatus(subscription.callbacks());
    var consumer =
        new RunningConsumer(new Reopener(connector, work, status), status, connectTimeout);
    consumers.add(consumer);
    consumer.ended.thenRun(() -> consumers.remove(consumer));
    return consumer;
  }
}
