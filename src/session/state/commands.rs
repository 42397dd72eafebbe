//! Applies the client's commands.

use std::{collections::BTreeMap, time::Instant};

use super::{
    SessionState, acks,
    deliveries::{IgnoredIds, in_flight_among},
    failures::Nacked,
    record::Transition,
    seek::{self, PendingSeek, SeekTargets},
};
use crate::{
    model::{FetchPosition, Problem, Reason, TopicPartition},
    session::api::{Nack, Scope, Seek},
};

impl SessionState {
    /// The stream has taken every record up to this delivery id.
    pub fn on_written(&mut self, now: Instant, id: u64) {
        self.acks.on_written(id);
        if self.config.auto_ack {
            acks::ack_through(now, id, &mut self.partitions, &mut self.failures);
        }
    }

    /// Settles `ids`, and all up to `through`.
    pub fn ack(&mut self, now: Instant, ids: &[u64], through: u64) -> Result<IgnoredIds, Problem> {
        if let Some(receipts) = &mut self.receipts {
            receipts.on_acked(ids.len());
        }
        let mut ignored = self.partitions.counting_acks(now, |partitions| {
            acks::ack(now, (ids, through), partitions, &mut self.failures)
        })?;
        self.answer_held((ids, through), true, &mut ignored);
        Ok(ignored)
    }

    pub fn nack(&mut self, now: Instant, nack: &Nack) -> Result<Nacked, Problem> {
        let mut nacked = self.failures.nack(now, nack, &mut self.partitions)?;
        self.answer_held((&nack.ids, 0), false, &mut nacked.ignored);
        Ok(nacked)
    }

    pub fn extend(&mut self, now: Instant, ids: &[u64]) -> Result<IgnoredIds, Problem> {
        (self.partitions.index).check_sent("Extend", ids.iter().copied())?;
        self.partitions.has_changed = true;
        let (sent, ignored) = in_flight_among(ids, &mut self.partitions);
        for (id, _) in sent {
            self.partitions.index.restart_timer(now, id);
        }
        Ok(ignored)
    }

    pub fn release(&mut self, now: Instant, ids: &[u64]) -> Result<IgnoredIds, Problem> {
        (self.partitions.index).check_sent("Release", ids.iter().copied())?;
        let (sent, mut ignored) = in_flight_among(ids, &mut self.partitions);
        self.answer_held((ids, 0), false, &mut ignored);
        for (_, key) in sent {
            if self.partitions.is_sent(key) {
                self.partitions.transition(now, key, Transition::Released);
            }
        }
        Ok(ignored)
    }

    pub fn commit(&mut self, now: Instant, command_id: String) {
        if self.locks.is_some() {
            self.with_locks(now, |locks, context| {
                locks.on_commit_command(command_id, context)
            });
        } else {
            (self.committer).on_command(now, command_id, &mut self.actions);
        }
    }

    pub fn set_paused(&mut self, scope: &Scope, is_paused: bool) -> Result<(), Problem> {
        let epochs = match scope {
            Scope::All => {
                self.assignment.starts_paused = is_paused;
                self.partitions.select(|_| true)
            }
            Scope::Listed(names) => (names.iter())
                .map(|name| {
                    self.partitions
                        .epoch_of(name)
                        .ok_or_else(|| seek::not_owned(name))
                })
                .collect::<Result<_, _>>()?,
        };
        for epoch in epochs {
            self.partitions.update(epoch, |state, _| {
                state.is_paused = is_paused;
                state.resumes_after_seek = false;
                state.drop_queue_if_paused();
            });
        }
        Ok(())
    }

    pub fn check_open(&self) -> Result<(), Problem> {
        match self.is_closing() {
            true => Err(Reason::SessionClosing.because("the session is closing")),
            false => Ok(()),
        }
    }

    pub fn seek_targets(&self, seek: &Seek) -> Result<SeekTargets, Problem> {
        self.check_open()?;
        seek::targets(&self.partitions, seek)
    }

    /// Moves every target to its offset, or none.
    pub fn seek(
        &mut self,
        now: Instant,
        command_id: String,
        targets: &SeekTargets,
        offsets: &BTreeMap<TopicPartition, FetchPosition>,
        resume: bool,
    ) {
        let states = match seek::moved_states(&self.partitions, targets, offsets, resume) {
            Ok(states) => states,
            Err(problem) => return self.actions.reply(command_id, Err(problem)),
        };
        self.remove(now, &targets.values().copied().collect());
        let epochs = (states.into_iter()).map(|state| self.add(now, state));
        self.seek = Some(PendingSeek::new(now, command_id, epochs.collect()));
    }

    pub(super) fn advance_seek(&mut self, now: Instant) {
        let outcome = (self.seek.as_ref())
            .and_then(|seek| seek.outcome(now, &self.partitions, &self.committer));
        if let Some(outcome) = outcome
            && let Some(seek) = self.seek.take()
        {
            seek.finish(outcome, &mut self.partitions, &mut self.actions);
        }
    }
}
