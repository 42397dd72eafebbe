# shellcheck shell=bash
# Shared by the scripts that run things on this machine.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# Downloads and data. Git ignores it, and it is safe to delete.
# shellcheck disable=SC2034
local_dir=$root/.local

fail() {
  echo "$1" >&2
  exit 1
}

# Takes the port, and the variable that chooses another.
need_free_port() {
  if (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; then
    fail "Port $1 is in use: stop what listens there, or set $2 to another port."
  fi
}
