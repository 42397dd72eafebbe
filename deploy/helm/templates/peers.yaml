{{- if .Values.peers.enabled }}
{{- $name := printf "%s-peers" (include "topicwire.name" .) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "topicwire.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A pod that has lost Kafka is not ready, and still has sessions.
  publishNotReadyAddresses: true
  selector: {{- include "topicwire.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ if .Values.tls.secret }}tls{{ else }}kubernetes.io/h2c{{ end }}}
{{- if not .Values.peers.secret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "topicwire.labels" . | nindent 4 }}
data:
  peer-secret: {{ dig "data" "peer-secret" (randAlphaNum 48 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- end }}
{{- end }}
