# Checks the release's documented calls against today's libraries. `make -C clients lint` builds
# those and runs this, and itself compiles java/ with all other Java.
CLIENTS := ../../../clients

.PHONY: check
check:
	cd $(CLIENTS)/python && .venv/bin/mypy $(CURDIR)/python/calls.py
	cd $(CLIENTS)/go && go vet $(CURDIR)/go/calls.go
	$(CLIENTS)/typescript/node_modules/.bin/tsc -p typescript
