image:
  repository: registry.example/topicwire
kafka:
  bootstrapServer: kafka:9092
tls:
  behindProxy: true
auth:
  serviceAccounts:
    enabled: true
  policy: |
    version = 1

    [[grant]]
    callers = ["jwt:system:serviceaccount:shop:billing"]
    allow = ["describe"]
    topic_pattern = '.*'
ipv6: true
memoryBudgetMiB: 300
podSecurityContext:
  runAsUser: 1000680000
networkPolicy:
  metricsFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  grpcFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: shop}}
serviceMonitor:
  enabled: true
alertRules:
  enabled: true
dashboard:
  enabled: true
