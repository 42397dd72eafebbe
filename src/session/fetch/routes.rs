//! Which reader each of a session's partitions comes from, and the hand-overs. Does no I/O.
//!
//! Invariant: a partition has one fetch position, which moves with it, so no record is missed or
//! given twice.

use std::collections::{BTreeMap, HashMap};

use super::fanout::{FanoutBuffer, FanoutEvent, SubscriberId};
use crate::{
    kafka::{PositionChanges, ReaderEvent},
    model::{FetchPosition, TopicId, TopicPartition},
    session::state::FetchStart,
};

/// A session that begins this close to the end may start the shared reader, as when all subscribers
/// find a new topic with its first records.
const NEAR_END: i64 = 256;

#[derive(Default)]
pub struct Routes {
    /// These two have each partition's topic id.
    shared: HashMap<TopicPartition, Option<TopicId>>,
    own: HashMap<TopicPartition, Option<TopicId>>,
    /// What the session's own reader has yet to be told.
    changes: PositionChanges,
    requested: BTreeMap<TopicPartition, Option<FetchStart>>,
}

impl Routes {
    /// Takes effect at [`Routes::apply_requests`].
    pub fn request(&mut self, partition: TopicPartition, start: Option<FetchStart>) {
        self.requested.insert(partition, start);
    }

    pub fn has_requests(&self) -> bool {
        !self.requested.is_empty()
    }

    pub fn apply_requests(&mut self, buffer: &mut FanoutBuffer, id: SubscriberId) {
        for (partition, start) in std::mem::take(&mut self.requested) {
            self.stop_own(&partition);
            // Leaving first would close a partition buffer that has no other subscriber.
            let was_shared = self.shared.remove(&partition).is_some();
            if let Some(FetchStart {
                topic_id,
                position,
                end_offset,
                ..
            }) = start
            {
                let is_near_end = end_offset.is_some_and(|end| end - position.offset <= NEAR_END);
                if buffer.join(id, (&partition, topic_id), position, is_near_end) {
                    self.shared.insert(partition, topic_id);
                    continue;
                }
                self.start_own(partition.clone(), position, topic_id);
            }
            if was_shared {
                buffer.leave(id, &partition);
            }
        }
    }

    /// Returns the events for the state machine, and how many partitions were evicted.
    pub fn read_shared(
        &mut self,
        buffer: &mut FanoutBuffer,
        id: SubscriberId,
        budget: usize,
    ) -> (Vec<ReaderEvent>, u64) {
        let mut events = Vec::new();
        let mut evicted = 0;
        for event in buffer.read(id, budget) {
            match event {
                FanoutEvent::Read(event) => events.push(event),
                FanoutEvent::Evicted(partition, position) => {
                    let topic_id = self.shared.remove(&partition).flatten();
                    self.start_own(partition, position, topic_id);
                    evicted += 1;
                }
            }
        }
        (events, evicted)
    }

    /// Hands the shared reader those partitions that the own reader's `events` leave at their end,
    /// where it can take them. Returns how many it took.
    pub fn rejoin(
        &mut self,
        buffer: &mut FanoutBuffer,
        id: SubscriberId,
        events: &[ReaderEvent],
    ) -> u64 {
        let last_events =
            HashMap::<_, _>::from_iter(events.iter().map(|event| (event.partition(), event)));
        let mut count = 0;
        for (partition, event) in last_events {
            if let ReaderEvent::Reached(_, position) = event
                && let Some(&topic_id) = self.own.get(partition)
                && buffer.join(id, (partition, topic_id), *position, true)
            {
                self.stop_own(partition);
                self.shared.insert(partition.clone(), topic_id);
                count += 1;
            }
        }
        count
    }

    pub fn leave_all(&mut self, buffer: &mut FanoutBuffer, id: SubscriberId) {
        self.shared
            .drain()
            .for_each(|(partition, _)| buffer.leave(id, &partition));
    }

    pub fn shared_partitions(&self) -> impl Iterator<Item = &TopicPartition> {
        self.shared.keys()
    }

    pub fn is_shared(&self, partition: &TopicPartition) -> bool {
        self.shared.contains_key(partition)
    }

    pub fn uses_own(&self) -> bool {
        !self.own.is_empty()
    }

    pub fn uses_shared(&self) -> bool {
        !self.shared.is_empty()
    }

    /// For the session's own reader.
    pub fn take_changes(&mut self) -> PositionChanges {
        std::mem::take(&mut self.changes)
    }

    fn start_own(
        &mut self,
        partition: TopicPartition,
        position: FetchPosition,
        topic_id: Option<TopicId>,
    ) {
        self.changes
            .insert(partition.clone(), Some((position, topic_id)));
        self.own.insert(partition, topic_id);
    }

    fn stop_own(&mut self, partition: &TopicPartition) {
        if self.own.remove(partition).is_some() {
            self.changes.insert(partition.clone(), None);
        }
    }
}
