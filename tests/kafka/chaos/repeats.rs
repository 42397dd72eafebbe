//! Finds the records that were delivered again without need, and ties each to its own cause.

use std::collections::HashMap;

use super::{
    causes::{Interruption, held_up_since, interruption, least_commit, server_faults},
    journal::{Assignment, Delivery, Journal, Log, Role, name},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Cause {
    #[strum(to_string = "not answered before the end")]
    Unanswered,
    /// Acked, and yet not committed. Never below [`least_commit`].
    #[strum(to_string = "{0}")]
    Uncommitted(Interruption),
    #[strum(to_string = "a Seek went back")]
    Seek,
    #[strum(to_string = "a former owner had yet to learn of its loss")]
    FormerOwner,
    #[strum(to_string = "unexplained")]
    Unexplained,
}

type Delivered<'a> = (&'a Assignment, &'a Delivery);

/// How far an assignment's commit got.
struct Bounds {
    interruption: Option<Interruption>,
    /// At the least.
    least: i64,
}

pub fn repeats(journal: &Journal) -> Vec<(Log, i64, Cause)> {
    let mut found = Vec::new();
    let mut bounds = HashMap::new();
    let forwarded = journal.forwarding_times();
    for ((log, offset), deliveries) in journal.deliveries() {
        for pair in deliveries.windows(2) {
            let first = pair[0];
            let again = pair[1];
            let bounds = bounds
                .entry(std::ptr::from_ref(first.0))
                .or_insert_with(|| {
                    // An end that nothing explains excuses nothing.
                    let interruption = interruption(journal, first.0).ok().flatten();
                    Bounds {
                        interruption,
                        least: least_commit(journal, first.0, interruption),
                    }
                });
            // A circuit may close before it is announced, so only the count shows an excused nack.
            let is_excused = journal.has_breaker
                && again.1.attempt.retries == first.1.attempt.retries
                && (forwarded.get(&(log, offset)))
                    .is_none_or(|at| !(first.1.at..=again.1.at).contains(at));
            let waits_in_place = || is_excused || !is_forwarded(journal, bounds, first);
            if first.1.is_dropped || first.1.is_nacked && waits_in_place() {
                continue;
            }
            found.push((log.clone(), offset, cause(journal, bounds, first, again)));
        }
    }
    found
}

fn cause(journal: &Journal, bounds: &Bounds, first: Delivered, again: Delivered) -> Cause {
    let offset = first.1.offset;
    let is_sought = journal.seeks.iter().any(|seek| {
        let is_between = first.1.at <= seek.ended && seek.sent <= again.1.at;
        seek.log == first.0.log && seek.offset <= offset && is_between
    });
    if std::ptr::eq(first.0, again.0) {
        Cause::Unexplained
    } else if is_former_owner(journal, first, again) {
        Cause::FormerOwner
    } else if is_sought {
        Cause::Seek
    } else if offset < bounds.least || first.1.is_nacked {
        Cause::Unexplained
    } else if let Some(acked) = first.1.acked {
        // The progress map keeps an ack whatever becomes of the records before it.
        let is_committed = (first.0.commit_commands.iter()).any(|&(sent, _)| acked < sent);
        match bounds.interruption.filter(|_| !is_committed) {
            Some(cause @ (Interruption::NoCommit | Interruption::TopicDeleted)) => {
                Cause::Uncommitted(cause)
            }
            Some(cause) if !first.1.is_ack_confirmed => Cause::Uncommitted(cause),
            _ => Cause::Unexplained,
        }
    } else {
        Cause::Unanswered
    }
}

/// Whether nothing can have kept a nacked record from the retry topic.
fn is_forwarded(journal: &Journal, bounds: &Bounds, (assignment, nacked): Delivered) -> bool {
    journal.retry_topic.is_some()
        && assignment.role == Role::Worker
        && bounds.interruption.is_none()
        && server_faults(journal, assignment, (nacked.at, assignment.end.1)).count() == 0
}

/// Whether the second delivery went to an earlier owner, which a fault had kept in the dark since
/// before the partition moved.
fn is_former_owner(journal: &Journal, (heir, _): Delivered, (former, late): Delivered) -> bool {
    let since_move = (heir.began, heir.began);
    let at_delivery = (late.at, late.at);
    let is_held_up = held_up_since(journal, former, late.at).is_some_and(|from| from <= heir.began);
    let is_cut_off = former.began < heir.began
        && server_faults(journal, former, since_move).count() > 0
        && server_faults(journal, former, at_delivery).count() > 0;
    (is_held_up || is_cut_off)
        && interruption(journal, former).is_ok_and(|interruption| interruption.is_some())
}

pub fn needless_repeats(journal: &Journal) -> Vec<String> {
    let unexplained = repeats(journal)
        .into_iter()
        .filter(|repeat| repeat.2 == Cause::Unexplained);
    unexplained
        .map(|(log, offset, _)| format!("{} came again", name(&log, offset)))
        .collect()
}
