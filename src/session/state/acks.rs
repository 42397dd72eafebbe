//! What becomes of records in flight: acks, timeouts and disconnects.
//!
//! Invariant: an answer for a delivery that is no longer in flight changes nothing.

use std::time::Instant;

use super::{
    deliveries::{IgnoredIds, find_or_ignore, next_among},
    failures::{Failures, ISOLATION_SPLIT},
    index::{RecordKey, SentRun},
    partitions::Partitions,
    record::Transition,
    run::Run,
};
use crate::{
    model::{Disconnects, Problem, Reason, limits},
    session::api::DeliveryConfig,
};

pub struct Acks {
    config: DeliveryConfig,
    /// The last delivery id that the client can have received.
    received_id: u64,
    /// No record in flight has a timer that started earlier. It saves sorting them by that.
    earliest_timer: Option<Instant>,
}

impl Acks {
    pub fn new(config: DeliveryConfig) -> Self {
        Self {
            config,
            received_id: 0,
            earliest_timer: None,
        }
    }

    pub fn on_written(&mut self, id: u64) {
        self.received_id = id;
    }

    /// Handles a client disconnect. Any record that the client had may be the cause, though most
    /// disconnects have another. So a record loses an attempt only if the client had it alone, and
    /// it timed out or was in flight at the disconnect before.
    pub fn cancel_all(&self, now: Instant, is_timeout: bool, partitions: &mut Partitions) {
        let was_received = |id| id <= self.received_id;
        let disconnects_of = |partitions: &Partitions, (epoch, offset): RecordKey| {
            partitions[epoch].pending[offset].retry.disconnects
        };
        partitions.end_old_runs(0);
        let received = partitions.index.in_flight().range(..=self.received_id);
        let received =
            Vec::from_iter(received.map(|(_, sent)| disconnects_of(partitions, sent.key)));
        let is_alone = received.len() == 1 && !partitions.has_abandoned_deliveries;
        let suspects = received
            .iter()
            .filter(|&&before| before != Disconnects::None);
        let batch_limit = suspects.count().div_ceil(ISOLATION_SPLIT) as u32;
        let has_policy = self.config.has_retry_policy;
        while let Some((&id, &in_flight)) = partitions.index.in_flight().first_key_value() {
            let before = disconnects_of(partitions, in_flight.key);
            let is_suspect = before != Disconnects::None;
            let transition = Transition::Disconnected {
                disconnects: match was_received(id) {
                    false => before,
                    true if is_suspect && has_policy => Disconnects::Several(batch_limit),
                    true => Disconnects::One,
                },
                counts_as_attempt: was_received(id)
                    && is_alone
                    && has_policy
                    && (is_suspect || is_timeout),
            };
            partitions.transition(now, in_flight.key, transition);
        }
    }

    /// No record in flight times out before this.
    pub fn deadline(&self, partitions: &Partitions) -> Option<Instant> {
        let (sent_at, _) = partitions.oldest_in_flight()?;
        let start = Some(sent_at).max(self.earliest_timer)?;
        (!self.config.auto_ack).then(|| start + self.config.window.ack_timeout)
    }

    pub fn timed_out(&mut self, now: Instant, partitions: &Partitions) -> Option<Problem> {
        let is_due = |acks: &Self| {
            acks.deadline(partitions)
                .filter(|&deadline| now >= deadline)
        };
        is_due(self)?;
        let own = partitions.index.in_flight().values();
        let in_run = partitions.oldest_in_run();
        let (start, (epoch, offset)) =
            (own.map(|sent| (sent.timer_start, sent.key)).chain(in_run)).min()?;
        self.earliest_timer = Some(start);
        is_due(self)?;
        let (partition, timeout) = (&partitions[epoch].id.name, self.config.window.ack_timeout);
        Some(Reason::AckTimeout.because(format!(
            "offset {offset} of {partition} was not acked in {timeout:?}"
        )))
    }
}

pub fn ack(
    now: Instant,
    (ids, through): (&[u64], u64),
    partitions: &mut Partitions,
    failures: &mut Failures,
) -> Result<IgnoredIds, Problem> {
    let named = ids.iter().copied().chain((through > 0).then_some(through));
    partitions.index.check_sent("Ack", named)?;
    let mut ignored = ack_ids(now, ids, partitions, failures);
    ack_through(now, through, partitions, failures);
    ignored.extend(partitions.abandoned_ids.extract_if(..=through, |_| true));
    ignored.truncate(limits::IGNORED_IDS);
    Ok(ignored)
}

fn ack_ids(
    now: Instant,
    mut rest: &[u64],
    partitions: &mut Partitions,
    failures: &mut Failures,
) -> IgnoredIds {
    let mut ignored = IgnoredIds::new();
    while let Some(&id) = rest.first() {
        if let Some(run) = partitions.run_of(id) {
            let count = rest.len();
            ack_in_run(now, run, &mut rest, partitions);
            failures.breaker.on_successes(count - rest.len());
        } else {
            if let Some(key) = find_or_ignore(id, partitions, &mut ignored) {
                failures.on_success((id, key), partitions);
                partitions.acknowledge(now, key);
            }
            rest = &rest[1..];
        }
    }
    ignored
}

/// Settles the run's records from the front of `ids`. If the first has to wait for earlier records,
/// it only gets a state of its own.
fn ack_in_run(now: Instant, sent: SentRun, ids: &mut &[u64], partitions: &mut Partitions) {
    let (pending, run) = (&partitions[sent.key.0].pending, partitions.run(sent));
    if pending.round.is_none() {
        return partitions.settle_in_run(now, sent, |run| next_among(ids, run));
    }
    let first = ids[0];
    if (run.place_of_id(first)).is_some_and(|place| pending.is_ack_early(run.offset(place))) {
        return partitions.separate(sent, |run| run.place_of_id(first));
    }
    let mut expected = first..;
    partitions.settle_in_run(now, sent, |run| {
        let is_next = ids.first().copied() == expected.next();
        is_next.then(|| next_among(ids, run))?
    });
}

pub fn ack_through(
    now: Instant,
    through: u64,
    partitions: &mut Partitions,
    failures: &mut Failures,
) {
    let own = partitions.index.in_flight().range(..=through);
    let mut ids = Vec::from_iter(own.map(|(&id, _)| id));
    for sent in Vec::from_iter(partitions.index.runs_through(through)) {
        if partitions[sent.key.0].pending.round.is_some() {
            let run = partitions.run(sent);
            let open = run.places().map(|place| run.id(place));
            ids.extend(open.take_while(|&id| id <= through));
        } else {
            let count = partitions.index.in_flight_count();
            let next = |run: &Run| run.first().filter(|&place| run.id(place) <= through);
            partitions.settle_in_run(now, sent, next);
            (failures.breaker).on_successes(count - partitions.index.in_flight_count());
        }
    }
    ids.sort_unstable();
    ack_ids(now, &ids, partitions, failures);
}
