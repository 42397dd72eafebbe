//! Checks of the order of deliveries. Each returns its breaches.

use std::collections::{HashMap, HashSet, VecDeque};

use itertools::Itertools;

use super::journal::{Assignment, Deliveries, Delivery, Journal, Millis, Role, name};

/// Without an order, first deliveries ascend, except for probes. They leave out only what was a
/// probe, or what an earlier owner answered.
pub fn out_of_order(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    let all = journal.deliveries();
    let has_order = |role| matches!(role, Role::KeyedWorker | Role::OrderedWorker);
    for assignment in ordered(journal).filter(|assignment| !has_order(assignment.role)) {
        let inherited = |offset, is_it| is_inherited(&all, assignment, offset, is_it);
        let mut next = assignment.start;
        let mut nacked = HashSet::new();
        let mut sent = HashSet::new();
        for delivery in &assignment.deliveries {
            let offset = delivery.offset;
            if offset >= next && !sent.contains(&offset) {
                if delivery.attempt.probe_of.is_none() {
                    let skipped = due_between(journal, assignment, next, offset)
                        .filter(|offset| !sent.contains(offset))
                        .find(|&offset| {
                            !inherited(offset, is_acked) && !inherited(offset, is_nacked)
                        });
                    breaches
                        .extend(skipped.map(|offset| {
                            format!("{} was skipped", name(&assignment.log, offset))
                        }));
                    next = offset + 1;
                }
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

/// Under partition order, an owner begins a record only when it has acked every earlier one from its
/// start, or that one is a dead letter, and it never goes back. Across all owners, no record first
/// takes effect before an earlier one is settled.
pub fn partitions_out_of_order(journal: &Journal) -> Vec<String> {
    let is_ordered = |assignment: &&Assignment| assignment.role == Role::OrderedWorker;
    let assignments = journal.assignments.iter().filter(is_ordered);
    let mut breaches = Vec::from_iter(
        assignments
            .clone()
            .flat_map(|it| begun_out_of_turn(journal, it)),
    );
    let all = journal.deliveries();
    for log in assignments.map(|assignment| &assignment.log).unique() {
        let records = journal.written.get(log).into_iter().flatten();
        let mut slowest = (Millis::MIN, 0);
        for (&offset, _) in records.filter(|(_, record)| record.kind.is_owed_to_the_group()) {
            let deliveries = all.get(&(log, offset)).into_iter().flatten();
            let effect = deliveries.filter_map(|(_, delivery)| delivery.acked).min();
            if effect.is_some_and(|at| at < slowest.0) {
                let name = name(log, offset);
                breaches.push(format!("{name} took effect before offset {}", slowest.1));
            }
            let dead_letter = journal.dead_letter(log, offset).map(|it| it.times[0]);
            let settled = effect.into_iter().chain(dead_letter).min();
            slowest = slowest.max((settled.unwrap_or(Millis::MAX), offset));
        }
    }
    breaches
}

/// The client handles an assignment's records in the order of their arrival.
fn begun_out_of_turn(journal: &Journal, assignment: &Assignment) -> Vec<String> {
    let mut breaches = Vec::new();
    let mut next = assignment.start;
    let begun = assignment.deliveries.iter();
    for delivery in begun.filter(|delivery| is_acked(delivery) || is_nacked(delivery)) {
        let offset = delivery.offset;
        let mut earlier = due_between(journal, assignment, next, offset);
        if offset < next || earlier.next().is_some() {
            let (client, name) = (assignment.client, name(&assignment.log, offset));
            breaches.push(format!("client {client} began {name} when {next} was next"));
        }
        next = offset + i64::from(is_acked(delivery));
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
