//! Which faults could reach an assignment, and how far its commit must have got despite them.
//!
//! Only a fault of an assignment's own client, of its own instance, or of the brokers counts for
//! it.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    faults::{Fault, InstanceFault},
    journal::{Assignment, Delivery, Ending, Fired, Journal, Millis, Target},
};

/// A member learns within the group's session timeout that a fault has cost it its partitions.
const SERVER_RECOVERY_MS: Millis = 10_000;
/// For a client to read what was held up.
const CLIENT_RECOVERY_MS: Millis = 2000;

/// The faults that could delay or cut the assignment's stream between these times.
pub fn stream_faults<'a>(
    journal: &'a Journal,
    assignment: &'a Assignment,
    (from, to): (Millis, Millis),
) -> impl Iterator<Item = &'a Fired> {
    let is_stopped = Fault::Instance(InstanceFault::StoppedPastTimeout);
    journal.fired.iter().filter(move |fired| {
        let is_its = fired.target == Target::Client(assignment.client)
            || fired.target == Target::Instance(assignment.instance) && fired.fault == is_stopped;
        is_its && fired.from <= to && from <= fired.to + CLIENT_RECOVERY_MS
    })
}

/// Since when the assignment's stream has been held up at `at`, by one fault or by several in a row.
pub fn held_up_since(journal: &Journal, assignment: &Assignment, at: Millis) -> Option<Millis> {
    let faults = stream_faults(journal, assignment, (at, at));
    let from = faults.map(|fault| fault.from).min()?;
    match from < at {
        true => held_up_since(journal, assignment, from),
        false => Some(from),
    }
}

/// The faults that could keep the assignment's instance from Kafka between these times.
pub fn server_faults<'a>(
    journal: &'a Journal,
    assignment: &'a Assignment,
    (from, to): (Millis, Millis),
) -> impl Iterator<Item = &'a Fired> {
    journal.fired.iter().filter(move |fired| {
        [Target::Brokers, Target::Instance(assignment.instance)].contains(&fired.target)
            && fired.from <= to
            && from <= fired.to + SERVER_RECOVERY_MS
    })
}

/// Why acks of an assignment may be missing from its last commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Interruption {
    #[strum(to_string = "the client's acks were late")]
    LateAcks,
    #[strum(to_string = "the client cancelled or half-closed")]
    Abandoned,
    #[strum(to_string = "a record killed the worker")]
    Killed,
    #[strum(to_string = "the client's connection broke")]
    Disconnected,
    #[strum(to_string = "the instance died or could not commit")]
    NoCommit,
    #[strum(to_string = "the topic was deleted")]
    TopicDeleted,
}

/// `Ok(None)` is an end in good order, and an error is an end that nothing explains.
pub fn interruption(
    journal: &Journal,
    assignment: &Assignment,
) -> Result<Option<Interruption>, String> {
    let (ending, at) = assignment.end;
    let is_delayed =
        stream_faults(journal, assignment, (assignment.revoking.unwrap_or(at), at)).count() > 0;
    // After a cancel, the last commit comes when the client has stopped listening.
    let is_unheard = matches!(ending, Ending::Cancelled | Ending::Killed | Ending::Broken);
    let until = at + if is_unheard { CLIENT_RECOVERY_MS } else { 0 };
    // A client that is held up hears of its end late.
    let since = held_up_since(journal, assignment, at).unwrap_or(at);
    let is_cut_off = server_faults(journal, assignment, (since, until)).count() > 0;
    let is_deleted =
        (journal.deleted.get(&*assignment.log.topic_id)).is_some_and(|&when| when <= until);
    let is_unanswered = (assignment.deliveries.iter())
        .any(|delivery| delivery.acked.is_none() && !delivery.is_nacked && !delivery.is_dropped);
    Ok(Some(match ending {
        Ending::Sought => return Ok(None),
        Ending::Clean | Ending::HalfClosed if is_delayed => Interruption::LateAcks,
        Ending::HalfClosed => return Ok(None),
        Ending::Clean if !is_unanswered || !assignment.role.is_worker() => return Ok(None),
        // Kafka's refusal of a commit ends a session without waiting for acks.
        _ if is_cut_off => Interruption::NoCommit,
        _ if is_deleted => Interruption::TopicDeleted,
        Ending::Cancelled => Interruption::Abandoned,
        Ending::Killed => Interruption::Killed,
        Ending::Broken if is_delayed => Interruption::Disconnected,
        Ending::Clean | Ending::Broken | Ending::Lost => {
            let client = assignment.client;
            let log = &assignment.log;
            return Err(format!(
                "client {client} ended {log:?} as {ending:?} at {at}, with no fault"
            ));
        }
    }))
}

/// The least offset that the group can have once the assignment is over.
pub fn least_commit(
    journal: &Journal,
    assignment: &Assignment,
    interruption: Option<Interruption>,
) -> i64 {
    let heard = assignment.committed.iter().map(|&(offset, _)| offset).max();
    let settled = match interruption {
        Some(Interruption::NoCommit | Interruption::TopicDeleted) => assignment.start,
        Some(_) => settled_prefix(
            journal,
            assignment,
            |delivery| delivery.is_ack_confirmed,
            Millis::MIN,
        ),
        None => settled_prefix(
            journal,
            assignment,
            |delivery| delivery.acked.is_some(),
            assignment.end.1,
        ),
    };
    settled.max(heard.unwrap_or(settled))
}

/// The offset after the records that are settled without a gap from the assignment's start: by an
/// ack that `counts`, or by a dead letter from before `letters_until`.
pub fn settled_prefix(
    journal: &Journal,
    assignment: &Assignment,
    counts: impl Fn(&Delivery) -> bool,
    letters_until: Millis,
) -> i64 {
    let mut delivered = BTreeMap::<_, bool>::new();
    for delivery in &assignment.deliveries {
        *delivered.entry(delivery.offset).or_default() |= counts(delivery);
    }
    // An instance that is cut off from Kafka may not learn that its dead letter is stored.
    let is_letter_known = |&at: &Millis| {
        (assignment.began..=letters_until).contains(&at)
            && server_faults(journal, assignment, (at, letters_until)).count() == 0
    };
    let mut next = assignment.start;
    let records = journal.written.get(&assignment.log).into_iter();
    for (&offset, record) in records.flat_map(|all| all.range(assignment.start..)) {
        let is_dead_letter = || {
            let dead_letter = journal.dead_letter(&assignment.log, offset);
            // The owner of a retry partition may have written it.
            !journal.was_sent_to_retry_topic(&assignment.log, offset)
                && dead_letter
                    .is_some_and(|dead_letter| dead_letter.times.iter().any(is_letter_known))
        };
        match delivered.get(&offset) {
            None if !record.kind.stays_readable() => {}
            Some(true) => next = offset + 1,
            _ if is_dead_letter() => next = offset + 1,
            _ => break,
        }
    }
    next
}

pub fn unexplained_endings(journal: &Journal) -> Vec<String> {
    let breaches = journal
        .assignments
        .iter()
        .filter_map(|assignment| interruption(journal, assignment).err());
    BTreeSet::from_iter(breaches).into_iter().collect()
}
