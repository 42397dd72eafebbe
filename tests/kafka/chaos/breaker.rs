//! An outage of the workers' handlers, and the checks that their circuit breakers kept their rules.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;
use tokio::time::sleep;

use super::{
    client::{Behavior, Client, Exit},
    journal::{Assignment, Deliveries, Delivery, Journal, Log, Millis, Role, name},
    run::{MAX_ATTEMPTS, Run},
};
use crate::support::comes_true;

/// Without a breaker, a record would use up its attempts in half of this time.
const OUTAGE_WHILE_OPEN: Duration = Duration::from_secs(3);
/// The fifth record that fails opens the circuit. In partition order, it may come only when the
/// others are dead letters.
const LOSSES_BEFORE_OPENING: usize = 4;
/// An open circuit allows one dead letter a minute. A client hears of the opening a little late.
const DEAD_LETTER_INTERVAL_MS: Millis = 59_000;

/// What a delivery shows of the breaker. An opening is a place in [`Journal::openings`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempt {
    pub retries: u32,
    /// It was the only record of an isolated batch.
    pub is_alone: bool,
    /// It came between this CIRCUIT_OPENED and the next CIRCUIT_CLOSED.
    pub probe_of: Option<usize>,
    /// So did the Reply to its nack, and so the server is sure to have had its circuit open then.
    pub excused_in: Option<usize>,
    /// It was nacked because of a staged outage.
    pub met_outage: bool,
}

impl Run<'_> {
    /// One worker leaves and comes back meanwhile, so that partitions move with their circuits open.
    /// Returns whether the circuits opened and then closed.
    pub async fn fail_handlers(&self, victim: &Client) -> bool {
        let set = |behavior| {
            for worker in &self.workers {
                worker.state().behavior = behavior;
            }
        };
        let misdeeds = Vec::from_iter(self.workers.iter().map(|it| it.state().misdeeds));
        set(Behavior::Failing);
        // A worker may have only partitions that are quiet.
        let have_opened = comes_true(async || {
            let failing = self.workers.iter().zip(&misdeeds);
            let mut failing = failing
                .filter(|&(worker, &before)| worker.state().misdeeds > before)
                .peekable();
            failing.peek().is_some() && failing.all(|(worker, _)| worker.state().is_circuit_open)
        });
        let have_opened = have_opened.await;
        tokio::join!(self.leave(victim, Exit::Close), sleep(OUTAGE_WHILE_OPEN));
        set(Behavior::Willing);
        let have_closed =
            comes_true(async || self.workers.iter().all(|it| !it.state().is_circuit_open));
        have_closed.await && have_opened
    }
}

pub fn broken_breaker_rules(journal: &Journal) -> Vec<String> {
    let deliveries = journal.deliveries();
    let mut breaches = crowded_probes(journal);
    breaches.extend(counted_failures(&deliveries));
    breaches.extend(forwarded_failures(journal, &deliveries));
    breaches.extend(excess_losses(journal, &deliveries));
    breaches
}

fn crowded_probes(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for assignment in journal.group_assignments() {
        let crowded = (assignment.deliveries.iter())
            .filter(|it| it.attempt.probe_of.is_some() && !it.attempt.is_alone);
        breaches.extend(crowded.map(|delivery| {
            let name = name(&assignment.log, delivery.offset);
            format!("{name} was not sent alone while the circuit was open")
        }));
    }
    breaches
}

/// Another owner may add an attempt for a reason of its own, so only one assignment is compared.
fn counted_failures(deliveries: &Deliveries) -> Vec<String> {
    let mut breaches = Vec::new();
    for (&(log, offset), all) in deliveries {
        for ((owner, failed), (next_owner, next)) in all.iter().tuple_windows() {
            if failed.attempt.excused_in.is_some()
                && std::ptr::eq(*owner, *next_owner)
                && next.attempt.retries > failed.attempt.retries
            {
                let name = name(log, offset);
                breaches.push(format!("{name} lost an attempt while the circuit was open"));
            }
        }
    }
    breaches
}

/// A failure under an open circuit sends nothing to the retry topic, and one record a minute at
/// most to the dead-letter topic.
fn forwarded_failures(journal: &Journal, deliveries: &Deliveries) -> Vec<String> {
    let forwarded = journal.forwarding_times();
    let mut by_opening = BTreeMap::<_, Vec<_>>::new();
    for (&(log, offset), all) in deliveries {
        let is_skipped = (journal.skips.iter()).any(|skip| (&skip.0, skip.1) == (log, offset));
        // The times of a retry's copies cannot be told from those of a repeat's.
        let at = forwarded.get(&(log, offset));
        let Some(&at) = at.filter(|_| !is_skipped && !journal.is_retry_topic(log)) else {
            continue;
        };
        let last = all.iter().rfind(|(_, delivery)| delivery.at <= at);
        if let Some(opening) = last.and_then(|(_, delivery)| delivery.attempt.excused_in) {
            let writes = by_opening.entry(opening).or_default();
            writes.push((at, log, offset));
        }
    }
    let mut breaches = Vec::new();
    for (opening, writes) in by_opening {
        let mut last = journal.openings[opening];
        for (at, log, offset) in writes.into_iter().sorted() {
            let is_dead_letter =
                (journal.dead_letter(log, offset)).is_some_and(|letter| letter.times[0] == at);
            if !is_dead_letter || at - last < DEAD_LETTER_INTERVAL_MS {
                let name = name(log, offset);
                breaches.push(format!("{name} was given up while the circuit was open"));
            }
            last = at;
        }
    }
    breaches
}

/// The dead letters of records that are not bad, and whose last attempt met a staged outage.
pub fn outage_losses<'a>(journal: &'a Journal, deliveries: &Deliveries) -> Vec<(&'a Log, i64)> {
    let is_lost = |&(log, offset): &(&Log, i64)| {
        let is_last = |attempt: Attempt| attempt.met_outage && attempt.retries + 1 >= MAX_ATTEMPTS;
        let mut all = deliveries.get(&(log, offset)).into_iter().flatten();
        (journal.record(log, offset)).is_some_and(|record| !record.kind.is_bad())
            && all.any(|(_, delivery)| is_last(delivery.attempt))
    };
    let places = journal.dead_letters.keys();
    (places.map(|(log, offset)| (log, *offset)).filter(is_lost)).collect()
}

/// Without partition order, other records fail long before one runs out of attempts, so none is lost.
fn excess_losses(journal: &Journal, deliveries: &Deliveries) -> Vec<String> {
    let mut breaches = Vec::new();
    let mut by_session = BTreeMap::<_, usize>::new();
    for (log, offset) in outage_losses(journal, deliveries) {
        let is_failure = |(_, delivery): &&(&Assignment, &Delivery)| delivery.is_nacked;
        let (owner, first) = deliveries[&(log, offset)].iter().find(is_failure).unwrap();
        if owner.role != Role::OrderedWorker {
            breaches.push(format!("an outage cost {}", name(log, offset)));
        }
        // A record that had failed before the outage is no evidence of it.
        *by_session.entry(&owner.session).or_default() += usize::from(first.attempt.met_outage);
    }
    let excess = (by_session.into_iter()).filter(|&(_, count)| count > LOSSES_BEFORE_OPENING);
    breaches.extend(
        excess.map(|(session, count)| format!("an outage cost session {session} {count} records")),
    );
    breaches
}
