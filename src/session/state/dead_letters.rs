//! Groups dead letters into writes.
//!
//! Invariants: one write is under way at most, and a record is settled only once Kafka has stored
//! it.

use std::time::{Duration, Instant};

use super::{
    actions::{Action, Actions, DeadLetter, DeadLetterOutcome},
    index::{RecordIndex, RecordKey},
    partitions::Partitions,
    record::Transition,
};
use crate::{model::Reason, session::api::Notice};

const WRITE_BYTES: usize = 1024 * 1024;
/// Keeps a window full of dead letters that fail at once from being a busy loop.
const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct DeadLetterWriter {
    writing: Vec<RecordKey>,
    not_before: Option<Instant>,
}

impl DeadLetterWriter {
    pub fn deadline(&self, index: &RecordIndex) -> Option<Instant> {
        (self.not_before).filter(|_| self.writing.is_empty() && !index.dead_letter_queue.is_empty())
    }

    pub fn advance(&mut self, now: Instant, partitions: &mut Partitions, actions: &mut Actions) {
        if !self.writing.is_empty() || self.not_before.is_some_and(|earliest| now < earliest) {
            return;
        }
        let mut dead_letters = Vec::new();
        let mut bytes = 0;
        // Kafka refuses a whole batch for one bad record, so one that has failed is written alone.
        while let Some(&(failures, key @ (epoch, offset))) =
            partitions.index.dead_letter_queue.first()
            && (dead_letters.is_empty() || failures == 0 && bytes < WRITE_BYTES)
        {
            partitions.transition(now, key, Transition::WriteStarted);
            let pending = &partitions[epoch].pending[offset];
            let reason = pending.failure.clone().unwrap_or_default();
            bytes += pending.record.size() + reason.len();
            self.writing.push(key);
            dead_letters.push(DeadLetter {
                partition: partitions[epoch].id.clone(),
                record: pending.record.clone(),
                attempts: pending.attempts,
                reason,
            });
        }
        if !dead_letters.is_empty() {
            self.not_before = None;
            actions.push(Action::WriteDeadLetters(dead_letters));
        }
    }

    pub fn on_results(
        &mut self,
        now: Instant,
        outcomes: Vec<DeadLetterOutcome>,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        for (key @ (epoch, offset), outcome) in self.writing.drain(..).zip(outcomes) {
            // Its partition may have been given up during the write.
            let state = partitions.get(epoch);
            let Some(state) = state.filter(|state| state.pending.get(offset).is_some()) else {
                continue;
            };
            let partition = state.id.name.clone();
            let mut notify = |problem| {
                actions.notify(Notice::on_partition(&partition, Some(offset), problem));
            };
            match outcome {
                DeadLetterOutcome::Stored => partitions.settle(now, key),
                DeadLetterOutcome::AlreadyStored => {
                    notify(Reason::AlreadyDeadLettered.because(format!(
                        "offset {offset} of {partition} has failed, and is not copied again, since \
                         it is in its dead-letter topic already; `exclude_pattern` keeps that \
                         topic out"
                    )));
                    partitions.settle(now, key);
                }
                DeadLetterOutcome::Failed(cause) => {
                    partitions.transition(now, key, Transition::WriteFailed);
                    self.not_before = Some(now + DELAY_AFTER_FAILURE);
                    let reason = Reason::DeadLetterFailed;
                    if partitions.update(epoch, |state, _| state.notices.allow(now, reason)) {
                        notify(reason.because(format!(
                            "offset {offset} of {partition} is not in the dead-letter topic yet, \
                             so the commit waits for it: {cause}"
                        )));
                    }
                }
            }
        }
    }
}
