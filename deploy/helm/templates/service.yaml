apiVersion: v1
kind: Service
metadata:
  name: {{ include "topicwire.name" . }}
  labels: {{- include "topicwire.labels" . | nindent 4 }}
spec:
  {{- if .Values.ipv6 }}
  ipFamilyPolicy: PreferDualStack
  {{- end }}
  selector: {{- include "topicwire.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ if .Values.tls.secret }}tls{{ else }}kubernetes.io/h2c{{ end }}}
    - {name: metrics, port: 9464, targetPort: metrics, appProtocol: http}
