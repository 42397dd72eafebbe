//! Checks of the order of deliveries. Each returns its breaches.

use std::collections::{HashMap, HashSet, VecDeque};

use super::journal::{Assignment, Deliveries, Delivery, Journal, Millis, Role, name};

/// Without `one_per_key`, first deliveries ascend and leave out only what an earlier owner answered.
pub fn out_of_order(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    let all = journal.deliveries();
    for assignment in ordered(journal).filter(|assignment| assignment.role != Role::KeyedWorker) {
        let inherited = |offset, is_it| is_inherited(&all, assignment, offset, is_it);
        let mut next = assignment.start;
        let mut nacked = HashSet::new();
        let mut sent = HashSet::new();
        for delivery in &assignment.deliveries {
            let offset = delivery.offset;
            if offset >= next {
                let mut skipped = due_between(journal, assignment, next, offset);
                let skipped = skipped
                    .find(|&offset| !inherited(offset, is_acked) && !inherited(offset, is_nacked));
                breaches.extend(
                    skipped.map(|offset| format!("{} was skipped", name(&assignment.log, offset))),
                );
                next = offset + 1;
            } else if !nacked.remove(&offset)
                && (sent.contains(&offset) || !inherited(offset, is_nacked))
            {
                breaches.push(format!(
                    "client {} went back to {}",
                    assignment.client,
                    name(&assignment.log, offset)
                ));
            }
            sent.insert(offset);
            nacked.extend(delivery.is_nacked.then_some(offset));
        }
    }
    breaches
}

/// With `one_per_key`, a record comes only when every earlier one of its key is settled.
pub fn keys_out_of_order(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    let all = journal.deliveries();
    for assignment in ordered(journal).filter(|assignment| assignment.role == Role::KeyedWorker) {
        let inherited = |offset, is_it| is_inherited(&all, assignment, offset, is_it);
        let is_settled = |&offset: &i64| {
            inherited(offset, is_acked)
                || inherited(offset, is_nacked)
                    && journal.was_sent_to_retry_topic(&assignment.log, offset)
        };
        let key_of = |offset| journal.record(&assignment.log, offset)?.key.as_deref();
        let end = assignment
            .deliveries
            .iter()
            .map(|delivery| delivery.offset)
            .max()
            .unwrap_or(assignment.start);
        let mut unsent = HashMap::<_, VecDeque<_>>::new();
        for offset in due_between(journal, assignment, assignment.start, end)
            .filter(|offset| !is_settled(offset))
        {
            unsent.entry(key_of(offset)).or_default().push_back(offset);
        }
        let mut last = HashMap::<_, &Delivery>::new();
        for delivery in &assignment.deliveries {
            let Some(key) = key_of(delivery.offset) else {
                continue;
            };
            let queue = unsent.entry(Some(key)).or_default();
            let has_passed = queue.front().is_some_and(|&next| next < delivery.offset);
            queue.retain(|&offset| offset > delivery.offset);
            let is_too_soon = last.insert(key, delivery).is_some_and(|before| {
                let is_settled = before.acked.is_some_and(|at| at <= delivery.at)
                    || before.is_nacked
                        && is_dead_letter(journal, assignment, before.offset, delivery.at);
                let is_retry = before.is_nacked && before.offset == delivery.offset;
                !(is_retry || is_settled && before.offset < delivery.offset)
            });
            if has_passed || is_too_soon {
                breaches.push(format!(
                    "{} passed another of {key}",
                    name(&assignment.log, delivery.offset)
                ));
            }
        }
    }
    breaches
}

/// A retry topic's records come by their due times.
fn ordered(journal: &Journal) -> impl Iterator<Item = &Assignment> {
    (journal.assignments.iter()).filter(|assignment| !journal.is_retry_topic(&assignment.log))
}

fn is_acked(delivery: &Delivery) -> bool {
    delivery.acked.is_some()
}

fn is_nacked(delivery: &Delivery) -> bool {
    delivery.is_nacked
}

/// Whether the assignment's progress map can have had this answer to the record.
fn is_inherited(
    all: &Deliveries,
    assignment: &Assignment,
    offset: i64,
    is_it: fn(&Delivery) -> bool,
) -> bool {
    let deliveries = all.get(&(&assignment.log, offset)).into_iter().flatten();
    let mut earlier = deliveries.filter(|(_, delivery)| delivery.at < assignment.began);
    assignment.role.is_worker()
        && !assignment.began_with_seek
        && earlier.any(|(_, delivery)| is_it(delivery))
}

/// The records in this range that the assignment had to deliver before any later one.
fn due_between<'a>(
    journal: &'a Journal,
    assignment: &'a Assignment,
    from: i64,
    to: i64,
) -> impl Iterator<Item = i64> {
    let records = journal.written.get(&assignment.log).into_iter();
    let readable = records
        .flat_map(move |all| all.range(from..to.max(from)))
        .filter(|(_, record)| record.kind.stays_readable());
    // A worker is skipped a record that is too large, or whose attempts earlier owners used up.
    let is_spared = move |&offset: &i64| {
        assignment.role.is_worker() && is_dead_letter(journal, assignment, offset, Millis::MAX)
    };
    readable
        .map(|(&offset, _)| offset)
        .filter(move |offset| !is_spared(offset))
}

fn is_dead_letter(journal: &Journal, assignment: &Assignment, offset: i64, by: Millis) -> bool {
    (journal.dead_letter(&assignment.log, offset))
        .is_some_and(|dead_letter| dead_letter.times[0] <= by)
}
