#!/usr/bin/env bash
# Puts each tool that the checks need, and that is not on PATH, into .local/tools/bin.
set -euo pipefail

# shellcheck source=deploy/local/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../deploy/local/common.sh"

prefix=$local_dir/tools
PATH=$PATH:$prefix/bin

command -v cargo >/dev/null || fail "topicwire is built with Rust: install it with rustup."
if ! { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1; then
  rustup component add rustfmt clippy
fi

missing=()
for package in buf=1.66.0 grpcurl=1.9.3 shellcheck=0.11.0; do
  command -v "${package%=*}" >/dev/null || missing+=("$package")
done
((${#missing[@]})) || exit 0

for installer in micromamba mamba conda; do
  if command -v "$installer" >/dev/null; then
    echo "Installing ${missing[*]}..." >&2
    verb=create
    [[ -d $prefix/conda-meta ]] && verb=install
    exec "$installer" "$verb" -q -y -p "$prefix" --override-channels -c conda-forge "${missing[@]}"
  fi
done
fail "The checks need ${missing[*]%=*}: install them, or install micromamba, which fetches them."
