//! The monitor's last sample as series, under kafka-lag-exporter's names where it has them.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::gauges::{Gauges, Labels, Name, declare};
use crate::lag::{GroupReport, Lag, Row, Snapshot, Status, Totals};

declare! {
    OFFSET = "kafka_consumergroup_group_offset", "The committed offset.";
    LAG = "kafka_consumergroup_group_lag", "Offsets from the commit to the end.";
    LAG_SECONDS = "kafka_consumergroup_group_lag_seconds", "Age of the first unread record.";
    TOPIC_SUM = "kafka_consumergroup_group_topic_sum_lag", "Lag over a topic's partitions.";
    SUM = "kafka_consumergroup_group_sum_lag", "Lag over the group's partitions.";
    MAX = "kafka_consumergroup_group_max_lag", "The largest lag of a partition.";
    MAX_SECONDS = "kafka_consumergroup_group_max_lag_seconds", "The largest time lag.";
    LATEST = "kafka_partition_latest_offset", "The high watermark.";
    EARLIEST = "kafka_partition_earliest_offset", "The first offset in the log.";
    STABLE = "topicwire_partition_last_stable_offset", "Where the oldest open transaction begins.";
    OWNER = "topicwire_partition_owner_info", "The member that holds the partition.";
    STATUS = "topicwire_group_status", "1 for the status that the group has.";
    KNOWN_STATUS = "topicwire_group_last_known_status", "The status that alerts go by.";
    KNOWN_SECONDS = "topicwire_group_last_known_lag_seconds", "The time lag that alerts go by.";
    CAUSE = "topicwire_group_cause", "1 for why the group has its status, or needs attention.";
    INCIDENT = "topicwire_group_incident", "An open incident: 1 for info, 2 for warning, 3 for critical.";
    RULE = "topicwire_group_info", "The rule of the lag policy that applies.";
    MUTED = "topicwire_group_muted_until_timestamp_seconds", "When the group's mute ends.";
    MEMBERS = "topicwire_group_members", "Members of the group.";
    EXPIRED = "topicwire_group_expired_offsets", "Offsets that retention removed unread.";
    RETRIES = "topicwire_group_waiting_retries", "Records that wait for their due time.";
    NEXT_RETRY = "topicwire_group_next_retry_timestamp_seconds", "When the first of them is due.";
    UNKNOWN = "topicwire_group_unknown_partitions", "Partitions whose lag is unknown.";
    AGE = "topicwire_lag_sample_age_seconds", "Time since a sample that Kafka answered.";
    TOOK = "topicwire_lag_sample_duration_seconds", "How long that sample took.";
    INTERVAL = "topicwire_lag_interval_seconds", "The time between samples.";
    WARMING = "topicwire_lag_warming_up", "1 until the instance can tell that an incident is over.";
    READS_LOG = "topicwire_lag_offsets_log_readable", "0 if the monitor has only its samples to learn from.";
    UNUSED = "topicwire_lag_policy_unused_rules", "Rules of the lag policy that apply to no group.";
    DROPPED = "topicwire_lag_dropped_series", "Series left out for --max-lag-series.";
}

/// Returns how many series were left out.
pub fn write(gauges: &mut Gauges, lag: &Lag, most_series: usize) -> usize {
    let (Some(interval), snapshot) = (lag.monitor_config.interval, lag.snapshot()) else {
        return 0;
    };
    gauges.set(INTERVAL, &[], interval.as_secs_f64());
    gauges.set(
        AGE,
        &[],
        seconds(snapshot.sampled.map(|(at, _)| at.elapsed())),
    );
    gauges.set(TOOK, &[], seconds(snapshot.sampled.map(|(_, took)| took)));
    gauges.set(WARMING, &[], f64::from(snapshot.is_warming_up()));
    gauges.set(
        READS_LOG,
        &[],
        f64::from(lag.offsets_log_problem().is_none()),
    );
    gauges.set(UNUSED, &[], snapshot.unused_rules.len() as f64);
    snapshot
        .groups
        .values()
        .for_each(|report| group(gauges, report));

    let mut count = 0;
    details(&snapshot, |_, _, value| {
        count += usize::from(value.is_some())
    });
    let dropped = if count > most_series { count } else { 0 };
    if dropped == 0 {
        details(&snapshot, |name, labels, value| {
            gauges.set(name, labels, value)
        });
    }
    gauges.set(DROPPED, &[], dropped as f64);
    dropped
}

