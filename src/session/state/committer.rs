//! When to commit, and what follows from the broker's answer.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{
    Action, Machine, Role, Tenure,
    lane::{Lane, Progress},
};
use crate::{
    groups::CommitMetadata,
    model::{
        FetchPosition, Problem, Reason, RetryState, StoredOffset, TopicId, TopicPartition, limits,
    },
    session::Event,
};

const INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Every partition is committed this often even if nothing moved. Kafka expires an offset by the
/// age of its commit, unless a classic group's members read it; and a session that has not joined
/// its group has no other way to show that it is alive.
const BEAT: Duration = Duration::from_secs(10);
/// How long a Commit or a Seek waits for the broker.
pub const REPLY_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub position: FetchPosition,
    pub retry_state: RetryState,
    /// The session is giving the partition up.
    pub is_final: bool,
}

impl Commit {
    /// As Kafka stores it. `session` has the words that are the same for all partitions.
    pub fn to_stored_offset(self, session: &CommitMetadata) -> (TopicPartition, StoredOffset) {
        let metadata = CommitMetadata {
            topic_id: self.topic_id,
            retry_state: self.retry_state,
            alive_ms: session.alive_ms.filter(|_| !self.is_final),
            ..*session
        };
        (self.partition, metadata.to_stored_offset(self.position))
    }
}

#[derive(Clone, Debug)]
pub enum CommitFailure {
    Retriable(String),
    /// No retry can cure it.
    Permanent(Problem),
}

pub struct Commits {
    /// At most one, since retries could reorder them.
    in_flight: Option<Vec<(Tenure, Progress)>>,
    /// How many were begun.
    pub count: u64,
    last_begun: Instant,
    next_beat: Instant,
    is_beat_in_flight: bool,
    retry_at: Option<Instant>,
    /// A commit point may have moved. Spares a look at every lane on every step.
    pub may_be_dirty: bool,
    /// Do not wait for the interval.
    pub urgent: bool,
    /// A commit has outlived its lane, so it may land after a new lane has looked up its place.
    pub has_strayed: bool,
    waiting: VecDeque<Waiting>,
    pub last_failure: Option<String>,
}

/// A Commit command, answered by a commit that began after it.
struct Waiting {
    command_id: String,
    count_before: u64,
    deadline: Instant,
}

impl Commits {
    pub fn new(now: Instant) -> Self {
        Self {
            in_flight: None,
            count: 0,
            last_begun: now,
            next_beat: now + BEAT,
            is_beat_in_flight: false,
            retry_at: None,
            may_be_dirty: false,
            urgent: false,
            has_strayed: false,
            waiting: VecDeque::new(),
            last_failure: None,
        }
    }

    /// Whether a commit has been answered that began after the first `count`.
    pub fn has_answer_after(&self, count: u64) -> bool {
        self.count - u64::from(self.in_flight.is_some()) > count
    }

    pub fn outlive(&mut self, gone: &BTreeSet<Tenure>) {
        self.has_strayed |= (self.in_flight.iter().flatten()).any(|(it, _)| gone.contains(it));
    }
}

impl Machine {
    /// The Commit command.
    pub fn commit(&mut self, now: Instant, command_id: String) {
        let refusal = if self.rules.role == Role::Groupless {
            Reason::NoGroup.because("a session without a group has nowhere to commit")
        } else if self.commits.waiting.len() >= limits::WAITING_COMMITS {
            Reason::TooManyCommits.because("too many Commit commands wait for the broker")
        } else {
            self.commits.urgent = true;
            return self.commits.waiting.push_back(Waiting {
                command_id,
                count_before: self.commits.count,
                deadline: now + REPLY_PATIENCE,
            });
        };
        self.reply(command_id, Err(refusal));
    }

