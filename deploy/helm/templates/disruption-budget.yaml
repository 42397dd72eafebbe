apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "topicwire.name" . }}
  labels: {{- include "topicwire.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "topicwire.selector" . | nindent 6 }}
