//! Holds the newest records of each partition that the shared reader reads, and how far each
//! subscriber has got in them. A subscriber is a session. Does no I/O.
//!
//! Invariants:
//! - The reader never waits for a subscriber. One whose position has left the buffer is evicted.
//! - A subscriber joins only with the buffer's leader epoch, so both have read the same log.

mod index;
mod indexed;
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

/// A partition buffer that reads this much without meeting the end is behind. Its subscribers then
/// do better with their own readers.
const MAX_CATCH_UP_BYTES: usize = 8 << 20;
/// Smaller chunks are copied, since they share their buffers with other partitions' records.
const MIN_SHARED_CHUNK_BYTES: usize = 64 << 10;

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

impl PartitionBuffer {
    /// The subscriber's next records, and whether more follow. Unset if they have left the buffer.
    fn take_all(&mut self, id: SubscriberId, budget: &mut usize) -> Option<(Vec<Record>, bool)> {
        let read = (self.reads.get_mut(&id)).filter(|read| read.position.offset >= self.start)?;
        let first =
            (self.records).partition_point(|record| record.position.offset < read.position.offset);
        let fits = |record: &&Record| {
            let fits = *budget > 0;
            *budget = budget.saturating_sub(record.size());
            fits
        };
        let records = Vec::from_iter(self.records.range(first..).take_while(fits).cloned());
        read.position = records.last().map_or(read.position, Record::next);
        let has_more = first + records.len() < self.records.len();
        Some((records, has_more))
    }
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

/// The subscribers' side.
impl FanoutBuffer {
    pub fn new(budget: usize) -> Self {
        Self {
            budget,
            ..Self::default()
        }
    }

    pub fn add_subscriber(&mut self, notify: SharedNotify, has_own_quota: bool) -> SubscriberId {
        self.last_key += 1;
        self.subscribers.all.insert(
            self.last_key,
            Subscriber {
                notify,
                has_own_quota,
                uses_index: false,
                ready: BTreeMap::new(),
                evicted: BTreeMap::new(),
            },
        );
        self.last_key
    }

    /// Call it after leaving every partition.
    pub fn remove_subscriber(&mut self, id: SubscriberId) {
        self.subscribers.all.remove(&id);
        self.index.remove(id);
    }

    /// Says whether the subscriber can go on from `position` here. A position beyond the buffer
    /// needs `is_near_end`: the caller has just seen the log's end at it, or soon after it.
    pub fn join(
        &mut self,
        id: SubscriberId,
        (partition, topic_id): (&TopicPartition, Option<TopicId>),
        position: FetchPosition,
        is_near_end: bool,
    ) -> bool {
        if self.is_throttled && self.subscribers.has_own_quota(id) {
            return false;
        }
        if is_near_end && !self.partitions.contains_key(partition) {
            let buffer = PartitionBuffer {
                topic_id,
                start: position.offset,
                next: position,
                records: VecDeque::new(),
                chunks: VecDeque::new(),
                catch_up_bytes: 0,
                reads: HashMap::new(),
                indexed: HashMap::new(),
                reported_offset: position.offset,
            };
            self.partitions.insert(partition.clone(), buffer);
            self.changes
                .insert(partition.clone(), Some((position, topic_id)));
        }
        let fits = |buffer: &&mut PartitionBuffer| {
            buffer.topic_id == topic_id
                && buffer.next.leader_epoch == position.leader_epoch
                && buffer.start <= position.offset
                && (is_near_end || position.offset <= buffer.next.offset)
        };
        let Some(buffer) = self.partitions.get_mut(partition).filter(fits) else {
            return false;
        };
        // It may be here already, at another position.
        buffer.stop_indexing(id);
        let ready_key = buffer.reads.get(&id).and_then(|read| read.ready_key);
        let mut read = ReadPosition {
            position,
            ready_key,
            has_skipped: false,
            error: None,
        };
        if let Some(subscriber) = self.subscribers.all.get_mut(&id) {
            subscriber.evicted.remove(partition);
        }
        if position.offset < buffer.next.offset {
            self.subscribers.mark_ready(id, partition, &mut read);
        }
        buffer.reads.insert(id, read);
        if (self.subscribers.all.get(&id)).is_some_and(|subscriber| subscriber.uses_index) {
            buffer.index_if_at_end(id);
        }
        true
    }

