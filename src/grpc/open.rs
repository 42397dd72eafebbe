//! Checks the Open that begins a Subscribe stream, and fills in the defaults.

use std::time::Duration;

use super::{
    fields::{self, duration_up_to, ensure},
    filter::record_filter,
};
use crate::{
    api::v1::{self, open::Membership},
    groups::broadcast,
    model::{
        Assignor, Isolation, OffsetSpec, Problem, TopicName, limits, limits::MIB, reserved_topic,
        topic_name,
    },
    session::{
        DeliveryConfig, End, MissingOffset, Order, Retries, RetrySchedule, SessionKind,
        SessionOption, Source, Spec, Takeover, UNLIMITED_ATTEMPTS, Window,
    },
};

const DEAD_LETTER_TOPIC: &str = "open.retry.dead_letter_topic";
const RETRY_TOPIC: &str = "open.retry.retry_topic";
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
        Some(Membership::Queue(v1::Queue { id })) => {
            durable_group_id("open.queue.id", id)?;
            SessionKind::Queue(id.clone())
        }
        None => SessionKind::Groupless,
    };
    check_options(open, &kind)?;
    let in_group = kind.resumes_from_commits();
    let is_queue = kind.is_queue();
    let auto_ack = match fields::enumeration("open.ack_mode", open.ack_mode)? {
        v1::AckMode::Unspecified => !in_group && !is_queue,
        mode => mode == v1::AckMode::Auto,
    };
    let fault = "it needs acks; set `ack_mode` to ACK_MODE_MANUAL";
    ensure(!auto_ack || open.retry.is_none(), "open.retry", fault)?;
    ensure(!auto_ack || !open.one_per_key, "open.one_per_key", fault)?;
    ensure(!auto_ack || open.takeover.is_none(), "open.takeover", fault)?;
    let order = order(open)?;
    ensure(!auto_ack || order == Order::None, "open.order", fault)?;
    ensure(
        !auto_ack || !open.transactional,
        "open.transactional",
        fault,
    )?;
    let fault = "it is refused with `read_uncommitted`, which delivers aborted records";
    ensure(
        !open.transactional || !open.read_uncommitted,
        "open.transactional",
        fault,
    )?;
    let has_offsets = !open.start_offsets.is_empty();
    let fault = "it is refused with `start` and `start_offsets`";
    ensure(
        open.last == 0 || open.start.is_none() && !has_offsets,
        "open.last",
        fault,
    )?;
    let peeks = !open.peek_group.is_empty();
    ensure(
        !peeks || open.last == 0,
        "open.peek_group",
        "it is refused with `last`",
    )?;
    fields::id("open.peek_group", &open.peek_group)?;
    let filter = (open.filter.as_ref()).map(|filter| record_filter(filter, open.decode));
    let mut filter = filter.transpose()?;
    // A broadcast usually keeps a cache, which goes stale unless it hears of deletions.
    if let (Some(filter), SessionKind::Broadcast(_)) = (&mut filter, &kind) {
        filter.passes_tombstones = true;
    }
    let stops_at_end = open.stop_at_end || open.end.is_some();
    fields::id("open.client_id", &open.client_id)?;
    let spec = Spec {
        start: match open.start {
            Some(start) => fields::position("open.start", start)?,
            None if in_group || has_offsets || peeks => OffsetSpec::Earliest,
            // From the end to the end, it would read nothing and report success.
            None if stops_at_end && open.last == 0 => OffsetSpec::Earliest,
            None => OffsetSpec::Latest,
        },
        has_own_start: open.start.is_some(),
        missing_offset: match fields::enumeration("open.missing_offset", open.missing_offset)? {
            v1::MissingOffset::Unspecified => None,
            v1::MissingOffset::Earliest => Some(MissingOffset::Earliest),
            v1::MissingOffset::Start => Some(MissingOffset::Start),
            v1::MissingOffset::Fail => Some(MissingOffset::Fail),
        },
        start_offsets: fields::offsets("open.start_offsets", &open.start_offsets)?,
        peeked_group: peeks.then(|| open.peek_group.clone()),
        last: Some(fields::at_most(
            "open.last",
            open.last,
            limits::LAST_RECORDS,
        )?)
        .filter(|&last| last > 0),
        end: open.end.as_ref().map(end).transpose()?,
        filter: filter.map(Into::into),
        replaces_filter: open.replace_filter,
        decodes: open.decode,
        delivery: DeliveryConfig {
            window: window(open.window.unwrap_or_default(), is_queue, auto_ack)?,
            auto_ack,
            order,
            is_transactional: open.transactional,
            has_retry_policy: open.retry.is_some(),
            has_circuit_breaker: (open.retry.as_ref()).is_some_and(|retry| retry.circuit_breaker),
            max_attempts: (open.retry.as_ref())
                .map(|retry| retry.max_attempts)
                .filter(|&max| max > 0)
                .or(is_queue.then_some(UNLIMITED_ATTEMPTS)),
            start_paused: open.start_paused,
            stop_at_end: stops_at_end,
            has_end: open.end.is_some(),
            reports_progress: open.filter.is_some() || open.end.is_some(),
            reports_positions: open.report_positions,
            confirms_rebalances: open.confirm_rebalances,
            limit: (open.limit > 0).then_some(open.limit),
            drain_timeout: match open.drain_timeout {
                Some(timeout) => drain_timeout(timeout, longest_drain)?,
                None => DRAIN_TIMEOUT.min(longest_drain),
            },
            max_drain_timeout: longest_drain,
        },
        dead_letter_topic: dead_letter_topic(open.retry.as_ref(), &kind)?,
        retries: (open.retry.as_ref())
            .map_or(Ok(Retries::default()), |policy| retries(policy, &kind))?,
        require_topics: open.require_topics,
        reports_readiness: open.report_readiness,
        isolation: match open.read_uncommitted {
            true => Isolation::ReadUncommitted,
            false => Isolation::ReadCommitted,
        },
        client_id: open.client_id.clone(),
        instance_id: instance_id(open)
            .map(|id| check_instance_id("open.group.instance_id", id))
            .transpose()?,
        source,
        kind,
    };
    let is_generated = |topic: &TopicName| reserved_topic::group_of(topic).is_some();
    let fault = "that topic belongs to a group, and no other use of it is allowed";
    let dead_letter_topic = (spec.dead_letter_topic.as_ref())
        .filter(|topic| !(is_queue && spec.is_reserved_for_group(topic)));
    ensure(
        !dead_letter_topic.is_some_and(is_generated),
        DEAD_LETTER_TOPIC,
        fault,
    )?;
    let retry_topic =
        (spec.retries.topic.as_ref()).filter(|topic| !spec.is_reserved_for_group(topic));
    ensure(!retry_topic.is_some_and(is_generated), RETRY_TOPIC, fault)?;
    spec.check_source(&spec.source, [DEAD_LETTER_TOPIC, RETRY_TOPIC])?;
    Ok(spec)
}

