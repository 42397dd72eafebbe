.PHONY: all lint
all: .venv/bin/ruff

.venv/bin/ruff: requirements.txt
	python3 -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	touch $@

lint: all
	.venv/bin/ruff format --check --quiet && .venv/bin/ruff check --quiet
