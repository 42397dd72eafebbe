import com.fasterxml.jackson.databind.JsonNode;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import java.util.function.Supplier;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.DeleteRecordsOptions;
import org.apache.kafka.clients.admin.GroupListing;
import org.apache.kafka.clients.admin.ListShareGroupOffsetsSpec;
import org.apache.kafka.clients.admin.MemberDescription;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.admin.ScramCredentialInfo;
import org.apache.kafka.clients.admin.ScramMechanism;
import org.apache.kafka.clients.admin.UserScramCredentialUpsertion;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AccessControlEntryFilter;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclBindingFilter;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.GroupIdNotFoundException;
import org.apache.kafka.common.errors.InvalidPartitionsException;
import org.apache.kafka.common.errors.InvalidReplicationFactorException;
import org.apache.kafka.common.errors.TimeoutException;
import org.apache.kafka.common.errors.TopicExistsException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;
import org.apache.kafka.common.quota.ClientQuotaFilter;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;

/** Topics and groups, through Kafka's admin client. A change returns once the broker shows it. */
final class Cluster {
  private final Admin admin;

  Cluster(String bootstrap) {
    admin = Admin.create(Map.of("bootstrap.servers", bootstrap, "retry.backoff.ms", "20"));
  }

  static Map<String, String> settings(JsonNode request) {
    Map<String, String> settings = new HashMap<>();
    for (var entry : request.path("settings").properties()) {
      settings.put(entry.getKey(), entry.getValue().asText());
    }
    return settings;
  }

  /** Returns the topic's id. `brokers` places a single partition, with its leader first. */
  Object create(JsonNode request) throws Exception {
    String name = request.path("topic").asText();
    int partitions = request.path("partitions").asInt();
    var replicas = Optional.ofNullable(request.get("replicas")).map(JsonNode::shortValue);
    var topic = new NewTopic(name, Optional.of(partitions), replicas);
    if (request.has("brokers")) {
      List<Integer> brokers = new ArrayList<>();
      request.get("brokers").forEach(it -> brokers.add(it.asInt()));
      topic = new NewTopic(name, Map.of(0, brokers));
    }
    var topics = List.of(topic.configs(settings(request)));
    var id = change(() -> admin.createTopics(topics).topicId(name), TopicExistsException.class);
    awaitPartitions(name, partitions);
    if (id == null) {
      id = admin.describeTopics(List.of(name)).allTopicNames().get().get(name).topicId();
    }
    return id.toString();
  }

  /**
   * Changes a topic while brokers come and go. The client sends a request again if its answer is
   * lost, and Kafka then refuses it with `repeat`, for which this returns null.
   */
  private static <T> T change(Supplier<KafkaFuture<T>> request, Class<?> repeat) throws Exception {
    while (true) {
      try {
        return request.get().get();
      } catch (ExecutionException error) {
        if (repeat.isInstance(error.getCause())) {
          return null;
        } else if (!(error.getCause() instanceof InvalidReplicationFactorException)) {
          throw error;
        }
        // A broker that is shutting down takes no new replica.
        Thread.sleep(100);
      }
    }
  }

  Object createMany(JsonNode request) throws Exception {
    List<NewTopic> topics = new ArrayList<>();
    for (int number = 0; number < request.path("count").asInt(); number++) {
      topics.add(new NewTopic(request.path("prefix").asText() + number, 1, (short) 1));
    }
    admin.createTopics(topics).all().get();
    return awaitPartitions(topics.get(topics.size() - 1).name(), 1);
  }

  Object delete(JsonNode request) throws Exception {
    String name = request.path("topic").asText();
    change(() -> admin.deleteTopics(List.of(name)).all(), UnknownTopicOrPartitionException.class);
    return awaitPartitions(name, 0);
  }

  Object grow(JsonNode request) throws Exception {
    String name = request.path("topic").asText();
    int partitions = request.path("partitions").asInt();
    var growth = Map.of(name, NewPartitions.increaseTo(partitions));
    change(() -> admin.createPartitions(growth).all(), InvalidPartitionsException.class);
    return awaitPartitions(name, partitions);
  }

  Object trim(JsonNode request) throws Exception {
    var before = RecordsToDelete.beforeOffset(request.path("offset").asLong());
    // The call waits for every replica, and can hang until its timeout while a broker restarts.
    var options = new DeleteRecordsOptions().timeoutMs(10_000);
    for (int attempt = 1; ; attempt++) {
      try {
        return admin.deleteRecords(Map.of(partition(request), before), options).all().get();
      } catch (ExecutionException failure) {
        if (attempt == 7 || !(failure.getCause() instanceof TimeoutException)) {
          throw failure;
        }
      }
    }
  }