    pub fn leave(&mut self, id: SubscriberId, partition: &TopicPartition) {
        let read = self.partitions.get_mut(partition).and_then(|buffer| {
            buffer.stop_indexing(id);
            buffer.reads.remove(&id)
        });
        if let Some(subscriber) = self.subscribers.all.get_mut(&id) {
            subscriber.evicted.remove(partition);
            read.and_then(|read| subscriber.ready.remove(&read.ready_key?));
        }
        self.close_if_unused(partition);
    }

    pub fn has_events(&self, id: SubscriberId) -> bool {
        (self.subscribers.all.get(&id)).is_some_and(|subscriber| {
            !subscriber.ready.is_empty() || !subscriber.evicted.is_empty()
        })
    }

    /// Takes partitions in turn, and stops soon after `budget` bytes.
    pub fn read(&mut self, id: SubscriberId, mut budget: usize) -> Vec<FanoutEvent> {
        let Subscribers {
            all,
            last_ready_key,
            ..
        } = &mut self.subscribers;
        let Some(subscriber) = all.get_mut(&id) else {
            return Vec::new();
        };
        let mut events = Vec::new();
        for (partition, (position, diverged)) in std::mem::take(&mut subscriber.evicted) {
            events.extend(
                diverged.map(|point| {
                    FanoutEvent::Read(ReaderEvent::Diverged(partition.clone(), point))
                }),
            );
            events.push(FanoutEvent::Evicted(partition, position));
        }
        let mut unused = Vec::new();
        while budget > 0
            && let Some((_, partition)) = subscriber.ready.pop_first()
            && let Some(buffer) = self.partitions.get_mut(&partition)
        {
            let next = buffer.next;
            let taken = buffer.take_found(id, &mut budget);
            let Some((records, has_more)) = taken.or_else(|| buffer.take_all(id, &mut budget))
            else {
                let position = buffer.reads.remove(&id).map(|read| read.position);
                events.extend(position.map(|at| FanoutEvent::Evicted(partition.clone(), at)));
                unused.push(partition);
                continue;
            };
            let indexed = buffer.indexed.get_mut(&id).map(|indexed| &mut indexed.read);
            let Some(read) = indexed.or_else(|| buffer.reads.get_mut(&id)) else {
                continue;
            };
            let mut send = |event| events.push(FanoutEvent::Read(event));
            if !records.is_empty() {
                send(ReaderEvent::Records(partition.clone(), records));
            }
            if let Some(error) = read.error.take() {
                send(ReaderEvent::Failed(partition.clone(), error));
            }
            read.ready_key = None;
            if has_more {
                *last_ready_key += 1;
                subscriber
                    .ready
                    .insert(*read.ready_key.insert(*last_ready_key), partition);
                continue;
            } else if std::mem::take(&mut read.has_skipped) || read.position.offset < next.offset {
                read.position = next;
                send(ReaderEvent::Reached(partition, next));
            }
            if subscriber.uses_index {
                buffer.index_if_at_end(id);
            }
        }
        unused
            .iter()
            .for_each(|partition| self.close_if_unused(partition));
        events
    }
}

/// The reader's side.
impl FanoutBuffer {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn take_changes(&mut self) -> PositionChanges {
        std::mem::take(&mut self.changes)
    }

    pub fn take_notifications(&mut self) -> Vec<SharedNotify> {
        std::mem::take(&mut self.subscribers.to_notify)
    }

    pub fn set_throttled(&mut self, is_throttled: bool) {
        if !std::mem::replace(&mut self.is_throttled, is_throttled) && is_throttled {
            for buffer in self.partitions.values_mut() {
                let indexed = buffer.indexed.keys().copied();
                let members =
                    Vec::from_iter(indexed.filter(|&id| self.subscribers.has_own_quota(id)));
                members.into_iter().for_each(|id| buffer.stop_indexing(id));
            }
            for partition in Vec::from_iter(self.partitions.keys().cloned()) {
                self.evict_where(&partition, |subscribers, id, _| {
                    subscribers.has_own_quota(id)
                });
            }
        }
    }

