//! One owned partition.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::Instant,
};

use super::unsettled::Unsettled;
use crate::model::{FetchPosition, Reason, Record, RetryState, TopicId, TopicPartition};

/// Names one spell of reading a partition, or one request to begin some. A late answer that
/// carries an old tenure matches nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tenure(u64);

impl Tenure {
    pub(super) fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Too far past its oldest unsettled record.
    Ahead,
    /// It holds all that it may outside the window.
    Crowded,
    /// Its place is not in the log, and the first offset is being looked up.
    Relocating,
    /// At a record that cannot be sent.
    Stuck,
    Leaving,
}

/// What a commit stores: the offset, and the revision of its marks.
pub type Progress = (i64, u64);

pub struct Lane {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub flow: Flow,
    pub is_paused: bool,
    /// A Seek has moved it, and has yet to be answered.
    pub is_seeking: bool,
    /// Every record before this was put in `queue`, or does not exist.
    pub fetched: FetchPosition,
    /// The step in which its source was last told what to read.
    pub steered_in: u64,
    /// Fetched and not yet looked at.
    pub queue: VecDeque<Record>,
    pub has_turn: bool,
    pub unsettled: Unsettled,
    /// Its part of the machine's `held_bytes`.
    pub counted_held_bytes: usize,
    /// Nacked records whose delay is over.
    pub due: BTreeSet<i64>,
    /// How many records wait for the client's answer.
    pub out: usize,
    /// How many dead letters are being written, or wait for their first try.
    pub burying: usize,
    /// The readable end when it was assigned.
    pub end: i64,
    /// What the broker is known to hold.
    pub committed: Option<Progress>,
    /// The next commit takes it even if nothing has moved.
    pub wants_recommit: bool,
    /// Its drain takes no more answers, so its commit point stands still.
    pub is_final: bool,
    pub complaints: Complaints,
}

impl Lane {
    pub fn new(
        partition: TopicPartition,
        topic_id: Option<TopicId>,
        start: FetchPosition,
        end: i64,
    ) -> Self {
        Self {
            partition,
            topic_id,
            flow: Flow::Open,
            is_paused: false,
            is_seeking: false,
            fetched: start,
            steered_in: 0,
            queue: VecDeque::new(),
            has_turn: false,
            unsettled: Unsettled::default(),
            counted_held_bytes: 0,
            due: BTreeSet::new(),
            out: 0,
            burying: 0,
            end,
            committed: None,
            wants_recommit: false,
            is_final: false,
            complaints: Complaints::default(),
        }
    }

    pub fn may_send(&self) -> bool {
        self.flow != Flow::Leaving && !self.is_paused && !self.is_seeking
    }

    pub fn is_fetching(&self) -> bool {
        self.flow == Flow::Open && self.may_send()
    }

    fn next_untaken(&self) -> FetchPosition {
        self.queue
            .front()
            .map_or(self.fetched, |next| next.position)
    }

    pub fn is_behind(&self) -> bool {
        let untaken = self.next_untaken().offset;
        self.unsettled.first_unsent().unwrap_or(untaken) < self.end
    }

    /// No record before this is unsettled or unsent.
    pub fn commit_point(&self) -> FetchPosition {
        let oldest = self.unsettled.oldest().map(|it| it.record.position);
        oldest.unwrap_or_else(|| self.next_untaken())
    }

    pub fn retry_state(&self) -> RetryState {
        self.unsettled.retry_state(self.next_untaken().offset)
    }

    pub fn progress(&self) -> Progress {
        (self.commit_point().offset, self.unsettled.revision())
    }

    pub fn is_dirty(&self) -> bool {
        self.committed != Some(self.progress())
    }

    /// Whether a drain has nothing left to wait for.
    pub fn is_answered(&self) -> bool {
        self.out == 0 && self.burying == 0
    }

    /// Forgets the queued records, which are to be fetched again, and returns their size.
    pub fn rewind(&mut self) -> usize {
        self.fetched = self.next_untaken();
        std::mem::take(&mut self.queue)
            .iter()
            .map(Record::size)
            .sum()
    }
}

/// Keeps each notice that could repeat to one a minute.
#[derive(Default)]
pub struct Complaints(HashMap<Reason, Instant>);

impl Complaints {
    pub fn allow(&mut self, now: Instant, reason: Reason) -> bool {
        let quiet = (self.0.get(&reason)).is_none_or(|&last| (now - last).as_secs() >= 60);
        if quiet {
            self.0.insert(reason, now);
        }
        quiet
    }
}
