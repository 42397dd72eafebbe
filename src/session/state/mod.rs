//! A session's state machine: what to send, what to commit, and when to give a partition up.
//!
//! It does no I/O and reads no clock. Tell it what happened, call [`SessionState::step`], and
//! perform the actions. Each part owns its data, and this file passes events between them.
//!
//! Invariant: a commit never passes a record that is neither acked nor dead-lettered, except by a
//! Seek or with a notice. A broken invariant panics, which ends the session without a commit.

mod acks;
mod actions;
mod ascending;
mod assignment;
mod committer;
mod dead_letters;
mod dispatcher;
mod drains;
mod index;
mod intake;
mod partition;
mod partitions;
mod pending;
mod record;
mod seek;

use std::{
    cmp::min_by_key,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use acks::Acks;
pub use actions::*;
use assignment::Assignment;
use committer::Committer;
use dead_letters::DeadLetterWriter;
use dispatcher::Dispatcher;
use drains::Drains;
pub use index::AssignmentEpoch;
use intake::Intake;
use partition::{PartitionState, Status};
use partitions::{Epochs, Partitions};
use record::Transition;
use seek::PendingSeek;
pub use seek::SeekTargets;

use super::api::{DeliveryConfig, Event, Nack, Notice, Scope, Seek, SessionKind};
use crate::{
    kafka::{self, ReaderEvent},
    model::{FetchPosition, Problem, Reason, RetryState, TopicIdPartition, TopicPartition},
};

/// For ListSessions.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub delivered: u64,
    pub unacked: usize,
    pub oldest_unacked: Option<(TopicPartition, i64, Instant)>,
    /// Why that record last failed.
    pub last_nack_reason: Option<Arc<str>>,
}

/// How far a session has got in a partition.
#[derive(Clone, Copy, Debug)]
pub struct LastProgress {
    /// Every record before it is settled.
    pub position: FetchPosition,
    /// The group's offset at that time.
    pub committed: Option<i64>,
}

enum Lifecycle {
    CatchingUp,
    CaughtUp,
    /// With how the session will end, and the id of the Close command if there was one.
    Closing(Result<(), Problem>, String),
    Ended,
}

pub struct SessionState {
    kind: SessionKind,
    config: DeliveryConfig,
    lifecycle: Lifecycle,
    assignment: Assignment,
    partitions: Partitions,
    intake: Intake,
    dispatcher: Dispatcher,
    acks: Acks,
    dead_letters: DeadLetterWriter,
    committer: Committer,
    drains: Drains,
    seek: Option<PendingSeek>,
    pub actions: Actions,
}

impl SessionState {
    pub fn new(kind: SessionKind, config: DeliveryConfig, now: Instant) -> Self {
        Self {
            config,
            lifecycle: Lifecycle::CatchingUp,
            assignment: Assignment::default(),
            partitions: Partitions::new(config.window),
            intake: Intake::new(),
            dispatcher: Dispatcher::new(config),
            acks: Acks::new(config),
            dead_letters: DeadLetterWriter::default(),
            committer: Committer::new(now, kind.group_id().is_some()),
            drains: Drains::new(config.max_drain_timeout, kind.resumes_from_commits()),
            seek: None,
            actions: Actions::default(),
            kind,
        }
    }

    /// Does all that is due. It starts no batch once `room` bytes of them are made.
    pub fn step(&mut self, now: Instant, room: usize) -> Vec<Action> {
        if !self.is_closing()
            && let Some(problem) = self.acks.timed_out(now, &self.partitions)
        {
            self.on_disconnect(now, Err(problem));
        }
        let partitions = &mut self.partitions;
        while let Some(&(_, key)) = partitions
            .index
            .timers
            .first()
            .filter(|(end, _)| now >= *end)
        {
            partitions.transition(now, key, Transition::BackoffEnded);
        }
        (self.dispatcher).dispatch(now, room, partitions, &mut self.actions);
        let shared_bytes = self.config.window.max_bytes.min(self.intake.memory_limit);
        self.dispatcher.detach_old_records(partitions, shared_bytes);
        if self.dispatcher.is_at_limit(&partitions.index) {
            self.close(now, Ok(()));
        }
        (self.dead_letters).advance(now, &mut self.partitions, &mut self.actions);
        if !self.kind.joins() {
            self.on_group_stable(now);
        }
        self.advance_seek(now);
        self.advance_drains(now);
        (self.committer).advance(now, &mut self.partitions, &mut self.actions);
        self.partitions.update_fetcher(&mut self.actions);
        self.partitions.shrink(now);
        self.end_if_closed();
        self.actions.take()
    }

