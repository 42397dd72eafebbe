//! What a subscriber does with the buffer: it joins partitions, reads them, and leaves.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::{
    FanoutBuffer, FanoutEvent, PartitionBuffer, ReadPosition, Subscriber, SubscriberId, Subscribers,
};
use crate::{
    kafka::{ReaderEvent, SharedNotify},
    model::{FetchPosition, Record, TopicId, TopicPartition},
};

impl FanoutBuffer {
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
