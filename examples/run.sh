#!/usr/bin/env bash
# Builds one example, if anything has changed, and becomes it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

case ${1:-} in
  python) language=python start=(python/.venv/bin/python -u python/worker.py) ;;
  alerter) language=python start=(python/.venv/bin/python -u python/alerter.py) ;;
  go) language=go start=(go/worker) ;;
  java) language=java start=(java -cp 'java/target/classes:java/target/dependency/*' Worker) ;;
  typescript) language=typescript start=(node typescript/build/worker.js) ;;
  listener) language=typescript start=(node typescript/build/listener.js) ;;
  *)
    echo "Usage: $0 python|go|java|typescript|listener|alerter" >&2
    exit 2
    ;;
esac
make --silent "$language" >&2
exec "${start[@]}"
