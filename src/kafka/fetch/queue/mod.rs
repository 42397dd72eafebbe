//! What a reader has fetched. Batches stay compressed until the consumer has room.
//!
//! Invariants:
//! - Each partition's items keep their order, and the partitions take turns.
//! - Only the first item is being decompressed, so a reader has one decompressor at most.

mod item;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

pub use item::Item;

use super::{
    ReaderEvent,
    large::{LargeKey, LargeReads},
};
use crate::{
    kafka::Fault,
    model::{FetchPosition, TopicPartition, limits::MIB},
};

/// How often a reader that holds batches looks at whether it should drop them.
pub const REVIEW_INTERVAL: Duration = Duration::from_millis(200);
/// Batches that nobody has taken from for this long are dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// While memory is short, a consumer has this long to finish a response.
const SLOW_TIMEOUT: Duration = Duration::from_secs(1);
/// For all paused partitions together.
const PAUSED_BYTES: usize = 16 * MIB;

#[derive(Default)]
pub struct FetchQueue {
    items: VecDeque<Item>,
    bytes: usize,
    /// When the consumer last had room, or else when the queue began to fill.
    last_taken: Option<Instant>,
    paused: HashMap<TopicPartition, Paused>,
}

/// A partition whose items wait outside the queue, so that they need not be fetched again.
struct Paused {
    since: Instant,
    items: VecDeque<Item>,
}

impl FetchQueue {
    /// Paused partitions do not count.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Before decompression. Paused partitions do not count.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Those that have batches, and are not paused.
    pub fn partitions(&self) -> HashSet<&TopicPartition> {
        let batches = self.items.iter().filter(|item| item.bytes() > 0);
        batches.map(Item::partition).collect()
    }

    pub fn push_event(&mut self, event: ReaderEvent) {
        self.append(Item::Event(event));
    }

    pub fn push(&mut self, now: Instant, item: Item) {
        if self.bytes == 0 {
            self.last_taken = Some(now);
        }
        self.append(item);
    }

    fn append(&mut self, item: Item) {
        if let Some(paused) = self.paused.get_mut(item.partition()) {
            return paused.items.push_back(item);
        }
        self.bytes += item.bytes();
        self.items.push_back(item);
    }

    pub fn remove(&mut self, is_removed: impl Fn(&TopicPartition) -> bool) {
        self.paused.retain(|partition, _| !is_removed(partition));
        self.extract(is_removed);
    }

    fn extract(&mut self, is_wanted: impl Fn(&TopicPartition) -> bool) -> VecDeque<Item> {
        let (mut wanted, others): (VecDeque<_>, _) =
            (self.items.drain(..)).partition(|item| is_wanted(item.partition()));
        self.items = others;
        self.bytes -= wanted.iter().map(Item::bytes).sum::<usize>();
        wanted.front_mut().map(Item::end_turn);
        wanted
    }

    pub fn is_paused(&self, partition: &TopicPartition) -> bool {
        self.paused.contains_key(partition)
    }

    pub fn paused(&self) -> impl Iterator<Item = &TopicPartition> {
        self.paused.keys()
    }

    /// Sets their items aside, and those that come for them later.
    pub fn pause(&mut self, now: Instant, partitions: &HashSet<TopicPartition>) {
        for partition in partitions {
            (self.paused.entry(partition.clone())).or_insert(Paused {
                since: now,
                items: VecDeque::new(),
            });
        }
        for item in self.extract(|partition| partitions.contains(partition)) {
            self.append(item);
        }
    }

    /// Lets a paused partition go on from `position`, if its items have every record from there on.
    /// `consumed` is how far they had been taken.
    pub fn unpause(
        &mut self,
        now: Instant,
        partition: &TopicPartition,
        position: FetchPosition,
        consumed: i64,
    ) -> bool {
        let Some(mut paused) = self.paused.remove(partition) else {
            return false;
        };
        match paused.items.front_mut() {
            Some(Item::Batches(first)) if (first.start..=consumed).contains(&position.offset) => {
                first.go_to(position);
            }
            _ if position.offset == consumed => {}
            _ => return false,
        }
        paused.items.into_iter().for_each(|it| self.push(now, it));
        true
    }

    /// The paused partitions that are not worth their memory any more.
    pub fn expired(&self, now: Instant, is_memory_short: bool) -> Vec<TopicPartition> {
        let mut all = Vec::from_iter(&self.paused);
        all.sort_unstable_by_key(|(_, paused)| now - paused.since);
        let mut bytes = 0;
        let expired = all.into_iter().filter(|(_, paused)| {
            bytes += paused.items.iter().map(Item::bytes).sum::<usize>();
            is_memory_short || bytes > PAUSED_BYTES || now - paused.since >= IDLE_TIMEOUT
        });
        expired.map(|(partition, _)| partition.clone()).collect()
    }

    /// Whether its consumer, which has no room now, is too slow to be worth the memory.
    pub fn should_be_dropped(&self, now: Instant, is_memory_short: bool) -> bool {
        let (Some(Item::Batches(first)), Some(last_taken)) = (self.items.front(), self.last_taken)
        else {
            return false;
        };
        let idle = now - last_taken;
        let is_slow =
            idle >= REVIEW_INTERVAL || first.has_given() && now - first.arrived >= SLOW_TIMEOUT;
        idle >= IDLE_TIMEOUT || is_memory_short && is_slow
    }

    /// Sends the first partition to the back if it has had its turn, and another one waits.
    fn rotate(&mut self, now: Instant) {
        if let Some(Item::Batches(first)) = self.items.front()
            && first.has_had_its_turn(now)
            && (self.items.iter()).any(|item| *item.partition() != first.partition.name)
        {
            let name = first.partition.name.clone();
            for item in self.extract(|partition| *partition == name) {
                self.append(item);
            }
        }
    }

    /// Takes events until their records have used `budget` up. `on_position` hears how far each
    /// partition has got. Also returns the large records that found no room. What was fetched of
    /// their partitions is dropped.
    pub fn take(
        &mut self,
        now: Instant,
        budget: &mut usize,
        large: &mut LargeReads,
        mut on_position: impl FnMut(&TopicPartition, FetchPosition),
    ) -> (Vec<ReaderEvent>, Vec<LargeKey>) {
        let mut events = Vec::new();
        let mut without_room = Vec::new();
        if *budget > 0 {
            self.rotate(now);
        }
        while let Some(item) = self.items.pop_front() {
            let mut batches = match item {
                Item::Batches(batches) => batches,
                Item::Event(event) => {
                    events.push(event);
                    continue;
                }
            };
            if *budget > 0 {
                self.last_taken = Some(now);
            }
            let mut records = Vec::new();
            let outcome =
                (batches.decoder).decode_with(budget, &mut records, &mut |record, read| {
                    large.get(&(batches.partition.clone(), record), read)
                });
            let partition = batches.partition.name.clone();
            on_position(&partition, batches.decoder.position());
            if let Some(last) = records.last() {
                batches.on_given(now, last);
                events.push(ReaderEvent::Records(partition.clone(), records));
            }
            if let Err(cause) = outcome {
                self.remove(|other| *other == partition);
                events.push(ReaderEvent::Unreadable(
                    partition,
                    Fault::Corrupt.because(cause.0),
                ));
            } else if let Ok(Some(record)) = outcome {
                self.remove(|other| *other == partition);
                without_room.push((batches.partition.clone(), record));
            } else if !batches.decoder.is_finished() {
                self.items.push_front(Item::Batches(batches));
                break;
            }
            self.bytes -= batches.bytes();
        }
        (events, without_room)
    }
}
