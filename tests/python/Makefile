.PHONY: all
all: .venv/installed

.venv/installed: requirements.txt
	python3 -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	touch $@
