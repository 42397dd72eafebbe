//! Decides when to commit, and answers Commit commands.
//!
//! Invariants: one commit is in flight at most, since retries could reorder two. A Commit command
//! is answered only by a commit that began after it.

use std::time::{Duration, Instant};

use super::{
    actions::{Action, Actions, Commit},
    commit_commands::CommitCommands,
    index::AssignmentEpoch,
    notes::NoteWriter,
    partition::{CommitVersion, PartitionState},
    partitions::{Epochs, Partitions},
};
use crate::{
    model::{FetchPosition, Problem, ProgressMap, Reason},
    session::api::{DeliveryConfig, Event, SessionKind},
};

const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// Readers see no output before its commit. Kafka Streams has the same interval.
const TRANSACTION_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// Every partition is committed this often even if nothing moved. Kafka expires an offset by the
/// age of its commit, unless a classic group's members read it; and a session that has not joined
/// its group has no other way to show that it is alive.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(10);

pub struct Committer {
    commits: bool,
    stores_progress: bool,
    is_transactional: bool,
    /// A write into the transaction is under way, which a commit must not overtake.
    pub is_held: bool,
    /// The last commit was not sent, since its progress map did not fit.
    pub has_too_many_gaps: bool,
    /// Since the last commit. A transaction keeps them, to write them again after an abort.
    output_bytes: usize,
    notes: NoteWriter,
    in_flight: Option<CommitInFlight>,
    /// How many commits were begun.
    pub count: u64,
    last_begun: Instant,
    next_liveness_commit: Instant,
    retry_at: Option<Instant>,
    /// The next commit does not wait for the interval.
    pub is_urgent: bool,
    /// An OffsetCommit was in flight when its partition was revoked, so a later OffsetFetch may
    /// be stale.
    pub may_read_stale_offsets: bool,
    waiting: CommitCommands,
    last_failure: Option<String>,
}

struct CommitInFlight {
    versions: Vec<(AssignmentEpoch, CommitVersion, FetchPosition)>,
    is_for_liveness: bool,
}

