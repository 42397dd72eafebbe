//! Turns a group's report into the message that a caller asked for.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    access::{Action, Caller, Kind},
    api::v1,
    grpc::{
        events::{self, duration, time},
        fields,
        group::state,
    },
    lag::{Cause, GroupReport, Incident, Row, Severity, Status, Totals},
    model::{Filter, Problem},
};

pub struct View {
    topics: Filter,
    /// The request has a filter of topics.
    is_narrowed: bool,
    totals_only: bool,
}

impl View {
    pub fn new(
        caller: &Caller,
        topics: Option<&v1::TopicFilter>,
        totals_only: bool,
    ) -> Result<Self, Problem> {
        Ok(Self {
            is_narrowed: topics.is_some(),
            topics: match topics {
                Some(_) => fields::visible_topics(caller, topics)?,
                None => Filter::all(true).within(caller.acl_filter(Action::Describe, Kind::Topic)),
            },
            totals_only,
        })
    }

    /// `None` for a group that has none of the topics, unless the caller named it.
    pub fn show(&self, report: &GroupReport, is_named: bool) -> Option<v1::GroupLag> {
        let rule = &report.rule;
        let is_muted = rule.is_muted(Timestamp::now().as_millisecond());
        let bare = v1::GroupLag {
            rule: (!rule.name.is_empty()).then(|| v1::LagRule {
                name: rule.name.clone(),
                owner: rule.owner.clone(),
                runbook: rule.runbook.clone(),
                mute_end_time: (rule.mute_until.filter(|_| is_muted))
                    .and_then(|until| time(until.as_millisecond())),
            }),
            group_id: report.id.clone(),
            sample_time: Some(report.time.into()),
            status: v1::LagStatus::Unknown.into(),
            ..Default::default()
        };
        let group = match &report.outcome {
            Ok(group) => group,
            Err(problem) => {
                let explanation = format!("Its lag is unknown: {problem}.");
                return Some(v1::GroupLag {
                    explanation,
                    problem: Some(problem.clone().into()),
                    ..bare
                });
            }
        };
        let totals = Totals::of(group, Some(&self.topics));
        if totals.rows.is_empty() && self.is_narrowed && !is_named {
            return None;
        }
        let worst = totals.worst();
        let incident = Incident::of(&report.id, &totals, rule.severity);
        Some(v1::GroupLag {
            cause: cause(worst.map(|(_, diagnosis)| diagnosis.cause)),
            worst_partition: worst.map(|(row, _)| events::partition(&row.reading.partition)),
            severity: i32::from(match incident.as_ref().map(|incident| incident.severity) {
                None => v1::Severity::Unspecified,
                Some(Severity::Info) => v1::Severity::Info,
                Some(Severity::Warning) => v1::Severity::Warning,
                Some(Severity::Critical) => v1::Severity::Critical,
            }),
            next_command: incident
                .map(|incident| incident.command)
                .unwrap_or_default(),
            state: state(group.state).into(),
            status: status(totals.status),
            explanation: totals.explanation(),
            total_lag: totals.lag,
            unknown_partitions: totals.unknown_partitions as i32,
            max_time_lag: span(totals.max_time_lag),
            time_to_catch_up: span(totals.time_to_catch_up()),
            member_count: Some(group.member_count as i32),
            partition_count: totals.rows.len() as i32,
            waiting_retries: totals.waiting_retries(),
            next_retry_time: totals.next_retry_ms().and_then(time),
            consume_rate: totals.rates.map(|rates| rates.0),
            produce_rate: totals.rates.map(|rates| rates.1),
            partitions: totals
                .rows
                .into_iter()
                .filter(|_| !self.totals_only)
                .map(partition)
                .collect(),
            ..bare
        })
    }
}

