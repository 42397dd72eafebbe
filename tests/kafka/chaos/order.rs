//! Checks of the order of deliveries. Each returns its breaches.

use std::collections::{HashMap, HashSet, VecDeque};

use super::journal::{Assignment, Delivery, Journal, Millis, Role, name};

/// Without `one_per_key`, first deliveries ascend and leave no record out.
pub fn out_of_order(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for assignment in journal
        .assignments
        .iter()
        .filter(|assignment| assignment.role != Role::KeyedWorker)
    {
        let mut next = assignment.start;
        let mut nacked = HashSet::new();
        for delivery in &assignment.deliveries {
            let offset = delivery.offset;
            if offset >= next {
                let skipped = due_between(journal, assignment, next, offset).next();
                breaches.extend(
                    skipped.map(|offset| format!("{} was skipped", name(&assignment.log, offset))),
                );
                next = offset + 1;
            } else if !nacked.remove(&offset) {
                breaches.push(format!(
                    "client {} went back to {}",
                    assignment.client,
                    name(&assignment.log, offset)
                ));
            }
            nacked.extend(delivery.is_nacked.then_some(offset));
        }
    }
    breaches
}

/// With `one_per_key`, a record comes only when every earlier one of its key is settled.
pub fn keys_out_of_order(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for assignment in journal
        .assignments
        .iter()
        .filter(|assignment| assignment.role == Role::KeyedWorker)
    {
        let key_of = |offset| journal.record(&assignment.log, offset)?.key.as_deref();
        let end = assignment
            .deliveries
            .iter()
            .map(|delivery| delivery.offset)
            .max()
            .unwrap_or(assignment.start);
        let mut unsent = HashMap::<_, VecDeque<_>>::new();
        for offset in due_between(journal, assignment, assignment.start, end) {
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
