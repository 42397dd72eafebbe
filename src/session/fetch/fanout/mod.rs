//! Holds the newest records of each partition that the shared reader reads, and how far each
//! subscriber has got in them. A subscriber is a session. Does no I/O.
//!
//! Invariants:
//! - The reader never waits for a subscriber. One whose position has left the buffer is evicted.
//! - A subscriber joins only with the buffer's leader epoch, so both have read the same log.

mod filling;
mod index;
mod indexed;
mod subscribing;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Instant,
};

use index::FilterIndex;

use crate::{
    kafka::{Error, PositionChanges, ReaderEvent, SharedNotify},
    model::{FetchPosition, Record, TopicId, TopicPartition},
};

pub type SubscriberId = u64;

pub enum FanoutEvent {
    Read(ReaderEvent),
    /// The subscriber needs a reader of its own, from here.
    Evicted(TopicPartition, FetchPosition),
}

struct PartitionBuffer {
    topic_id: Option<TopicId>,
    /// `records` has every record from this offset up to `next`.
    start: i64,
    next: FetchPosition,
    records: VecDeque<Record>,
    /// The keys of its entries in [`FanoutBuffer::chunks`].
    chunks: VecDeque<u64>,
    /// What it has read since it last met the end.
    catch_up_bytes: usize,
    reads: HashMap<SubscriberId, ReadPosition>,
    /// These are given only the records that the index finds for them.
    indexed: HashMap<SubscriberId, IndexedRead>,
    /// The offset of `next` when those were last told how far it is.
    reported_offset: i64,
}

struct ReadPosition {
    position: FetchPosition,
    /// Its key in [`Subscriber::ready`], while it has events.
    ready_key: Option<u64>,
    /// `position` has moved past records that do not match, and the subscriber has yet to hear so.
    has_skipped: bool,
    error: Option<Error>,
}

struct IndexedRead {
    /// At the first of `found`. With none, nothing from here up to the buffer's end can match.
    read: ReadPosition,
    /// Offsets.
    found: VecDeque<i64>,
}

struct Subscriber {
    notify: SharedNotify,
    /// It reads under its own client id while the broker throttles the shared one.
    has_own_quota: bool,
    uses_index: bool,
    ready: BTreeMap<u64, TopicPartition>,
    /// Each with its position, and where the log has diverged from what it read, if it has.
    evicted: BTreeMap<TopicPartition, (FetchPosition, Option<FetchPosition>)>,
}

/// What one fetch added to a partition buffer.
struct Chunk {
    partition: TopicPartition,
    count: usize,
    bytes: usize,
    large_bytes: usize,
}

#[derive(Default)]
struct Subscribers {
    all: HashMap<SubscriberId, Subscriber>,
    last_ready_key: u64,
    /// Notified by whoever holds the lock, once it has let go.
    to_notify: Vec<SharedNotify>,
}

#[derive(Default)]
pub struct FanoutBuffer {
    budget: usize,
    bytes: usize,
    /// The part of `bytes` that large records take.
    large_bytes: usize,
    partitions: HashMap<TopicPartition, PartitionBuffer>,
    /// Oldest first.
    chunks: BTreeMap<u64, Chunk>,
    last_key: u64,
    subscribers: Subscribers,
    /// What the reader has yet to be told.
    changes: PositionChanges,
    is_throttled: bool,
    index: FilterIndex,
    next_report: Option<Instant>,
}

impl Subscribers {
    fn has_own_quota(&self, id: SubscriberId) -> bool {
        self.all
            .get(&id)
            .is_some_and(|subscriber| subscriber.has_own_quota)
    }

    fn mark_ready(
        &mut self,
        id: SubscriberId,
        partition: &TopicPartition,
        read: &mut ReadPosition,
    ) {
        if let Some(subscriber) = self.all.get_mut(&id).filter(|_| read.ready_key.is_none()) {
            if subscriber.ready.is_empty() {
                self.to_notify.push(subscriber.notify.clone());
            }
            self.last_ready_key += 1;
            subscriber.ready.insert(
                *read.ready_key.insert(self.last_ready_key),
                partition.clone(),
            );
        }
    }

    fn evict(
        &mut self,
        id: SubscriberId,
        partition: &TopicPartition,
        read: &ReadPosition,
        diverged: Option<FetchPosition>,
    ) {
        if let Some(subscriber) = self.all.get_mut(&id) {
            read.ready_key
                .map(|ready_key| subscriber.ready.remove(&ready_key));
            let diverged = diverged.filter(|point| point.offset < read.position.offset);
            subscriber
                .evicted
                .insert(partition.clone(), (read.position, diverged));
            self.to_notify.push(subscriber.notify.clone());
        }
    }
}

impl FanoutBuffer {
    pub fn new(budget: usize) -> Self {
        Self {
            budget,
            ..Self::default()
        }
    }

    fn close_if_unused(&mut self, partition: &TopicPartition) {
        if self
            .partitions
            .get(partition)
            .is_some_and(|buffer| buffer.reads.is_empty() && buffer.indexed.is_empty())
        {
            self.close(partition, None);
        }
    }

    fn close(&mut self, partition: &TopicPartition, diverged: Option<FetchPosition>) {
        let Some(mut buffer) = self.partitions.remove(partition) else {
            return;
        };
        buffer.stop_indexing_all();
        buffer
            .reads
            .iter()
            .for_each(|(&id, read)| self.subscribers.evict(id, partition, read, diverged));
        for chunk in buffer
            .chunks
            .iter()
            .filter_map(|key| self.chunks.remove(key))
        {
            self.bytes -= chunk.bytes;
            self.large_bytes -= chunk.large_bytes;
        }
        self.changes.insert(partition.clone(), None);
    }
}
