export PATH := $(PATH):$(CURDIR)/.local/tools/bin

SCRIPTS := .ci/run $(wildcard deploy/local/*.sh scripts/*.sh)

.PHONY: run test lint bench tools

## Start a local Kafka and the server. Ctrl-C stops both.
run:
	@deploy/local/run.sh

## Every check and test. Most tests wait on Kafka, so more run at once than there are cores.
test: lint
	cargo test --locked -- --test-threads=4

lint: tools
	cargo fmt --check
	env buf format --diff --exit-code
	env buf lint
	env shellcheck -x $(SCRIPTS)
	javac -Xlint:all,-path -Werror -proc:none -cp "$$(deploy/local/kafka.sh libs)/*" -d .local/lint tests/witness/*.java
	cargo clippy --locked --all-targets -- -D warnings

## Measure the release build on a Kafka of its own. ONLY=discovery runs one section.
bench:
	cargo bench --locked --bench speed -- $(ONLY)

tools:
	@deploy/local/kafka.sh libs >/dev/null
	@scripts/tools.sh
