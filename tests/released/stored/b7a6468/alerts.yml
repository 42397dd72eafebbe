# Alerts on topicwire's lag monitor. docs/alerts.md explains them.
#
# A group has one alert at a time. It opens when any instance with a fresh sample has an incident. It
# keeps its name while the incident changes, unless that becomes more severe. It stays open while no
# instance can tell, so that neither an outage nor a restart looks like a recovery.
groups:
  - name: topicwire
    rules:
      - record: topicwire:fresh
        expr: |
          topicwire_lag_sample_age_seconds
            <= 3 * topicwire_lag_interval_seconds + 2 * topicwire_lag_sample_duration_seconds + 10

      - record: topicwire:settled
        expr: topicwire:fresh unless on (cluster_name, instance) topicwire_lag_warming_up == 1

      - record: topicwire:group_status
        expr: |
          group by (cluster_name, group, status) (
            topicwire_group_last_known_status and on (cluster_name, instance) topicwire:settled
          )

      # The value is 1 for info, 2 for warning and 3 for critical. An instance of a release without
      # incidents is judged by its statuses.
      - record: topicwire:group_incident
        expr: |
          max by (cluster_name, group, kind, severity, owner, runbook) (
            (topicwire_group_incident or (
            label_replace(label_replace(
              3 * topicwire_group_last_known_status{status=~"stalled|stopped|data_lost"},
              "kind", "$1", "status", "(.*)"), "severity", "critical", "", "")
            or label_replace(label_replace(
              2 * topicwire_group_last_known_status{status="falling_behind"},
              "kind", "$1", "status", "(.*)"), "severity", "warning", "", "")
            or on (cluster_name, instance, group) label_replace(label_replace(
              2 * sgn(topicwire_group_last_known_lag_seconds > 600),
              "kind", "time_lag", "", ""), "severity", "warning", "", "")
            ) unless on (cluster_name, instance) topicwire_lag_warming_up)
            and on (cluster_name, instance) topicwire:fresh
          )

      # The alert that is open, with the same values.
      - record: topicwire:group_alerting
        expr: |
          max by (cluster_name, group, kind, severity, owner, runbook) (
            3 * ALERTS{alertname=~"KafkaGroup.+", alertstate="firing", severity="critical"}
            or 2 * ALERTS{alertname=~"KafkaGroup.+", alertstate="firing", severity="warning"}
            or 1 * ALERTS{alertname=~"KafkaGroup.+", alertstate="firing", severity="info"}
          )

      # Alerting, and neither judged by a fresh instance, nor muted, nor known to be deleted.
      - record: topicwire:group_undecided
        expr: |
          topicwire:group_alerting
          unless on (cluster_name, group) topicwire:group_status
          unless on (cluster_name, group) topicwire_group_muted_until_timestamp_seconds
          unless on (cluster_name, group) (
            topicwire:group_alerting and on (cluster_name) topicwire:fresh
            unless on (cluster_name, group)
              (topicwire_group_status and on (cluster_name, instance) topicwire:fresh)
          )

      # An alert that waits for its trouble to last does not begin again at a short restart.
      - record: topicwire:group_pending
        expr: |
          max by (cluster_name, group, kind, severity, owner, runbook) (
            0 * ALERTS{alertname=~"KafkaGroup.+", alertstate="pending"}
          )
          unless on (cluster_name, group) topicwire:group_status
          and on (cluster_name) last_over_time(topicwire:fresh[1m])
          unless on (cluster_name, group) topicwire_group_muted_until_timestamp_seconds
          unless on (cluster_name, group) (
            ALERTS and on (cluster_name) topicwire:settled
            unless on (cluster_name, group) topicwire_group_status
          )

      # The open alert wins a tie. It also covers the backlog that its outage has left.
      - record: topicwire:group_alert
        expr: |
          topk by (cluster_name, group) (1,
            0.5 + (
              topicwire:group_undecided
              or topicwire:group_alerting <= on (cluster_name, group) group_left ()
                max by (cluster_name, group) (topicwire:group_incident)
              or topicwire:group_alerting and on (cluster_name, group)
                topicwire:group_incident{kind=~"falling_behind|time_lag"}
            )
            or topicwire:group_incident
            or topicwire:group_pending
          )

      - alert: KafkaGroupStalled
        expr: topicwire:group_alert{kind="stalled"}
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} is running, and not moving'
          description: >-
            See who holds the worst partition. Look in that consumer's log for a record that it cannot
            get past, or for a hung thread. A hanging transaction is its producer's fault.
          details: &details >-
            {{ with printf "topk(1, topicwire_group_incident{cluster_name=%q, group=%q})" $labels.cluster_name $labels.group | query -}}
            {{ with (first .).Labels }}Cause: {{ .cause }}. Worst partition: {{ .topic }}:{{ .partition }}.
            {{- with .producer_id }} Producer: {{ . }}.{{ end }}
            {{- with .transactional_id }} Transactional id: {{ printf "%q" . }}.{{ end }}
            {{- with .owner }} Owner: {{ printf "%q" . }}.{{ end }} Next: {{ .command }}{{ end }}
            {{- else }}No instance can tell more now.{{ end }}
          runbook_url: &runbook '{{ $labels.runbook }}'

      - alert: KafkaGroupStopped
        expr: topicwire:group_alert{kind="stopped"}
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} has unread records and no members'
          description: >-
            Start its consumers. If it is retired, remove it with `topicwire groups delete`. If it runs
            now and then, give it a `max_gap` in the lag policy.
          details: *details
          runbook_url: *runbook

      - alert: KafkaGroupDataLost
        expr: topicwire:group_alert{kind="data_lost"}
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} lost records to retention'
          description: >-
            `topicwire lag --format json` shows what expired. Replay those records from their source,
            and raise the topic's retention or speed the group up.
          details: *details
          runbook_url: *runbook

      - alert: KafkaGroupDeadLetters
        expr: topicwire:group_alert{kind="dead_letters"}
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} sends records to its dead-letter topic'
          description: >-
            The dead letters' headers and the server's log say why. If most records fail, roll back
            its last deploy.
          details: *details
          runbook_url: *runbook

      - alert: KafkaGroupFallingBehind
        expr: topicwire:group_alert{kind="falling_behind"}
        for: 5m
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} reads more slowly than records arrive'
          description: >-
            Compare its rates in `topicwire top`. Add members, up to one for each partition, or make
            each faster. If only one partition lags, look for a hot key.
          details: *details
          runbook_url: *runbook

      - alert: KafkaGroupTimeLag
        expr: topicwire:group_alert{kind="time_lag"}
        for: 2m
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} is further behind than it tolerates'
          description: >-
            See in `topicwire top` whether it is catching up, and when. If it is not, add members.
          details: *details
          runbook_url: *runbook

      - alert: KafkaGroupRewound
        expr: topicwire:group_alert{kind="rewound"}
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} had its offsets moved back'
          description: >-
            It reads those records again. If nobody meant that, `topicwire groups reset --from-file`
            restores offsets that the server has logged.
          details: *details
          runbook_url: *runbook

      - alert: KafkaGroupTopicUnread
        expr: topicwire:group_alert{kind="unread_topic"}
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} has a topic that none of its members reads'
          description: >-
            If a deployment that shared the group has died, start it. If the group has left the topic
            for good, delete those offsets, or list it under `ignore_topics` in the lag policy.
          details: *details
          runbook_url: *runbook

      - alert: KafkaGroupNoCommits
        expr: topicwire:group_alert{kind="no_commits"}
        annotations:
          summary: 'Group {{ $labels.group | printf "%q" }} has members, and has never committed'
          description: >-
            Nothing shows whether it reads. Have it commit, or leave it out with --lag-exclude.
          details: *details
          runbook_url: *runbook

      - alert: TopicwireDeadLettersFailing
        expr: increase(topicwire_dead_letters_total{outcome="failed"}[5m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: 'Instance {{ $labels.instance }} cannot write dead letters'
          description: >-
            Those records hold their commits back. Its log names the topic and the cause, under
            DEAD_LETTER_FAILED. Create the topic, or grant the right to write it.

      - alert: TopicwireSettingsStale
        expr: topicwire_settings_stale == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: 'Instance {{ $labels.instance }} cannot load its new {{ $labels.settings }} settings'
          description: >-
            The old ones stay in force, and it would not start again. Its log has the mistakes, and
            so does `topicwire check`.

      - alert: TopicwireMonitorStale
        expr: topicwire_lag_interval_seconds unless on (cluster_name, instance) topicwire:fresh
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: 'Instance {{ $labels.instance }} has no fresh sample of lag'
          description: >-
            It cannot reach Kafka, and its log says why. Open alerts stay open, and this instance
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
          summary: No instance is watching consumer lag
          description: >-
            Check that topicwire runs, that it reaches Kafka, and that Prometheus scrapes its
            metrics port. Until then no lag alert can open or clear.
