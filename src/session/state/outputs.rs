//! Acks with outputs, and what a transactional session does besides.
//!
//! Invariants:
//! - An ack's records are settled only when all its outputs are stored, and all together.
//! - In a transactional session one write or one commit is under way at most. So a commit has
//!   the progress of exactly the writes that its transaction holds.
//! - An abort takes with it every partition that has settled a record since the last commit. A
//!   write that is under way has settled none, and goes into the next transaction.

use std::time::Instant;

use super::{
    Action, OutputOutcome, OutputQueue, SessionState,
    deliveries::{IgnoredIds, in_flight_among},
    index::Sent,
    partition::{PartitionState, Status},
    partitions::{Epochs, Partitions},
    record::{RecordState, Transition},
};
use crate::{
    model::{Output, Problem, Reason, limits},
    session::api::{Nack, Notice},
};

impl SessionState {
    pub fn ack_with_outputs(
        &mut self,
        now: Instant,
        mut ids: Vec<u64>,
        outputs: Result<Vec<Output>, Problem>,
    ) -> Result<IgnoredIds, Problem> {
        self.partitions
            .index
            .check_sent("Ack", ids.iter().copied())?;
        ids.sort_unstable();
        ids.dedup();
        let (keys, mut stale) = in_flight_among(&ids, &mut self.partitions);
        self.answer_held((&ids, 0), false, &mut stale);
        self.partitions.counting_acks(now, |partitions| {
            for &(_, key) in &keys {
                partitions.transition(now, key, Transition::AckedWithOutputs);
            }
        });
        match outputs {
            _ if !stale.is_empty() => {
                void(now, &keys, &mut self.partitions);
                ids.truncate(limits::IGNORED_IDS);
                Ok(ids)
            }
            Ok(outputs) => {
                self.outputs.push(keys, outputs);
                self.count_outputs();
                Ok(Vec::new())
            }
            Err(problem) => {
                self.fail_outputs(now, &keys, &problem.message);
                Err(problem)
            }
        }
    }

    pub fn outputs(&self) -> &OutputQueue {
        &self.outputs
    }

    /// Whether an ack's outputs have yet to be stored, or the client has yet to get the receipt for that.
    pub fn has_unconfirmed_outputs(&self) -> bool {
        let settled = self.partitions.index.settled.as_ref();
        self.outputs.bytes() > 0
            || self.outputs.was_used && settled.is_some_and(|it| !it.is_empty())
    }

    /// Whether outputs take all that the window and the memory budget allow.
    pub fn is_full_of_outputs(&self) -> bool {
        self.outputs.bytes()
            > self
                .config
                .window
                .max_bytes
                .min(self.partitions.memory_limit)
    }

    /// With one outcome for each ack. Returns for each whether it has settled its records.
    pub fn on_outputs_written(&mut self, now: Instant, outcomes: Vec<OutputOutcome>) -> Vec<bool> {
        let bytes = self.outputs.bytes();
        let finished = self.outputs.finish_write(now, outcomes);
        self.count_outputs();
        self.committer
            .add_output_bytes(bytes - self.outputs.bytes(), self.config.window.max_bytes);
        if let Some(problem) = self.outputs.failure()
            && self.notices.allow(now, problem.reason)
        {
            self.actions.notify(Notice::general(problem));
        }
        let settle = |finished: Option<(Vec<_>, Result<(), String>)>| match finished {
            Some((keys, outcome)) if is_current(now, &keys, &mut self.partitions) => {
                match &outcome {
                    Ok(()) => self.on_outputs_stored(now, &keys),
                    Err(cause) => self.fail_outputs(now, &keys, cause),
                }
                outcome.is_ok()
            }
            _ => false,
        };
        finished.into_iter().map(settle).collect()
    }

    fn on_outputs_stored(&mut self, now: Instant, keys: &[Sent]) {
        for &(id, key) in keys {
            self.failures.on_success((id, key), &self.partitions);
            // The transaction holds the outputs, so its commit must hold their records too.
            if self.config.is_transactional {
                self.partitions.settle(now, key);
            } else {
                self.partitions.acknowledge(now, key);
            }
        }
    }