    /// Answers [`Action::Commit`]. Does nothing if no commit is in flight.
    pub fn committed(&mut self, now: Instant, outcome: Result<(), CommitFailure>) {
        let Some(offsets) = self.commits.in_flight.take() else {
            return;
        };
        match outcome {
            Ok(()) => {
                let stored = |(tenure, progress @ (offset, _))| {
                    let lane = self.lanes.get_mut(&tenure)?;
                    let is_news = lane
                        .committed
                        .replace(progress)
                        .is_none_or(|(was, _)| was != offset);
                    is_news.then(|| (lane.partition.clone(), offset))
                };
                let offsets: Vec<_> = offsets.into_iter().filter_map(stored).collect();
                if !offsets.is_empty() {
                    self.emit(Event::Committed(offsets));
                }
                self.commits.last_failure = None;
                self.advance_seek(now);
                let count = self.commits.count;
                self.answer_commits(|waiting| waiting.count_before < count, &Ok(()));
            }
            Err(CommitFailure::Retriable(cause)) => {
                self.commits.last_failure = Some(cause);
                self.commits.retry_at = Some(now + RETRY_PAUSE);
                if self.commits.is_beat_in_flight {
                    self.commits.next_beat = now + INTERVAL;
                }
            }
            Err(CommitFailure::Permanent(problem)) => {
                self.fail_waiting_commits(&problem);
                self.spoil_close(problem.clone());
                self.abort(now, Err(problem));
                self.lose(&self.lanes.keys().copied().collect());
            }
        }
    }

    pub fn is_committing(&self) -> bool {
        self.commits.in_flight.is_some()
    }

    pub(super) fn must_commit(&self, lane: &Lane) -> bool {
        self.rules.role != Role::Groupless && lane.is_dirty()
    }

    pub(super) fn fail_waiting_commits(&mut self, problem: &Problem) {
        self.answer_commits(|_| true, &Err(problem.clone()));
    }

    pub(super) fn answer_commits_as_done(&mut self) {
        self.answer_commits(|_| true, &Ok(()));
    }

    fn answer_commits(&mut self, is_due: impl Fn(&Waiting) -> bool, outcome: &Result<(), Problem>) {
        while let Some(waiting) = self.commits.waiting.pop_front_if(|next| is_due(next)) {
            self.reply(waiting.command_id, outcome.clone());
        }
    }

    pub(super) fn commit_deadline(&self) -> Option<Instant> {
        let time_limit = self.commits.waiting.front().map(|next| next.deadline);
        time_limit.into_iter().chain(self.next_commit()).min()
    }

    fn next_commit(&self) -> Option<Instant> {
        let commits = &self.commits;
        if self.rules.role == Role::Groupless || commits.in_flight.is_some() {
            None
        } else if commits.retry_at.is_some() {
            commits.retry_at
        } else if commits.urgent {
            Some(commits.last_begun)
        } else if commits.may_be_dirty {
            Some(commits.last_begun + INTERVAL)
        } else {
            self.next_beat()
        }
    }

    fn next_beat(&self) -> Option<Instant> {
        (!self.lanes.is_empty()).then_some(self.commits.next_beat)
    }

    pub(super) fn advance_commits(&mut self, now: Instant) {
        if (self.commits.waiting.front()).is_some_and(|next| now >= next.deadline) {
            let cause = self.commits.last_failure.as_deref().unwrap_or("no answer");
            let message = format!("the commit is still being retried: {cause}");
            let problem = Reason::CommitFailed.because(message);
            self.answer_commits(|waiting| now >= waiting.deadline, &Err(problem));
        }
        if self.next_commit().is_none_or(|due| now < due) {
            return;
        }
        let liveness_sequence = self.next_beat().is_some_and(|due| now >= due);
        let lanes = || {
            self.lanes
                .iter()
                .filter(|(_, lane)| liveness_sequence || lane.wants_recommit || lane.is_dirty())
        };
        let offsets: Vec<_> = (lanes().map(|(&t, l)| (t, l.progress()))).collect();
        let commits = lanes().map(|(_, lane)| Commit {
            partition: lane.partition.clone(),
            topic_id: lane.topic_id,
            position: lane.commit_point(),
            retry_state: lane.retry_state(),
            is_final: lane.is_final,
        });
        let commits = commits.collect();
        for lane in self.lanes.values_mut() {
            lane.wants_recommit = false;
        }
        (self.commits.urgent, self.commits.may_be_dirty) = (false, false);
        self.commits.retry_at = None;
        if offsets.is_empty() {
            return self.answer_commits_as_done();
        }
        self.commits.in_flight = Some(offsets);
        self.commits.count += 1;
        self.commits.last_begun = now;
        self.commits.is_beat_in_flight = liveness_sequence;
        if liveness_sequence {
            self.commits.next_beat = now + BEAT;
        }
        self.actions.push(Action::Commit(commits));
    }
}
