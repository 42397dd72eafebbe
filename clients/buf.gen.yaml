version: v2
plugins:
  - local: [go, -C, clients/go, tool, protoc-gen-go]
    out: clients/go
    opt: module=topicwire
  - local: [go, -C, clients/go, tool, protoc-gen-go-grpc]
    out: clients/go
    opt: module=topicwire
  - local: clients/typescript/node_modules/.bin/protoc-gen-es
    out: clients/typescript/src/generated
    opt: [target=ts, import_extension=js]
