# Alerts on topicwire's lag monitor. docs/metrics.md explains them.
#
# A group's alert opens when any replica with a fresh sample sees the trouble. It stays open while
# no replica can tell, so that neither an outage nor a restart looks like a recovery.
groups:
  - name: topicwire
    rules:
      - record: topicwire:fresh
        expr: |
          topicwire_lag_sample_age_seconds
            <= 3 * topicwire_lag_interval_seconds + 2 * topicwire_lag_sample_duration_seconds + 10

      - record: topicwire:group_status
        expr: |
          group by (cluster_name, group, status) (
            topicwire_group_last_known_status and on (cluster_name, instance) topicwire:fresh
          )

      - record: topicwire:group_alerting
        expr: group by (cluster_name, group) (ALERTS{alertname=~"KafkaGroup.+", alertstate="firing"})

      # Alerting, and neither judged by a fresh replica nor known to be deleted.
      - record: topicwire:group_undecided
        expr: |
          topicwire:group_alerting
          unless on (cluster_name, group) topicwire:group_status
          unless on (cluster_name, group) (
            topicwire:group_alerting and on (cluster_name) topicwire:fresh
            unless on (cluster_name, group)
              (topicwire_group_status and on (cluster_name, instance) topicwire:fresh)
          )

      - alert: KafkaGroupStalled
        expr: |
          group by (cluster_name, group) (
            topicwire:group_status{status="stalled"}
            or ALERTS{alertname="KafkaGroupStalled", alertstate="firing"}
              and on (cluster_name, group) topicwire:group_undecided
          )
        labels:
          severity: critical
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} is running, and not moving'
          description: >-
            Run `topicwire lag` to see the partitions and who holds them. Look in that consumer's log
            for a record that it cannot get past, or for a hung thread, and restart it.

      - alert: KafkaGroupStopped
        expr: |
          group by (cluster_name, group) (
            topicwire:group_status{status="stopped"}
            or ALERTS{alertname="KafkaGroupStopped", alertstate="firing"}
              and on (cluster_name, group) topicwire:group_undecided
          )
        labels:
          severity: critical
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} has unread records and no members'
          description: >-
            Start its consumers. If it is retired, remove it with `topicwire groups delete`, or give the
            server a --sweep rule for its kind.

      - alert: KafkaGroupFallingBehind
        expr: |
          group by (cluster_name, group) (
            topicwire:group_status{status="falling_behind"}
            or ALERTS{alertname="KafkaGroupFallingBehind", alertstate="firing"}
              and on (cluster_name, group) topicwire:group_undecided
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} reads more slowly than records arrive'
          description: >-
            Compare its rates in `topicwire top`. Add members, up to one for each partition, or make
            each faster. If only one partition lags, look for a hot key.

      - alert: KafkaGroupDataLost
        expr: |
          group by (cluster_name, group) (
            topicwire:group_status{status="data_lost"}
            or ALERTS{alertname="KafkaGroupDataLost", alertstate="firing"}
              and on (cluster_name, group) topicwire:group_undecided
          )
        labels:
          severity: critical
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} lost records to retention'
          description: >-
            `topicwire lag --format json` shows what expired. Replay those records from their source,
            and raise the topic's retention or speed the group up.

      - alert: KafkaGroupTimeLag
        expr: |
          group by (cluster_name, group) (
            (topicwire_group_last_known_lag_seconds > 600 and on (cluster_name, instance) topicwire:fresh)
            or ALERTS{alertname="KafkaGroupTimeLag", alertstate="firing"}
              and on (cluster_name, group) topicwire:group_undecided
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} is more than ten minutes behind'
          description: >-
            See in `topicwire top` whether it is catching up, and when. If it is not, add members.

      - alert: TopicwireMonitorStale
        expr: topicwire_lag_interval_seconds unless on (cluster_name, instance) topicwire:fresh
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: 'Replica {{ $labels.instance }} has no fresh sample of lag'
          description: >-
            It cannot reach Kafka, and its log says why. Open alerts stay open, and this replica
            opens no new ones.

      - alert: TopicwireMonitorDown
        expr: |
          group by (cluster_name) (last_over_time(topicwire_lag_interval_seconds[1d]))
            unless on (cluster_name) topicwire:fresh
          or absent_over_time(topicwire_lag_interval_seconds[1d])
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No replica is watching consumer lag
          description: >-
            Check that topicwire runs, that it reaches Kafka, and that Prometheus scrapes its
            metrics port. Until then no lag alert can open or clear.
