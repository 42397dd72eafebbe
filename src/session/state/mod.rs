//! A session's decisions: what to send, what to commit, and when to let a partition go.
//!
//! It does no I/O and reads no clock. Tell it what happened, call [`Machine::step`], and carry out
//! the actions. It never learns where records come from.

mod answers;
mod ascending;
mod burials;
mod commits;
mod controls;
mod delivery;
mod drain;
mod intake;
mod lane;
mod ledger;
mod ownership;
mod retries;
#[cfg(test)]
mod tests;
mod unsettled;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use burials::Burials;
pub use burials::{DeadLetter, DeadLetterOutcome};
use commits::Commits;
pub use commits::{Commit, CommitFailure};
use controls::Seeking;
pub use controls::Sought;
use drain::{Closing, Drain};
pub use lane::Tenure;
use lane::{Complaints, Lane};
use ledger::Ledger;
pub use ownership::{LastProgress, Placement, Wanted};
use retries::Retries;

use super::{Event, Notice, Window};
use crate::model::{FetchPosition, Problem, TopicPartition};

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub role: Role,
    pub window: Window,
    pub auto_ack: bool,
    pub stop_at_end: bool,
    pub limit: Option<u64>,
    pub drain_timeout: Duration,
    /// Of any session.
    pub max_drain_timeout: Duration,
    pub retry: Option<Retry>,
    pub one_per_key: bool,
    pub start_paused: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Retry {
    /// Set if there is a dead-letter topic.
    pub max_attempts: Option<u32>,
}

impl Rules {
    fn max_attempts(&self) -> Option<u32> {
        self.retry?.max_attempts
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Groupless,
    /// Commits for a group of its own, which is deleted at its end.
    Broadcast,
    /// Commits for a group without joining it.
    Outsider,
    Member,
}

#[derive(Debug)]
pub enum Action {
    Emit(Event),
    /// Find where each begins, and answer with [`Machine::placed`].
    Place(Tenure, Wanted),
    /// Read from here, or stop. Records that were on their way must not arrive afterwards.
    Fetch(TopicPartition, Option<FetchPosition>),
    /// Find the partition's first offset, and answer with [`Machine::relocated`].
    Relocate(Tenure, TopicPartition),
    /// Answer with [`Machine::committed`].
    Commit(Vec<Commit>),
    /// Write these to the dead-letter topic, and answer with [`Machine::buried`].
    Bury(Vec<DeadLetter>),
    /// The last action.
    End(Result<(), Problem>),
}

/// Figures for ListSessions.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub delivered: u64,
    pub unacked: usize,
    pub oldest_unacked: Option<(TopicPartition, i64, Instant)>,
    /// Why that record last failed.
    pub last_nack_reason: Option<Arc<str>>,
}

pub struct Machine {
    rules: Rules,
    /// What the session should own. Unset until the first assignment.
    wanted: Option<Wanted>,
    /// Wanted, and waiting to learn where they begin, each under the request that asked.
    placing: BTreeMap<TopicPartition, Tenure>,
    owned: BTreeMap<TopicPartition, Tenure>,
    lanes: BTreeMap<Tenure, Lane>,
    last_tenure: Tenure,
    /// Lanes that have records to send, in the order of their turns.
    turns: VecDeque<Tenure>,
    /// The first of `turns` has a suspect, which waits until no record is out.
    suspect_waits: bool,
    queued_bytes: usize,
    /// What all lanes hold outside the window.
    held_bytes: usize,
    memory_limit: usize,
    /// Lanes not yet delivered up to the end that they had when assigned.
    behind: BTreeSet<Tenure>,
    ledger: Ledger,
    /// The last record that the client can have seen.
    taken_id: u64,
    retries: Retries,
    burials: Burials,
    /// Partitions that are assigned from now on begin paused.
    is_paused: bool,
    seeking: Option<Seeking>,
    commits: Commits,
    drains: Vec<Drain>,
    closing: Option<Closing>,
    /// The first Assigned has been sent.
    ready: bool,
    caught_up: bool,
    complaints: Complaints,
    /// Counts calls of [`Machine::step`].
    steps: u64,
    actions: Vec<Action>,
}

