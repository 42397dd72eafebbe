//! One assigned partition: its fetch position, its queue and its pending records.
//!
//! Invariant: every record before [`PartitionState::commit_position`] is settled.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::pending::PendingRecords;
use crate::model::{FetchPosition, Reason, Record, RetryState, TopicIdPartition};

const NOTICE_INTERVAL: Duration = Duration::from_secs(60);

/// Whether a partition is fetched, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Fetching,
    /// It is `max_ahead` records past its oldest pending record.
    MaxAhead,
    /// The records that wait outside the window have filled their buffer.
    KeyBufferFull,
    /// Its fetch position is not in the log, and the log start offset is being looked up.
    ResettingOffset,
    /// The next record is too large to send, or cannot be decoded.
    Blocked,
    Revoking,
}

/// What a commit stores: the offset, and the revision of the retry state.
pub type CommitVersion = (i64, u64);

pub struct PartitionState {
    pub id: TopicIdPartition,
    pub status: Status,
    pub is_paused: bool,
    /// A Seek has moved it, and has yet to be answered.
    pub is_seeking: bool,
    /// Every record before this was put in the queue, or does not exist.
    pub fetch_position: FetchPosition,
    /// Fetched, and not yet pending.
    queue: VecDeque<Record>,
    pub queued_bytes: usize,
    pub pending: PendingRecords,
    /// The last stable offset or the high watermark, when it was assigned.
    pub end_offset: i64,
    /// The log may now end before `end_offset`.
    pub was_truncated: bool,
    /// What the broker is known to hold.
    pub committed: Option<CommitVersion>,
    /// The next commit includes it even if nothing has changed.
    pub needs_recommit: bool,
    /// Its drain takes no more answers, so its commit position does not change.
    pub is_final: bool,
    pub notices: NoticeLimiter,
}

impl PartitionState {
    pub fn new(id: TopicIdPartition, start: FetchPosition, end_offset: i64) -> Self {
        Self {
            id,
            status: Status::Fetching,
            is_paused: false,
            is_seeking: false,
            fetch_position: start,
            queue: VecDeque::new(),
            queued_bytes: 0,
            pending: PendingRecords::default(),
            end_offset,
            was_truncated: false,
            committed: None,
            needs_recommit: false,
            is_final: false,
            notices: NoticeLimiter::default(),
        }
    }

    pub fn may_send(&self) -> bool {
        self.status != Status::Revoking && !self.is_paused && !self.is_seeking
    }

    pub fn is_fetching(&self) -> bool {
        self.status == Status::Fetching && self.may_send()
    }

    /// Skips records that were fetched before.
    pub fn enqueue(&mut self, mut records: Vec<Record>) {
        let next = self.fetch_position.offset;
        records.drain(..records.partition_point(|record| record.position.offset < next));
        self.fetch_position = records.last().map_or(self.fetch_position, Record::next);
        self.queued_bytes += records.iter().map(Record::size).sum::<usize>();
        match self.queue.is_empty() {
            true => self.queue = records.into(),
            false => self.queue.extend(records),
        }
    }

    pub fn queued_count(&self) -> usize {
        self.queue.len()
    }

    pub fn peek(&self) -> Option<&Record> {
        self.queue.front()
    }

    /// Takes the record that [`PartitionState::peek`] gave.
    pub fn dequeue(&mut self) -> Record {
        let Some(record) = self.queue.pop_front() else {
            unreachable!("the queue of {} is empty", self.id.name);
        };
        self.queued_bytes -= record.size();
        if self.queue.is_empty() {
            // Each of very many partitions would otherwise keep the room that it once needed.
            self.queue = VecDeque::new();
        }
        record
    }

    /// Drops the queue, whose records are fetched again. They would take other partitions' room.
    pub fn rewind(&mut self) {
        self.fetch_position = self.next_queued();
        self.queue = VecDeque::new();
        self.queued_bytes = 0;
    }

    pub fn stop(&mut self, status: Status) {
        self.status = status;
        self.rewind();
    }

    fn next_queued(&self) -> FetchPosition {
        (self.peek()).map_or(self.fetch_position, |record| record.position)
    }

    /// Whether a record before `end_offset` has yet to be sent.
    pub fn is_behind(&self) -> bool {
        let unsent = self.pending.by_state.unsent.first().copied();
        unsent.unwrap_or(self.next_queued().offset) < self.end_offset
    }

    pub fn commit_position(&self) -> FetchPosition {
        let oldest = self.pending.oldest();
        oldest.map_or_else(|| self.next_queued(), |pending| pending.record.position)
    }

    pub fn retry_state(&self) -> RetryState {
        self.pending.retry_state(self.next_queued().offset)
    }

    pub fn commit_version(&self) -> CommitVersion {
        (self.commit_position().offset, self.pending.revision)
    }

    pub fn is_uncommitted(&self) -> bool {
        self.committed != Some(self.commit_version())
    }
}

/// Allows one notice a minute for each reason.
#[derive(Default)]
pub struct NoticeLimiter(HashMap<Reason, Instant>);

impl NoticeLimiter {
    pub fn allow(&mut self, now: Instant, reason: Reason) -> bool {
        let is_due = (self.0.get(&reason)).is_none_or(|&last| now - last >= NOTICE_INTERVAL);
        if is_due {
            self.0.insert(reason, now);
        }
        is_due
    }
}
