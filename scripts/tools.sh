#!/usr/bin/env bash
# Puts each tool that the checks need, and that is not on PATH, under .local.
set -euo pipefail

# shellcheck source=deploy/local/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../deploy/local/common.sh"

prefix=$local_dir/tools
PATH=$PATH:$prefix/bin:$local_dir/prometheus/usr/bin:$local_dir/nginx/usr/sbin

command -v cargo >/dev/null || fail "topicwire is built with Rust: install it with rustup."
if ! { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1; then
  rustup component add rustfmt clippy
fi

if ! pkg-config --exists openssl 2>/dev/null; then
  { ((EUID == 0)) && apt-get update -qq && apt-get install -qq -y libssl-dev pkg-config; } >&2 ||
    fail "The build needs OpenSSL's headers: install them (on Debian, apt install libssl-dev pkg-config)."
fi

# Unpacks a package under .local. Installing it would start a server of its own.
unpack() {
  local package=$1 optional=${2:-}
  command -v apt-get >/dev/null || fail "The tests need $package: install it."
  echo "Fetching $package..." >&2
  mkdir -p "$local_dir/$package"
  (
    cd "$local_dir/$package"
    apt-cache show "$package" >/dev/null 2>&1 || apt-get update -qq
    [[ -z $optional ]] || apt-get download -qq "$optional" 2>/dev/null || true
    apt-get download -qq "$package" || { apt-get update -qq && apt-get download -qq "$package"; } ||
      fail "apt-get could not fetch $package: put it on PATH."
    for file in ./*.deb; do dpkg -x "$file" .; done
    rm ./*.deb
  )
}

# Later releases of Debian have promtool in a package of its own.
{ command -v prometheus && command -v promtool; } >/dev/null || unpack prometheus promtool
command -v nginx >/dev/null || unpack nginx

if [[ ! -d $local_dir/registry ]]; then
  echo "Fetching a schema registry..." >&2
  partial=$(mktemp -d "$local_dir/registry.partial.XXXXXX")
  mvn -q -B dependency:copy -DoutputDirectory="$partial" \
    -Dartifact=io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all >&2 ||
    fail "Maven could not fetch Apicurio Registry: see its message above."
  tar -xzf "$partial"/*.tar.gz -C "$partial"
  rm "$partial"/*.tar.gz
  mv "$partial" "$local_dir/registry"
fi

# Their resource definitions are in their Go modules.
if [[ ! -d $local_dir/definitions ]]; then
  echo "Fetching the resource definitions of KEDA and the Prometheus operator..." >&2
  keda=github.com/kedacore/keda/v2@v2.18.0
  operator=github.com/prometheus-operator/prometheus-operator@v0.85.0
  partial=$(mktemp -d "$local_dir/definitions.partial.XXXXXX")
  (cd "$partial" && go mod download "$keda" "$operator") || fail "Go could not fetch them: see its message above."
  modules=$(go env GOMODCACHE)
  cp "$modules/$keda"/config/crd/bases/keda.sh_{scaledobjects,triggerauthentications}.yaml \
    "$modules/$operator"/example/prometheus-operator-crd/*_{prometheusrules,servicemonitors}.yaml "$partial"
  mv "$partial" "$local_dir/definitions"
fi

missing=()
for program in buf:buf=1.66.0 cargo-deny:cargo-deny=0.19.0 docker-compose:docker-compose=5.5.1 etcd:etcd=3.4.16 \
  grpcurl:grpcurl=1.9.3 helm:kubernetes-helm=4.2.0 kube-apiserver:kubernetes-server=1.34.3 \
  kubectl:kubernetes-client=1.34.3 shellcheck:shellcheck=0.11.0; do
  command -v "${program%:*}" >/dev/null || missing+=("${program#*:}")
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