impl Machine {
    pub fn new(rules: Rules, now: Instant) -> Self {
        Self {
            rules,
            wanted: None,
            placing: BTreeMap::new(),
            owned: BTreeMap::new(),
            lanes: BTreeMap::new(),
            last_tenure: Tenure::default(),
            turns: VecDeque::new(),
            suspect_waits: false,
            queued_bytes: 0,
            held_bytes: 0,
            memory_limit: usize::MAX,
            behind: BTreeSet::new(),
            ledger: Ledger::default(),
            taken_id: 0,
            retries: Retries::default(),
            burials: Burials::default(),
            is_paused: false,
            seeking: None,
            commits: Commits::new(now),
            drains: Vec::new(),
            closing: None,
            ready: false,
            caught_up: false,
            complaints: Complaints::default(),
            steps: 0,
            actions: Vec::new(),
        }
    }

    /// Does all that is due. It starts no batch once `room` bytes of them are made.
    pub fn step(&mut self, now: Instant, room: usize) -> Vec<Action> {
        self.check_ack_timeout(now);
        self.end_delays(now);
        self.deliver(now, room);
        self.advance_burials(now);
        if self.rules.role != Role::Member {
            self.group_settled(now);
        }
        self.advance_seek(now);
        self.advance_drains(now);
        self.advance_commits(now);
        self.end_if_closed();
        self.steps += 1;
        std::mem::take(&mut self.actions)
    }

    /// When to call [`Machine::step`] if nothing happens before.
    pub fn next_deadline(&self) -> Option<Instant> {
        let drains = self.drains.iter().map(Drain::deadline);
        (drains
            .chain(self.ack_deadline())
            .chain(self.retries.deadline())
            .chain(self.burials.deadline())
            .chain(self.seeking.as_ref().map(|it| it.deadline))
            .chain(self.commit_deadline()))
        .min()
    }

    /// Whether CaughtUp waits only for [`Machine::group_settled`].
    pub fn is_at_the_end(&self) -> bool {
        let quiet = self.placing.is_empty() && self.drains.is_empty() && self.closing.is_none();
        self.ready && !self.caught_up && self.behind.is_empty() && quiet
    }

    /// Every partition has an owner, and no rebalance is under way.
    pub fn group_settled(&mut self, now: Instant) {
        if self.is_at_the_end() {
            self.caught_up = true;
            self.emit(Event::CaughtUp);
            if self.rules.stop_at_end {
                self.close(now, Ok(()));
            }
        }
    }

    pub fn partitions(&self) -> impl Iterator<Item = &TopicPartition> {
        self.owned.keys()
    }

    pub fn figures(&self) -> Figures {
        let out = self.ledger.oldest().map(|it| (it.at, it.tenure, it.offset));
        let oldest = out
            .into_iter()
            .chain(self.retries.failed.first().copied())
            .min();
        let oldest = oldest.and_then(|(since, tenure, offset)| {
            let lane = self.lanes.get(&tenure)?;
            Some((
                (lane.partition.clone(), offset, since),
                lane.unsettled.get(offset)?,
            ))
        });
        Figures {
            delivered: self.ledger.last_id(),
            unacked: self.ledger.window_records,
            last_nack_reason: oldest.as_ref().and_then(|(_, it)| it.reason.clone()),
            oldest_unacked: oldest.map(|(place, _)| place),
        }
    }

    /// A success is answered only if the client asked.
    pub fn reply(&mut self, command_id: String, outcome: Result<(), Problem>) {
        if !command_id.is_empty() || outcome.is_err() {
            let problem = outcome.err();
            self.emit(Event::Reply {
                command_id,
                problem,
            });
        }
    }

    pub fn notify(&mut self, notice: Notice) {
        self.emit(Event::Notice(notice));
    }

    /// Sends an event in its place among the machine's own.
    pub fn emit(&mut self, event: Event) {
        self.actions.push(Action::Emit(event));
    }
}
