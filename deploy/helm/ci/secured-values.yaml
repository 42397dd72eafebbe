image:
  repository: registry.example/topicwire
kafka:
  configSecret: kafka-client
tls:
  secret: topicwire-tls
  clientCaSecret: callers-ca
auth:
  tokensSecret: topicwire-tokens
  policy: |
    version = 1

    [[grant]]
    callers = ["token:ops"]
    allow = ["describe"]
    topic_pattern = '.*'
maxDrainSeconds: 45
extraArgs: ['--sweep=abandoned-\d+=7d']
networkPolicy:
  metricsFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
serviceMonitor:
  enabled: true
lagPolicy: |
  version = 1
  [[rule]]
  group_pattern = "billing-.*"
  owner = "payments"