  Object topics() throws Exception {
    return admin.listTopics().names().get();
  }

  List<String> groups() throws Exception {
    return admin.listGroups().all().get().stream().map(GroupListing::groupId).toList();
  }

  Object describe(JsonNode request) throws Exception {
    String id = request.path("group").asText();
    try {
      var group = admin.describeConsumerGroups(List.of(id)).all().get().get(id);
      return Map.of(
          "state", group.groupState().toString(),
          "type", group.type().toString(),
          "assignor", group.partitionAssignor(),
          "epoch", group.groupEpoch().orElse(-1),
          "members", group.members().stream().map(Cluster::member).toList());
    } catch (ExecutionException error) {
      if (error.getCause() instanceof GroupIdNotFoundException) {
        return Map.of("state", "Dead", "type", "", "assignor", "", "members", List.of());
      }
      throw error;
    }
  }

  private static Object member(MemberDescription member) {
    var held = member.assignment().topicPartitions().stream();
    return Map.of(
        "client", member.clientId(),
        "partitions", held.map(it -> List.of(it.topic(), it.partition())).toList());
  }

  Object offsets(JsonNode request) throws Exception {
    var result = admin.listConsumerGroupOffsets(request.path("group").asText());
    return result.partitionsToOffsetAndMetadata().get().entrySet().stream()
        .map(
            it ->
                List.of(
                    it.getKey().topic(),
                    it.getKey().partition(),
                    it.getValue().offset(),
                    it.getValue().metadata()))
        .toList();
  }

  Object commit(JsonNode request) throws Exception {
    var offset =
        new OffsetAndMetadata(request.path("offset").asLong(), request.path("metadata").asText());
    String group = request.path("group").asText();
    return admin.alterConsumerGroupOffsets(group, Map.of(partition(request), offset)).all().get();
  }

  /** Leaves `count` groups behind, with offsets below `spread` for the first `partitions`. */
  Object createIdleGroups(JsonNode request) throws Exception {
    List<KafkaFuture<Void>> commits = new ArrayList<>();
    for (int number = 0; number < request.path("count").asInt(); number++) {
      String group = request.path("prefix").asText() + number;
      Map<TopicPartition, OffsetAndMetadata> offsets = new HashMap<>();
      for (int index = 0; index < request.path("partitions").asInt(1); index++) {
        var offset = new OffsetAndMetadata(number % request.path("spread").asInt(1));
        offsets.put(new TopicPartition(request.path("topic").asText(), index), offset);
      }
      commits.add(admin.alterConsumerGroupOffsets(group, offsets).all());
      if (number >= 100) {
        commits.get(number - 100).get();
      }
    }
    return KafkaFuture.allOf(commits.toArray(KafkaFuture<?>[]::new)).get();
  }

  Object deleteGroups(JsonNode request) throws Exception {
    String prefix = request.path("prefix").asText();
    var ids = groups().stream().filter(it -> it.startsWith(prefix)).toList();
    admin.deleteConsumerGroups(ids).all().get();
    return ids.size();
  }

  /** A name that ends with a star is a prefix. */
  Object allow(JsonNode request) throws Exception {
    var type = ResourceType.fromString(request.path("type").asText());
    String name = request.path("name").asText();
    var pattern = name.endsWith("*") ? PatternType.PREFIXED : PatternType.LITERAL;
    var operation = AclOperation.fromString(request.path("operation").asText());
    String user = "User:" + request.path("user").asText();
    return bind(
        new ResourcePattern(type, name.replace("*", ""), pattern),
        new AccessControlEntry(user, "*", operation, AclPermissionType.ALLOW));
  }

  Object scram(JsonNode request) throws Exception {
    String user = request.path("user").asText();
    var mechanism = ScramMechanism.fromMechanismName(request.path("mechanism").asText());
    var info = new ScramCredentialInfo(mechanism, 4096);
    var change = new UserScramCredentialUpsertion(user, info, request.path("password").asText());
    admin.alterUserScramCredentials(List.of(change)).all().get();
    return true;
  }

  /** Denies everybody one operation on a topic or a group, and leaves them the others. */
  Object deny(JsonNode request) throws Exception {
    var type = ResourceType.fromString(request.path("type").asText());
    var resource = new ResourcePattern(type, request.path("name").asText(), PatternType.LITERAL);
    var operation = AclOperation.fromString(request.path("operation").asText());
    bind(
        resource, new AccessControlEntry("User:*", "*", AclOperation.ALL, AclPermissionType.ALLOW));
    return bind(resource, new AccessControlEntry("User:*", "*", operation, AclPermissionType.DENY));
  }

