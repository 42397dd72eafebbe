//! Letting partitions go in good order: stop, wait for acks, commit, release.
//!
//! A rebalance, Close and shutdown all come through here.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{Action, Machine, Role, Tenure, lane::Flow};
use crate::{
    model::{Problem, Reason, TopicPartition},
    session::Event,
};

/// How long the last commit may take. One that has acks to store also gets as long as the longest
/// drain, since Kafka answers no commit of a member whose join waits for another member's drain.
const COMMIT_PATIENCE: Duration = Duration::from_secs(4);
/// How long an end that waits for no ack waits for dead letters, which would be written twice.
const BURIAL_PATIENCE: Duration = Duration::from_secs(2);

pub struct Drain {
    tenures: BTreeSet<Tenure>,
    phase: Phase,
    deadline: Instant,
    /// When partitions whose acks are not stored are given up as lost.
    commit_deadline: Instant,
    /// Set if it waits for one attempt at a commit even though nothing has moved: how many commits
    /// began before that.
    recommit_after: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Acks,
    /// No ack can come.
    Burials,
    Commit,
}

impl Drain {
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Takes these lanes out, and says whether any are left.
    pub fn remains_without(&mut self, gone: &BTreeSet<Tenure>) -> bool {
        self.tenures.retain(|tenure| !gone.contains(tenure));
        !self.tenures.is_empty()
    }
}

pub struct Closing {
    /// Unset once the session has ended.
    outcome: Option<Result<(), Problem>>,
    /// The Close command that began it.
    command_id: String,
}

impl Machine {
    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    /// The Close command, which is answered when the drain is over.
    pub fn close_command(&mut self, now: Instant, command_id: String) {
        self.close(now, Ok(()));
        match self.closing.as_mut().filter(|c| c.command_id.is_empty()) {
            Some(closing) => closing.command_id = command_id,
            None => self.reply(command_id, Ok(())),
        }
    }

    /// Drains every partition, and then ends with `outcome` unless an earlier one stands.
    pub fn close(&mut self, now: Instant, outcome: Result<(), Problem>) {
        self.close_within(now, self.rules.drain_timeout, outcome);
    }

    /// Closes without waiting for acks. What is acked already is still committed.
    pub(super) fn abort(&mut self, now: Instant, outcome: Result<(), Problem>) {
        self.close_within(now, Duration::ZERO, outcome);
        self.ledger.forget(|_| true);
        self.lanes.values_mut().for_each(|lane| lane.out = 0);
        for drain in self.drains.iter_mut().filter(|d| d.phase == Phase::Acks) {
            (drain.phase, drain.deadline) = (Phase::Burials, now + BURIAL_PATIENCE);
        }
    }

    fn close_within(&mut self, now: Instant, grace: Duration, outcome: Result<(), Problem>) {
        if self.closing.is_none() {
            self.closing = Some(Closing {
                outcome: Some(outcome),
                command_id: String::new(),
            });
            self.placing.clear();
            self.drain(now, grace, |_| true);
        }
    }

    /// A close that would have ended well ends with this problem instead.
    pub(super) fn spoil_close(&mut self, problem: Problem) {
        if let Some(Closing {
            outcome: Some(outcome @ Ok(())),
            ..
        }) = &mut self.closing
        {
            *outcome = Err(problem);
        }
    }

    pub(super) fn drain(
        &mut self,
        now: Instant,
        grace: Duration,
        goes: impl Fn(&TopicPartition) -> bool,
    ) {
        let (tenures, partitions): (BTreeSet<_>, Vec<_>) = (self.lanes.iter())
            .filter(|(_, lane)| lane.flow != Flow::Leaving && goes(&lane.partition))
            .map(|(&tenure, lane)| (tenure, lane.partition.clone()))
            .unzip();
        if tenures.is_empty() {
            return;
        }
        for &tenure in &tenures {
            self.halt(tenure, |lane| lane.flow = Flow::Leaving);
        }
        self.emit(Event::Revoking(partitions, grace));
        self.drains.push(Drain {
            tenures,
            phase: Phase::Acks,
            deadline: now + grace,
            commit_deadline: now + self.rules.max_drain_timeout + COMMIT_PATIENCE,
            recommit_after: None,
        });
    }

    pub(super) fn advance_drains(&mut self, now: Instant) {
        let mut answered = BTreeSet::new();
        // Kafka's retention of an offset then counts from the drain.
        let recommits = matches!(self.rules.role, Role::Member | Role::Outsider);
        for drain in self.drains.iter_mut().filter(|d| d.phase != Phase::Commit) {
            let mut lanes = drain.tenures.iter().filter_map(|t| self.lanes.get(t));
            if now >= drain.deadline || lanes.all(|lane| lane.is_answered()) {
                answered.extend(&drain.tenures);
                (drain.phase, drain.deadline) = (Phase::Commit, now + COMMIT_PATIENCE);
                drain.recommit_after = recommits.then_some(self.commits.count);
            }
        }
        if !answered.is_empty() {
            // From here the commit points stand still, so that the drain can end.
            self.freeze(&answered);
            for tenure in answered {
                self.lanes.entry(tenure).and_modify(|lane| {
                    lane.is_final = true;
                    lane.wants_recommit = recommits;
                });
            }
            self.commits.urgent = true;
        }
        for drain in self.drains.iter_mut().filter(|d| d.phase == Phase::Commit) {
            if now >= drain.deadline {
                drain.deadline = drain.deadline.max(drain.commit_deadline);
                drain.recommit_after = None;
            }
        }
        while let Some((tenures, stored)) = self.finished_drain(now) {
            if stored {
                self.release(&tenures, false);
            } else {
                let cause = self.commits.last_failure.as_deref().unwrap_or("no answer");
                let message = format!("the last commit failed, so records may repeat: {cause}");
                self.spoil_close(Reason::CommitFailed.because(message));
                self.lose(&tenures);
            }
            self.request_placements();
        }
    }

    /// A drain that is over, and whether its last commit was stored.
    fn finished_drain(&self, now: Instant) -> Option<(BTreeSet<Tenure>, bool)> {
        let mut committing = self.drains.iter().filter(|d| d.phase == Phase::Commit);
        committing.find_map(|drain| {
            let mut lanes = drain.tenures.iter().filter_map(|t| self.lanes.get(t));
            let stored = !lanes.any(|lane| self.must_commit(lane));
            let has_tried =
                (drain.recommit_after).is_none_or(|count| self.commits.has_answer_after(count));
            (stored && has_tried || now >= drain.deadline).then(|| (drain.tenures.clone(), stored))
        })
    }

    pub(super) fn end_if_closed(&mut self) {
        if let Some(closing) = self.closing.as_mut().filter(|_| self.lanes.is_empty())
            && let Some(outcome) = closing.outcome.take()
        {
            let command_id = std::mem::take(&mut closing.command_id);
            self.answer_commits_as_done();
            if !command_id.is_empty() {
                self.reply(command_id, outcome.clone());
            }
            self.actions.push(Action::End(outcome));
        }
    }
}
