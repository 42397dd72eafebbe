#!/usr/bin/env bash
# Runs a local Kafka and a topicwire server until Ctrl-C.
#
# GRPC_PORT, HTTP_PORT and the variables of kafka.sh change the defaults. TOPICWIRE_BINARY names a
# binary to use in place of building one.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=deploy/local/common.sh
source "$here/common.sh"
cd "$root"

export KAFKA_PORT=${KAFKA_PORT:-9092}
grpc_port=${GRPC_PORT:-50051}
http_port=${HTTP_PORT:-9464}
need_free_port "$KAFKA_PORT" KAFKA_PORT
need_free_port "${KAFKA_CONTROLLER_PORT:-$((KAFKA_PORT + 1))}" KAFKA_CONTROLLER_PORT
need_free_port "$grpc_port" GRPC_PORT
need_free_port "$http_port" HTTP_PORT

"$here/kafka.sh" libs >/dev/null
topicwire=${TOPICWIRE_BINARY:-${CARGO_TARGET_DIR:-target}/debug/topicwire}
if [[ -z ${TOPICWIRE_BINARY:-} ]]; then
  command -v cargo >/dev/null || fail "topicwire is built with Rust: install it with rustup."
  cargo build --locked
fi
export KAFKA_DATA=${KAFKA_DATA:-$local_dir/kafka-data}
mkdir -p "$KAFKA_DATA"
log=$KAFKA_DATA/kafka.log

kafka='' server=''
# The server goes first, so that its sessions can commit.
# shellcheck disable=SC2329
stop() {
  trap '' INT TERM HUP
  for pid in $server $kafka; do
    kill "$pid" 2>/dev/null || true
    wait "$pid" 2>/dev/null || true
  done
}
trap stop EXIT
trap 'exit 0' INT TERM HUP

echo "Starting Kafka; its log is ${log#"$root"/}."
: >"$log"
# Process groups of their own keep the terminal's Ctrl-C from reaching both at once.
set -m
"$here/kafka.sh" start </dev/null >"$log" 2>&1 &
kafka=$!
set +m
until grep -qs 'Kafka Server started' "$log"; do
  kill -0 "$kafka" 2>/dev/null || fail "Kafka did not start: $(tail -n 5 "$log")"
  sleep 0.2
done

set -m
"$topicwire" serve --bootstrap-server "127.0.0.1:$KAFKA_PORT" \
  --listen "127.0.0.1:$grpc_port" --metrics-listen "127.0.0.1:$http_port" </dev/null &
server=$!
set +m
until "$topicwire" topics list --server "127.0.0.1:$grpc_port" >/dev/null 2>&1; do
  kill -0 "$server" 2>/dev/null || fail "topicwire did not start: see its message above."
  sleep 0.2
done

echo
echo "Kafka is on 127.0.0.1:$KAFKA_PORT and topicwire on 127.0.0.1:$grpc_port. Ctrl-C stops both."
if [[ $KAFKA_PORT != 9092 || $grpc_port != 50051 ]]; then
  echo "In each other terminal, first: export KAFKA_PORT=$KAFKA_PORT TOPICWIRE_SERVER=127.0.0.1:$grpc_port"
fi
cat <<TRY

Follow a pattern in a second terminal:
  $topicwire consume --pattern 'orders.*'

Then create a topic and write to it in a third:
  $topicwire topics create orders-eu
  echo hello | $topicwire produce --topic orders-eu

TRY

while kill -0 "$kafka" 2>/dev/null && kill -0 "$server" 2>/dev/null; do
  sleep 1
done
fail "Kafka or topicwire has stopped: see above, and ${log#"$root"/}."
