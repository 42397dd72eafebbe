# Scales the Deployment `billing` by the lag of its group. docs/scaling.md lists the metadata.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: billing
spec:
  scaleTargetRef:
    name: billing
  minReplicaCount: 0
  maxReplicaCount: 20
  triggers:
    - type: external-push
      metadata:
        scalerAddress: topicwire.kafka.svc:50051
        group: billing
        topics: orders
        lagThreshold: "500"
      authenticationRef:
        name: topicwire
---
# KEDA sends no token, so it is known by a certificate from the chart's tls.clientCaSecret.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: topicwire
spec:
  secretTargetRef:
    - {parameter: caCert, name: keda-topicwire, key: ca.crt}
    - {parameter: tlsClientCert, name: keda-topicwire, key: tls.crt}
    - {parameter: tlsClientKey, name: keda-topicwire, key: tls.key}