impl Committer {
    pub fn new(
        now: Instant,
        kind: &SessionKind,
        config: DeliveryConfig,
        notes: NoteWriter,
    ) -> Self {
        Self {
            notes,
            commits: (kind.group_id().is_some() || config.reports_positions) && !kind.is_queue(),
            is_transactional: config.is_transactional,
            is_held: false,
            has_too_many_gaps: false,
            output_bytes: 0,
            stores_progress: kind.resumes_from_commits(),
            in_flight: None,
            count: 0,
            last_begun: now,
            next_liveness_commit: now + LIVENESS_INTERVAL,
            retry_at: None,
            is_urgent: false,
            may_read_stale_offsets: false,
            waiting: CommitCommands::default(),
            last_failure: None,
        }
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    /// While commits fail, more writes would only make the transaction larger. Gaps need them to close.
    pub fn holds_up_writes(&self) -> bool {
        self.is_in_flight() || self.retry_at.is_some() && !self.has_too_many_gaps
    }

    pub fn add_output_bytes(&mut self, bytes: usize, most: usize) {
        self.output_bytes += bytes;
        self.is_urgent |= self.is_transactional && self.output_bytes >= most;
    }

    pub fn last_failure(&self) -> &str {
        self.last_failure.as_deref().unwrap_or("no answer")
    }

    /// The first of these partitions whose progress the broker does not have yet.
    pub fn uncommitted<'a>(
        &self,
        partitions: &'a Partitions,
        epochs: &Epochs,
    ) -> Option<&'a PartitionState> {
        let mut states = epochs.iter().filter_map(|&epoch| partitions.get(epoch));
        states.find(|state| self.commits && state.is_uncommitted())
    }

    /// Whether a commit has been answered that began after the first `count`.
    pub fn has_result_after(&self, count: u64) -> bool {
        self.count - u64::from(self.is_in_flight()) > count
    }

    pub fn on_removed(&mut self, epochs: &Epochs) {
        let mut versions = self.in_flight.iter().flat_map(|commit| &commit.versions);
        self.may_read_stale_offsets |= versions.any(|(epoch, ..)| epochs.contains(epoch));
    }

    pub fn on_command(&mut self, now: Instant, command_id: String, actions: &mut Actions) {
        if self.commits {
            self.is_urgent = true;
            self.waiting.push(now, command_id, self.count, actions);
        } else {
            let cause = "a session without a group has nowhere to commit";
            actions.reply(command_id, Err(Reason::NoGroup.because(cause)));
        }
    }

    pub fn on_stored(&mut self, now: Instant, partitions: &mut Partitions, actions: &mut Actions) {
        self.output_bytes = 0;
        // Otherwise slow commits would leave no time for writes.
        if self.is_transactional {
            self.last_begun = now;
        }
        let versions = (self.in_flight.take().into_iter()).flat_map(|commit| commit.versions);
        let moved = versions.filter_map(|(epoch, version @ (offset, _), position)| {
            let state = partitions.commit_states().get_mut(&epoch)?;
            let has_moved = (state.committed.replace(version)).is_none_or(|(old, _)| old != offset);
            has_moved.then(|| (state.id.name.clone(), position))
        });
        let moved: Vec<_> = moved.collect();
        if !moved.is_empty() {
            actions.send(Event::Committed(moved));
        }
        self.last_failure = None;
    }

    /// Answers the commands that the last commit covers.
    pub fn confirm_commands(&mut self, actions: &mut Actions) {
        self.waiting.reply_below(self.count, Ok(()), actions);
    }

    pub fn on_failed(&mut self, now: Instant, cause: String) {
        self.last_failure = Some(cause);
        self.retry_at = Some(now + RETRY_DELAY);
        if (self.in_flight.take()).is_some_and(|commit| commit.is_for_liveness) {
            self.next_liveness_commit = now + COMMIT_INTERVAL;
        }
    }

    pub fn reply_to_all(&mut self, outcome: Result<(), Problem>, actions: &mut Actions) {
        self.waiting.reply_below(u64::MAX, outcome, actions);
    }

    pub fn deadline(&self, partitions: &Partitions) -> Option<Instant> {
        let reply = self.waiting.deadline();
        reply.into_iter().chain(self.next_commit(partitions)).min()
    }

    fn next_commit(&self, partitions: &Partitions) -> Option<Instant> {
        if !self.commits || self.is_in_flight() || self.is_held {
            None
        } else if self.retry_at.is_some() {
            self.retry_at
        } else if self.is_urgent {
            Some(self.last_begun)
        } else if partitions.has_changed {
            Some(
                self.last_begun
                    + if self.is_transactional {
                        TRANSACTION_INTERVAL
                    } else {
                        COMMIT_INTERVAL
                    },
            )
        } else {
            (!partitions.is_empty()).then_some(self.next_liveness_commit)
        }
    }

    /// `outage_since` is set while the circuit is open.
    pub fn advance(
        &mut self,
        now: Instant,
        outage_since: Option<Instant>,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        let cause = self.last_failure.as_deref().unwrap_or("no answer");
        self.waiting.fail_overdue(now, cause, actions);
        if self.next_commit(partitions).is_none_or(|due| now < due) {
            return;
        }
        self.is_urgent = false;
        self.retry_at = None;
        partitions.has_changed = false;
        let is_for_liveness = now >= self.next_liveness_commit;
        let mut versions = Vec::new();
        let mut commits = Vec::new();
        let notes = self.notes.notes(now, outage_since, partitions);
        for ((&epoch, state), notes) in partitions.commit_states().iter_mut().zip(notes) {
            let was_busy_until = std::mem::replace(&mut state.busy_until_ms, notes.busy_until_ms);
            let has_mark = notes.circuit_open_ms.is_some();
            let had_mark = std::mem::replace(&mut state.has_outage_mark, has_mark);
            if std::mem::take(&mut state.needs_recommit)
                || has_mark != had_mark
                || is_for_liveness
                || was_busy_until != notes.busy_until_ms
                || state.is_uncommitted()
            {
                versions.push((epoch, state.commit_version(), state.commit_position()));
                commits.push(Commit {
                    partition: state.id.clone(),
                    position: state.commit_position(),
                    progress: match self.stores_progress {
                        true => state.progress(),
                        false => ProgressMap::default(),
                    },
                    notes,
                    pauses: state.pauses.clone(),
                    tenure: state.tenure,
                    is_final: state.is_final,
                });
            }
        }
        if commits.is_empty() {
            return self.reply_to_all(Ok(()), actions);
        }
        self.in_flight = Some(CommitInFlight {
            versions,
            is_for_liveness,
        });
        self.count += 1;
        self.last_begun = now;
        if is_for_liveness {
            self.next_liveness_commit = now + LIVENESS_INTERVAL;
        }
        actions.push(Action::Commit(commits));
    }
}
