//! What a failed attempt costs its record: a retry, a smaller batch, a dead letter, or nothing.
//!
//! Invariant: a record loses an attempt only for a failure of its own, while the circuit is closed.

use std::time::{Duration, Instant};

use itertools::Itertools;

use super::{
    breaker::{Breaker, Failure, Past, Verdict},
    deliveries::{IgnoredIds, in_flight_among},
    index::Sent,
    pace::LONGEST_PROBE_INTERVAL,
    partitions::Partitions,
    record::{PendingRecord, Transition},
};
use crate::{
    groups::own_topics::RetryTopicCheck,
    model::{Problem, Record, TopicPartition, limits},
    session::api::{Blame, DeliveryConfig, Nack, Order, RetrySchedule},
};

/// Records that have failed together, in a batch or at a disconnect, come again in this many batches.
pub const ISOLATION_SPLIT: usize = 16;
/// Keeps a client that nacks at once from spinning with the server.
const MIN_NACK_DELAY: Duration = Duration::from_millis(10);
/// What a delivery can grow by in the retry topic: its origin, and the name of that topic.
const RETRY_GROWTH_BYTES: usize = 600;
/// What the breaker takes for the last attempt of a record that has more, or has no limit.
const ORDINARY_ATTEMPTS: u32 = 5;

pub struct Nacked {
    pub records: Vec<(TopicPartition, Record)>,
    pub ignored: IgnoredIds,
}

pub struct Failures {
    config: DeliveryConfig,
    is_queue: bool,
    schedule: RetrySchedule,
    pub retry_topic: RetryTopicCheck,
    pub breaker: Breaker,
}

impl Failures {
    pub fn new(config: DeliveryConfig, is_queue: bool, schedule: &RetrySchedule) -> Self {
        Self {
            config,
            is_queue,
            schedule: schedule.clone(),
            retry_topic: RetryTopicCheck::default(),
            breaker: Breaker::new(config.has_circuit_breaker),
        }
    }

    pub fn nack(
        &mut self,
        now: Instant,
        nack: &Nack,
        partitions: &mut Partitions,
    ) -> Result<Nacked, Problem> {
        nack.check(&self.config)?;
        (partitions.index).check_sent("Nack", nack.ids.iter().copied())?;
        let (sent, ignored) = in_flight_among(&nack.ids, partitions);
        let records = sent.iter().map(|&(_, (epoch, offset))| {
            let state = &partitions[epoch];
            (state.id.name.clone(), state.pending[offset].record.clone())
        });
        let records = records.collect();
        // The cause may be one of the records that are no longer in flight.
        let batch_size = nack.ids.iter().unique().count();
        self.fail(now, &sent, batch_size, nack, partitions);
        Ok(Nacked { records, ignored })
    }

    /// For records that the client had, in the order of their ids. The ids of `nack` do not matter.
    pub fn fail(
        &mut self,
        now: Instant,
        sent: &[Sent],
        batch_size: usize,
        nack: &Nack,
        partitions: &mut Partitions,
    ) {
        // Under partition order, each failure may take back the records after it.
        let is_blamed = |&(id, (epoch, offset)): &Sent, partitions: &Partitions| match nack.blame {
            Blame::Each => true,
            Blame::Culprit(culprit) => id == culprit,
            // A client that merges isolated batches would otherwise never count an attempt.
            Blame::Batch => {
                batch_size == 1 || partitions[epoch].pending[offset].batch_limit == Some(1)
            }
        };
        let (blamed, others): (Vec<_>, Vec<_>) =
            (sent.iter()).partition(|sent| is_blamed(sent, partitions));
        if nack.blame == Blame::Batch {
            self.split(now, &others, batch_size, nack, partitions);
        }
        for (id, key) in blamed {
            if partitions.is_sent(key) {
                self.fail_alone(now, (id, key), nack, partitions);
            }
        }
        for (_, key) in others {
            if partitions.is_sent(key) {
                partitions.transition(now, key, Transition::Released);
            }
        }
        if self.breaker.open_since().is_some() {
            // The breaker needs the id of each success, which a run does not report.
            partitions.end_old_runs(0);
        }
    }

    fn split(
        &mut self,
        now: Instant,
        sent: &[Sent],
        batch_size: usize,
        nack: &Nack,
        partitions: &mut Partitions,
    ) {
        // Most whole batches fail if one record in a hundred is bad, so only their parts are evidence.
        if let Some(&first @ (_, key @ (epoch, offset))) = sent.first()
            && partitions[epoch].pending[offset].batch_limit.is_some()
        {
            let failure = Failure {
                is_last_attempt: false,
                is_overdue: false,
                ..self.describe(now, first, partitions)
            };
            self.breaker.on_failure(now, failure);
            partitions.transition(now, key, Transition::ShownToBreaker);
        }
        for &(_, key @ (epoch, offset)) in sent.iter().rev() {
            let before = partitions[epoch].pending[offset].batch_limit;
            let size = before.map_or(batch_size, |limit| batch_size.min(limit as usize));
            let split = Transition::Split {
                batch_limit: size.div_ceil(ISOLATION_SPLIT) as u32,
                due: nack.delay.map(|delay| self.due_after(now, delay)),
            };
            partitions.transition(now, key, split);
        }
    }