fn drain_timeout(given: prost_types::Duration, longest: Duration) -> Result<Duration, Problem> {
    let field = "open.drain_timeout";
    let timeout = fields::duration(field, given)?;
    let fault = format_args!(
        "{timeout:?} is above the limit of {longest:?}, which the server's --max-drain-timeout sets"
    );
    ensure(timeout <= longest, field, fault).map(|()| timeout)
}

pub fn takeover(open: &v1::Open, spec: &Spec) -> Result<Option<Box<Takeover>>, Problem> {
    let Some(sent) = &open.takeover else {
        return Ok(None);
    };
    let field = "open.takeover";
    fields::at_most(
        "open.takeover.held_ids",
        sent.held_ids.len(),
        limits::WINDOW_RECORDS,
    )?;
    let answers = (&sent.acked_ids[..], &sent.held_ids[..]);
    let fault =
        "its receipts are not those of one session, whole and in order, or its ids were never sent";
    let mut takeover = Takeover::read(&sent.receipts, answers, &spec.delivery)
        .ok_or_else(|| Problem::invalid(field, fault))?;
    if let Some((id, _)) = &takeover.member {
        check_instance_id(field, id)?;
    }
    let field = "open.takeover.partitions";
    fields::list(field, &sent.partitions, limits::OFFSETS)?;
    let claimed =
        (sent.partitions.iter()).map(|it| fields::partition(field, &it.topic, it.partition));
    takeover.claimed = claimed.collect::<Result<_, _>>()?;
    Ok(Some(takeover.into()))
}

fn instance_id(open: &v1::Open) -> Option<&str> {
    match &open.membership {
        Some(Membership::Group(group)) if !group.instance_id.is_empty() => Some(&group.instance_id),
        _ => None,
    }
}

/// Kafka's own clients hold it to the rules for a topic's name.
fn check_instance_id(field: &str, id: &str) -> Result<String, Problem> {
    let fault = "an instance id has up to 249 letters, digits, dots, underscores and hyphens";
    ensure(topic_name(field, id).is_ok(), field, fault).map(|()| id.to_owned())
}

