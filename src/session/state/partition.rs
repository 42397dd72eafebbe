//! One assigned partition: its fetch position, its queue and its pending records.
//!
//! Invariant: every record before [`PartitionState::commit_position`] is settled.

use std::{collections::VecDeque, sync::Arc};

use rangemap::RangeMap;

use super::{clock::WallClock, keys::Keys, notices::NoticeLimiter, pending::PendingRecords};
use crate::model::{
    DeadLetterCount, FetchPosition, Pauses, ProgressMap, Record, RetryBacklog, Tenure,
    TopicIdPartition,
};

/// Whether a partition is fetched, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Fetching,
    /// It is `max_ahead` records past its oldest pending record.
    MaxAhead,
    /// Its progress map could outgrow a commit.
    ProgressMapFull,
    /// A transaction cannot commit until gaps among the acks have closed.
    AwaitingCommit,
    /// Other partitions first send what their last owner left unsettled.
    Deferred,
    /// The records that wait outside the window have filled their buffer.
    HoldBufferFull,
    /// Its fetch position is not in the log, and the log start offset is being looked up.
    ResettingOffset,
    /// The next record is too large to send, cannot be decoded, or is not for this client.
    Blocked,
    /// It belongs to a queue, whose records come with their locks.
    Shared,
    Revoking,
}

impl Status {
    /// Whether the partition goes on by itself once enough of its records are settled.
    pub fn waits_for_acks(self) -> bool {
        matches!(
            self,
            Self::MaxAhead | Self::ProgressMapFull | Self::HoldBufferFull
        )
    }
}

/// What a commit stores: the offset, and the revision of the progress map.
pub type CommitVersion = (i64, u64);

/// How far a partition has gone past its oldest pending record.
#[derive(Clone, Copy)]
pub struct Lead {
    pub oldest_offset: i64,
    /// Of the next record of the queue.
    pub next_offset: i64,
    /// How many records have left the queue from the oldest pending one on.
    pub taken: u64,
    /// How many of those have never been sent.
    pub unsent: u64,
    /// How many of those are not settled.
    pub pending: u64,
}

impl Lead {
    /// How many records a consumer would repeat that knows only the committed offset.
    #[inline]
    pub fn ahead(self) -> u64 {
        self.taken - self.unsent
    }

    /// Roughly the most bits that the settled offsets take in the progress map, in whatever order
    /// the pending records are acked: as a bitset, or as runs.
    pub fn progress_bits(self) -> u64 {
        let span = self.next_offset.abs_diff(self.oldest_offset);
        let count = self.pending.max(1);
        span.min(count * u64::from((span / count).max(1).ilog2() + 5))
    }
}

pub struct PartitionState {
    pub id: TopicIdPartition,
    pub status: Status,
    /// By its client.
    pub is_paused: bool,
    pub pauses: Pauses,
    /// One of those is in force.
    pub is_paused_by_operator: bool,
    /// A Seek has moved it, and has yet to be answered.
    pub is_seeking: bool,
    /// It is resumed if that Seek succeeds.
    pub resumes_after_seek: bool,
    /// The client has yet to confirm its assignment, and may choose another start.
    pub is_unconfirmed: bool,
    /// It is a partition of one of the group's retry topics.
    pub is_retry: bool,
    /// The session closes at CaughtUp, so that waits for the retries that are due.
    pub finishes_due_retries: bool,
    /// It is [`Status::Deferred`] once past the inherited retries.
    pub is_recovering: bool,
    /// A record, or the client's surplus, has held it back. Until the queue has been sent, it is not fetched, and
    /// its queue takes no room from the other partitions.
    pub is_parked: bool,
    /// The fetcher has been told to start it.
    pub was_started: bool,
    /// Every record before this was put in the queue, or does not exist.
    pub fetch_position: FetchPosition,
    /// Fetched, and not yet pending.
    queue: VecDeque<Record>,
    pub queued_bytes: usize,
    pub pending: PendingRecords,
    /// From the last owner's commit. It counts for the records that have not left the queue.
    pub inherited: ProgressMap,
    /// Of the fetched records, from the commit position on.
    leader_epochs: RangeMap<i64, i32>,
    /// The last stable offset or the high watermark, when it was assigned or at CatchUp. `Open.end`
    /// may lower it.
    pub end_offset: i64,
    /// When it was assigned. Records before it may wait behind an open transaction.
    pub high_watermark: i64,
    /// Nothing is read from `end_offset` on.
    pub stops_at_end: bool,
    /// As the client last heard in Assigned or Progress.
    pub reported_offset: i64,
    /// The log may now end before `end_offset`.
    pub was_truncated: bool,
    /// What the broker is known to hold.
    pub committed: Option<CommitVersion>,
    /// The next commit includes it even if nothing has changed.
    pub needs_recommit: bool,
    /// Its drain takes no more answers, so its commit position does not change.
    pub is_final: bool,
    /// For a retry partition, as it was then.
    pub final_backlog: Option<RetryBacklog>,
    /// As its last commit said.
    pub busy_until_ms: Option<i64>,
    pub has_outage_mark: bool,
    pub dead_letters: DeadLetterCount,
    pub notices: NoticeLimiter,
    /// Set if the session can be taken over.
    pub tenure: Option<Tenure>,
}

