# Kafka, topicwire, Prometheus and Grafana on one machine, for a look around. Nothing here has a
# password, so every port is published on loopback only.
name: topicwire

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0

  topicwire:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - serve
      - --bootstrap-server=kafka:19092
      - --listen=0.0.0.0:50051
      - --metrics-listen=0.0.0.0:9464
      - --metrics-host=topicwire
      - --allow-anonymous
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
    depends_on: [kafka]
    read_only: true
    stop_grace_period: 35s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/topicwire.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/topicwire.yml:ro
      - ./grafana/topicwire.json:/var/lib/grafana/dashboards/topicwire.json:ro