fn partition(row: &Row) -> v1::PartitionLag {
    let reading = &row.reading;
    let log = row.reading.log.as_ref();
    let owner = reading.owner.as_deref().cloned().unwrap_or_default();
    v1::PartitionLag {
        topic: reading.partition.topic.to_string(),
        partition: Some(reading.partition.index),
        committed_offset: reading.committed,
        log_start_offset: log.ok().map(|log| log.log_start_offset),
        log_end_offset: log.ok().map(|log| log.high_watermark),
        lag: row.lag(),
        unread: row.unread(),
        expired: row.expired(),
        time_lag: span(row.time_lag),
        status: status(row.status),
        member_id: owner.id,
        client_id: owner.client_id,
        host: owner.host,
        problem: log.err().map(|problem| Problem::clone(problem).into()),
        commit_time: row.commit_ms.and_then(time),
        ignored: row.is_ignored,
        cause: cause(row.last_known.diagnosis.map(|diagnosis| diagnosis.cause)),
        last_stable_offset: log.ok().map(|log| log.last_stable_offset),
        commit_interval: span(
            row.commit_interval_ms
                .map(|millis| Duration::from_millis(millis.into())),
        ),
        hanging_transaction: row.transaction.as_ref().map(|open| v1::OpenTransaction {
            producer_id: open.producer_id,
            transactional_id: open.transactional_id.clone().unwrap_or_default(),
            start_time: open.started_ms.and_then(time),
        }),
        pause: reading.pause.as_deref().and_then(events::pause),
        stuck_for: (row.stuck_seconds > 0)
            .then(|| duration(Duration::from_secs(row.stuck_seconds.into())))
            .flatten(),
        waiting_retries: reading.progress().waiting,
        next_retry_time: reading.progress().next_due_ms.and_then(time),
    }
}

/// Unset beyond protobuf's 10,000 years.
fn span(span: Option<Duration>) -> Option<prost_types::Duration> {
    span.filter(|span| span.as_secs() <= 315_576_000_000)
        .and_then(duration)
}

fn cause(cause: Option<Cause>) -> i32 {
    i32::from(match cause {
        None => v1::LagCause::Unspecified,
        Some(Cause::NotMoving) => v1::LagCause::NotMoving,
        Some(Cause::NoMembers) => v1::LagCause::NoMembers,
        Some(Cause::StuckPartition) => v1::LagCause::StuckPartition,
        Some(Cause::CircuitOpen) => v1::LagCause::CircuitOpen,
        Some(Cause::RebalanceLoop) => v1::LagCause::RebalanceLoop,
        Some(Cause::HangingTransaction) => v1::LagCause::HangingTransaction,
        Some(Cause::Retention) => v1::LagCause::Retention,
        Some(Cause::Rewind) => v1::LagCause::Rewind,
        Some(Cause::TooSlow) => v1::LagCause::TooSlow,
        Some(Cause::TimeLag) => v1::LagCause::TimeLag,
        Some(Cause::UnreadTopic) => v1::LagCause::UnreadTopic,
        Some(Cause::DeadLetters) => v1::LagCause::DeadLetters,
        Some(Cause::NoCommits) => v1::LagCause::NoCommits,
        Some(Cause::LongJob) => v1::LagCause::LongJob,
        Some(Cause::WaitingRetries) => v1::LagCause::WaitingRetries,
        Some(Cause::Paused) => v1::LagCause::Paused,
        Some(Cause::BetweenRuns) => v1::LagCause::BetweenRuns,
    })
}

fn status(status: Status) -> i32 {
    i32::from(match status {
        Status::Ok => v1::LagStatus::Ok,
        Status::Unknown => v1::LagStatus::Unknown,
        Status::Abandoned => v1::LagStatus::Abandoned,
        Status::FallingBehind => v1::LagStatus::FallingBehind,
        Status::Rewound => v1::LagStatus::Rewound,
        Status::Stopped => v1::LagStatus::Stopped,
        Status::Stalled => v1::LagStatus::Stalled,
        Status::DataLost => v1::LagStatus::DataLost,
    })
}
