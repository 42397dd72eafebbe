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
  allowAnonymous: false
  # The access policy, in TOML. A change takes effect without a restart.
  policy: ""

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

resources:
  requests:
    cpu: 500m
    memory: 512Mi

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
