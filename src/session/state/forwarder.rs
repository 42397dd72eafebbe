//! Groups failed records into writes to the dead-letter topic, or to the retry topic.
//!
//! Invariants: one write to a topic is under way at most, and a record is settled only once Kafka
//! has stored it.

use std::time::{Duration, Instant};

use super::{
    actions::{Action, Actions, FailedRecord, ForwardOutcome},
    index::{RecordIndex, RecordKey},
    partitions::Partitions,
    record::{Destination, PendingRecord, RecordState, Transition, WriteStep},
};
use crate::{
    model::Reason,
    session::api::{Notice, RetrySchedule},
};

const WRITE_BYTES: usize = 1024 * 1024;
/// Keeps a window full of records whose writes fail at once from being a busy loop.
const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(50);

pub struct Forwarder {
    to: Destination,
    /// Each with the number of its writes that have failed before.
    writing: Vec<(u32, RecordKey)>,
    not_before: Option<Instant>,
    /// A dead letter that has failed before joins a write only up to this many records.
    max_rewrites: usize,
}

impl Forwarder {
    pub fn new(to: Destination) -> Self {
        Self {
            to,
            writing: Vec::new(),
            not_before: None,
            max_rewrites: 1,
        }
    }

    pub fn is_writing(&self) -> bool {
        !self.writing.is_empty()
    }

    pub fn deadline(&self, index: &RecordIndex) -> Option<Instant> {
        (self.not_before)
            .filter(|_| self.writing.is_empty() && index.next_to_forward(self.to).is_some())
    }

    pub fn advance(&mut self, now: Instant, partitions: &mut Partitions, actions: &mut Actions) {
        if !self.writing.is_empty() || self.not_before.is_some_and(|earliest| now < earliest) {
            return;
        }
        let mut records = Vec::new();
        let mut bytes = 0;
        // Kafka refuses a whole batch for one bad record, so after a failure dead letters are
        // written alone, and then in ever larger groups. A retry can wait in place instead.
        let may_join = |failures, count| {
            failures == 0 || self.to != Destination::DeadLetters || count < self.max_rewrites
        };
        while let Some((failures, key @ (epoch, offset))) =
            partitions.index.next_to_forward(self.to)
            && (records.is_empty() || may_join(failures, records.len()) && bytes < WRITE_BYTES)
        {
            partitions.transition(now, key, Transition::WriteStarted);
            let state = &partitions[epoch];
            let pending = &state.pending[offset];
            let origin = pending.origin.as_deref();
            let reason = pending.failure.clone().unwrap_or_default();
            bytes += pending.size() + reason.len();
            self.writing.push((failures, key));
            records.push(FailedRecord {
                partition: origin.map_or(&state.id, |origin| &origin.partition).clone(),
                offset: origin.map_or(offset, |origin| origin.offset),
                record: pending.record.clone(),
                attempts: match self.to {
                    Destination::DeadLetters => {
                        (pending.retry.attempts).saturating_add(pending.excused_failures)
                    }
                    Destination::Retries => pending.retry.attempts,
                },
                reason,
                due_ms: pending.retry.due_ms,
            });
        }
        if !records.is_empty() {
            self.not_before = None;
            actions.push(Action::Forward(self.to, records));
        }
    }

    /// Returns for each record whether it was still pending.
    pub fn on_results(
        &mut self,
        now: Instant,
        outcomes: Vec<ForwardOutcome>,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) -> Vec<bool> {
        if (outcomes.iter()).any(|outcome| matches!(outcome, ForwardOutcome::Failed(_))) {
            self.max_rewrites = 1;
        } else if self.writing.iter().any(|&(failures, _)| failures > 0) {
            self.max_rewrites = 2 * self.writing.len();
        }
        let mut was_pending = Vec::new();
        for ((failures, key @ (epoch, offset)), outcome) in self.writing.drain(..).zip(outcomes) {
            // During the write, its partition may have been given up, or its lock lost and taken again.
            let is_written = |pending: &&PendingRecord| {
                matches!(
                    pending.state(),
                    RecordState::Forwarding(.., WriteStep::Writing)
                )
            };
            let pending = partitions
                .get(epoch)
                .and_then(|state| state.pending.get(offset))
                .filter(is_written);
            was_pending.push(pending.is_some());
            let Some(pending) = pending else {
                continue;
            };
            let due = (pending.retry.due_ms).map(|millis| partitions.clock.instant_at(millis));
            let partition = partitions[epoch].id.name.clone();
            let mut notify = |problem| {
                actions.notify(Notice::on_partition(&partition, Some(offset), problem));
            };
            match outcome {
                ForwardOutcome::Stored => {
                    let now_ms = partitions.clock.millis_at(now);
                    partitions.update(epoch, |state, index| {
                        state.pending.settle(now, index, offset);
                        if self.to == Destination::DeadLetters {
                            state.dead_letters.count = state.dead_letters.count.saturating_add(1);
                            state.dead_letters.last_ms = now_ms;
                        }
                    });
                }
                ForwardOutcome::AlreadyStored => {
                    notify(Reason::AlreadyDeadLettered.because(format!(
                        "offset {offset} of {partition} has failed, and is not copied again, since \
                         it is in its dead-letter topic already; `exclude_pattern` keeps that \
                         topic out"
                    )));
                    partitions.settle(now, key);
                }
                ForwardOutcome::Deferred => {
                    partitions.transition(now, key, Transition::WriteDeferred);
                    self.not_before = Some(now + DELAY_AFTER_FAILURE);
                }
                ForwardOutcome::Failed(cause) => {
                    let next_write = now + RetrySchedule::default_delay(failures.saturating_add(1));
                    let waits_in_place = due.filter(|&due| due <= next_write);
                    let transition =
                        waits_in_place.map_or(Transition::WriteFailed, Transition::NotDue);
                    partitions.transition(now, key, transition);
                    self.not_before = Some(now + DELAY_AFTER_FAILURE);
                    let (reason, topic) = match self.to {
                        Destination::DeadLetters => (Reason::DeadLetterFailed, "dead-letter"),
                        Destination::Retries => (Reason::RetryTopicFailed, "retry"),
                    };
                    if partitions.update(epoch, |state, _| state.notices.allow(now, reason)) {
                        notify(reason.because(format!(
                            "offset {offset} of {partition} is not in the {topic} topic yet, so \
                             it is not settled: {cause}"
                        )));
                    }
                }
            }
        }
        was_pending
    }
}