    fn describe(
        &self,
        now: Instant,
        sent @ (_, (epoch, offset)): Sent,
        partitions: &Partitions,
    ) -> Failure {
        let pending = &partitions[epoch].pending[offset];
        let limit = self.config.attempt_limit();
        let is_overdue = |limit| now - pending.since >= self.schedule.total(limit);
        Failure {
            sent,
            is_first: !pending.is_known_to_breaker,
            past: match pending.origin {
                Some(_) => Past::RetryTopic,
                None if pending.retry.attempts > 0 => Past::OtherSession,
                None => Past::None,
            },
            is_last_attempt: pending.retry.attempts.saturating_add(1)
                >= limit.unwrap_or(u32::MAX).min(ORDINARY_ATTEMPTS),
            is_overdue: limit.is_some_and(is_overdue),
            failed_records: partitions.index.failed.len(),
            last_id: partitions.index.last_id,
        }
    }

    fn fail_alone(&mut self, now: Instant, sent: Sent, nack: &Nack, partitions: &mut Partitions) {
        let (_, key @ (epoch, offset)) = sent;
        // The handler has judged such a record itself, so its failure says nothing of an outage.
        let verdict = match nack.dead_letter {
            true => Verdict::Counts,
            false => (self.breaker).on_failure(now, self.describe(now, sent, partitions)),
        };
        let reason = nack.reason.clone();
        if nack.blame != Blame::Each {
            partitions.transition(now, key, Transition::FailedAlone);
        }
        if verdict == Verdict::Excused {
            let due = nack.delay.map(|delay| self.due_after(now, delay));
            return partitions.transition(now, key, Transition::Excused { reason, due });
        }
        let state = &partitions[epoch];
        let pending = &state.pending[offset];
        let attempts = pending.retry.attempts.saturating_add(1);
        let is_out = verdict == Verdict::DeadLetter || self.config.is_out_of_attempts(attempts);
        let mut delay = nack.delay.unwrap_or_else(|| self.schedule.delay(attempts));
        let mut next = None;
        if nack.dead_letter || is_out {
            next = Some(Transition::DeadLetter(reason.clone()));
        } else if self.may_wait_in_retry_topic(&state.id.name, pending, delay) {
            next = Some(Transition::ToRetryTopic);
        } else if nack.delay.is_none() && self.retries_are_probes() {
            delay = delay.min(LONGEST_PROBE_INTERVAL);
        }
        if is_out {
            self.breaker.on_dead_letter(now);
        }
        let due = self.due_after(now, delay);
        let nacked = Transition::Nacked {
            reason,
            due,
            due_ms: partitions.clock.millis_at(due),
        };
        let left_window = self.is_queue.then_some(Transition::LeftWindow);
        partitions.update(epoch, |state, index| {
            for transition in [Some(nacked), left_window, next].into_iter().flatten() {
                state.pending.transition(now, index, offset, transition);
            }
        });
    }

    /// One or two records are too few to open the circuit, yet may be all that can be tried in an
    /// outage. If their attempts are not limited, they come as often as probes would.
    fn retries_are_probes(&self) -> bool {
        self.config.has_circuit_breaker
            && self.schedule.0.is_empty()
            && self.config.attempt_limit().is_none()
            && (self.config.order == Order::Partition || self.breaker.has_last_failed())
    }

    fn due_after(&self, now: Instant, delay: Duration) -> Instant {
        let longest = if self.is_queue {
            limits::QUEUE_DELAY
        } else {
            limits::NACK_DELAY
        };
        now + delay.clamp(MIN_NACK_DELAY, longest)
    }

    fn may_wait_in_retry_topic(
        &self,
        partition: &TopicPartition,
        pending: &PendingRecord,
        delay: Duration,
    ) -> bool {
        let record = &pending.record;
        let is_unordered = match self.config.order {
            Order::None => true,
            Order::Key => record.key().is_none(),
            Order::Partition => false,
        };
        is_unordered
            && delay <= self.retry_topic.max_delay
            && self.retry_topic.safe_sources.contains(&partition.topic)
            && record.size() + RETRY_GROWTH_BYTES <= self.config.window.max_message_bytes
    }

    /// The client has handled a record that has a state of its own.
    pub fn on_success(&mut self, sent @ (_, (epoch, offset)): Sent, partitions: &Partitions) {
        let pending = &partitions[epoch].pending[offset];
        let has_failed = pending.failure.is_some() || pending.retry.attempts > 0;
        self.breaker.on_success(sent, has_failed);
    }
}
