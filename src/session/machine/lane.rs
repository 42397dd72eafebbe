//! One owned partition.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use crate::model::{Cursor, Partition, Record, TopicId};

/// Names one spell of owning a partition, or one request to begin some. A late answer that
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
    Fetching,
    /// Too far past its oldest unsettled record.
    Ahead,
    /// Its place is not in the log, and the first offset is being looked up.
    Relocating,
    /// At a record that cannot be sent.
    Stuck,
    Leaving,
}

pub struct Lane {
    pub partition: Partition,
    pub topic_id: Option<TopicId>,
    pub flow: Flow,
    /// Every record before this was put in `queue`, or does not exist.
    pub fetched: Cursor,
    /// Fetched and not yet sent.
    pub queue: VecDeque<Record>,
    /// Sent and not settled: the leader epoch and the place in `sent_count`, by offset.
    unsettled: BTreeMap<i64, (Option<i32>, u64)>,
    sent_count: u64,
    /// The readable end when it was assigned.
    pub end: i64,
    /// What the broker is known to hold.
    pub committed: Option<i64>,
    /// When a notice that could repeat was last sent.
    last_complaint: Option<Instant>,
}

impl Lane {
    pub fn new(partition: Partition, topic_id: Option<TopicId>, start: Cursor, end: i64) -> Self {
        Self {
            partition,
            topic_id,
            flow: Flow::Fetching,
            fetched: start,
            queue: VecDeque::new(),
            unsettled: BTreeMap::new(),
            sent_count: 0,
            end,
            committed: None,
            last_complaint: None,
        }
    }

    pub fn next_unsent(&self) -> Cursor {
        self.queue.front().map_or(self.fetched, |next| next.cursor)
    }

    /// No record before this is unsettled or unsent.
    pub fn commit_point(&self) -> Cursor {
        match self.unsettled.first_key_value() {
            Some((&offset, &(leader_epoch, _))) => Cursor {
                offset,
                leader_epoch,
            },
            None => self.next_unsent(),
        }
    }

    pub fn is_dirty(&self) -> bool {
        self.committed != Some(self.commit_point().offset)
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// How many records a restart would repeat.
    pub fn ahead(&self) -> u64 {
        let oldest = self.unsettled.first_key_value();
        oldest.map_or(0, |(_, &(_, place))| self.sent_count - place)
    }

    pub fn sent(&mut self, cursor: Cursor) {
        (self.unsettled).insert(cursor.offset, (cursor.leader_epoch, self.sent_count));
        self.sent_count += 1;
    }

    pub fn settle(&mut self, offset: i64) {
        self.unsettled.remove(&offset);
    }

    /// Forgets the unsent records, which are to be fetched again, and returns their size.
    pub fn rewind(&mut self) -> usize {
        self.fetched = self.next_unsent();
        std::mem::take(&mut self.queue)
            .iter()
            .map(Record::size)
            .sum()
    }

    /// Whether a notice that could repeat may be sent now.
    pub fn may_complain(&mut self, now: Instant) -> bool {
        let quiet = (self.last_complaint).is_none_or(|last| (now - last).as_secs() >= 60);
        if quiet {
            self.last_complaint = Some(now);
        }
        quiet
    }
}