/// Every field is named here, so that a new one does not compile until it has been placed.
fn check_options(open: &v1::Open, kind: &SessionKind) -> Result<(), Problem> {
    let v1::Open {
        partitions,
        missing_offset,
        start_offsets,
        window,
        retry,
        order,
        one_per_key,
        stop_at_end,
        filter,
        replace_filter,
        end,
        last,
        transactional,
        peek_group,
        takeover,
        confirm_rebalances,
        // Every kind of session allows these.
        topics: _,
        membership: _,
        start: _,
        ack_mode: _,
        read_uncommitted: _,
        text: _,
        packed: _,
        client_id: _,
        start_paused: _,
        limit: _,
        drain_timeout: _,
        require_topics: _,
        decode: _,
        report_readiness: _,
        report_positions: _,
    } = open;
    let has_retry_topic = retry
        .as_ref()
        .is_some_and(|retry| !retry.retry_topic.is_empty());
    use SessionOption::*;
    let options = [
        (Partitions, !partitions.is_empty()),
        (MissingOffset, *missing_offset != 0),
        (StartOffsets, !start_offsets.is_empty()),
        (RetryTopic, has_retry_topic),
        (Order, *order > v1::Order::None.into()),
        (OnePerKey, *one_per_key),
        (StopAtEnd, *stop_at_end),
        (Filter, filter.is_some()),
        (ReplaceFilter, *replace_filter),
        (End, end.is_some()),
        (Last, *last > 0),
        (Transactional, *transactional),
        (PeekGroup, !peek_group.is_empty()),
        (Takeover, takeover.is_some()),
        (ConfirmRebalances, *confirm_rebalances),
        (InstanceId, instance_id(open).is_some()),
        (MaxAhead, window.is_some_and(|window| window.max_ahead > 0)),
        (AutoWindow, window.is_some_and(|window| window.auto)),
    ];
    let mut set = options.into_iter().filter(|(_, is_set)| *is_set);
    set.try_for_each(|(option, _)| kind.check("open.", option))
}

fn order(open: &v1::Open) -> Result<Order, Problem> {
    let order = match fields::enumeration("open.order", open.order)? {
        v1::Order::Unspecified if open.one_per_key => Order::Key,
        v1::Order::Unspecified | v1::Order::None => Order::None,
        v1::Order::Key => Order::Key,
        v1::Order::Partition => Order::Partition,
    };
    let fault = "it means ORDER_KEY, and is refused with another `order`";
    ensure(
        !open.one_per_key || order == Order::Key,
        "open.one_per_key",
        fault,
    )?;
    let has_retry_topic = (open.retry.as_ref()).is_some_and(|retry| !retry.retry_topic.is_empty());
    let fault = "a retry may go to a member that does not own its record's partition, so it is \
                 refused with `retry.retry_topic`";
    ensure(
        !(has_retry_topic && open.confirm_rebalances),
        "open.confirm_rebalances",
        fault,
    )?;
    let fault =
        "later records would pass one that waits there, so it is refused with ORDER_PARTITION";
    ensure(
        order != Order::Partition || !has_retry_topic,
        RETRY_TOPIC,
        fault,
    )?;
    Ok(order)
}

fn durable_group_id(field: &str, id: &str) -> Result<(), Problem> {
    fields::session_group_id(field, id, limits::ID_BYTES)?;
    ensure(!id.trim().is_empty(), field, "required")?;
    let fault = format!("the ending `{}` is kept for broadcasts", broadcast::SUFFIX);
    ensure(!id.ends_with(broadcast::SUFFIX), field, fault)
}

fn end(end: &v1::End) -> Result<End, Problem> {
    match (end.position, &end.offsets[..]) {
        (Some(position), []) => fields::position("open.end.position", position).map(End::At),
        (None, [_, ..]) => fields::offsets("open.end.offsets", &end.offsets).map(End::Offsets),
        _ => Err(Problem::invalid(
            "open.end",
            "set exactly one of `position` and `offsets`",
        )),
    }
}

fn retries(policy: &v1::RetryPolicy, kind: &SessionKind) -> Result<Retries, Problem> {
    let field = "open.retry.backoff";
    fields::at_most(field, policy.backoff.len(), limits::BACKOFF_STEPS)?;
    let longest = if kind.is_queue() {
        limits::QUEUE_DELAY
    } else {
        limits::NACK_DELAY
    };
    let step = |&step| duration_up_to(field, step, longest);
    let schedule = RetrySchedule(policy.backoff.iter().map(step).collect::<Result<_, _>>()?);
    let name = Some(&policy.retry_topic).filter(|name| !name.is_empty());
    let topic = name.map(|name| topic_name(RETRY_TOPIC, name)).transpose()?;
    let is_apart = topic.is_none() || policy.retry_topic != policy.dead_letter_topic;
    ensure(
        is_apart,
        RETRY_TOPIC,
        "it cannot also be the dead-letter topic",
    )?;
    Ok(Retries { schedule, topic })
}

