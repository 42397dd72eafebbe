{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "topicwire.name" . }}-grafana
  labels: {{- include "topicwire.labels" . | nindent 4 }}
    {{- with .Values.dashboard.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  topicwire.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
