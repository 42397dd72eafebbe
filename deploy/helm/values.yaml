image:
  # Required. Build deploy/Dockerfile, and push it to a registry of yours.
  repository: ""
  # The chart's appVersion, unless this or a digest is set.
  tag: ""
  digest: ""
  pullSecrets: []

replicas: 2

kafka:
  # Required, unless the file has bootstrap.servers.
  bootstrapServer: ""
  # A Secret with the key client.properties. Its other keys, such as stores, are files beside it,
  # in /etc/topicwire/kafka.
  configSecret: ""

tls:
  # A Secret with tls.crt and tls.key, as cert-manager writes it.
  secret: ""
  # A Secret with ca.crt. Callers are known by certificates from it.
  clientCaSecret: ""
  # A mesh or a proxy provides TLS.
  behindProxy: false

auth:
  # A Secret with the key tokens.toml.
  tokensSecret: ""
  jwt:
    jwksUrl: ""
    issuer: ""
    audience: ""
    rolesClaim: ""
  # In place of jwt: callers are known by this cluster's service-account tokens.
  serviceAccounts:
    enabled: false
    # As `kubectl get --raw /.well-known/openid-configuration` shows it.
    issuer: https://kubernetes.default.svc.cluster.local
    # Callers project a token for this audience.
    audience: topicwire
  # Let callers in without credentials.
  allowAnonymous: false
  # The access policy, in TOML. A change takes effect without a restart. Required if callers are
  # known, unless allowAll is set.
  policy: ""
  # In place of a policy: every caller that is let in may do everything.
  allowAll: false

networkPolicy:
  enabled: true
  # Who may reach /metrics, which names every group and topic, as in a NetworkPolicy's `from`.
  # Empty: no pod. Required with serviceMonitor.enabled. For example:
  #   - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  metricsFrom: []
  # Who may reach gRPC, beside the pods themselves. Empty: anyone.
  grpcFrom: []

# The pods find each other through a headless Service, so that any of them reaches every session.
peers:
  enabled: true
  # A Secret with the key peer-secret. Without one, the chart makes it and keeps it across upgrades.
  # Set it if the chart is rendered away from the cluster, as by Argo CD.
  secret: ""
  # With tls.secret: a name in its certificate. The default is SERVICE.NAMESPACE.svc.
  tlsName: ""
  # With tls.secret: its key that holds the CA. Empty: the system's CAs.
  tlsCaKey: ca.crt

# The lag policy, in TOML. A change takes effect without a restart.
lagPolicy: ""

readOnly: false
clusterName: default
logFormat: json
# The longest drain that a session may ask for. The pods' grace period follows from it.
maxDrainSeconds: 20

# More flags of `topicwire serve`, such as --sweep.
extraArgs: []
# As in a container's `env`, for OTEL_* and for values from Secrets.
extraEnv: []
# As in a pod, for a projected token that Kafka takes.
extraVolumes: []
extraVolumeMounts: []

# Listen on IPv6 as well as IPv4. An IPv6-only cluster needs it.
ipv6: false
# One that exists, such as the account that a cloud maps to its own identity.
serviceAccountName: ""

# Sets --memory-budget, and the pod's memory request and limit to twice as much. With 0, the budget
# is half of resources.limits.memory, whose default is the request.
memoryBudgetMiB: 0
resources:
  requests:
    cpu: 500m
    memory: 512Mi

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# A PrometheusRule with deploy/prometheus/alerts.yml.
alertRules:
  enabled: false
  labels: {}

# A ConfigMap with the dashboard, for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# It adds to runAsNonRoot and the default seccomp profile.
podSecurityContext: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
