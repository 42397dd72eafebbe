{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- if and .Values.serviceMonitor.enabled (not $policy.metricsFrom) }}
{{- fail "Prometheus could not reach /metrics: name its pods or its namespace in networkPolicy.metricsFrom" }}
{{- end }}
# Kubernetes always lets a node reach its own pods, so probes and port-forwards need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "topicwire.name" . }}
  labels: {{- include "topicwire.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "topicwire.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 50051}
        {{- if .Values.tls.behindProxy }}
        # A mesh takes calls on ports of its own, so only the metrics port is left out.
        - {port: 1, endPort: 9463}
        - {port: 9465, endPort: 65535}
        {{- end }}
      {{- with $policy.grpcFrom }}
      from:
        - podSelector:
            matchLabels: {{- include "topicwire.selector" $ | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with $policy.metricsFrom }}
    - ports:
        - {port: 9464}
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
