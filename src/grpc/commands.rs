//! Checks what a client sends on a Subscribe stream, and fills in the defaults.

use std::time::Duration;

use super::fields;
use crate::{
    api::v1::{self, open::Membership, subscribe_request::Command as Sent},
    groups::broadcast,
    model::{Assignor, Isolation, Position, Problem, Reason, limits, limits::MIB},
    session::{Command, Group, MissingOffset, Request, Source, Spec, Window},
};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Any message but the first.
pub fn request(message: v1::SubscribeRequest) -> Request {
    if let Err(problem) = fields::id("command_id", &message.command_id) {
        return Request {
            command_id: String::new(),
            command: Err(problem),
        };
    }
    let command = match message.command {
        Some(Sent::Ack(v1::Ack { ids, through })) => Ok(Command::Ack { ids, through }),
        Some(Sent::Commit(_)) => Ok(Command::Commit),
        Some(Sent::Close(_)) => Ok(Command::Close),
        Some(Sent::Resubscribe(it)) => {
            source("resubscribe", it.topics.as_ref(), &it.partitions).map(Command::Resubscribe)
        }
        Some(Sent::Open(_)) => Err(Reason::AlreadyOpen
            .because("this session is open already; Resubscribe changes its topics")),
        Some(Sent::Nack(_)) => Err(unimplemented("Nack")),
        Some(Sent::Seek(_)) => Err(unimplemented("Seek")),
        Some(Sent::Pause(_)) => Err(unimplemented("Pause")),
        Some(Sent::Resume(_)) => Err(unimplemented("Resume")),
        None => Err(Problem::invalid("command", "none is set")),
    };
    Request {
        command_id: message.command_id,
        command,
    }
}

fn unimplemented(what: &str) -> Problem {
    Reason::Unimplemented.because(format!("{what} is not implemented"))
}

pub fn spec(open: &v1::Open, longest_drain: Duration) -> Result<Spec, Problem> {
    let source = source("open", open.topics.as_ref(), &open.partitions)?;
    let (group, broadcast) = match &open.membership {
        Some(Membership::Group(membership)) => (Some(group(membership)?), None),
        Some(Membership::Broadcast(v1::Broadcast { prefix })) => {
            fields::group_id(
                "open.broadcast.prefix",
                prefix,
                limits::BROADCAST_PREFIX_BYTES,
            )?;
            (None, Some(broadcast::new_id(prefix)))
        }
        None => (None, None),
    };
    let auto_ack = match fields::enumeration("open.ack_mode", open.ack_mode)? {
        v1::AckMode::Unspecified => group.is_none(),
        mode => mode == v1::AckMode::Auto,
    };
    for (field, is_set) in [
        ("`retry`", open.retry.is_some()),
        ("`one_per_key`", open.one_per_key),
        ("`start_paused`", open.start_paused),
    ] {
        if is_set {
            return Err(unimplemented(field));
        }
    }
    if group.is_some() && !open.start_offsets.is_empty() {
        let fault = "a group begins at its committed offsets, so this is refused with `group`";
        return Err(Problem::invalid("open.start_offsets", fault));
    }
    fields::id("open.client_id", &open.client_id)?;
    Ok(Spec {
        start: match open.start {
            Some(start) => fields::position("open.start", start)?,
            None if group.is_some() || !open.start_offsets.is_empty() => Position::Earliest,
            None => Position::Latest,
        },
        missing_offset: match fields::enumeration("open.missing_offset", open.missing_offset)? {
            v1::MissingOffset::Unspecified => None,
            v1::MissingOffset::Earliest => Some(MissingOffset::Earliest),
            v1::MissingOffset::Start => Some(MissingOffset::Start),
            v1::MissingOffset::Fail => Some(MissingOffset::Fail),
        },
        start_offsets: fields::offsets("open.start_offsets", &open.start_offsets)?,
        window: window(open.window.unwrap_or_default())?,
        isolation: if open.read_uncommitted {
            Isolation::ReadUncommitted
        } else {
            Isolation::ReadCommitted
        },
        client_id: open.client_id.clone(),
        stop_at_end: open.stop_at_end,
        limit: (open.limit > 0).then_some(open.limit),
        drain_timeout: match open.drain_timeout {
            Some(timeout) => {
                let field = "open.drain_timeout";
                fields::at_most(field, fields::duration(field, timeout)?, longest_drain)?
            }
            None => DRAIN_TIMEOUT.min(longest_drain),
        },
        source,
        group,
        broadcast,
        auto_ack,
    })
}

fn source(
    field: &str,
    topics: Option<&v1::TopicFilter>,
    partitions: &[v1::TopicPartition],
) -> Result<Source, Problem> {
    let (topics_field, field) = (format!("{field}.topics"), format!("{field}.partitions"));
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

fn group(membership: &v1::GroupMembership) -> Result<Group, Problem> {
    let (field, id) = ("open.group.id", &membership.id);
    fields::group_id(field, id, limits::ID_BYTES)?;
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
    let id = id.clone();
    Ok(Group { id, assignor })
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
        .map(|it| fields::duration(field, it))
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
