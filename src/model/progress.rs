//! What a partition's next owner must know of the records above the committed offset.
//!
//! Invariant: a record counts as settled only under the leader epoch that it had when it was
//! settled. Kafka never gives one offset and epoch to two records, even across a truncation.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use super::{FetchPosition, TopicId};

/// What is known of an unsettled record's earlier deliveries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryState {
    pub attempts: u32,
    /// While it waits after a nack: when it is due, in milliseconds since 1970.
    pub due_ms: Option<i64>,
    pub disconnects: Disconnects,
}

/// How often a stream has broken with a record in flight, since the record was last answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Disconnects {
    #[default]
    None,
    One,
    /// It is redelivered in isolation, in a batch of at most this many records.
    Several(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProgressMap {
    /// Includes offsets that hold no record.
    pub settled: RangeSet<i64>,
    pub retries: RangeMap<i64, RetryState>,
    pub leader_epochs: RangeMap<i64, i32>,
}

impl ProgressMap {
    pub fn is_empty(&self) -> bool {
        self.settled.is_empty() && self.retries.is_empty()
    }

    /// It says nothing of this offset or later ones.
    pub fn end(&self) -> i64 {
        self.settled_end().max(self.retries_end())
    }

    pub fn settled_end(&self) -> i64 {
        self.settled.last().map_or(0, |range| range.end)
    }

    pub fn retries_end(&self) -> i64 {
        (self.retries.last_range_value()).map_or(0, |(range, _)| range.end)
    }

    pub fn settled_count(&self) -> i64 {
        self.settled.iter().map(|run| run.end - run.start).sum()
    }

    pub fn is_settled(&self, record: FetchPosition) -> bool {
        record.leader_epoch.is_some()
            && self.leader_epochs.get(&record.offset) == record.leader_epoch.as_ref()
            && self.settled.contains(&record.offset)
    }

    /// Whether the next owner will believe all that it lists as settled.
    pub fn is_verifiable(&self, topic_id: Option<TopicId>) -> bool {
        (self.settled.iter())
            .all(|run| topic_id.is_some() && self.leader_epochs.gaps(run).next().is_none())
    }

    /// Whether the map was made when another record had this one's offset.
    pub fn diverges_at(&self, record: FetchPosition) -> bool {
        let epoch = self.leader_epochs.get(&record.offset);
        epoch.is_some_and(|&epoch| Some(epoch) != record.leader_epoch)
    }

    pub fn retry_state(&self, offset: i64) -> RetryState {
        self.retries.get(&offset).copied().unwrap_or_default()
    }

    pub fn settle(&mut self, offsets: Range<i64>) {
        if !offsets.is_empty() {
            self.settled.insert(offsets);
        }
    }

    /// Adds what `other` says of `offsets`.
    pub fn copy_from(&mut self, other: &Self, offsets: Range<i64>) {
        if offsets.is_empty() {
            return;
        }
        let clip = |range: &Range<i64>| range.start.max(offsets.start)..range.end.min(offsets.end);
        let settled = other.settled.overlapping(&offsets);
        self.settled.extend(settled.map(clip));
        let retries = other.retries.overlapping(&offsets);
        (self.retries).extend(retries.map(|(range, state)| (clip(range), *state)));
        let epochs = other.leader_epochs.overlapping(&offsets);
        (self.leader_epochs).extend(epochs.map(|(range, epoch)| (clip(range), *epoch)));
    }

    /// What it says of `offsets` alone.
    pub fn within(&self, offsets: Range<i64>) -> Self {
        let mut part = Self::default();
        part.copy_from(self, offsets);
        part
    }
}

/// A record that the log is known to have.
#[derive(Clone, Copy, Debug)]
pub struct LoggedRecord {
    pub position: FetchPosition,
    /// From here up to the record, the log has no other.
    pub gap_start: i64,
}

/// How a record that no session holds is settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    /// It is the next to be read, so reading goes on here instead.
    Advance(FetchPosition),
    /// By its leader epoch, in the progress map.
    Mark(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotPending {
    #[error("it is settled already: acked, skipped, dead-lettered or in the retry topic")]
    Settled,
    #[error("the log has no record at that offset")]
    NoRecord,
    #[error("the group has not got so far, and reads on from offset {0}")]
    NotReached(i64),
}

impl ProgressMap {
    /// `next` is the next offset to be read. A record is pending if it comes next, or if an earlier
    /// owner got as far.
    pub fn plan_skip(
        &self,
        next: i64,
        offset: i64,
        logged: Option<LoggedRecord>,
    ) -> Result<Skip, NotPending> {
        if offset < next || logged.is_some_and(|logged| self.is_settled(logged.position)) {
            return Err(NotPending::Settled);
        }
        let LoggedRecord {
            position,
            gap_start,
        } = logged.ok_or(NotPending::NoRecord)?;
        match position.leader_epoch {
            _ if gap_start <= next => Ok(Skip::Advance(FetchPosition {
                offset: offset + 1,
                ..position
            })),
            Some(epoch) if offset <= self.end() && !self.diverges_at(position) => {
                Ok(Skip::Mark(epoch))
            }
            _ => Err(NotPending::NotReached(next)),
        }
    }

    /// `offsets` is not empty.
    pub fn mark_settled(&mut self, offsets: Range<i64>, leader_epoch: i32) {
        self.settle(offsets.clone());
        self.retries.remove(offsets.clone());
        self.leader_epochs.insert(offsets, leader_epoch);
    }
}

/// Names one client's unbroken hold on a partition. A takeover keeps it. A Seek or a new owner draws
/// another at random, and a reset removes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tenure(pub u64);

/// What a session's commit tells the lag monitor. Times are in milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SessionNotes {
    /// Set for a partition of the group's retry topic.
    pub retry_backlog: Option<RetryBacklog>,
    /// Until then, a long job or a scheduled retry explains why the offset stays.
    pub busy_until_ms: Option<i64>,
    pub dead_letters: Option<DeadLetterCount>,
    /// Since when the session's circuit is open.
    pub circuit_open_ms: Option<i64>,
}

/// Of a partition, since it was assigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeadLetterCount {
    pub count: u32,
    /// Where the assignment began.
    pub first_offset: i64,
    pub last_ms: i64,
}

/// What the commit of a retry topic's partition says of the records that its owner has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryBacklog {
    /// How many are due, and not settled.
    pub due: i64,
    /// When the next of the others is due, in milliseconds since 1970.
    pub next_due_ms: Option<i64>,
}
