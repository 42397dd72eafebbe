//! A session's state machine: what to send, what to commit, and when to give a partition up.
//!
//! It does no I/O and reads no clock. Tell it what happened, call [`SessionState::step`], and
//! perform the actions. Each part owns its data, and this file passes events between them.
//!
//! Invariant: a commit never passes a record that is not settled, except by a Seek or with a
//! notice. A broken invariant panics, which ends the session without a commit.

mod acks;
mod actions;
mod admission;
mod ascending;
mod assignment;
mod clock;
mod closing;
mod commands;
mod committer;
mod dispatcher;
mod drains;
mod forwarder;
mod index;
mod intake;
mod notes;
mod notices;
mod operator;
mod output_queue;
mod outputs;
mod partition;
mod partitions;
mod pending;
mod progress;
mod record;
mod recovery;
mod seek;
mod stats;

use std::{cmp::min_by_key, time::Instant};

use acks::Acks;
pub use acks::{IgnoredIds, MIN_NACK_DELAY, Nacked, timed_out};
pub use actions::*;
use admission::Admission;
pub use admission::batch_framing;
use assignment::Assignment;
pub use clock::WallClock;
use committer::Committer;
use dispatcher::Dispatcher;
use drains::Drains;
use forwarder::Forwarder;
pub use index::check_sent;
pub use index::{AssignmentEpoch, RecordKey};
use intake::Intake;
use notes::NoteWriter;
pub use notices::NoticeLimiter;
use operator::OperatorPauses;
pub use output_queue::OutputQueue;
use partition::{PartitionState, Status};
use partitions::{Epochs, Partitions};
use progress::ProgressReporter;
pub use record::Destination;
use record::Transition;
use recovery::Recovery;
use seek::PendingSeek;
pub use seek::SeekTargets;
pub use stats::{LastProgress, Stats};

use super::api::{DeliveryConfig, Event, Notice, Retries, SessionKind};
use crate::{
    kafka::{self, ReaderEvent},
    model::{
        AclFilter, FetchPosition, Problem, ProgressMap, Reason, Record, TopicIdPartition,
        TopicPartition,
    },
};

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
    /// By [`Destination`].
    forwarders: [Forwarder; 2],
    outputs: OutputQueue<RecordKey>,
    notices: NoticeLimiter,
    recovery: Recovery,
    committer: Committer,
    drains: Drains,
    seek: Option<PendingSeek>,
    pauses: OperatorPauses,
    progress: ProgressReporter,
    pub actions: Actions,
}

impl SessionState {
    pub fn new(
        kind: SessionKind,
        config: DeliveryConfig,
        retries: &Retries,
        clock: WallClock,
    ) -> Self {
        let admission = Admission::new(config, kind.resumes_from_commits(), retries.topic.clone());
        Self {
            config,
            lifecycle: Lifecycle::CatchingUp,
            assignment: Assignment::default(),
            partitions: Partitions::new(config.window, clock),
            intake: Intake::default(),
            dispatcher: Dispatcher::new(config, admission),
            acks: Acks::new(config, retries),
            forwarders: [Destination::DeadLetters, Destination::Retries].map(Forwarder::new),
            recovery: Recovery::default(),
            outputs: OutputQueue::default(),
            notices: NoticeLimiter::default(),
            committer: Committer::new(
                clock.instant,
                &kind,
                config.is_transactional,
                NoteWriter::new(config, &retries.schedule),
            ),
            drains: Drains::new(config.max_drain_timeout, kind.resumes_from_commits()),
            seek: None,
            pauses: OperatorPauses::default(),
            progress: ProgressReporter::new(clock.instant, config.reports_progress),
            actions: Actions::default(),
            kind,
        }
    }

    /// The time of day can be set, and the monotonic clock may stop while a machine is suspended.
    pub fn set_clock(&mut self, clock: WallClock) {
        self.partitions.clock = clock;
    }

