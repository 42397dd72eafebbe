//! Takes partitions on, and gives them up.

use std::{collections::BTreeSet, time::Instant};

use super::{
    Lifecycle, SessionState,
    actions::{Action, RequestId, StartOffset, TargetAssignment},
    assignment::Assignment,
    confirmations,
    index::AssignmentEpoch,
    locks::Locks,
    partition::PartitionState,
    partitions::Epochs,
};
use crate::{
    model::{Reason, Tenure, TopicPartition},
    session::api::SessionKind,
};

impl SessionState {
    /// Owned partitions outside `target` are drained. Lost ones go at once and are never
    /// committed; one that is lost and in the target begins again.
    pub fn set_target(
        &mut self,
        now: Instant,
        target: TargetAssignment,
        is_lost: impl Fn(&TopicPartition) -> bool,
    ) {
        let (lost, mut revoked) = Assignment::compare(&self.partitions, &target, &is_lost);
        self.keep_handovers_in(&target);
        self.drop_handovers(&is_lost);
        self.lose(now, &lost);
        revoked.retain(|&epoch| self.partitions.get(epoch).is_some());
        self.progress
            .report(now, &mut self.partitions, &mut self.actions);
        let grace = self.config.drain_timeout;
        (self.drains).begin(now, grace, revoked, &mut self.partitions, &mut self.actions);
        match &mut self.locks {
            _ if matches!(self.lifecycle, Lifecycle::Closing(..) | Lifecycle::Ended) => {}
            Some(locks) => locks.set_wanted(target),
            None => {
                self.assignment.set_target(target, is_lost);
                (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
            }
        }
    }

    /// Partitions that are left out are asked for again.
    pub fn on_start_offsets(
        &mut self,
        now: Instant,
        request: RequestId,
        mut starts: Vec<StartOffset>,
    ) {
        self.assignment.finish_request(request, &mut starts);
        self.assign(now, starts, false);
    }

    pub(super) fn assign(&mut self, now: Instant, starts: Vec<StartOffset>, was_truncated: bool) {
        let afresh = starts.iter().filter(|start| start.tenure.is_none());
        let afresh = BTreeSet::from_iter(afresh.map(|start| &start.partition.name));
        self.drop_handovers(|name| afresh.contains(name));
        let is_new =
            |start: &StartOffset| !self.inheritance.claimed.contains(&start.partition.name);
        let must_confirm = self.config.confirms_rebalances && starts.iter().any(is_new);
        let confirm_id = must_confirm.then(confirmations::new_id);
        (self.assignment).announce(&starts, confirm_id, &mut self.actions);
        let mut epochs = Epochs::new();
        for mut start in starts {
            let held = self.inherit(&mut start);
            let mut state = PartitionState::new(start.partition, start.position, start.end_offset);
            state.high_watermark = start.high_watermark;
            let is_committed = start.is_committed && !self.committer.may_read_stale_offsets;
            state.committed = is_committed.then_some(state.commit_version());
            state.is_paused = self.assignment.starts_paused || self.config.start_paused;
            let goes_on = self.inheritance.claimed.remove(&state.id.name);
            state.is_unconfirmed = must_confirm && !goes_on;
            state.was_truncated = was_truncated;
            state.inherited = start.progress;
            state.pauses = start.pauses;
            state.tenure = start.tenure;
            state.has_outage_mark = start.was_in_outage;
            if start.was_in_outage {
                self.failures.breaker.inherit_outage();
            }
            self.pauses.of_group = self.pauses.of_group.take().max(start.group_pause);
            let epoch = self.add(now, state);
            self.expect_held(epoch, held);
            epochs.insert(epoch);
        }
        if let Some(id) = confirm_id {
            let mut waiting = epochs.clone();
            waiting.retain(|&epoch| self.partitions[epoch].is_unconfirmed);
            self.confirmations.expect(now, id, waiting);
        }
        self.recovery.begin(now, epochs, &mut self.partitions);
        (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
    }

    /// Commits at once: the next owner must not resolve a later start offset, and nothing else
    /// shows that a session with a manual assignment has the partition.
    pub(super) fn add(&mut self, now: Instant, mut state: PartitionState) -> AssignmentEpoch {
        let scope = &self.dispatcher.admission.copies.scope;
        state.is_retry = scope.retry_topics.contains(&state.id.name.topic);
        state.finishes_due_retries = self.config.stop_at_end;
        state.stops_at_end = self.config.has_end && !state.is_retry;
        state.needs_recommit = matches!(self.kind, SessionKind::ManualAssignment(_));
        if let Some(receipts) = &mut self.receipts {
            receipts.on_assignment_changed();
            // A successor believes the client only if the commit names the tenure. It also stores at
            // once what it has been told, and that the broken stream was no record's fault.
            state
                .tenure
                .get_or_insert_with(|| Tenure(fastrand::u64(1..)));
            state.needs_recommit = true;
        }
        self.committer.is_urgent |= state.is_uncommitted() || state.needs_recommit;
        let epoch = self.partitions.insert(state);
        self.apply_pause(now, epoch, self.pauses.of_group.clone().as_ref());
        epoch
    }

    pub(super) fn remove(&mut self, now: Instant, epochs: &Epochs) -> Vec<TopicPartition> {
        self.committer.on_removed(epochs);
        self.drains.on_removed(epochs);
        self.confirmations.on_removed(epochs);
        if let Some(receipts) = &mut self.receipts {
            receipts.on_assignment_changed();
        }
        self.with_locks(now, |locks, context| {
            epochs
                .iter()
                .for_each(|&epoch| locks.forget(epoch, context));
        });
        self.partitions.remove(now, epochs)
    }

    fn revoke(&mut self, now: Instant, epochs: &Epochs, lost: bool) {
        if !epochs.is_empty() {
            let partitions = self.remove(now, epochs);
            self.actions.push(Action::Revoked { partitions, lost });
        }
    }

    /// Gives up partitions whose progress may not have been stored.
    pub(super) fn lose(&mut self, now: Instant, epochs: &Epochs) {
        let epochs = &self.abort_if_uncommitted(epochs);
        if let Some(seek) = self.seek.take_if(|seek| !seek.epochs.is_disjoint(epochs)) {
            let message = "a partition was taken away before its new offset was committed";
            let outcome = Err(Reason::PartitionsLost.because(message));
            seek.finish(outcome, &mut self.partitions, &mut self.actions);
        }
        if let Some(state) = self.committer.uncommitted(&self.partitions, epochs) {
            let message = format!(
                "{} was given up before its acks were committed",
                state.id.name
            );
            let outcome = Err(Reason::PartitionsLost.because(&message));
            self.committer.reply_to_all(outcome, &mut self.actions);
            self.fail_close(Reason::CommitFailed.because(message));
        }
        self.revoke(now, epochs, true);
    }

    pub(super) fn advance_drains(&mut self, now: Instant) {
        if !self.has_drains() {
            return;
        }
        // Locks are given back both as a drain begins, and once it has stopped waiting for acks.
        self.with_locks(now, Locks::give_back_revoked);
        let locks = self.locks.as_deref();
        (self.drains).advance(now, &mut self.partitions, &mut self.committer, locks);
        (self.drains).advance_confirmations(now, &self.partitions, &mut self.actions);
        self.with_locks(now, Locks::give_back_revoked);
        while let Some((epochs, is_stored)) = self.drains.finished(
            now,
            &self.partitions,
            &self.committer,
            self.locks.as_deref(),
        ) {
            if is_stored {
                self.revoke(now, &epochs, false);
            } else {
                let cause = self.committer.last_failure();
                let message = format!("the last commit failed, so records may repeat: {cause}");
                self.fail_close(Reason::CommitFailed.because(message));
                self.lose(now, &epochs);
            }
            (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
        }
    }
}
