export PATH := $(PATH):$(CURDIR)/.local/tools/bin:$(CURDIR)/.local/prometheus/usr/bin

SCRIPTS := .ci/run $(wildcard deploy/local/*.sh examples/*.sh scripts/*.sh tests/clients/*.sh)

# The tests run on these too. Fetching them first keeps a slow download out of a test's wait.
OLD_KAFKAS := 3.9.1 2.8.2

.PHONY: alerts run check test lint bench chaos fuzz reference tools

## Start a local Kafka and the server. Ctrl-C stops both.
run:
	@deploy/local/run.sh

## Formatting, clippy and the unit tests, for use while working. It needs no Kafka.
check:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo test --locked --lib

## Every check and test. Most tests wait on Kafka, so more run at once than there are cores.
test: lint
	@for version in $(OLD_KAFKAS); do KAFKA_VERSION=$$version deploy/local/kafka.sh libs >/dev/null || exit; done
	$(MAKE) -j2 -C examples
	$(MAKE) -C tests/python
	for language in python go java typescript spring; do tests/clients/install.sh $$language || exit; done
	cargo test --locked -- --test-threads=4

lint: tools
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	env buf format --diff --exit-code
	env buf lint
	env buf breaking --against tests/released/api
	env shellcheck -x $(SCRIPTS)
	javac -encoding UTF-8 -Xlint:all,-path -Werror -proc:none -cp "$$(deploy/local/kafka.sh libs)/*" -d .local/lint tests/witness/*.java
	env promtool check rules deploy/prometheus/alerts.yml
	env promtool test rules deploy/prometheus/alerts_test.yml
	env promtool check config deploy/prometheus/prometheus.yml
	env helm lint --quiet --strict deploy/helm -f deploy/helm/ci/secured-values.yaml
	$(MAKE) -j2 -C clients lint
	$(MAKE) -C tests/go lint
	cd examples/go && go vet ./...
	cargo deny --locked check --hide-inclusion-graph licenses sources
	RUSTFLAGS='--cfg fuzzing' cargo check --locked --quiet --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --all-targets -- -D warnings

## Measure the release build on a Kafka of its own. ONLY=discovery runs one section.
bench:
	cargo bench --locked --bench speed -- $(ONLY)

## Stage outages and healthy groups on real Kafka, and score the alerts of a real Prometheus.
alerts: tools
	cargo bench --locked --profile dev --bench alerts

## Run SEEDS seeds of faults from SEED on, for about DURATION seconds each, and judge what happened.
## Then run transactions over INPUTS records, and a queue, under FAULTS faults.
## Then fail each library's handlers for OUTAGE seconds, and on one partition for ORDERED_OUTAGE.
SEED ?= 1
SEEDS ?= 10
DURATION ?= 60
INPUTS ?= 1000000
FAULTS ?= 100
OUTAGE ?= 120
ORDERED_OUTAGE ?= 600
chaos:
	CHAOS_SEED=$(SEED) CHAOS_SEEDS=$(SEEDS) CHAOS_SECONDS=$(DURATION) \
		cargo test --locked --test kafka every_promise_holds_under_faults -- --nocapture
	CHAOS_SEED=$(SEED) CHAOS_INPUTS=$(INPUTS) CHAOS_FAULTS=$(FAULTS) \
		cargo test --locked --test kafka transactions_and_queues_hold_under_faults -- --nocapture
	CHAOS_OUTAGE=$(OUTAGE) CHAOS_ORDERED_OUTAGE=$(ORDERED_OUTAGE) \
		cargo test --locked --test kafka an_outage_of_the_handler_costs_little -- --nocapture

## Fuzz the record and response decoders for DURATION seconds. They are safe Rust, so no sanitizer runs.
fuzz:
	cargo fuzz run --sanitizer none decoders -- -max_total_time=$(DURATION) -malloc_limit_mb=1024

## Write docs/api.md from proto/.
reference:
	WRITE_REFERENCE=1 cargo test --locked --test kafka the_api_reference

tools:
	@deploy/local/kafka.sh libs >/dev/null
	@scripts/tools.sh
