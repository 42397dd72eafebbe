#!/usr/bin/env bash
# A one-node Apache Kafka on loopback, run from its Maven artifacts.
#
#   kafka.sh start [KEY=VALUE...]   run a broker in the foreground, with extra settings
#   kafka.sh topics ARGS...         Kafka's kafka-topics tool, aimed at that broker
#   kafka.sh groups ARGS...         Kafka's kafka-consumer-groups tool, likewise
#   kafka.sh configs ARGS...        Kafka's kafka-configs tool, likewise
#   kafka.sh libs                   fetch the jars, and print their folder
#
# KAFKA_PORT, KAFKA_CONTROLLER_PORT, KAFKA_DATA and KAFKA_VERSION change the defaults below.
# Versions before 3 run with ZooKeeper, on the controller's port. The tools are always the newest.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=deploy/local/common.sh
source "$here/common.sh"

newest=4.4.0
version=${KAFKA_VERSION:-$newest}
port=${KAFKA_PORT:-9092}
controller_port=${KAFKA_CONTROLLER_PORT:-$((port + 1))}
data=${KAFKA_DATA:-$local_dir/kafka-data}

need_java() {
  local major
  major=$(java -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p') || true
  ((${major:-0} >= 17)) ||
    fail "Kafka needs Java 17 or later: install a JDK (on Debian, apt install default-jdk-headless)."
}

# The folder keeps the list of jars that it was fetched for.
is_fetched() {
  [[ -f $libs/pom.xml && $(<"$libs/pom.xml") == "$(<"$here/pom.xml")" ]]
}

fetch() {
  need_java
  libs=$local_dir/kafka-$version
  is_fetched && return
  command -v mvn >/dev/null ||
    fail "Maven fetches Kafka: install it (on Debian, apt install maven)."
  echo "Fetching Kafka $version..." >&2
  mkdir -p "$local_dir"
  # Renamed when whole, so that an interrupted fetch is never taken for a finished one.
  local partial profile=tools
  [[ $version != 2.* ]] || profile='!tools'
  partial=$(mktemp -d "$libs.partial.XXXXXX")
  mvn -q -B -f "$here/pom.xml" -Dkafka.version="$version" -P "$profile" \
    dependency:copy-dependencies -DoutputDirectory="$partial" >&2 ||
    fail "Maven could not fetch Kafka $version: see its message above."
  cp "$here/pom.xml" "$partial"
  if is_fetched; then rm -r "$partial"; else rm -rf "$libs" && mv "$partial" "$libs"; fi
}

start() {
  need_free_port "$port" KAFKA_PORT
  need_free_port "$controller_port" KAFKA_CONTROLLER_PORT
  mkdir -p "$data"
  local properties=$data/server.properties listener=PLAINTEXT://127.0.0.1:$port quorum
  if [[ $version == 2.* ]]; then
    quorum=(broker.id=1 "zookeeper.connect=127.0.0.1:$controller_port" "listeners=$listener")
  else
    quorum=(
      "process.roles=broker,controller"
      node.id=1
      "controller.quorum.voters=1@127.0.0.1:$controller_port"
      "listeners=$listener,CONTROLLER://127.0.0.1:$controller_port"
      controller.listener.names=CONTROLLER
    )
  fi
  printf '%s\n' \
    "${quorum[@]}" \
    "advertised.listeners=$listener" \
    "log.dirs=$data/logs" \
    offsets.topic.replication.factor=1 \
    transaction.state.log.replication.factor=1 \
    transaction.state.log.min.isr=1 \
    share.coordinator.state.topic.replication.factor=1 \
    share.coordinator.state.topic.min.isr=1 \
    group.initial.rebalance.delay.ms=0 \
    auto.create.topics.enable=false \
    "$@" >"$properties"
  if [[ $version == 2.* ]]; then
    zookeeper &
  elif [[ ! -f $data/logs/meta.properties ]]; then
    tool kafka.tools.StorageTool format -t dG9waWN3aXJlLWxvY2FsIQ -c "$properties"
  fi
  exec java -Xmx1g -cp "$libs/*${CLASSPATH:+:$CLASSPATH}" kafka.Kafka "$properties"
}

# Lives as long as the broker, which this script's process becomes.
zookeeper() {
  printf '%s\n' "dataDir=$data/zookeeper" "clientPort=$controller_port" \
    clientPortAddress=127.0.0.1 admin.enableServer=false >"$data/zookeeper.cfg"
  java -Xmx256m -cp "$libs/*" org.apache.zookeeper.server.ZooKeeperServerMain "$data/zookeeper.cfg" &
  while kill -0 $$ 2>/dev/null; do sleep 0.2; done
  kill $!
}

tool() {
  java -XX:TieredStopAtLevel=1 -Dorg.slf4j.simpleLogger.defaultLogLevel=off -cp "$libs/*" "$@"
}

command=${1:-}
[[ $command =~ ^(start|topics|groups|configs|libs)$ ]] || fail "Usage: $0 start|topics|groups|configs|libs [ARGS...]"
shift
[[ $command =~ ^(start|libs)$ ]] || version=$newest
fetch
broker=(--bootstrap-server "127.0.0.1:$port")
case $command in
  start) start "$@" ;;
  topics) tool org.apache.kafka.tools.TopicCommand "${broker[@]}" "$@" ;;
  groups) tool org.apache.kafka.tools.consumer.group.ConsumerGroupCommand "${broker[@]}" "$@" ;;
  configs) tool org.apache.kafka.tools.ConfigCommand "${broker[@]}" "$@" ;;
  libs) echo "$libs" ;;
esac
