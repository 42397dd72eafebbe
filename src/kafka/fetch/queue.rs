//! What a reader has fetched, in order. Batches stay compressed until the consumer has room.
//!
//! Invariant: only the first item is being decompressed, so a reader has one decompressor at most.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    ReaderEvent,
    large::{LargeKey, LargeReads},
    memory::ResponseMemory,
    partition::Output,
};
use crate::{
    kafka::{
        Fault,
        codec::{DecodeOptions, RecordDecoder},
    },
    model::{FetchPosition, TopicIdPartition, TopicPartition},
};

/// How often a reader that holds batches looks at whether it should drop them.
pub const REVIEW_INTERVAL: Duration = Duration::from_millis(200);
/// Batches that nobody has taken from for this long are dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// While memory is short, a consumer has this long to finish a response.
const SLOW_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct FetchQueue {
    items: VecDeque<Item>,
    bytes: usize,
    /// When the consumer last had room, or else when the queue began to fill.
    last_taken: Option<Instant>,
}

enum Item {
    Batches(Box<Batches>),
    Event(ReaderEvent),
}

struct Batches {
    partition: TopicIdPartition,
    decoder: RecordDecoder,
    bytes: usize,
    arrived: Instant,
    /// It has given a record. Before that, dropping it would lose the work of skipping to it.
    has_given: bool,
    _memory: Arc<ResponseMemory>,
}

impl FetchQueue {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Before decompression.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn push_event(&mut self, event: ReaderEvent) {
        self.items.push_back(Item::Event(event));
    }

    pub fn push(
        &mut self,
        now: Instant,
        partition: TopicIdPartition,
        output: Output,
        memory: &Arc<ResponseMemory>,
        options: DecodeOptions,
    ) {
        let (batches, position, aborted) = match output {
            Output::Event(event) => return self.push_event(event),
            Output::Batches(batches, position, aborted) => (batches, position, aborted),
        };
        if self.bytes == 0 {
            self.last_taken = Some(now);
        }
        self.bytes += batches.len();
        self.items.push_back(Item::Batches(Box::new(Batches {
            partition,
            bytes: batches.len(),
            decoder: RecordDecoder::new(batches, position, aborted, options),
            arrived: now,
            has_given: false,
            _memory: memory.clone(),
        })));
    }

    pub fn remove(&mut self, is_removed: impl Fn(&TopicPartition) -> bool) {
        self.items.retain(|item| match item {
            Item::Event(event) => !is_removed(event.partition()),
            Item::Batches(batches) if is_removed(&batches.partition.name) => {
                self.bytes -= batches.bytes;
                false
            }
            Item::Batches(_) => true,
        });
    }

    /// Whether its consumer, which has no room now, is too slow to be worth the memory.
    pub fn should_be_dropped(&self, now: Instant, is_memory_short: bool) -> bool {
        let (Some(Item::Batches(first)), Some(last_taken)) = (self.items.front(), self.last_taken)
        else {
            return false;
        };
        let idle = now - last_taken;
        let is_slow =
            idle >= REVIEW_INTERVAL || first.has_given && now - first.arrived >= SLOW_TIMEOUT;
        idle >= IDLE_TIMEOUT || is_memory_short && is_slow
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
            if !records.is_empty() {
                batches.has_given = true;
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
            self.bytes -= batches.bytes;
        }
        (events, without_room)
    }
}