  /** Removes every ACL of a topic or a group. */
  Object forgetAcls(JsonNode request) throws Exception {
    var type = ResourceType.fromString(request.path("type").asText());
    var resource = new ResourcePattern(type, request.path("name").asText(), PatternType.LITERAL);
    var filter = new AclBindingFilter(resource.toFilter(), AccessControlEntryFilter.ANY);
    return admin.deleteAcls(List.of(filter)).all().get().size();
  }

  private boolean bind(ResourcePattern resource, AccessControlEntry entry) throws Exception {
    var binding = new AclBinding(resource, entry);
    admin.createAcls(List.of(binding)).all().get();
    while (admin.describeAcls(binding.toFilter()).values().get().isEmpty()) {
      Thread.sleep(2);
    }
    return true;
  }

  Object electPreferredLeaders() throws Exception {
    return admin.electLeaders(ElectionType.PREFERRED, null).partitions().get().size();
  }

  /** Returns whether a replica outside the ISR became the leader. */
  Object electUncleanly(JsonNode request) throws Exception {
    var partition = partition(request);
    var results = admin.electLeaders(ElectionType.UNCLEAN, Set.of(partition)).partitions().get();
    return results.get(partition).isEmpty();
  }

  /** The leader and the ISR of partition 0. */
  Object replicas(JsonNode request) throws Exception {
    String name = request.path("topic").asText();
    var partition =
        admin.describeTopics(List.of(name)).allTopicNames().get().get(name).partitions();
    var leader = partition.get(0).leader();
    var inSync = partition.get(0).isr().stream().map(Node::id).sorted().toList();
    return Map.of("leader", leader == null ? -1 : leader.id(), "isr", inSync);
  }

  /** Sets one quota of a client id, or of all that have none. Without a rate, it clears it. */
  Object quota(JsonNode request) throws Exception {
    var client = request.path("client").textValue();
    var entity =
        new ClientQuotaEntity(Collections.singletonMap(ClientQuotaEntity.CLIENT_ID, client));
    String key = request.path("key").asText("consumer_byte_rate");
    Double rate = request.hasNonNull("rate") ? request.get("rate").asDouble() : null;
    var change =
        new ClientQuotaAlteration(entity, List.of(new ClientQuotaAlteration.Op(key, rate)));
    admin.alterClientQuotas(List.of(change)).all().get();
    while (true) {
      var quotas = admin.describeClientQuotas(ClientQuotaFilter.all()).entities().get();
      if (Objects.equals(quotas.getOrDefault(entity, Map.of()).get(key), rate)) {
        return true;
      }
      Thread.sleep(2);
    }
  }

  /** Changes the settings of a topic or of a group. */
  Object configure(JsonNode request) throws Exception {
    var resource =
        request.has("group")
            ? new ConfigResource(ConfigResource.Type.GROUP, request.path("group").asText())
            : new ConfigResource(ConfigResource.Type.TOPIC, request.path("topic").asText());
    for (var setting : settings(request).entrySet()) {
      var entry = new ConfigEntry(setting.getKey(), setting.getValue());
      var change = new AlterConfigOp(entry, AlterConfigOp.OpType.SET);
      admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all().get();
      while (request.has("group") && !has(resource, entry)) {
        Thread.sleep(2);
      }
    }
    return true;
  }

  private boolean has(ConfigResource resource, ConfigEntry entry) throws Exception {
    var config = admin.describeConfigs(List.of(resource)).all().get().get(resource);
    return entry.value().equals(config.get(entry.name()).value());
  }

  /** How many records a share group has yet to settle, or null while it does not know. */
  Object queueLag(JsonNode request) throws Exception {
    String group = request.path("group").asText();
    var result = admin.listShareGroupOffsets(Map.of(group, new ListShareGroupOffsetsSpec()));
    var partitions = result.partitionsToOffsetInfo(group).get().values();
    if (partitions.isEmpty()
        || partitions.stream().anyMatch(it -> it == null || it.lag().isEmpty())) {
      return null;
    }
    return partitions.stream().mapToLong(it -> it.lag().get()).sum();
  }

  static TopicPartition partition(JsonNode request) {
    return new TopicPartition(request.path("topic").asText(), request.path("partition").asInt());
  }

  private int awaitPartitions(String name, int count) throws Exception {
    while (partitionCount(name) != count) {
      Thread.sleep(2);
    }
    return count;
  }

  private int partitionCount(String name) throws Exception {
    try {
      return admin
          .describeTopics(List.of(name))
          .allTopicNames()
          .get()
          .get(name)
          .partitions()
          .size();
    } catch (ExecutionException error) {
      if (error.getCause() instanceof UnknownTopicOrPartitionException) {
        return 0;
      }
      throw error;
    }
  }
}