impl PartitionState {
    pub fn new(id: TopicIdPartition, start: FetchPosition, end_offset: i64) -> Self {
        Self {
            id,
            status: Status::Fetching,
            is_paused: false,
            pauses: Pauses::default(),
            is_paused_by_operator: false,
            is_seeking: false,
            resumes_after_seek: false,
            is_unconfirmed: false,
            is_retry: false,
            finishes_due_retries: false,
            is_recovering: false,
            is_parked: false,
            was_started: false,
            fetch_position: start,
            queue: VecDeque::new(),
            queued_bytes: 0,
            pending: PendingRecords::default(),
            inherited: ProgressMap::default(),
            leader_epochs: RangeMap::new(),
            end_offset,
            high_watermark: 0,
            stops_at_end: false,
            reported_offset: start.offset,
            was_truncated: false,
            committed: None,
            needs_recommit: false,
            is_final: false,
            final_backlog: None,
            busy_until_ms: None,
            has_outage_mark: false,
            dead_letters: DeadLetterCount {
                count: 0,
                first_offset: start.offset,
                last_ms: 0,
            },
            notices: NoticeLimiter::default(),
            tenure: None,
        }
    }

    /// The state that replaces this one when the client moves the partition.
    pub fn moved_to(&self, position: FetchPosition) -> Self {
        Self {
            is_paused: self.is_paused,
            pauses: self.pauses.clone(),
            is_paused_by_operator: self.is_paused_by_operator,
            was_truncated: self.was_truncated,
            high_watermark: self.high_watermark,
            ..Self::new(self.id.clone(), position, self.end_offset)
        }
    }

    pub fn may_send(&self) -> bool {
        self.status != Status::Revoking
            && !self.is_paused
            && !self.is_paused_by_operator
            && !self.is_seeking
            && !self.is_unconfirmed
    }

    /// Whether the queue has a record, and the partition's order lets that leave it.
    pub fn may_send_queued(&self) -> bool {
        self.may_send()
            && self.peek().is_some()
            && !self.status.waits_for_acks()
            && self.pending.last_sendable().is_none()
    }

    /// How many of its records the order keeps behind others.
    pub fn held_back(&self) -> usize {
        match self.pending.last_sendable() {
            Some(_) => self.pending.by_state.untried_due.len() + self.queue.len(),
            None => self.pending.by_state.waiting_for_key,
        }
    }

    /// The memory of its records outside the window: in the room that all partitions' queues
    /// share, and apart from that.
    pub fn queued_and_held_bytes(&self) -> (usize, usize) {
        let held = self.pending.by_state.held_bytes;
        if self.is_parked {
            (0, held + self.queued_bytes)
        } else {
            (self.queued_bytes, held)
        }
    }

    pub fn is_fetching(&self) -> bool {
        self.status == Status::Fetching
            && !self.is_parked
            && self.may_send()
            && !self.is_beyond_end(self.fetch_position.offset)
    }

    fn is_beyond_end(&self, offset: i64) -> bool {
        self.stops_at_end && offset >= self.end_offset
    }

    /// No record before `position` remains to be queued.
    pub fn advance_to(&mut self, mut position: FetchPosition) {
        if self.is_beyond_end(position.offset) {
            position.offset = self.end_offset;
        }
        if position.offset >= self.fetch_position.offset {
            self.fetch_position = position;
        }
    }

    /// Skips records that were fetched before.
    pub fn enqueue(&mut self, mut records: Vec<Record>) {
        let next = self.fetch_position.offset;
        records.drain(..records.partition_point(|record| record.position.offset < next));
        let wanted = records.partition_point(|record| !self.is_beyond_end(record.position.offset));
        let beyond = records.drain(wanted..).next();
        self.note_leader_epochs(&records);
        self.fetch_position = records.last().map_or(self.fetch_position, Record::next);
        if let Some(record) = beyond {
            self.advance_to(record.position);
        }
        self.queued_bytes += records.iter().map(Record::size).sum::<usize>();
        match self.queue.is_empty() {
            true => self.queue = records.into(),
            false => self.queue.extend(records),
        }
    }

    /// Offsets that hold no record get the epoch of the next one that does, which vouches for them.
    fn note_leader_epochs(&mut self, records: &[Record]) {
        let known_end = (self.leader_epochs.last_range_value()).map(|(range, _)| range.end);
        let mut start = self
            .fetch_position
            .offset
            .min(known_end.unwrap_or(i64::MAX));
        for run in records.chunk_by(|a, b| a.position.leader_epoch == b.position.leader_epoch) {
            let end = run[run.len() - 1].next();
            match end.leader_epoch {
                Some(epoch) => self.leader_epochs.insert(start..end.offset, epoch),
                None => self.leader_epochs.remove(start..end.offset),
            }
            start = end.offset;
        }
        if self.leader_epochs.len() > 1 {
            (self.leader_epochs).remove(i64::MIN..self.commit_position().offset);
        }
    }

