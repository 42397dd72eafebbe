//! What `topicwire lag` prints.

use std::io;

use serde_json::{Value, json};

use super::format::{age, cause, details, is_in_trouble, rate, span, status, total};
use crate::{
    api::v1,
    cli::output::{
        Format, Row, explain, number, or_dash, partition_json, pause_json, print_all, problem_json,
        remark, time_json, word,
    },
};

pub fn print(groups: &[v1::GroupLag], format: Format, totals: bool) -> io::Result<()> {
    if totals || format == Format::Json {
        let rows = groups.iter().map(|group| Whole { group, totals });
        return print_all(format, &rows.collect::<Vec<_>>());
    }
    let rows = groups.iter().flat_map(|group| {
        group
            .partitions
            .iter()
            .map(move |partition| Part(group, partition))
    });
    print_all(format, &rows.collect::<Vec<_>>())?;
    for group in groups {
        match (&group.problem, group.status()) {
            (Some(problem), _) => remark(&format!("{}: {}", group.group_id, explain(problem))),
            (_, v1::LagStatus::Ok | v1::LagStatus::Abandoned)
                if !is_in_trouble(group)
                    && group.rule.is_none()
                    && group.cause() != v1::LagCause::Paused => {}
            _ => remark(&format!("{}: {}", group.group_id, details(group))),
        }
    }
    Ok(())
}

pub fn group_json(group: &v1::GroupLag) -> Value {
    Whole {
        group,
        totals: false,
    }
    .json()
}

fn seconds(of: Option<prost_types::Duration>) -> Option<f64> {
    span(of).map(|span| span.as_secs_f64())
}

struct Whole<'a> {
    group: &'a v1::GroupLag,
    totals: bool,
}

impl Row for Whole<'_> {
    const HEADINGS: &'static [&'static str] = &[
        "GROUP", "STATUS", "MEMBERS", "LAG", "TIME-LAG", "IN/S", "OUT/S", "CATCH-UP", "CAUSE",
        "WHY",
    ];

    fn cells(&self) -> Vec<String> {
        let group = self.group;
        vec![
            or_dash(&group.group_id),
            status(group.status()),
            number(group.member_count),
            total(group),
            age(group.max_time_lag),
            rate(group.produce_rate),
            rate(group.consume_rate),
            age(group.time_to_catch_up),
            or_dash(&cause(group.cause())),
            details(group),
        ]
    }

    fn json(&self) -> Value {
        let group = self.group;
        let partitions = group.partitions.iter().filter(|_| !self.totals);
        json!({
            "group_id": group.group_id,
            "state": word(group.state().as_str_name(), "GROUP_STATE_"),
            "status": status(group.status()),
            "explanation": group.explanation,
            "cause": Some(cause(group.cause())).filter(|cause| !cause.is_empty()),
            "severity": (group.severity != 0).then(|| word(group.severity().as_str_name(), "SEVERITY_")),
            "worst_partition": group.worst_partition.as_ref().map(partition_json),
            "next_command": Some(&group.next_command).filter(|command| !command.is_empty()),
            "rule": group.rule.as_ref().map(|rule| json!({
                "name": rule.name,
                "owner": rule.owner,
                "runbook": rule.runbook,
                "mute_end_time": time_json(rule.mute_end_time),
            })),
            "waiting_retries": group.waiting_retries,
            "next_retry_time": time_json(group.next_retry_time),
            "total_lag": group.total_lag,
            "unknown_partitions": group.unknown_partitions,
            "max_time_lag_seconds": seconds(group.max_time_lag),
            "time_to_catch_up_seconds": seconds(group.time_to_catch_up),
            "sample_time": time_json(group.sample_time),
            "member_count": group.member_count,
            "partition_count": group.partition_count,
            "consume_rate": group.consume_rate,
            "produce_rate": group.produce_rate,
            "problem": group.problem.as_ref().map(problem_json),
            "partitions": partitions.map(|partition| Part(group, partition).json()).collect::<Value>(),
        })
    }
}

struct Part<'a>(&'a v1::GroupLag, &'a v1::PartitionLag);

impl Row for Part<'_> {
    const HEADINGS: &'static [&'static str] = &[
        "GROUP",
        "TOPIC",
        "PARTITION",
        "CURRENT-OFFSET",
        "LOG-END-OFFSET",
        "LAG",
        "TIME-LAG",
        "STATUS",
        "CONSUMER-ID",
        "HOST",
        "CLIENT-ID",
        "LAST-STABLE-OFFSET",
        "CAUSE",
    ];

    fn cells(&self) -> Vec<String> {
        let Self(group, row) = self;
        vec![
            or_dash(&group.group_id),
            row.topic.clone(),
            number(row.partition),
            number(row.committed_offset),
            number(row.log_end_offset),
            number(row.lag),
            age(row.time_lag),
            if row.ignored {
                "ignored".into()
            } else {
                status(row.status())
            },
            or_dash(&row.member_id),
            or_dash(&row.host),
            or_dash(&row.client_id),
            number(row.last_stable_offset),
            or_dash(&cause(row.cause())),
        ]
    }

    fn json(&self) -> Value {
        let row = self.1;
        json!({
            "topic": row.topic,
            "partition": row.partition,
            "committed_offset": row.committed_offset,
            "log_start_offset": row.log_start_offset,
            "log_end_offset": row.log_end_offset,
            "lag": row.lag,
            "unread": row.unread,
            "waiting_retries": row.waiting_retries,
            "next_retry_time": time_json(row.next_retry_time),
            "expired": row.expired,
            "time_lag_seconds": seconds(row.time_lag),
            "status": status(row.status()),
            "cause": Some(cause(row.cause())).filter(|cause| !cause.is_empty()),
            "last_stable_offset": row.last_stable_offset,
            "commit_interval_seconds": seconds(row.commit_interval),
            "hanging_transaction": row.hanging_transaction.as_ref().map(|open| json!({
                "producer_id": open.producer_id,
                "transactional_id": open.transactional_id,
                "start_time": time_json(open.start_time),
            })),
            "pause": row.pause.as_ref().map(pause_json),
            "stuck_seconds": seconds(row.stuck_for),
            "ignored": row.ignored,
            "member_id": row.member_id,
            "client_id": row.client_id,
            "host": row.host,
            "commit_time": time_json(row.commit_time),
            "problem": row.problem.as_ref().map(problem_json),
        })
    }
}
