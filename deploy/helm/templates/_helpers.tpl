{{- define "topicwire.name" -}}
{{- ternary .Release.Name (printf "%s-topicwire" .Release.Name) (contains "topicwire" .Release.Name) | trunc 55 | trimSuffix "-" -}}
{{- end -}}

{{- define "topicwire.selector" -}}
app.kubernetes.io/name: topicwire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "topicwire.labels" -}}
{{ include "topicwire.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Each Secret that is set, by the folder in /etc/topicwire where it is mounted. */}}
{{- define "topicwire.secrets" -}}
{{- $all := dict "kafka" .Values.kafka.configSecret "tls" .Values.tls.secret "client-ca" .Values.tls.clientCaSecret "tokens" .Values.auth.tokensSecret -}}
{{- if .Values.peers.enabled }}{{ $_ := set $all "peers" (.Values.peers.secret | default (printf "%s-peers" (include "topicwire.name" .))) }}{{ end -}}
{{- range $folder, $secret := $all }}{{ if $secret }}
{{ $folder }}: {{ $secret | quote }}
{{- end }}{{ end }}
{{- end -}}

{{/* The process may take twice its budget, which by default is half of the pod's limit. */}}
{{- define "topicwire.resources" -}}
{{- $resources := deepCopy .Values.resources }}
{{- with .Values.memoryBudgetMiB }}
{{- if dig "limits" "memory" "" $resources }}
{{- fail "set memoryBudgetMiB or resources.limits.memory: each follows from the other" }}
{{- end }}
{{- $memory := dict "memory" (printf "%dMi" (mul . 2)) }}
{{- $resources = mergeOverwrite $resources (dict "limits" $memory "requests" $memory) }}
{{- end }}
{{- if not (dig "limits" "memory" "" $resources) }}
{{- $request := dig "requests" "memory" "" $resources | required "set memoryBudgetMiB or resources.requests.memory" }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "memory" $request)) }}
{{- end }}
{{- toYaml $resources }}
{{- end -}}

{{- define "topicwire.args" -}}
{{- $v := .Values -}}
{{- if not (or $v.kafka.bootstrapServer $v.kafka.configSecret) }}
{{- fail "set kafka.bootstrapServer or kafka.configSecret" }}
{{- end }}
{{- $jwt := $v.auth.jwt }}
{{- $accounts := $v.auth.serviceAccounts }}
{{- if and $accounts.enabled $jwt.jwksUrl }}
{{- fail "set auth.jwt or auth.serviceAccounts: an instance trusts one issuer" }}
{{- else if $accounts.enabled }}
{{- $jwt = dict "jwksUrl" "https://kubernetes.default.svc/openid/v1/jwks" "issuer" $accounts.issuer "audience" $accounts.audience }}
{{- end }}
{{- $knowsCallers := or $v.tls.clientCaSecret $v.auth.tokensSecret $jwt.jwksUrl }}
{{- if not (or $knowsCallers $v.auth.allowAnonymous) }}
{{- fail "callers must be known: set tls.clientCaSecret, auth.tokensSecret, auth.jwt or auth.serviceAccounts, or else auth.allowAnonymous" }}
{{- end }}
{{- $hasPolicy := or $v.auth.policy (regexMatch "--access-policy|TOPICWIRE_ACCESS_POLICY" (toJson (list $v.extraArgs $v.extraEnv))) }}
{{- if and $hasPolicy $v.auth.allowAll }}
{{- fail "auth.policy and auth.allowAll contradict each other: set one" }}
{{- else if and $knowsCallers (not (or $hasPolicy $v.auth.allowAll)) }}
{{- fail "every caller that is known would be an administrator: set auth.policy, or else auth.allowAll" }}
{{- end }}
{{- $name := include "topicwire.name" . }}
{{- $peerTls := and $v.peers.enabled $v.tls.secret }}
{{- $flags := dict
  "peer" (and $v.peers.enabled (printf "%s-peers.%s.svc:50051" $name .Release.Namespace))
  "peer-secret" (and $v.peers.enabled "/etc/topicwire/peers/peer-secret")
  "peer-tls-name" (and $peerTls ($v.peers.tlsName | default (printf "%s.%s.svc" $name .Release.Namespace)))
  "peer-tls-ca" (and $peerTls $v.peers.tlsCaKey (printf "/etc/topicwire/tls/%s" $v.peers.tlsCaKey))
  "bootstrap-server" $v.kafka.bootstrapServer
  "kafka-config" (and $v.kafka.configSecret "/etc/topicwire/kafka/client.properties")
  "tls-cert" (and $v.tls.secret "/etc/topicwire/tls/tls.crt")
  "tls-key" (and $v.tls.secret "/etc/topicwire/tls/tls.key")
  "tls-client-ca" (and $v.tls.clientCaSecret "/etc/topicwire/client-ca/ca.crt")
  "tokens" (and $v.auth.tokensSecret "/etc/topicwire/tokens/tokens.toml")
  "access-policy" (and $v.auth.policy "/etc/topicwire/policy/policy.toml")
  "lag-policy" (and $v.lagPolicy "/etc/topicwire/policy/lag-policy.toml")
  "jwks" $jwt.jwksUrl
  "jwt-issuer" $jwt.issuer
  "jwt-audience" $jwt.audience
  "jwt-roles-claim" $jwt.rolesClaim
  "jwks-ca" (and $accounts.enabled "/etc/topicwire/cluster/ca.crt")
  "jwks-token-file" (and $accounts.enabled "/etc/topicwire/cluster/token")
  "memory-budget" (and $v.memoryBudgetMiB (printf "%dMiB" (int $v.memoryBudgetMiB)))
  "cluster-name" $v.clusterName
  "log-format" $v.logFormat
  "max-drain-timeout" (printf "%ds" (int $v.maxDrainSeconds))
-}}
{{- $switches := dict "behind-tls-proxy" $v.tls.behindProxy "allow-anonymous" $v.auth.allowAnonymous "allow-all" $v.auth.allowAll "read-only" $v.readOnly -}}
{{- $any := ternary "[::]" "0.0.0.0" $v.ipv6 -}}
- serve
- --listen={{ $any }}:50051
- --metrics-listen={{ $any }}:9464
{{- range $flag, $value := $flags }}{{ if $value }}
- {{ printf "--%s=%s" $flag $value | quote }}
{{- end }}{{ end }}
{{- range $flag, $isOn := $switches }}{{ if $isOn }}
- --{{ $flag }}
{{- end }}{{ end }}
{{- range $v.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end -}}
