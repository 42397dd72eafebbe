//! Checks the Open that begins a Subscribe stream, and fills in the defaults.

use std::time::Duration;

use super::fields;
use crate::{
    api::v1::{self, open::Membership},
    groups::broadcast,
    model::{Assignor, Isolation, OffsetSpec, Problem, TopicName, limits, limits::MIB, topic_name},
    session::{DeliveryConfig, MissingOffset, SessionKind, Source, Spec, Window},
};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

pub fn spec(open: &v1::Open, longest_drain: Duration) -> Result<Spec, Problem> {
    let source = source("open", open.topics.as_ref(), &open.partitions)?;
    let kind = match &open.membership {
        Some(Membership::Group(membership)) => group(membership, &source)?,
        Some(Membership::Broadcast(v1::Broadcast { prefix })) => {
            fields::session_group_id(
                "open.broadcast.prefix",
                prefix,
                limits::BROADCAST_PREFIX_BYTES,
            )?;
            SessionKind::Broadcast(broadcast::new_id(prefix))
        }
        None => SessionKind::Groupless,
    };
    let in_group = kind.resumes_from_commits();
    let auto_ack = match fields::enumeration("open.ack_mode", open.ack_mode)? {
        v1::AckMode::Unspecified => !in_group,
        mode => mode == v1::AckMode::Auto,
    };
    for (field, is_set) in [
        ("open.retry", open.retry.is_some()),
        ("open.one_per_key", open.one_per_key),
    ] {
        if is_set && auto_ack {
            let fault = "it needs acks; set `ack_mode` to ACK_MODE_MANUAL";
            return Err(Problem::invalid(field, fault));
        }
    }
    if in_group && !open.start_offsets.is_empty() {
        let fault = "a group begins at its committed offsets, so this is refused with `group`";
        return Err(Problem::invalid("open.start_offsets", fault));
    }
    fields::id("open.client_id", &open.client_id)?;
    Ok(Spec {
        start: match open.start {
            Some(start) => fields::position("open.start", start)?,
            None if in_group || !open.start_offsets.is_empty() => OffsetSpec::Earliest,
            None => OffsetSpec::Latest,
        },
        missing_offset: match fields::enumeration("open.missing_offset", open.missing_offset)? {
            v1::MissingOffset::Unspecified => None,
            v1::MissingOffset::Earliest => Some(MissingOffset::Earliest),
            v1::MissingOffset::Start => Some(MissingOffset::Start),
            v1::MissingOffset::Fail => Some(MissingOffset::Fail),
        },
        start_offsets: fields::offsets("open.start_offsets", &open.start_offsets)?,
        delivery: DeliveryConfig {
            window: window(open.window.unwrap_or_default())?,
            auto_ack,
            one_per_key: open.one_per_key,
            has_retry_policy: open.retry.is_some(),
            max_attempts: (open.retry.as_ref())
                .map(|retry| retry.max_attempts)
                .filter(|&max| max > 0),
            start_paused: open.start_paused,
            stop_at_end: open.stop_at_end,
            limit: (open.limit > 0).then_some(open.limit),
            drain_timeout: match open.drain_timeout {
                Some(timeout) => {
                    let field = "open.drain_timeout";
                    fields::at_most(field, fields::duration(field, timeout)?, longest_drain)?
                }
                None => DRAIN_TIMEOUT.min(longest_drain),
            },
            max_drain_timeout: longest_drain,
        },
        dead_letter_topic: (open.retry.as_ref())
            .map_or(Ok(None), |retry| dead_letter_topic(retry, &source))?,
        isolation: match open.read_uncommitted {
            true => Isolation::ReadUncommitted,
            false => Isolation::ReadCommitted,
        },
        client_id: open.client_id.clone(),
        source,
        kind,
    })
}

