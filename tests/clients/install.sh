#!/usr/bin/env bash
# Installs one library in a folder outside the checkout, by the commands of docs/clients.md, and
# builds its examples and the test programs there. Prints the folder.
# Python's and Go's come from a git URL, since examples/ installs them from a path.
set -euo pipefail

language=$1
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
folder=${XDG_CACHE_HOME:-$HOME/.cache}/topicwire/$(cksum <<<"$root" | cut -d' ' -f1)/$language
tests=$root/tests/clients/$language
example=$root/examples/$language

# Serves the library's working files as a git repository at $url, which git maps to a local folder.
url=git.example.test/topicwire
publish() {
  mkdir -p .repository/clients
  git -C "$root/clients" ls-files -z --cached --others --exclude-standard "$language" |
    tar -C "$root/clients" --null --ignore-failed-read -cT - | tar -C .repository/clients -x
  git -C .repository init --quiet --initial-branch main
  git -C .repository add .
  git -C .repository -c user.name=test -c user.email=test@example.test commit --quiet --no-gpg-sign -m Publish
  export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.file://$folder/.repository.insteadOf GIT_CONFIG_VALUE_0=https://$url
}

install() {
  rm -rf "$folder"
  mkdir -p "$folder"
  cd "$folder"
  case $language in
    python)
      cp "$tests"/*.py "$example/worker.py" .
      cp -r "$root/examples/fastapi" .
      python3 -m venv .venv
      publish
      .venv/bin/pip install --quiet --disable-pip-version-check \
        "topicwire[otel] @ git+https://$url#subdirectory=clients/python" \
        confluent-kafka==2.16.2 opentelemetry-sdk==1.46.2 -r fastapi/requirements.txt
      ;;
    go)
      mkdir worker
      cp -r "$tests"/* "$example/sink" "$example/cache" . && cp "$example/main.go" worker
      go mod init service
      publish
      GOPRIVATE=$(go env GOPRIVATE),$url.git
      export GOPRIVATE
      go mod edit -replace "topicwire=$url.git/clients/go@main" -require github.com/twmb/franz-go@v1.21.7 \
        -require modernc.org/sqlite@v1.58.0
      go mod tidy
      go vet ./... && go build -o bin/ ./...
      ;;
    java)
      cp -r "$tests/pom.xml" "$example/src" . && cp "$tests"/*.java src/main/java
      make --silent -C "$root/clients" java/target/installed
      mvn -q -B compile dependency:copy-dependencies
      ;;
    typescript)
      cp "$tests"/*.ts "$example/worker.ts" "$example/aggregate.ts" "$example/tsconfig.json" .
      echo '{"type": "module"}' >package.json
      npm install --silent --install-links "$root/clients/typescript" kafkajs@2.2.4 typescript@7 @types/node@20 \
        @opentelemetry/{api@1,sdk-trace-node@2.12.2,sdk-metrics@2.12.2}
      npx tsc
      ;;
    spring)
      make --silent -C "$root/clients" spring/target/installed
      for boot in 3.5.16 4.2.0; do
        mkdir "${boot%%.*}"
        cp -r "$example/src" "${boot%%.*}" && cp "$tests"/*.java "${boot%%.*}/src/main/java"
        sed "s/3\.5\.16/$boot/" "$example/pom.xml" >"${boot%%.*}/pom.xml"
        mvn -q -B -f "${boot%%.*}" compile dependency:copy-dependencies
      done
      ;;
  esac
}

inputs=("$root/proto" "$root/clients/$language" "$example" "$tests" "${BASH_SOURCE[0]}")
case $language in
  python) inputs+=("$root/examples/fastapi") ;;
  spring) inputs+=("$root/clients/java") ;;
esac
sources=$(find "${inputs[@]}" \
  \( -name '.?*' -o -name node_modules -o -name target -o -name dist -o -name build -o -name '*.egg-info' \
  -o -name __pycache__ -o -name worker \) -prune -o -type f -exec cksum {} + | sort | cksum)
if [[ $(cat "$folder/installed" 2>/dev/null) != "$sources" ]]; then
  install >&2
  echo "$sources" >installed
fi
echo "$folder"
