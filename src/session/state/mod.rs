//! A session's state machine: what to send, what to commit or acknowledge, and when to give a partition up.
//!
//! It does no I/O and reads no clock. Tell it what happened, call [`SessionState::step`], and
//! perform the actions. Each part owns its data, and [`SessionState`] passes events between them.
//!
//! Invariant: a commit never passes a record that is not settled, except by a Seek or with a
//! notice. A broken invariant panics, which ends the session without a commit.

mod acks;
mod actions;
mod admission;
mod assignment;
mod breaker;
mod by_state;
mod catching_up;
mod circuit;
mod clock;
mod closing;
mod commands;
mod commit_commands;
mod committer;
mod confirmations;
mod copies;
mod deliveries;
mod dispatcher;
mod drains;
mod failures;
mod fetching;
mod forwarder;
mod index;
mod intake;
mod keys;
mod locks;
mod notes;
mod notices;
mod operator;
mod outage;
mod output_queue;
mod outputs;
mod ownership;
mod pace;
mod partition;
mod partitions;
mod pending;
mod progress;
mod receipts;
mod record;
mod recovery;
mod results;
mod retry_topics;
mod run;
mod seek;
mod stats;
mod takeover;
mod window;

use std::time::Instant;

use acks::Acks;
pub use actions::*;
use admission::Admission;
use assignment::Assignment;
pub use clock::WallClock;
use committer::Committer;
use confirmations::Confirmations;
pub use copies::ReadScope;
use dispatcher::Dispatcher;
use drains::Drains;
use failures::Failures;
use forwarder::Forwarder;
pub use index::AssignmentEpoch;
use intake::Intake;
use locks::Locks;
pub use locks::{Content, Sample};
use notes::NoteWriter;
pub use notices::NoticeLimiter;
use operator::OperatorPauses;
use output_queue::OutputQueue;
use pace::Lane;
use partition::Status;
use partitions::Partitions;
use progress::ProgressReporter;
use receipts::Receipts;
pub use record::Destination;
use record::Transition;
use recovery::Recovery;
use seek::PendingSeek;
pub use seek::SeekTargets;
pub use stats::{LastProgress, Stats};
use takeover::Inheritance;

use super::api::{DeliveryConfig, RetrySchedule, SessionKind};
use crate::model::{Problem, TopicIdPartition, TopicPartition};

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
    failures: Failures,
    /// The client has been told that the circuit is open, and not yet that it has closed.
    has_announced_outage: bool,
    /// When the group may next be asked about its circuits. Unset while a lookup is under way.
    next_group_lookup: Option<Instant>,
    /// By [`Destination`].
    forwarders: [Forwarder; 2],
    outputs: OutputQueue,
    notices: NoticeLimiter,
    recovery: Recovery,
    /// What is done with a settled record depends on the kind of session. A group commits offsets, and
    /// a queue has `locks`.
    committer: Committer,
    locks: Option<Box<Locks>>,
    drains: Drains,
    confirmations: Confirmations,
    /// The id of a CatchUp whose Reply waits until its records are settled.
    settling_catch_up: Option<String>,
    seek: Option<PendingSeek>,
    pauses: OperatorPauses,
    progress: ProgressReporter,
    /// Set if the session can be taken over.
    receipts: Option<Box<Receipts>>,
    inheritance: Inheritance,
    pub actions: Actions,
}

