//! What the shared reader does with the buffer: it adds records, which push the oldest out.

use super::{Chunk, FanoutBuffer, SubscriberId, Subscribers};
use crate::{
    kafka::{PositionChanges, ReaderEvent, SharedNotify},
    model::{Record, TopicPartition},
};

/// A partition buffer that reads this much without meeting the end is behind. Its subscribers then
/// do better with their own readers.
const MAX_CATCH_UP_BYTES: usize = 8 << 20;
/// Smaller chunks are copied, since they share their buffers with other partitions' records.
const MIN_SHARED_CHUNK_BYTES: usize = 64 << 10;

impl FanoutBuffer {
    /// The budget counts large records by itself.
    pub fn bytes_without_large(&self) -> usize {
        self.bytes - self.large_bytes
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
                let large = records.iter().filter(|record| record.is_large());
                let large_bytes = large.map(Record::size).sum();
                self.last_key += 1;
                self.chunks.insert(
                    self.last_key,
                    Chunk {
                        partition,
                        count,
                        bytes,
                        large_bytes,
                    },
                );
                self.bytes += bytes;
                self.large_bytes += large_bytes;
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
            self.large_bytes -= chunk.large_bytes;
            buffer.chunks.pop_front();
            let last = buffer.records.drain(..chunk.count).next_back();
            buffer.start = last.map_or(buffer.start, |record| record.next().offset);
            if buffer.records.len() < buffer.records.capacity() / 4 {
                buffer.records.shrink_to(buffer.records.len() * 2);
            }
        }
    }
}