    /// Does all that is due. It starts no batch once `room` bytes of them are made.
    pub fn step(&mut self, now: Instant, room: usize) -> Vec<Action> {
        if !self.is_closing()
            && let Some(problem) = self.acks.timed_out(now, &self.partitions)
        {
            self.on_disconnect(now, Err(problem));
        }
        self.end_due_pauses(now);
        let partitions = &mut self.partitions;
        while let Some((_, key)) = partitions.index.next_timer().filter(|&(end, _)| now >= end) {
            partitions.transition(now, key, Transition::BackoffEnded);
        }
        (self.dispatcher).dispatch(now, room, partitions, &mut self.actions);
        self.progress.advance(now, partitions, &mut self.actions);
        self.recovery.advance(now, partitions);
        let shared_bytes = self.config.window.max_bytes.min(partitions.memory_limit);
        self.dispatcher.detach_old_records(partitions, shared_bytes);
        if self.dispatcher.is_at_limit(&partitions.index) {
            self.close(now, Ok(()));
        }
        if !self.kind.joins() {
            self.on_group_stable(now);
        }
        self.close_if_finished(now);
        self.advance_seek(now);
        self.advance_drains(now);
        // A commit that is due goes before the next write.
        self.committer.is_held = self.config.is_transactional && self.is_writing();
        (self.committer).advance(now, &mut self.partitions, &mut self.actions);
        self.advance_writes(now);
        self.partitions.update_fetcher(&mut self.actions);
        self.partitions.shrink(now);
        self.end_if_closed();
        self.actions.take()
    }