impl SessionState {
    pub fn new(
        kind: SessionKind,
        config: DeliveryConfig,
        schedule: &RetrySchedule,
        clock: WallClock,
    ) -> Self {
        let admission = Admission::new(config, kind.resumes_from_commits());
        // A queue's acks never wait for another member's drain.
        let longest_wait_for_others = config.max_drain_timeout * u32::from(!kind.is_queue());
        Self {
            config,
            lifecycle: Lifecycle::CatchingUp,
            assignment: Assignment::default(),
            partitions: Partitions::new(config.window, config.order, clock),
            intake: Intake::default(),
            dispatcher: Dispatcher::new(config, admission),
            acks: Acks::new(config),
            failures: Failures::new(config, kind.is_queue(), schedule),
            has_announced_outage: false,
            next_group_lookup: Some(clock.instant),
            forwarders: [Destination::DeadLetters, Destination::Retries].map(Forwarder::new),
            recovery: Recovery::default(),
            outputs: OutputQueue::default(),
            notices: NoticeLimiter::default(),
            committer: Committer::new(
                clock.instant,
                &kind,
                config,
                NoteWriter::new(config, schedule),
            ),
            locks: None,
            drains: Drains::new(
                longest_wait_for_others,
                kind.resumes_from_commits(),
                config.confirms_rebalances,
            ),
            confirmations: Confirmations::default(),
            settling_catch_up: None,
            seek: None,
            pauses: OperatorPauses::default(),
            progress: ProgressReporter::new(clock.instant, config.reports_progress),
            receipts: None,
            inheritance: Inheritance::default(),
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
        self.review_circuit(now);
        let open_since = self.failures.breaker.open_since();
        while let Some((_, key)) =
            (self.partitions.index.next_timer()).filter(|&(end, _)| now >= end)
        {
            // During an outage a queue keeps its locks, since each release spends a delivery.
            let is_released = self.with_locks(now, |locks, context| {
                open_since.is_none() && locks.release_retry(key, context)
            });
            if is_released != Some(true) {
                (self.partitions).transition(now, key, Transition::BackoffEnded);
            }
        }
        self.advance_confirmations(now);
        self.adopt_held(now);
        self.close_if_inherited(now);
        self.send_checkpoint_if_due(now, room);
        let partitions = &mut self.partitions;
        partitions.advance_window(now);
        match self.failures.breaker.pace() {
            Some(pace) => (self.dispatcher).probe(now, room, pace, partitions, &mut self.actions),
            None => (self.dispatcher).dispatch(now, room, partitions, &mut self.actions),
        }
        self.partitions.advance_window(now);
        self.add_receipts();
        let partitions = &mut self.partitions;
        self.progress.advance(now, partitions, &mut self.actions);
        self.recovery.advance(now, partitions);
        let shared_bytes = self.config.window.max_bytes.min(partitions.memory_limit);
        partitions.end_old_runs(shared_bytes);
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
        (self.committer).advance(now, open_since, &mut self.partitions, &mut self.actions);
        self.advance_writes(now);
        let is_paused = self.assignment.starts_paused;
        let probes = (self.failures.breaker.pace()).map(|pace| pace.credit(Lane::Untried).max(1));
        self.with_locks(now, |locks, context| {
            locks.advance(is_paused, probes, context)
        });
        self.partitions.update_fetcher(&mut self.actions);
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
            self.circuit_deadline(),
            self.recovery.deadline,
            self.pauses.deadline,
            self.progress.deadline(),
            self.receipts.as_ref().and_then(|it| it.deadline()),
            self.seek.as_ref().map(|seek| seek.deadline),
            self.drains.deadline(),
            self.confirmations.deadline(),
            self.inheritance.close.as_ref().map(|close| close.1),
            self.locks.as_ref().and_then(|locks| locks.deadline()),
            self.committer.deadline(partitions),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn owned(&self) -> impl Iterator<Item = &TopicPartition> {
        self.partitions.names()
    }

    pub fn owns(&self, partition: &TopicPartition) -> bool {
        self.partitions.epoch_of(partition).is_some()
    }

    pub fn has_drains(&self) -> bool {
        !self.drains.is_empty()
    }

    pub fn is_draining(&self, partition: &TopicPartition) -> bool {
        let epoch = self.partitions.epoch_of(partition);
        epoch.is_some_and(|epoch| self.partitions[epoch].status == Status::Revoking)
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
}
