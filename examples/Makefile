export PATH := $(PATH):$(CURDIR)/../.local/tools/bin

PROTOS := $(wildcard ../proto/topicwire/v1/*.proto)
VENV := python/.venv/bin

.PHONY: all lint python go java typescript
all: python go java typescript
python: python/topicwire
go: go/worker
java: java/target/built
typescript: typescript/build/worker.js

$(VENV)/mypy: python/requirements.txt
	python3 -m venv python/.venv
	$(VENV)/pip install --quiet --disable-pip-version-check --no-compile -r $<
	touch $@

python/topicwire: $(VENV)/mypy $(PROTOS)
	PATH=$(CURDIR)/$(VENV):$$PATH python -m grpc_tools.protoc -I ../proto --python_out=python \
		--grpc_python_out=python --mypy_out=quiet:python --mypy_grpc_out=quiet:python $(PROTOS)
	touch $@

go/worker: go/main.go go/go.mod $(PROTOS)
	cd go && env buf generate ../../proto && go build -o worker .

java/target/built: java/pom.xml java/src/main/java/Worker.java $(PROTOS)
	cd java && mvn -q -B compile dependency:copy-dependencies
	touch $@

typescript/node_modules: typescript/package-lock.json
	cd typescript && npm ci --silent
	touch $@

typescript/build/worker.js: typescript/node_modules $(wildcard typescript/*.ts) $(PROTOS)
	cd typescript && npm run --silent build

# Building has type-checked Go, Java and TypeScript.
lint: all
	cd python && .venv/bin/ruff format --check --quiet && .venv/bin/ruff check --quiet && .venv/bin/mypy
	cd go && gofmt -d main.go | (! grep .) && go vet .
	cd java && mvn -q -B dependency:copy@formatter && java -jar target/formatter.jar --dry-run \
		--set-exit-if-changed src/main/java/*.java ../../tests/witness/*.java
	cd java && javac -Xlint:all,-path -Werror -cp 'target/classes:target/dependency/*' -d target/lint src/main/java/*.java
	cd typescript && npm run --silent lint