    /// When to call [`SessionState::step`] if nothing happens before.
    pub fn next_deadline(&self) -> Option<Instant> {
        let partitions = &self.partitions;
        let deadlines = [
            self.acks
                .deadline(partitions)
                .filter(|_| !self.is_closing()),
            partitions.index.timers.first().map(|&(end, _)| end),
            self.dead_letters.deadline(&partitions.index),
            self.seek.as_ref().map(|seek| seek.deadline),
            self.drains.deadline(),
            partitions.shrink_at,
            self.committer.deadline(partitions),
        ];
        deadlines.into_iter().flatten().min()
    }

    // Queries.

    pub fn owned(&self) -> impl Iterator<Item = &TopicPartition> {
        self.partitions.names()
    }

    pub fn owns(&self, partition: &TopicPartition) -> bool {
        self.partitions.epoch_of(partition).is_some()
    }

    pub fn is_resolving(&self, partition: &TopicIdPartition) -> bool {
        self.assignment.is_resolving(partition)
    }

    pub fn is_committing(&self) -> bool {
        self.committer.is_in_flight()
    }

    /// Whether a Seek waits for its commit. The next must not begin before.
    pub fn is_seeking(&self) -> bool {
        self.seek.is_some()
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::Closing(..) | Lifecycle::Ended)
    }

    /// Whether CaughtUp waits only for [`SessionState::on_group_stable`].
    pub fn is_at_the_end(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::CatchingUp)
            && self.assignment.is_complete()
            && self.partitions.behind.is_empty()
            && self.drains.is_empty()
    }

    pub fn progress(&self) -> impl Iterator<Item = (&TopicPartition, LastProgress)> {
        self.partitions.iter().map(|(_, state)| {
            let progress = LastProgress {
                position: state.commit_position(),
                committed: state.committed.map(|(offset, _)| offset),
            };
            (&state.id.name, progress)
        })
    }

    pub fn stats(&self) -> Stats {
        let index = &self.partitions.index;
        let in_flight = (index.oldest_in_flight()).map(|(_, record)| (record.sent_at, record.key));
        let oldest = in_flight
            .into_iter()
            .chain(index.failed.first().copied())
            .min();
        let oldest =
            oldest.map(|(since, (epoch, offset))| (&self.partitions[epoch], offset, since));
        Stats {
            delivered: index.last_id,
            unacked: index.window_records,
            last_nack_reason: oldest
                .and_then(|(state, offset, _)| state.pending[offset].failure.clone()),
            oldest_unacked: oldest
                .map(|(state, offset, since)| (state.id.name.clone(), offset, since)),
        }
    }

    // Fetching.

    /// How many more bytes of records it would take now.
    pub fn free_capacity(&self) -> usize {
        self.intake.free_capacity(&self.partitions)
    }

    pub fn queue_room(&self) -> usize {
        intake::queue_room(&self.partitions)
    }

    pub fn memory(&self) -> usize {
        intake::memory(&self.partitions)
    }

    /// `has_more` says whether the fetcher has records waiting.
    pub fn limit_memory(&mut self, now: Instant, limit: usize, has_more: impl FnOnce() -> bool) {
        self.intake.memory_limit = limit;
        if self.is_throttled() && !self.config.auto_ack && has_more() {
            (self.intake).report_throttling(now, &self.partitions, &mut self.actions);
        }
    }

    /// Whether only the memory limit keeps it from taking records.
    pub fn is_throttled(&self) -> bool {
        self.queue_room() > 0 && self.free_capacity() == 0
    }

    /// Ignores an event from before the partition's last seek or stop. Fails if the session cannot
    /// go on.
    pub fn on_fetched(&mut self, now: Instant, event: ReaderEvent) -> Result<(), kafka::Error> {
        match (self.partitions.fetching(event.partition()), event) {
            (_, ReaderEvent::Failed(_, error)) if error.is_permanent() => return Err(error),
            (None, _) => {}
            (Some(epoch), ReaderEvent::Diverged(partition, point)) => {
                let state = &self.partitions[epoch];
                // Records before the divergence that are not settled are sent again.
                let position =
                    min_by_key(point, state.commit_position(), |position| position.offset);
                let notice = Notice::truncated(
                    &partition,
                    state.fetch_position.offset,
                    point.offset,
                    position.offset,
                );
                self.restart(now, epoch, position, notice);
            }
            (Some(epoch), event) => {
                intake::on_fetched(now, epoch, event, &mut self.partitions, &mut self.actions)
            }
        }
        Ok(())
    }

    /// `log_start` is unset if Kafka did not say.
    pub fn on_log_start_offset(
        &mut self,
        now: Instant,
        epoch: AssignmentEpoch,
        log_start: Option<FetchPosition>,
    ) {
        let state = self.partitions.get(epoch);
        let Some(state) = state.filter(|state| state.status == Status::ResettingOffset) else {
            return;
        };
        let Some(log_start) = log_start else {
            return (self.actions).push(Action::FindLogStartOffset(epoch, state.id.name.clone()));
        };
        let notice = Notice::offset_reset(
            &state.id.name,
            state.fetch_position.offset,
            log_start.offset,
        );
        if log_start.offset > state.fetch_position.offset {
            self.partitions.update(epoch, |state, _| {
                state.fetch_position = log_start;
                state.status = Status::Fetching;
            });
            return self.actions.notify(notice);
        }
        // The log was truncated, and no epoch says where. Any of its offsets may name other records.
        self.restart(now, epoch, log_start, notice);
    }

    /// Gives the partition up, and takes it again from `position`.
    fn restart(
        &mut self,
        now: Instant,
        epoch: AssignmentEpoch,
        position: FetchPosition,
        notice: Notice,
    ) {
        let state = &self.partitions[epoch];
        let start = StartOffset {
            partition: state.id.clone(),
            position,
            end_offset: state.end_offset,
            is_committed: false,
            retry_state: RetryState::default(),
            notice: Some(notice),
        };
        self.lose(now, &[epoch].into());
        self.assign(vec![start], true);
    }

    // The client's commands.

    /// The stream has taken every record up to this delivery id.
    pub fn on_written(&mut self, now: Instant, id: u64) {
        self.acks.on_written(now, id, &mut self.partitions);
    }

    /// Settles `ids`, and all up to `through`.
    pub fn ack(&mut self, now: Instant, ids: &[u64], through: u64) -> Result<(), Problem> {
        Acks::ack(now, ids, through, &mut self.partitions)
    }

    pub fn nack(&mut self, now: Instant, nack: &Nack) -> Result<u64, Problem> {
        self.acks.nack(now, nack, &mut self.partitions)
    }

    pub fn commit(&mut self, now: Instant, command_id: String) {
        (self.committer).on_command(now, command_id, &mut self.actions);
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
                // The queue is fetched again, and so is whatever had stopped the fetch after it.
                if is_paused && state.peek().is_some() {
                    state.stop(Status::Fetching);
                }
            });
        }
        Ok(())
    }

    pub fn seek_targets(&self, seek: &Seek) -> Result<SeekTargets, Problem> {
        if self.is_closing() {
            return Err(Reason::SessionClosing.because("the session is closing"));
        }
        seek::targets(&self.partitions, seek)
    }

    /// Moves every target to its offset, or none.
    pub fn seek(
        &mut self,
        now: Instant,
        command_id: String,
        targets: &SeekTargets,
        offsets: &BTreeMap<TopicPartition, FetchPosition>,
    ) {
        let states = match seek::moved_states(&self.partitions, targets, offsets) {
            Ok(states) => states,
            Err(problem) => return self.actions.reply(command_id, Err(problem)),
        };
        self.remove(now, &targets.values().copied().collect());
        let epochs = (states.into_iter()).map(|state| self.add(state, RetryState::default()));
        self.seek = Some(PendingSeek::new(now, command_id, epochs.collect()));
    }

    fn advance_seek(&mut self, now: Instant) {
        let outcome = (self.seek.as_ref())
            .and_then(|seek| seek.outcome(now, &self.partitions, &self.committer));
        if let Some(outcome) = outcome
            && let Some(seek) = self.seek.take()
        {
            seek.finish(outcome, &mut self.partitions, &mut self.actions);
        }
    }

    // Kafka's answers.

    /// Does nothing if no commit is in flight.
    pub fn on_commit_result(&mut self, now: Instant, result: Result<(), CommitFailure>) {
        match result {
            _ if !self.is_committing() => {}
            Ok(()) => {
                (self.committer).on_stored(&mut self.partitions, &mut self.actions);
                self.advance_seek(now);
                self.committer.confirm_commands(&mut self.actions);
            }
            Err(CommitFailure::Retriable(cause)) => self.committer.on_failed(now, cause),
            Err(CommitFailure::Permanent(problem)) => {
                self.committer.on_failed(now, problem.message.clone());
                (self.committer).reply_to_all(Err(problem.clone()), &mut self.actions);
                self.fail_close(problem.clone());
                self.close_within(now, Duration::ZERO, Err(problem));
                self.lose(now, &self.partitions.select(|_| true));
            }
        }
    }

    /// With one outcome for each dead letter, in order.
    pub fn on_dead_letter_results(&mut self, now: Instant, outcomes: Vec<DeadLetterOutcome>) {
        (self.dead_letters).on_results(now, outcomes, &mut self.partitions, &mut self.actions);
    }

    /// Partitions that are left out are asked for again.
    pub fn on_start_offsets(&mut self, request: RequestId, mut starts: Vec<StartOffset>) {
        self.assignment.finish_request(request, &mut starts);
        self.assign(starts, false);
    }

    // Gaining and losing partitions.

    /// Owned partitions outside `target` are drained. Lost ones go at once and are never
    /// committed; one that is lost and in the target begins again.
    pub fn set_target(
        &mut self,
        now: Instant,
        target: TargetAssignment,
        is_lost: impl Fn(&TopicPartition) -> bool,
    ) {
        let (lost, revoked) = Assignment::compare(&self.partitions, &target, &is_lost);
        self.lose(now, &lost);
        let grace = self.config.drain_timeout;
        (self.drains).begin(now, grace, revoked, &mut self.partitions, &mut self.actions);
        if !self.is_closing() {
            self.assignment.set_target(target, is_lost);
            (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
        }
    }

    /// Every partition has an owner, and no rebalance is under way.
    pub fn on_group_stable(&mut self, now: Instant) {
        if self.is_at_the_end() {
            self.lifecycle = Lifecycle::CaughtUp;
            self.actions.send(Event::CaughtUp);
            if self.config.stop_at_end {
                self.close(now, Ok(()));
            }
        }
    }

    fn assign(&mut self, starts: Vec<StartOffset>, was_truncated: bool) {
        self.assignment.announce(&starts, &mut self.actions);
        for start in starts {
            let mut state = PartitionState::new(start.partition, start.position, start.end_offset);
            let is_committed = start.is_committed && !self.committer.may_read_stale_offsets;
            state.committed = is_committed.then_some(state.commit_version());
            state.is_paused = self.assignment.starts_paused || self.config.start_paused;
            state.was_truncated = was_truncated;
            self.add(state, start.retry_state);
        }
        (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
    }

    /// Commits at once: the next owner must not resolve a later start offset, and nothing else
    /// shows that a session with a manual assignment has the partition.
    fn add(&mut self, mut state: PartitionState, inherited: RetryState) -> AssignmentEpoch {
        state.needs_recommit = matches!(self.kind, SessionKind::ManualAssignment(_));
        self.committer.is_urgent |= state.is_uncommitted() || state.needs_recommit;
        self.partitions.insert(state, inherited)
    }

    fn remove(&mut self, now: Instant, epochs: &Epochs) -> Vec<TopicPartition> {
        self.committer.on_removed(epochs);
        self.drains.on_removed(epochs);
        self.partitions.remove(now, epochs)
    }

    fn revoke(&mut self, now: Instant, epochs: &Epochs, lost: bool) {
        if !epochs.is_empty() {
            let partitions = self.remove(now, epochs);
            self.actions.push(Action::Revoked { partitions, lost });
        }
    }

    /// Gives up partitions whose progress may not have been stored.
    fn lose(&mut self, now: Instant, epochs: &Epochs) {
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

    fn advance_drains(&mut self, now: Instant) {
        (self.drains).advance(now, &mut self.partitions, &mut self.committer);
        while let Some((epochs, is_stored)) =
            self.drains.finished(now, &self.partitions, &self.committer)
        {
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

    // Closing.

    /// The Close command, which is answered when the drain is over.
    pub fn close_command(&mut self, now: Instant, command_id: String) {
        self.close(now, Ok(()));
        match &mut self.lifecycle {
            Lifecycle::Closing(_, first_id) if first_id.is_empty() => *first_id = command_id,
            _ => self.actions.reply(command_id, Ok(())),
        }
    }

    /// Drains every partition, and then ends with `outcome` unless it is closing already.
    pub fn close(&mut self, now: Instant, outcome: Result<(), Problem>) {
        self.close_within(now, self.config.drain_timeout, outcome);
    }

    /// Closes without waiting for acks, since none can come. What is acked is still committed.
    pub fn on_disconnect(&mut self, now: Instant, outcome: Result<(), Problem>) {
        self.close_within(now, Duration::ZERO, outcome);
        self.acks.cancel_all(now, &mut self.partitions);
        self.drains.stop_waiting_for_acks(now);
    }

    fn close_within(&mut self, now: Instant, grace: Duration, outcome: Result<(), Problem>) {
        if !self.is_closing() {
            self.lifecycle = Lifecycle::Closing(outcome, String::new());
            self.assignment.clear();
            let all = self.partitions.select(|_| true);
            (self.drains).begin(now, grace, all, &mut self.partitions, &mut self.actions);
        }
    }

    /// A close that would have ended well ends with this problem instead.
    fn fail_close(&mut self, problem: Problem) {
        if let Lifecycle::Closing(outcome @ Ok(()), _) = &mut self.lifecycle {
            *outcome = Err(problem);
        }
    }

    fn end_if_closed(&mut self) {
        if let Lifecycle::Closing(outcome, command_id) = &self.lifecycle
            && self.partitions.is_empty()
        {
            self.committer.reply_to_all(Ok(()), &mut self.actions);
            if !command_id.is_empty() {
                self.actions.reply(command_id.clone(), outcome.clone());
            }
            self.actions.push(Action::End(outcome.clone()));
            self.lifecycle = Lifecycle::Ended;
        }
    }
}