    pub fn on_reader_event(&mut self, event: ReaderEvent) {
        let partition = &event.partition().clone();
        // Until it is told, the reader is still at the position of an earlier partition buffer.
        let is_told = !self.changes.contains_key(partition);
        let Some(buffer) = self.partitions.get_mut(partition).filter(|_| is_told) else {
            return;
        };
        let before = buffer.next;
        match event {
            ReaderEvent::Records(_, mut records) => {
                records.retain(|record| record.position.offset >= buffer.next.offset);
                let Some(next) = records.last().map(Record::next) else {
                    return;
                };
                let bytes = records
                    .iter()
                    .map(|record| record.size() + size_of::<Record>())
                    .sum();
                buffer.catch_up_bytes += bytes;
                if buffer.catch_up_bytes > MAX_CATCH_UP_BYTES {
                    return self.close(partition, None);
                } else if bytes < MIN_SHARED_CHUNK_BYTES {
                    records
                        .iter_mut()
                        .for_each(|record| *record = record.detached());
                }
                buffer.note_found(partition, &records, &self.index, &mut self.subscribers);
                buffer.next = next;
                let partition = partition.clone();
                let count = records.len();
                self.last_key += 1;
                self.chunks.insert(
                    self.last_key,
                    Chunk {
                        partition,
                        count,
                        bytes,
                    },
                );
                self.bytes += bytes;
                buffer.chunks.push_back(self.last_key);
                buffer.records.extend(records);
            }
            ReaderEvent::Reached(_, end) => {
                buffer.catch_up_bytes = 0;
                if end == before || end.offset < before.offset {
                    return;
                }
                buffer.next = end;
            }
            ReaderEvent::Failed(_, error) if !error.is_permanent() => {
                buffer.stop_indexing_all();
                buffer
                    .reads
                    .values_mut()
                    .for_each(|read| read.error = Some(error.clone()));
            }
            ReaderEvent::Diverged(_, point) => return self.close(partition, Some(point)),
            // Each session's own reader meets the same, and the session deals with it.
            _ => return self.close(partition, None),
        }
        let start = buffer.start;
        let next = buffer.next;
        for (&id, read) in &mut buffer.reads {
            if read.position.offset < next.offset || read.error.is_some() {
                self.subscribers.mark_ready(id, partition, read);
            }
        }
        // No fetch has checked a position that was ahead of the buffer against the new leader.
        let end = if next.leader_epoch == before.leader_epoch {
            i64::MAX
        } else {
            before.offset
        };
        self.evict_where(partition, |_, _, offset| !(start..=end).contains(&offset));
        self.trim();
    }

    /// `is_evicted` is given each subscriber and its offset.
    fn evict_where(
        &mut self,
        partition: &TopicPartition,
        is_evicted: impl Fn(&Subscribers, SubscriberId, i64) -> bool,
    ) {
        if let Some(buffer) = self.partitions.get_mut(partition) {
            buffer.reads.retain(|&id, read| {
                let is_evicted = is_evicted(&self.subscribers, id, read.position.offset);
                if is_evicted {
                    self.subscribers.evict(id, partition, read, None);
                }
                !is_evicted
            });
        }
        self.close_if_unused(partition);
    }

    fn trim(&mut self) {
        while self.bytes > self.budget
            && let Some((_, chunk)) = self.chunks.pop_first()
            && let Some(buffer) = self.partitions.get_mut(&chunk.partition)
        {
            self.bytes -= chunk.bytes;
            buffer.chunks.pop_front();
            let last = buffer.records.drain(..chunk.count).next_back();
            buffer.start = last.map_or(buffer.start, |record| record.next().offset);
            if buffer.records.len() < buffer.records.capacity() / 4 {
                buffer.records.shrink_to(buffer.records.len() * 2);
            }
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
        let chunks = buffer
            .chunks
            .iter()
            .filter_map(|key| self.chunks.remove(key));
        self.bytes -= chunks.map(|chunk| chunk.bytes).sum::<usize>();
        self.changes.insert(partition.clone(), None);
    }
}
