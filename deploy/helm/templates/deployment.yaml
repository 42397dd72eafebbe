{{- $secrets := include "topicwire.secrets" . | fromYaml }}
{{- $image := .Values.image }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "topicwire.name" . }}
  labels: {{- include "topicwire.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "topicwire.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "topicwire.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      # 5 seconds of preStop, the drain, the 10 that the server may take after it, and 5 to spare.
      terminationGracePeriodSeconds: {{ add .Values.maxDrainSeconds 20 }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # A Service named topicwire would otherwise fill the TOPICWIRE_ variables.
      enableServiceLinks: false
      imagePullSecrets: {{- toYaml $image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "topicwire.selector" . | nindent 14 }}
      # It names no user, so the image's applies, or one that the platform assigns.
      {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
      securityContext: {{- mergeOverwrite $restricted .Values.podSecurityContext | toYaml | nindent 8 }}
      containers:
        - name: topicwire
          image: "{{ required "set image.repository" $image.repository }}{{ if $image.digest }}@{{ $image.digest }}{{ else }}:{{ $image.tag | default .Chart.AppVersion }}{{ end }}"
          args: {{- include "topicwire.args" . | nindent 12 }}
          env: {{- toYaml .Values.extraEnv | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 5
          lifecycle:
            # So that the drained clients do not open again on this pod.
            preStop:
              sleep: {seconds: 5}
          resources: {{- include "topicwire.resources" . | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole folders, since Kubernetes does not update a subPath.
          volumeMounts:
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/topicwire/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- if or .Values.auth.policy .Values.lagPolicy }}
            - {name: policy, mountPath: /etc/topicwire/policy, readOnly: true}
            {{- end }}
            {{- if .Values.auth.serviceAccounts.enabled }}
            - {name: cluster, mountPath: /etc/topicwire/cluster, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
        {{- if or .Values.auth.policy .Values.lagPolicy }}
        - name: policy
          configMap: {name: {{ include "topicwire.name" . }}}
        {{- end }}
        {{- if .Values.auth.serviceAccounts.enabled }}
        - name: cluster
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
