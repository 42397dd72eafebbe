{{- if or .Values.auth.policy .Values.lagPolicy }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "topicwire.name" . }}
  labels: {{- include "topicwire.labels" . | nindent 4 }}
data:
  {{- with .Values.auth.policy }}
  policy.toml: {{ quote . }}
  {{- end }}
  {{- with .Values.lagPolicy }}
  lag-policy.toml: {{ quote . }}
  {{- end }}
{{- end }}
