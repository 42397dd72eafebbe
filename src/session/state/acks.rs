//! What becomes of records in flight: acks, nacks, timeouts and disconnects.
//!
//! Invariant: an answer for a delivery that is no longer in flight changes nothing.

use std::time::{Duration, Instant};

use super::{
    index::RecordKey,
    partitions::Partitions,
    record::{PendingRecord, Transition},
    run::Run,
};
use crate::{
    groups::own_topics::RetryTopicCheck,
    model::{Disconnects, Problem, Reason, Record, TopicPartition, limits},
    session::api::{DeliveryConfig, Nack, RetrySchedule},
};

/// Keeps a client that nacks at once from spinning with the server.
const MIN_NACK_DELAY: Duration = Duration::from_millis(10);
/// Each further disconnect splits the records that were in flight into this many batches.
const ISOLATION_SPLIT: usize = 16;
/// What a delivery can grow by in the retry topic: its origin, and the name of that topic.
const RETRY_GROWTH_BYTES: usize = 600;

/// The ids of a command that were no longer in flight.
pub type IgnoredIds = Vec<u64>;

pub struct Nacked {
    pub records: Vec<(TopicPartition, Record)>,
    pub ignored: IgnoredIds,
}

pub struct Acks {
    config: DeliveryConfig,
    is_queue: bool,
    schedule: RetrySchedule,
    pub retry_topic: RetryTopicCheck,
    /// The last delivery id that the client can have received.
    received_id: u64,
    /// No record in flight has a timer that started earlier. It saves sorting them by that.
    earliest_timer: Option<Instant>,
}

impl Acks {
    pub fn new(config: DeliveryConfig, is_queue: bool, schedule: &RetrySchedule) -> Self {
        Self {
            config,
            is_queue,
            schedule: schedule.clone(),
            retry_topic: RetryTopicCheck::default(),
            received_id: 0,
            earliest_timer: None,
        }
    }

    pub fn on_written(&mut self, now: Instant, id: u64, partitions: &mut Partitions) {
        self.received_id = id;
        if self.config.auto_ack {
            ack_through(now, id, partitions);
        }
    }

    pub fn nack(
        &self,
        now: Instant,
        nack: &Nack,
        partitions: &mut Partitions,
    ) -> Result<Nacked, Problem> {
        nack.check(&self.config)?;
        (partitions.index).check_sent("Nack", nack.ids.iter().copied())?;
        let mut records = Vec::new();
        let ignored = for_each_in_flight(
            &nack.ids,
            partitions,
            |_, key @ (epoch, offset), partitions| {
                self.fail(now, key, nack, partitions);
                let state = &partitions[epoch];
                records.push((state.id.name.clone(), state.pending[offset].record.clone()));
            },
        );
        Ok(Nacked { records, ignored })
    }

    /// Counts a failed attempt of one record. The ids of `nack` do not matter.
    pub fn fail(
        &self,
        now: Instant,
        (epoch, offset): RecordKey,
        nack: &Nack,
        partitions: &mut Partitions,
    ) {
        let clock = partitions.clock;
        partitions.update(epoch, |state, index| {
            let attempts = state.pending[offset].retry.attempts.saturating_add(1);
            let delay = nack.delay.unwrap_or_else(|| self.schedule.delay(attempts));
            let delay = if self.is_queue {
                delay.min(limits::QUEUE_DELAY)
            } else {
                delay
            };
            let due = now + delay.max(MIN_NACK_DELAY);
            let nacked = Transition::Nacked {
                reason: nack.reason.clone(),
                due,
                due_ms: clock.millis_at(due),
            };
            state.pending.transition(now, index, offset, nacked);
            if self.is_queue {
                (state.pending).transition(now, index, offset, Transition::LeftWindow);
            }
            let pending = &state.pending[offset];
            let next = if nack.dead_letter || self.config.is_out_of_attempts(attempts) {
                Transition::DeadLetter(nack.reason.clone())
            } else if self.may_wait_in_retry_topic(&state.id.name, pending, delay) {
                Transition::ToRetryTopic
            } else {
                return;
            };
            state.pending.transition(now, index, offset, next);
        });
    }

    fn may_wait_in_retry_topic(
        &self,
        partition: &TopicPartition,
        pending: &PendingRecord,
        delay: Duration,
    ) -> bool {
        let record = &pending.record;
        delay <= self.retry_topic.max_delay
            && self.retry_topic.safe_sources.contains(&partition.topic)
            && !(self.config.one_per_key && record.key().is_some())
            && record.size() + RETRY_GROWTH_BYTES <= self.config.window.max_message_bytes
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
    ids: &[u64],
    through: u64,
    partitions: &mut Partitions,
) -> Result<IgnoredIds, Problem> {
    let named = ids.iter().copied().chain((through > 0).then_some(through));
    partitions.index.check_sent("Ack", named)?;
    let mut ignored = IgnoredIds::new();
    let mut rest = ids;
    while let Some(id) = rest.first() {
        if let Some(run) = partitions.run_of(*id) {
            partitions.settle_in_run(now, run, |run| next_among(&mut rest, run));
        } else {
            let key = find_or_ignore(*id, partitions, &mut ignored);
            key.into_iter().for_each(|key| partitions.settle(now, key));
            rest = &rest[1..];
        }
    }
    ack_through(now, through, partitions);
    ignored.extend(partitions.abandoned_ids.extract_if(..=through, |_| true));
    ignored.truncate(limits::IGNORED_IDS);
    Ok(ignored)
}

/// Takes ids from the front of `ids`, for as long as they are of the run's records.
fn next_among(ids: &mut &[u64], run: &Run) -> Option<usize> {
    let place = run.place_of_id(*ids.first()?)?;
    ids.split_off_first().and(Some(place))
}

/// Gives each of the deliveries that is in flight a state of its own, and passes it to `answer`.
pub fn for_each_in_flight(
    ids: &[u64],
    partitions: &mut Partitions,
    mut answer: impl FnMut(u64, RecordKey, &mut Partitions),
) -> IgnoredIds {
    let mut ignored = Vec::new();
    for (at, &id) in ids.iter().enumerate() {
        if let Some(run) = partitions.run_of(id) {
            let mut rest = &ids[at..];
            partitions.separate(run, |run| next_among(&mut rest, run));
        }
        if let Some(key) = find_or_ignore(id, partitions, &mut ignored) {
            answer(id, key, partitions);
        }
    }
    ignored
}

/// For a delivery that is not part of a run.
fn find_or_ignore(
    id: u64,
    partitions: &mut Partitions,
    ignored: &mut IgnoredIds,
) -> Option<RecordKey> {
    let key = partitions.index.in_flight().get(&id).map(|sent| sent.key);
    if key.is_none() && ignored.len() < limits::IGNORED_IDS {
        partitions.abandoned_ids.remove(&id);
        ignored.push(id);
    }
    key
}

fn ack_through(now: Instant, through: u64, partitions: &mut Partitions) {
    let next = |run: &Run| run.first().filter(|&place| run.id(place) <= through);
    for run in Vec::from_iter(partitions.index.runs_through(through)) {
        partitions.settle_in_run(now, run, next);
    }
    while let Some((_, sent)) = partitions.index.in_flight().range(..=through).next() {
        partitions.settle(now, sent.key);
    }
}