    /// When to call [`SessionState::step`] if nothing happens before.
    pub fn next_deadline(&self) -> Option<Instant> {
        let partitions = &self.partitions;
        let forwards =
            (self.forwarders.iter()).filter_map(|forwarder| forwarder.deadline(&partitions.index));
        let next_write = forwards.chain(self.outputs.deadline()).min();
        let deadlines = [
            self.acks
                .deadline(partitions)
                .filter(|_| !self.is_closing()),
            partitions.index.next_timer().map(|(end, _)| end),
            next_write.filter(|_| self.may_write()),
            self.recovery.deadline,
            self.pauses.deadline,
            self.progress.deadline(),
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

    /// Whether a partition has yet to be sent up to its end offset.
    pub fn is_behind(&self) -> bool {
        !self.partitions.behind.is_empty()
    }

    /// Whether CaughtUp waits only for [`SessionState::on_group_stable`].
    pub fn is_at_the_end(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::CatchingUp)
            && self.assignment.is_complete()
            && self.partitions.behind.is_empty()
            && self.drains.is_empty()
    }

    // Fetching.

    /// How many more bytes of records it would take now.
    pub fn free_capacity(&self) -> usize {
        intake::free_capacity(&self.partitions)
    }

    pub fn queue_room(&self) -> usize {
        intake::queue_room(&self.partitions)
    }

    pub fn memory(&self) -> usize {
        intake::memory(&self.partitions)
    }

    /// `has_more` says whether the fetcher has records waiting.
    pub fn limit_memory(&mut self, now: Instant, limit: usize, has_more: impl FnOnce() -> bool) {
        self.partitions.memory_limit = limit;
        // A reader that was throttled between two fetches holds nothing, though the log goes on.
        if self.is_throttled() && !self.config.auto_ack && (self.is_behind() || has_more()) {
            (self.intake).report_throttling(now, &self.partitions, &mut self.actions);
        }
    }

    /// Whether only the memory limit keeps it from taking records.
    pub fn is_throttled(&self) -> bool {
        self.queue_room() > 0 && self.free_capacity() == 0
    }

    /// `records` are those before `next` that the session's filter has kept.
    pub fn on_selected(
        &mut self,
        partition: &TopicPartition,
        records: Vec<Record>,
        next: FetchPosition,
    ) {
        if let Some(epoch) = self.partitions.fetching(partition) {
            self.progress.has_moved = true;
            self.partitions.update(epoch, |state, _| {
                state.enqueue(records);
                state.advance_to(next);
            });
        }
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
                let progress = state.progress().within(position.offset..point.offset);
                self.restart(now, epoch, position, progress, notice);
            }
            (Some(epoch), event) => {
                self.progress.has_moved = true;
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
        self.restart(now, epoch, log_start, ProgressMap::default(), notice);
    }

    /// Gives the partition up, and takes it again from `position`.
    fn restart(
        &mut self,
        now: Instant,
        epoch: AssignmentEpoch,
        position: FetchPosition,
        progress: ProgressMap,
        notice: Notice,
    ) {
        // Its progress may be in a transaction that now aborts, so only its commit can be trusted.
        if self.config.is_transactional {
            self.lose(now, &[epoch].into());
            self.actions.notify(notice);
            return (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
        }
        let state = &self.partitions[epoch];
        let start = StartOffset {
            partition: state.id.clone(),
            position,
            end_offset: state.end_offset,
            is_committed: false,
            progress,
            pauses: state.pauses.clone(),
            group_pause: None,
            notice: Some(notice),
        };
        self.lose(now, &[epoch].into());
        self.assign(now, vec![start], true);
    }

    // Kafka's answers.

    /// Does nothing if no commit is in flight.
    pub fn on_commit_result(&mut self, now: Instant, result: Result<(), CommitFailure>) {
        self.committer.has_too_many_gaps = matches!(result, Err(CommitFailure::TooManyGaps));
        match result {
            _ if !self.is_committing() => {}
            Err(CommitFailure::TooManyGaps) => {
                self.committer
                    .on_failed(now, "its progress map did not fit".into());
                self.wait_for_gaps(now);
            }
            Err(CommitFailure::TransactionLost(cause)) => {
                self.committer.on_failed(now, cause.clone());
                self.on_transaction_lost(now, &cause);
            }
            Ok(()) => {
                (self.committer).on_stored(now, &mut self.partitions, &mut self.actions);
                if self.config.is_transactional {
                    self.resume_after_commit();
                }
                self.advance_seek(now);
                self.committer.confirm_commands(&mut self.actions);
            }
            Err(CommitFailure::Retriable(cause)) => self.committer.on_failed(now, cause),
            Err(CommitFailure::Permanent(problem)) => {
                self.committer.on_failed(now, problem.message.clone());
                (self.committer).reply_to_all(Err(problem.clone()), &mut self.actions);
                self.fail_close(problem.clone());
                self.close_without_commit(now, problem);
            }
        }
    }

    /// With one outcome for each record, in order. Returns for each whether it was still pending.
    pub fn on_forwarded(
        &mut self,
        now: Instant,
        to: Destination,
        outcomes: Vec<ForwardOutcome>,
    ) -> Vec<bool> {
        self.forwarders[to as usize].on_results(
            now,
            outcomes,
            &mut self.partitions,
            &mut self.actions,
        )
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

    /// Sets the topics whose records the client may get from the retry topic. Returns whether every
    /// pending record is from one of them.
    pub fn set_readable(&mut self, readable: AclFilter) -> bool {
        let Some(topic) = &mut self.dispatcher.admission.retry_topic else {
            return true;
        };
        topic.readable = readable;
        for epoch in
            (self.partitions).select(|state| state.is_retry && state.status == Status::Blocked)
        {
            (self.partitions).update(epoch, |state, _| state.status = Status::Fetching);
        }
        let pending = self
            .partitions
            .iter()
            .flat_map(|(_, state)| state.pending.iter());
        let mut origins = pending.filter_map(|pending| pending.origin.as_ref());
        origins.all(|origin| topic.readable.admits(&origin.partition.name.topic))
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
        let (lost, mut revoked) = Assignment::compare(&self.partitions, &target, &is_lost);
        self.lose(now, &lost);
        revoked.retain(|&epoch| self.partitions.get(epoch).is_some());
        self.progress
            .report(now, &mut self.partitions, &mut self.actions);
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
            self.progress
                .report(now, &mut self.partitions, &mut self.actions);
            self.actions.send(Event::CaughtUp);
            if self.config.stop_at_end && !self.config.has_end {
                self.close(now, Ok(()));
            }
        }
    }

    fn assign(&mut self, now: Instant, starts: Vec<StartOffset>, was_truncated: bool) {
        self.assignment.announce(&starts, &mut self.actions);
        let mut epochs = Epochs::new();
        for start in starts {
            let mut state = PartitionState::new(start.partition, start.position, start.end_offset);
            let is_committed = start.is_committed && !self.committer.may_read_stale_offsets;
            state.committed = is_committed.then_some(state.commit_version());
            state.is_paused = self.assignment.starts_paused || self.config.start_paused;
            state.was_truncated = was_truncated;
            state.inherited = start.progress;
            state.pauses = start.pauses;
            self.pauses.of_group = self.pauses.of_group.take().max(start.group_pause);
            epochs.insert(self.add(now, state));
        }
        self.recovery.begin(now, epochs, &mut self.partitions);
        (self.assignment).resolve_missing(&self.partitions, &mut self.actions);
    }

    /// Commits at once: the next owner must not resolve a later start offset, and nothing else
    /// shows that a session with a manual assignment has the partition.
    fn add(&mut self, now: Instant, mut state: PartitionState) -> AssignmentEpoch {
        let retry_topic = self.dispatcher.admission.retry_topic.as_ref();
        state.is_retry = retry_topic.is_some_and(|topic| topic.name == state.id.name.topic);
        state.stops_at_end = self.config.has_end && !state.is_retry;
        state.needs_recommit = matches!(self.kind, SessionKind::ManualAssignment(_));
        self.committer.is_urgent |= state.is_uncommitted() || state.needs_recommit;
        let epoch = self.partitions.insert(state);
        self.apply_pause(now, epoch, self.pauses.of_group.clone().as_ref());
        epoch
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
}
