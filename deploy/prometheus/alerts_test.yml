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
          - { labels: '{alertname="TopicwireMonitorStale"}', value: 1 }
          - { labels: '{alertname="TopicwireMonitorDown"}', value: 1 }
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 17m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="g"}', value: 1 }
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

  - name: one alert lasts through an incident that changes, and through the backlog that it leaves
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x40
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x40
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x40
      - series: 'topicwire_lag_warming_up{cluster_name="c", instance="a"}'
        values: 0x40
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: 1x40
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: 1x40
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="g", kind="stalled", severity="critical", cause="c", topic="t", partition="0", command="x"}'
        values: 3x3 stale
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="g", kind="stopped", severity="critical", cause="c", topic="t", partition="0", command="x"}'
        values: _x4 3x3 stale
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="g", kind="time_lag", severity="warning", cause="c", topic="t", partition="0", command="x"}'
        values: _x8 2x7 stale
    promql_expr_test:
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="g", severity="critical"}', value: 1 }
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="g", severity="critical"}', value: 1 }
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 17m
        exp_samples: []

  - name: a ticket neither hides an outage nor keeps its page open
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x40
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x40
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x40
      - series: 'topicwire_lag_warming_up{cluster_name="c", instance="a"}'
        values: 0x40
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: 1x40
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: 1x40
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="g", kind="unread_topic", severity="warning", cause="c", topic="t", partition="0", command="x"}'
        values: 2x3 stale
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="g", kind="stalled", severity="critical", cause="c", topic="t", partition="0", command="x"}'
        values: _x4 3x3 stale
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="g", kind="unread_topic", severity="warning", cause="c", topic="u", partition="0", command="x"}'
        values: _x8 2x7 stale
    promql_expr_test:
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="KafkaGroupTopicUnread", group="g", severity="warning"}', value: 1 }
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="KafkaGroupStalled", group="g", severity="critical"}', value: 1 }
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - { labels: '{alertname="KafkaGroupTopicUnread", group="g", severity="warning"}', value: 1 }

  - name: an instance that has just started closes no alert
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x40
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x40
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x40
      - series: 'topicwire_lag_warming_up{cluster_name="c", instance="a"}'
        values: 0x4 1x4 0x30
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: 1x40
      - series: 'topicwire_group_last_known_status{cluster_name="c", instance="a", group="g", status="ok"}'
        values: 1x40
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="g", kind="data_lost", severity="critical", cause="c", topic="t", partition="0", command="x"}'
        values: 3x4 stale
    promql_expr_test:
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="KafkaGroupDataLost", group="g", severity="critical"}', value: 1 }
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: []

  - name: rewinds, dead letters, missing commits, failed dead letters and stale settings have alerts
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x40
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x40
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x40
      - series: 'topicwire_lag_warming_up{cluster_name="c", instance="a"}'
        values: 0x40
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="r", kind="rewound", severity="warning", cause="c", topic="t", partition="0", command="x"}'
        values: 2x20 stale
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="d", kind="dead_letters", severity="critical", cause="c", topic="t", partition="0", command="x"}'
        values: 3x20 stale
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="n", kind="no_commits", severity="warning", cause="c", topic="t", partition="0", command="x"}'
        values: 2x20 stale
      - series: 'topicwire_dead_letters_total{instance="a", outcome="failed"}'
        values: 0+5x30
      - series: 'topicwire_settings_stale{instance="a", settings="lag_policy"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (alertname, group, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="KafkaGroupRewound", group="r", severity="warning"}', value: 1 }
          - { labels: '{alertname="KafkaGroupDeadLetters", group="d", severity="critical"}', value: 1 }
          - { labels: '{alertname="KafkaGroupNoCommits", group="n", severity="warning"}', value: 1 }
          - { labels: '{alertname="TopicwireDeadLettersFailing", severity="warning"}', value: 1 }
          - { labels: '{alertname="TopicwireSettingsStale", severity="warning"}', value: 1 }

  - name: a restart does not put a waiting alert off, unless its group is gone
    interval: 1m
    input_series:
      - series: 'topicwire_lag_interval_seconds{cluster_name="c", instance="a"}'
        values: 10x20
      - series: 'topicwire_lag_sample_duration_seconds{cluster_name="c", instance="a"}'
        values: 1x20
      - series: 'topicwire_lag_sample_age_seconds{cluster_name="c", instance="a"}'
        values: 1x20
      - series: 'topicwire_lag_warming_up{cluster_name="c", instance="a"}'
        values: 0x2 1 0x15
      - series: 'topicwire_group_status{cluster_name="c", instance="a", group="g", status="unknown"}'
        values: 1x20
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="g", kind="falling_behind", severity="warning", topic="t"}'
        values: 2x2 stale _ 2x15
      - series: 'topicwire_group_incident{cluster_name="c", instance="a", group="gone", kind="falling_behind", severity="warning", topic="t"}'
        values: 2x2 stale
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="KafkaGroupFallingBehind", group="g"}', value: 1 }
