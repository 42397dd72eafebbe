# Installs each library as a user would, and builds its examples.
.PHONY: all python go java typescript
all: python go java typescript
python: python/.venv/installed
go: go/worker
java: java/target/built
typescript: typescript/build/worker.js

python/.venv/installed: $(shell find ../clients/python/src -name '*.py')
	python3 -m venv python/.venv
	python/.venv/bin/pip install --quiet --disable-pip-version-check ../clients/python
	touch $@

go/worker: go/main.go $(shell find ../clients/go -name '*.go')
	cd go && go build -o worker .

java/target/built: java/src/main/java/Worker.java $(shell find ../clients/java/src ../proto -type f)
	$(MAKE) -C ../clients java/target/installed
	cd java && mvn -q -B compile dependency:copy-dependencies
	touch $@

typescript/build/worker.js: $(wildcard typescript/*.ts) $(shell find ../clients/typescript/src -name '*.ts')
	cd typescript && npm install --silent && npx tsc
