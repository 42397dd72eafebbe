apiVersion: 1
providers:
  - name: topicwire
    options:
      path: /var/lib/grafana/dashboards