fn dead_letter_topic(
    policy: &v1::RetryPolicy,
    source: &Source,
) -> Result<Option<TopicName>, Problem> {
    let field = "open.retry.dead_letter_topic";
    let topic = match (policy.max_attempts, policy.dead_letter_topic.as_str()) {
        (0, "") => return Ok(None),
        (0, _) => Err(Problem::invalid(
            "open.retry.max_attempts",
            "required with `dead_letter_topic`",
        )),
        (_, "") => Err(Problem::invalid(
            field,
            "required with `max_attempts`, since no record is dropped",
        )),
        (_, topic) => topic_name(field, topic),
    }?;
    source.check_excludes(field, Some(&topic))?;
    Ok(Some(topic))
}

pub fn source(
    field: &str,
    topics: Option<&v1::TopicFilter>,
    partitions: &[v1::TopicPartition],
) -> Result<Source, Problem> {
    let topics_field = format!("{field}.topics");
    let field = format!("{field}.partitions");
    match (topics, partitions) {
        (Some(filter), []) => fields::topic_filter(&topics_field, filter).map(Source::Topics),
        (Some(_), _) => Err(Problem::invalid(
            &field,
            "set `topics` or `partitions`, not both",
        )),
        (None, []) => Err(Problem::invalid(
            &topics_field,
            "set `topics` or `partitions`",
        )),
        (None, _) => fields::partitions(&field, partitions).map(Source::Partitions),
    }
}

fn group(membership: &v1::GroupMembership, source: &Source) -> Result<SessionKind, Problem> {
    let field = "open.group.id";
    let id = &membership.id;
    fields::session_group_id(field, id, limits::ID_BYTES)?;
    if id.trim().is_empty() {
        return Err(Problem::invalid(field, "required"));
    } else if id.ends_with(broadcast::SUFFIX) {
        let fault = format!("the ending `{}` is kept for broadcasts", broadcast::SUFFIX);
        return Err(Problem::invalid(field, fault));
    }
    let field = "open.group.assignor";
    let assignor = match fields::enumeration(field, membership.assignor)? {
        v1::Assignor::Unspecified => None,
        v1::Assignor::CooperativeSticky => Some(Assignor::CooperativeSticky),
        v1::Assignor::Range => Some(Assignor::Range),
        v1::Assignor::RoundRobin => Some(Assignor::RoundRobin),
        v1::Assignor::Broker => Some(Assignor::Broker),
    };
    Ok(match source {
        Source::Topics(_) => SessionKind::Member(id.clone(), assignor),
        Source::Partitions(_) => SessionKind::ManualAssignment(id.clone()),
    })
}

fn window(window: v1::Window) -> Result<Window, Problem> {
    let sized = |name: &str, given: u64, default: usize, most: usize| match given {
        0 => Ok(default),
        _ => {
            fields::at_most(&format!("open.window.{name}"), given, most as u64).map(|n| n as usize)
        }
    };
    let max_records = sized(
        "max_records",
        window.max_records.into(),
        500,
        limits::WINDOW_RECORDS,
    )?;
    let max_message_bytes = match window.max_message_bytes as usize {
        0 => 4 * MIB,
        bytes @ limits::SMALLEST_MESSAGE_BYTES.. => bytes,
        _ => {
            let fault = format!("the least is {}", limits::SMALLEST_MESSAGE_BYTES);
            return Err(Problem::invalid("open.window.max_message_bytes", fault));
        }
    };
    let field = "open.window.ack_timeout";
    let ack_timeout = match window
        .ack_timeout
        .map(|timeout| fields::duration(field, timeout))
        .transpose()?
    {
        None => Duration::from_secs(300),
        Some(Duration::ZERO) => return Err(Problem::invalid(field, "must be above zero")),
        Some(timeout) => fields::at_most(field, timeout, limits::ACK_TIMEOUT)?,
    };
    Ok(Window {
        max_records,
        max_bytes: sized(
            "max_bytes",
            window.max_bytes,
            16 * MIB,
            limits::WINDOW_BYTES,
        )?,
        max_message_bytes,
        ack_timeout,
        max_ahead: match window.max_ahead {
            0 => max_records.max(100_000) as u64,
            given => given.into(),
        },
    })
}
