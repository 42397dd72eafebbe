# Run with: promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: each trouble has its alert, and an abandoned group has none
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x30
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x30
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x30
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="ok", status="ok"}'
        values: 1x30
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="ok", status="ok"}'
        values: 1x30
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="stalled", status="stalled"}'
        values: 1x30
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="stalled", status="stalled"}'
        values: 1x30
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="stopped", status="stopped"}'
        values: 1x30
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="stopped", status="stopped"}'
        values: 1x30
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="falling_behind", status="falling_behind"}'
        values: 1x30
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="falling_behind", status="falling_behind"}'
        values: 1x30
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="data_lost", status="data_lost"}'
        values: 1x30
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="data_lost", status="data_lost"}'
        values: 1x30
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="abandoned", status="abandoned"}'
        values: 1x30
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="abandoned", status="abandoned"}'
        values: 1x30
      - series: 'topicwire_group_last_known_lag_seconds{cluster_name="c", instance="a", group="ok"}'
        values: 601x30
      - series: 'topicwire_group_last_known_lag_seconds{cluster_name="c", instance="a", group="stalled"}'
        values: 599x30
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="stalled"}', value: 1 }
          - { labels: '{alertname="KafkaGroupStopped", group="stopped"}', value: 1 }
          - { labels: '{alertname="KafkaGroupFallingBehind", group="falling_behind"}', value: 1 }
          - { labels: '{alertname="KafkaGroupDataLost", group="data_lost"}', value: 1 }
          - { labels: '{alertname="KafkaGroupTimeLag", group="ok"}', value: 1 }

  - name: two instances raise one alert, and a stale one cannot keep it open
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x30
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x30
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x30
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="b"}'
        values: 10x30
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="b"}'
        values: 1x30
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="b"}'
        values: 1x4 60+60x25
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="stalled"}'
        values: 1x9 stale
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="stalled"}'
        values: 1x9 stale
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: _x10 1x20
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: _x10 1x20
      - series: 'topicwire_group_status{cluster_name="c", instance="b", group="g", status="stalled"}'
        values: 1x30
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="b", group="g", status="stalled"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="g"}', value: 1 }
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="TopicwireMonitorStale"}', value: 1 }

  - name: an outage and a restart clear nothing, and a recovery does
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x30
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x30
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x4 60+60x9 1x15
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="stalled"}'
        values: 1x4 stale
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="stalled"}'
        values: 1x4 stale
      - series: 'topicwire_group_last_known_lag_seconds{cluster_name="c", instance="a", group="g"}'
        values: 700x4 stale
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="unknown"}'
        values: _x5 1x12 stale
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: _x18 1x12
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: _x18 1x12
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 13m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="g"}', value: 1 }
          - { labels: '{alertname="KafkaGroupTimeLag", group="g"}', value: 1 }
          - { labels: '{alertname="TopicwireMonitorStale"}', value: 1 }
          - { labels: '{alertname="TopicwireMonitorDown"}', value: 1 }
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 17m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="g"}', value: 1 }
          - { labels: '{alertname="KafkaGroupTimeLag", group="g"}', value: 1 }
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples: []

  - name: an alert outlives every instance
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x4 stale
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x4 stale
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x4 stale
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="stalled"}'
        values: 1x4 stale
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="stalled"}'
        values: 1x4 stale
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="g"}', value: 1 }
          - { labels: '{alertname="TopicwireMonitorDown"}', value: 1 }

  - name: a deleted group's alert clears
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x30
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x30
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x30
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="stopped"}'
        values: 1x4 stale
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="stopped"}'
        values: 1x4 stale
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStopped", group="g"}', value: 1 }
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: []