    /// For a fetched record from the commit position on. Unset if it has no leader epoch.
    pub fn position_of(&self, offset: i64) -> Option<FetchPosition> {
        let leader_epoch = Some(*self.leader_epochs.get(&offset)?);
        Some(FetchPosition {
            offset,
            leader_epoch,
        })
    }

    pub fn peek(&self) -> Option<&Record> {
        self.queue.front()
    }

    /// Drops the record that [`PartitionState::peek`] gave.
    pub fn dequeue(&mut self) {
        let size = self.peek().map_or(0, Record::size);
        self.take_queued(1, size);
    }

    /// The queue, and the keys that its records would have to wait for.
    pub fn queue_and_keys(&mut self) -> (&VecDeque<Record>, &mut Keys) {
        (&self.queue, &mut self.pending.keys)
    }

    /// Takes the first `count` records of the queue, whose sizes add up to `bytes`.
    pub fn take_queued(&mut self, count: usize, bytes: usize) -> Arc<[Record]> {
        // A range has an exact length, so the records are moved straight into the result.
        let take =
            |_| (self.queue.pop_front()).unwrap_or_else(|| unreachable!("too few are queued"));
        let records = (0..count).map(take).collect();
        self.queued_bytes -= bytes;
        if self.queue.is_empty() {
            // Each of very many partitions would otherwise keep the room that it once needed.
            self.queue = VecDeque::new();
        }
        records
    }

    /// Drops the queue, whose records are fetched again. They would take other partitions' room.
    pub fn rewind(&mut self) {
        self.fetch_position = self.next_queued();
        self.queue = VecDeque::new();
        self.queued_bytes = 0;
    }

    /// A partition that only waits for acks keeps its queue, which it soon needs.
    pub fn stop(&mut self, status: Status) {
        self.status = status;
        match status.waits_for_acks() {
            true => self.is_parked = true,
            false => self.rewind(),
        }
    }

    /// The queue is fetched again, and so is whatever had stopped the fetch after it.
    pub fn drop_queue_if_paused(&mut self) {
        if (self.is_paused || self.is_paused_by_operator) && self.peek().is_some() {
            self.stop(Status::Fetching);
        }
    }

    /// Settles the record that would leave the queue next, fetched or not. `after` follows it.
    pub fn pass_next_record(&mut self, after: FetchPosition) {
        let first = self.next_queued().offset;
        if self.peek().is_some() {
            self.dequeue();
        } else {
            self.fetch_position = after;
        }
        if let Some(epoch) = after.leader_epoch {
            self.leader_epochs.insert(first..after.offset, epoch);
        }
        self.pending.skip(after.offset - 1);
    }

    pub fn next_queued(&self) -> FetchPosition {
        (self.peek()).map_or(self.fetch_position, |record| record.position)
    }

    pub fn first_unsent(&self) -> FetchPosition {
        let unsent = self.pending.by_state.unsent.first();
        unsent.map_or_else(
            || self.next_queued(),
            |&offset| self.pending[offset].record.position,
        )
    }

    /// Whether a record before `end_offset` has yet to be sent.
    pub fn is_behind(&self) -> bool {
        // Records that are not due can stop a retry partition for hours.
        let is_held_up = self.status == Status::Blocked
            || self.pending.last_sendable().is_some()
            || self.status != Status::Fetching && self.pending.by_state.held_bytes > 0;
        self.is_unconfirmed
            || (!self.is_retry || self.finishes_due_retries && !is_held_up)
                && self.first_unsent().offset < self.end_offset
    }

    pub fn commit_position(&self) -> FetchPosition {
        let oldest = self.pending.oldest();
        oldest.map_or_else(|| self.next_queued(), |oldest| oldest.position())
    }

    /// What the next owner must know of the records from the commit position on.
    pub fn progress(&self) -> ProgressMap {
        let mut map = self.pending.progress();
        if !map.is_empty() {
            let offsets = self.commit_position().offset..map.end();
            let epochs = ProgressMap {
                leader_epochs: self.leader_epochs.clone(),
                ..ProgressMap::default()
            };
            map.copy_from(&epochs, offsets);
        }
        map.copy_from(&self.inherited, self.next_queued().offset..i64::MAX);
        map
    }

    pub fn retry_backlog(&self, clock: WallClock) -> RetryBacklog {
        (self.final_backlog).unwrap_or_else(|| self.pending.retry_backlog(clock))
    }

    pub fn lead(&self) -> Lead {
        Lead {
            oldest_offset: self.commit_position().offset,
            next_offset: self.next_queued().offset,
            taken: self.pending.taken(),
            unsent: self.pending.by_state.unsent.len() as u64,
            pending: self.pending.count(),
        }
    }

    pub fn commit_version(&self) -> CommitVersion {
        (self.commit_position().offset, self.pending.revision)
    }

    pub fn is_uncommitted(&self) -> bool {
        self.committed != Some(self.commit_version())
    }
}
