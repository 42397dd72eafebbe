//! Which reader each of a session's partitions comes from, and the hand-overs. Does no I/O.
//!
//! Invariant: a partition has one fetch position, which moves with it, so no record is missed or
//! given twice.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::fanout::{FanoutBuffer, FanoutEvent, SubscriberId};
use crate::{
    kafka::ReaderEvent,
    model::{FetchPosition, TopicId, TopicName, TopicPartition},
    session::state::FetchStart,
};

/// A session that begins this close to the end may start the shared reader, as when all subscribers
/// find a new topic with its first records.
const NEAR_END: i64 = 256;

/// The shared buffer, and this session's name in it.
pub type Sharing<'a> = Option<(&'a mut FanoutBuffer, SubscriberId)>;

#[derive(Default)]
pub struct Routes {
    shared: HashSet<TopicPartition>,
    own: HashMap<TopicPartition, FetchPosition>,
    /// For a reader of the session's own.
    waiting: BTreeMap<TopicPartition, FetchPosition>,
    /// Whether there is such a reader, and what it has yet to be told.
    changes: Option<HashMap<TopicPartition, Option<FetchPosition>>>,
    requested: BTreeMap<TopicPartition, Option<FetchStart>>,
    topic_ids: HashMap<TopicName, Option<TopicId>>,
}

impl Routes {
    /// Takes effect at [`Routes::apply_requests`].
    pub fn request(&mut self, partition: TopicPartition, start: Option<FetchStart>) {
        if let Some(start) = start {
            self.topic_ids
                .insert(partition.topic.clone(), start.topic_id);
        }
        self.requested.insert(partition, start);
    }

    pub fn has_no_requests(&self) -> bool {
        self.requested.is_empty()
    }

    /// Gives each partition that was steered its route.
    pub fn apply_requests(&mut self, mut sharing: Sharing) {
        for (partition, start) in std::mem::take(&mut self.requested) {
            let position = start.map(|start| start.position);
            self.waiting.remove(&partition);
            self.stop_own(&partition);
            // Leaving first would close a partition buffer that has no other subscriber.
            let was_shared = self.shared.remove(&partition);
            let is_near_end = |position: FetchPosition| {
                start
                    .and_then(|start| start.end_offset)
                    .is_some_and(|end| end - position.offset <= NEAR_END)
            };
            if position.is_some_and(|position| {
                self.share(&mut sharing, &partition, position, is_near_end(position))
            }) {
                continue;
            } else if let Some((buffer, id)) = sharing.as_mut().filter(|_| was_shared) {
                buffer.leave(*id, &partition);
            }
            match (position, &mut self.changes) {
                (None, _) => {}
                (Some(position), None) => drop(self.waiting.insert(partition, position)),
                (Some(position), Some(changes)) => {
                    changes.insert(partition.clone(), Some(position));
                    self.own.insert(partition, position);
                }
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
                    self.shared.remove(&partition);
                    self.waiting.insert(partition, position);
                    evicted += 1;
                }
            }
        }
        (events, evicted)
    }

    /// Takes note of what the session's own reader gave. Returns the partitions at their ends.
    pub fn on_own_events(&mut self, events: &[ReaderEvent]) -> Vec<TopicPartition> {
        let mut at_end = HashSet::new();
        for event in events {
            let partition = event.partition();
            let Some(position) = self.own.get_mut(partition) else {
                continue;
            };
            let next = match event {
                ReaderEvent::Records(_, records) => records.last().map(|record| record.next()),
                ReaderEvent::Reached(_, end) => Some(FetchPosition::at(*end)),
                _ => None,
            };
            *position = next
                .filter(|next| next.offset > position.offset)
                .unwrap_or(*position);
            match event {
                ReaderEvent::Reached(..) => at_end.insert(partition),
                _ => at_end.remove(partition),
            };
        }
        at_end.into_iter().cloned().collect()
    }

    /// Hands these to the shared reader, where it can take them. Returns how many it took.
    pub fn rejoin(&mut self, mut sharing: Sharing, at_end: &[TopicPartition]) -> u64 {
        let mut count = 0;
        for partition in at_end {
            if let Some(&position) = self.own.get(partition)
                && self.share(&mut sharing, partition, position, true)
            {
                self.stop_own(partition);
                count += 1;
            }
        }
        count
    }

    pub fn leave_all(&mut self, buffer: &mut FanoutBuffer, id: SubscriberId) {
        self.shared
            .drain()
            .for_each(|partition| buffer.leave(id, &partition));
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn uses_own(&self) -> bool {
        !self.own.is_empty()
    }

    /// The session has a reader of its own, which takes all that waits.
    pub fn attach(&mut self) {
        let changes = self.changes.get_or_insert_default();
        changes.extend(
            self.waiting
                .iter()
                .map(|(partition, &at)| (partition.clone(), Some(at))),
        );
        self.own.extend(std::mem::take(&mut self.waiting));
    }

    /// That reader is gone, with all that it had fetched and not given.
    pub fn detach(&mut self) {
        self.changes = None;
        self.waiting.extend(self.own.drain());
    }

    /// For that reader.
    pub fn take_changes(&mut self) -> HashMap<TopicPartition, Option<FetchPosition>> {
        self.changes
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    /// Forgets topics that are gone, and says whether there were any.
    pub fn forget_topics_unless(&mut self, exists: impl Fn(&str, Option<TopicId>) -> bool) -> bool {
        let before = self.topic_ids.len();
        self.topic_ids.retain(|name, id| exists(name, *id));
        self.topic_ids.len() < before
    }

    fn share(
        &mut self,
        sharing: &mut Sharing,
        partition: &TopicPartition,
        position: FetchPosition,
        is_near_end: bool,
    ) -> bool {
        let (Some((buffer, id)), Some(&topic_id)) = (sharing, self.topic_ids.get(&partition.topic))
        else {
            return false;
        };
        buffer.join(*id, (partition, topic_id), position, is_near_end)
            && self.shared.insert(partition.clone())
    }

    fn stop_own(&mut self, partition: &TopicPartition) {
        if let (Some(_), Some(changes)) = (self.own.remove(partition), &mut self.changes) {
            changes.insert(partition.clone(), None);
        }
    }
}
