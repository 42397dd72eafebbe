apiVersion: v2
name: topicwire
description: A gRPC control plane for Kafka consumers
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