fn dead_letter_topic(
    policy: Option<&v1::RetryPolicy>,
    kind: &SessionKind,
) -> Result<Option<TopicName>, Problem> {
    let field = DEAD_LETTER_TOPIC;
    let unset = v1::RetryPolicy::default();
    let policy = policy.unwrap_or(&unset);
    if policy.dead_letter_topic.is_empty() {
        if let SessionKind::Queue(id) = kind {
            return Ok(Some(reserved_topic::dead_letter_topic(id)));
        }
        let fault = "required with `max_attempts`, since no record is dropped";
        return ensure(policy.max_attempts == 0, field, fault).map(|()| None);
    }
    let fault = "required with `dead_letter_topic`";
    ensure(policy.max_attempts > 0, "open.retry.max_attempts", fault)?;
    topic_name(field, &policy.dead_letter_topic).map(Some)
}

pub fn source(
    field: &str,
    topics: Option<&v1::TopicFilter>,
    partitions: &[v1::TopicPartition],
) -> Result<Source, Problem> {
    let topics_field = format!("{field}.topics");
    let field = format!("{field}.partitions");
    let Some(filter) = topics else {
        let fault = "set `topics` or `partitions`";
        ensure(!partitions.is_empty(), &topics_field, fault)?;
        return fields::partitions(&field, partitions).map(Source::Partitions);
    };
    let fault = "set `topics` or `partitions`, not both";
    ensure(partitions.is_empty(), &field, fault)?;
    fields::topic_filter(&topics_field, filter).map(Source::Topics)
}

fn group(membership: &v1::GroupMembership, source: &Source) -> Result<SessionKind, Problem> {
    let id = &membership.id;
    durable_group_id("open.group.id", id)?;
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

/// A commit's progress map has room for the acks of this many records of a partition, in any order.
const AUTO_WINDOW_RECORDS: usize = 8192;

fn window(window: v1::Window, is_queue: bool, auto_ack: bool) -> Result<Window, Problem> {
    let sized = |name: &str, given: u64, default: usize, most: usize| match given {
        0 => Ok(default),
        _ => fields::at_most(&format!("open.window.{name}"), given as usize, most),
    };
    let records =
        |name, given: u32, default| sized(name, given.into(), default, limits::WINDOW_RECORDS);
    let field = "open.window.min_records";
    ensure(
        window.auto || window.min_records == 0,
        field,
        "it needs `auto`",
    )?;
    let concurrency = window.concurrency.max(1) as usize;
    let for_handlers = (2 * concurrency).min(limits::WINDOW_RECORDS);
    let min_records = records("min_records", window.min_records, for_handlers)?;
    let usual = match (is_queue, window.auto) {
        // What one worker of a queue holds, the others cannot take.
        (true, _) => 1,
        (false, true) => AUTO_WINDOW_RECORDS.max(min_records),
        (false, false) => 500,
    };
    let max_records = records("max_records", window.max_records, usual)?;
    let max_message_bytes = match window.max_message_bytes as usize {
        0 => 4 * MIB,
        bytes @ limits::SMALLEST_MESSAGE_BYTES.. => bytes,
        _ => {
            let fault = format!("the least is {}", limits::SMALLEST_MESSAGE_BYTES);
            return Err(Problem::invalid("open.window.max_message_bytes", fault));
        }
    };
    let field = "open.window.ack_timeout";
    let ack_timeout = match window.ack_timeout {
        Some(timeout) => duration_up_to(field, timeout, limits::ACK_TIMEOUT)?,
        None => Duration::from_secs(300),
    };
    ensure(!ack_timeout.is_zero(), field, "must be above zero")?;
    Ok(Window {
        max_records,
        min_records: (window.auto && !auto_ack).then_some(min_records.min(max_records)),
        max_bytes: sized(
            "max_bytes",
            window.max_bytes,
            16 * MIB,
            limits::WINDOW_BYTES,
        )?,
        max_message_bytes,
        ack_timeout,
        has_own_ack_timeout: window.ack_timeout.is_some(),
        concurrency,
        max_ahead: match window.max_ahead {
            0 => max_records.max(100_000) as u64,
            given => given.into(),
        },
    })
}
