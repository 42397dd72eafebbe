//! Subscribers with a filter on keys or headers, which other records neither wake nor cost anything.
//!
//! Invariant: such a subscriber's position never passes a record that the index finds for it,
//! unless it was given that record.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{FanoutBuffer, FilterIndex, IndexedRead, PartitionBuffer, SubscriberId, Subscribers};
use crate::model::{Record, RecordFilter, TopicPartition};

/// A subscriber that has more waiting reads every record instead, which takes no list.
const MAX_FOUND: usize = 256;
/// How often those that nothing has matched hear how far the buffer is, so that they commit.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// With many of them the interval grows, so that this work stays the same.
const REPORT_INTERVAL_EACH: Duration = Duration::from_millis(1);

impl FanoutBuffer {
    pub fn set_filter(&mut self, id: SubscriberId, filter: &Arc<RecordFilter>) {
        self.index.add(id, filter);
    }

    /// A subscriber that waits for an end must hear of every record, matching or not.
    pub fn use_index<'a>(
        &mut self,
        id: SubscriberId,
        is_wanted: bool,
        partitions: impl Iterator<Item = &'a TopicPartition>,
    ) {
        let Some(subscriber) = (self.subscribers.all.get_mut(&id)).filter(|_| self.index.has(id))
        else {
            return;
        };
        subscriber.uses_index = is_wanted;
        for partition in partitions {
            let Some(buffer) = self.partitions.get_mut(partition) else {
                continue;
            };
            if is_wanted {
                buffer.index_if_at_end(id);
            } else {
                buffer.stop_indexing(id);
                let reads = buffer.reads.get_mut(&id).into_iter();
                reads.for_each(|read| self.subscribers.mark_ready(id, partition, read));
            }
        }
    }

    pub fn report_progress(&mut self, now: Instant) {
        if self.index.len() == 0 || self.next_report.is_some_and(|due| now < due) {
            return;
        }
        let interval = REPORT_INTERVAL.max(REPORT_INTERVAL_EACH * self.index.len() as u32);
        self.next_report = Some(now + interval);
        for (partition, buffer) in &mut self.partitions {
            let end = buffer.next.offset;
            if std::mem::replace(&mut buffer.reported_offset, end) == end {
                continue;
            }
            for (&id, IndexedRead { read, .. }) in &mut buffer.indexed {
                if read.position.offset < end {
                    self.subscribers.mark_ready(id, partition, read);
                }
            }
        }
    }
}

impl PartitionBuffer {
    pub(super) fn index_if_at_end(&mut self, id: SubscriberId) {
        let is_at_end = (self.reads.get(&id)).is_some_and(|read| {
            read.position.offset == self.next.offset
                && read.ready_key.is_none()
                && !read.has_skipped
        });
        if is_at_end && let Some(read) = self.reads.remove(&id) {
            let found = VecDeque::new();
            self.indexed.insert(id, IndexedRead { read, found });
        }
    }

    /// From here on it reads every record.
    pub(super) fn stop_indexing(&mut self, id: SubscriberId) {
        if let Some(IndexedRead { mut read, found }) = self.indexed.remove(&id) {
            if found.is_empty() {
                read.has_skipped = read.position.offset < self.next.offset;
                read.position = self.next;
            }
            self.reads.insert(id, read);
        }
    }

    pub(super) fn stop_indexing_all(&mut self) {
        for id in Vec::from_iter(self.indexed.keys().copied()) {
            self.stop_indexing(id);
        }
    }

    /// For records that are about to be added.
    pub(super) fn note_found(
        &mut self,
        partition: &TopicPartition,
        records: &[Record],
        index: &FilterIndex,
        subscribers: &mut Subscribers,
    ) {
        if self.indexed.is_empty() {
            return;
        }
        for record in records {
            let offset = record.position.offset;
            for id in index.subscribers_of(record) {
                let Some(IndexedRead { read, found }) = self.indexed.get_mut(&id) else {
                    continue;
                };
                if found.is_empty() {
                    read.position = record.position;
                    subscribers.mark_ready(id, partition, read);
                }
                if found.len() == MAX_FOUND {
                    self.stop_indexing(id);
                } else if found.back() != Some(&offset) {
                    found.push_back(offset);
                }
            }
        }
    }

    /// As [`PartitionBuffer::take_all`], which takes over if this is unset.
    pub(super) fn take_found(
        &mut self,
        id: SubscriberId,
        budget: &mut usize,
    ) -> Option<(Vec<Record>, bool)> {
        let IndexedRead { read, found } = self.indexed.get_mut(&id)?;
        if found.front().is_some_and(|&first| first < self.start) {
            self.stop_indexing(id);
            return None;
        }
        let mut records = Vec::new();
        while let Some(&offset) = found.front() {
            let record = &self.records[self
                .records
                .partition_point(|record| record.position.offset < offset)];
            if *budget == 0 {
                read.position = record.position;
                return Some((records, true));
            }
            *budget = budget.saturating_sub(record.size());
            read.position = record.next();
            records.push(record.clone());
            found.pop_front();
        }
        Some((records, false))
    }
}