    fn fail_outputs(&mut self, now: Instant, keys: &[Sent], cause: &str) {
        let nack = Nack::for_outputs(cause, keys.len());
        (self.failures).fail(now, keys, keys.len(), &nack, &mut self.partitions);
        if let Some(&(_, (epoch, offset))) = keys.first() {
            let problem = Reason::OutputFailed.because(&*nack.reason);
            (self.actions).notify(Notice::on_partition(
                &self.partitions[epoch].id.name,
                Some(offset),
                problem,
            ));
        }
    }

    fn count_outputs(&mut self) {
        self.partitions.index.output_bytes = self.outputs.bytes();
    }

    pub(super) fn is_writing(&self) -> bool {
        self.outputs.is_writing()
            || self
                .forwarders
                .iter()
                .any(|forwarder| forwarder.is_writing())
    }

    pub(super) fn may_write(&self) -> bool {
        !self.config.is_transactional || !(self.is_writing() || self.committer.holds_up_writes())
    }

    pub(super) fn advance_writes(&mut self, now: Instant) {
        for at in 0..self.forwarders.len() {
            if self.may_write() {
                self.forwarders[at].advance(now, &mut self.partitions, &mut self.actions);
            }
        }
        if self.outputs.bytes() > 0 && self.may_write() {
            let write =
                (self.outputs).begin_write(now, |keys| is_current(now, keys, &mut self.partitions));
            self.count_outputs();
            write
                .into_iter()
                .for_each(|outputs| self.actions.push(Action::Produce(outputs)));
        }
    }

    /// One ack may span partitions, so a transaction is lost as a whole. Returns `lost` with the
    /// other partitions that have progress in it, which begin again at their commits.
    pub(super) fn abort_if_uncommitted(&mut self, lost: &Epochs) -> Epochs {
        if !self.config.is_transactional
            || self.committer.uncommitted(&self.partitions, lost).is_none()
        {
            return lost.clone();
        }
        self.actions.push(Action::AbortTransaction);
        &self.partitions.select(|state| state.is_uncommitted()) | lost
    }

    pub(super) fn on_transaction_lost(&mut self, now: Instant, cause: &str) {
        self.actions.push(Action::AbortTransaction);
        self.actions
            .notify(Notice::general(Reason::TransactionAborted.because(
                format!("the records that were acked since the last commit come again: {cause}"),
            )));
        self.lose(now, &self.partitions.select(|state| state.is_uncommitted()));
        (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
    }

    /// A commit without its whole progress map would repeat outputs, so gaps must close first.
    pub(super) fn wait_for_gaps(&mut self, now: Instant) {
        // A gap in an inherited map can close only if its record is fetched.
        let may_stop = |state: &PartitionState| {
            state.status == Status::Fetching
                && state.next_queued().offset >= state.inherited.settled_end()
        };
        for epoch in self.partitions.select(may_stop) {
            (self.partitions).update(epoch, |state, _| state.stop(Status::AwaitingCommit));
        }
        if self.notices.allow(now, Reason::ProgressMapFull) {
            self.actions.notify(Notice::general(Reason::ProgressMapFull.because(
                "the acks have more gaps than a commit can list, so no new record is sent and nothing \
                 is committed until more are acked; a smaller window avoids this",
            )));
        }
    }

    pub(super) fn resume_after_commit(&mut self) {
        for epoch in self
            .partitions
            .select(|state| state.status == Status::AwaitingCommit)
        {
            (self.partitions).update(epoch, |state, _| state.status = Status::Fetching);
        }
    }
}

/// The id tells this ack from a later one of a record that was taken back.
fn is_producing(&(id, (epoch, offset)): &Sent, partitions: &Partitions) -> bool {
    let pending = partitions
        .get(epoch)
        .and_then(|state| state.pending.get(offset));
    pending.is_some_and(|pending| pending.state() == RecordState::Producing(id))
}

/// If one of an ack's records has been revoked, skipped or taken back, the others are sent again.
fn is_current(now: Instant, keys: &[Sent], partitions: &mut Partitions) -> bool {
    let is_whole = keys.iter().all(|key| is_producing(key, partitions));
    if !is_whole {
        void(now, keys, partitions);
    }
    is_whole
}

fn void(now: Instant, keys: &[Sent], partitions: &mut Partitions) {
    for key in keys {
        if is_producing(key, partitions) {
            partitions.transition(now, key.1, Transition::AckVoided);
        }
    }
}
