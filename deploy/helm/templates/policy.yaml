{{- if .Values.auth.policy }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "topicwire.name" . }}
  labels: {{- include "topicwire.labels" . | nindent 4 }}
data:
  policy.toml: {{ quote .Values.auth.policy }}
{{- end }}