fn group(gauges: &mut Gauges, report: &GroupReport) {
    let labels = [("group", report.id.as_str())];
    let with = |status: Status| [labels[0], ("status", status.into())];
    policy_and_incident(gauges, report);
    let Ok(group) = &report.outcome else {
        return gauges.set(STATUS, &with(Status::Unknown), 1.0);
    };
    let totals = Totals::of(group, None);
    let of_rows = |of: fn(&Row) -> Option<i64>| totals.rows.iter().filter_map(move |row| of(row));
    gauges.set(STATUS, &with(totals.status), 1.0);
    if let Some(diagnosis) = totals.last_known.diagnosis {
        gauges.set(CAUSE, &[labels[0], ("cause", diagnosis.cause.into())], 1.0);
    }
    gauges.set(MEMBERS, &labels, group.member_count as f64);
    gauges.set(UNKNOWN, &labels, totals.unknown_partitions as f64);
    if let Some(due_ms) = totals.next_retry_ms() {
        gauges.set(RETRIES, &labels, totals.waiting_retries() as f64);
        gauges.set(NEXT_RETRY, &labels, due_ms as f64 / 1000.0);
    }
    gauges.set(SUM, &labels, offsets(totals.lag));
    gauges.set(MAX, &labels, offsets(of_rows(Row::lag).max()));
    gauges.set(MAX_SECONDS, &labels, seconds(totals.max_time_lag));
    gauges.set(
        EXPIRED,
        &labels,
        offsets(of_rows(Row::expired).reduce(i64::saturating_add)),
    );
    if let Some(status) = totals
        .last_known
        .status
        .filter(|&status| status != Status::Unknown)
    {
        gauges.set(KNOWN_STATUS, &with(status), 1.0);
        let time_lag = totals
            .last_known
            .time_lag
            .filter(|_| status != Status::Abandoned);
        gauges.set(KNOWN_SECONDS, &labels, seconds(time_lag));
    }
}

fn policy_and_incident(gauges: &mut Gauges, report: &GroupReport) {
    let rule = &report.rule;
    let group = ("group", report.id.as_str());
    let of_rule = [group, ("owner", &*rule.owner), ("runbook", &*rule.runbook)];
    if !rule.name.is_empty() {
        gauges.set(RULE, &[&of_rule[..], &[("rule", &rule.name)]].concat(), 1.0);
    }
    let mute_end = (rule.mute_until).filter(|_| rule.is_muted(Timestamp::now().as_millisecond()));
    gauges.set(MUTED, &[group], offsets(mute_end.map(Timestamp::as_second)));
    let Some(incident) = &report.incident else {
        return;
    };
    let transaction = incident.transaction.as_deref();
    let producer_id = transaction
        .map(|open| open.producer_id.to_string())
        .unwrap_or_default();
    let transactional_id = transaction.and_then(|open| open.transactional_id.as_deref());
    let index = incident.partition.index.to_string();
    let of_incident = [
        ("kind", incident.kind),
        ("severity", incident.severity.into()),
        ("cause", incident.cause.into()),
        ("topic", &incident.partition.topic),
        ("partition", &index),
        ("producer_id", &producer_id),
        ("transactional_id", transactional_id.unwrap_or_default()),
        ("command", &incident.command),
    ];
    let mut labels = [&of_rule[..], &of_incident].concat();
    labels.retain(|(_, value)| !value.is_empty());
    gauges.set(INCIDENT, &labels, f64::from(incident.severity as u8));
}

/// The series of topics and partitions.
fn details(snapshot: &Snapshot, mut set: impl FnMut(Name, Labels, Option<f64>)) {
    let mut logs = BTreeMap::new();
    for report in snapshot.groups.values() {
        let group_lag = report.outcome.as_ref().ok();
        let Some(group_lag) =
            group_lag.filter(|lag| Totals::of(lag, None).status != Status::Abandoned)
        else {
            continue;
        };
        let group = ("group", report.id.as_str());
        for rows in group_lag
            .rows
            .chunk_by(|a, b| a.reading.partition.topic == b.reading.partition.topic)
        {
            let topic = ("topic", &*rows[0].reading.partition.topic);
            let sum = rows.iter().filter_map(Row::lag).reduce(i64::saturating_add);
            set(TOPIC_SUM, &[group, topic], offsets(sum));
            for row @ Row { reading, .. } in rows {
                let index = reading.partition.index.to_string();
                let labels = [group, topic, ("partition", &index)];
                set(OFFSET, &labels, offsets(reading.committed));
                set(LAG, &labels, offsets(row.lag()));
                set(
                    LAG_SECONDS,
                    &labels,
                    seconds(row.time_lag.filter(|_| !row.is_ignored)),
                );
                if let Some(owner) = &reading.owner {
                    let who = [
                        ("member_host", &*owner.host),
                        ("consumer_id", &owner.id),
                        ("client_id", &owner.client_id),
                    ];
                    set(OWNER, &[labels, who].concat(), Some(1.0));
                }
                logs.extend(
                    reading
                        .log
                        .as_ref()
                        .ok()
                        .map(|log| (&reading.partition, log)),
                );
            }
        }
    }
    for (partition, log) in logs {
        let labels = [
            ("topic", &*partition.topic),
            ("partition", &partition.index.to_string()),
        ];
        set(EARLIEST, &labels, Some(log.log_start_offset as f64));
        set(STABLE, &labels, Some(log.last_stable_offset as f64));
        set(LATEST, &labels, Some(log.high_watermark as f64));
    }
}

fn offsets(count: Option<i64>) -> Option<f64> {
    count.map(|count| count as f64)
}

fn seconds(span: Option<Duration>) -> Option<f64> {
    span.map(|span| span.as_secs_f64())
}
