//! The records that a queue session has locked, by state. Does no I/O.
//!
//! Invariant: a record is in the lists of its state, which changes only in [`HeldRecords::set`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use crate::model::{PartitionId, Record, TopicIdPartition};

/// A partition and an offset.
pub type Key = (PartitionId, i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Its batch is still compressed.
    Acquired,
    Ready,
    /// It cannot be sent. It stays locked, since each release brings it closer to being dropped.
    Blocked,
    /// With its delivery id, and when its ack is overdue.
    InFlight(u64, Instant),
    /// It is acked, and its outputs are not yet stored.
    Producing,
    /// It was nacked, and is due again at this time.
    Backoff(Instant),
    /// It is written to the dead-letter topic from this time on.
    DeadLetter(Instant),
    WritingDeadLetter,
}

pub struct Held {
    pub partition: TopicIdPartition,
    pub broker: i32,
    /// By the broker, this one included.
    pub deliveries: u32,
    /// The deliveries before this one, and its failures in this session.
    pub attempts: u32,
    pub failure: Option<Arc<str>>,
    pub since: Instant,
    pub is_decoded: bool,
    record: Option<Record>,
    state: State,
}

#[derive(Default)]
pub struct HeldRecords {
    all: BTreeMap<Key, Held>,
    pub bytes: usize,
    pub by_age: BTreeSet<(Instant, Key)>,
    pub ready: BTreeSet<Key>,
    pub in_flight: BTreeMap<u64, Key>,
    pub ack_deadlines: BTreeSet<(Instant, Key)>,
    pub backoffs: BTreeSet<(Instant, Key)>,
    pub dead_letters: BTreeSet<(Instant, Key)>,
}

impl Held {
    pub fn new(now: Instant, partition: TopicIdPartition, broker: i32, deliveries: u32) -> Self {
        Self {
            partition,
            broker,
            deliveries,
            attempts: deliveries.saturating_sub(1),
            failure: None,
            since: now,
            is_decoded: false,
            record: None,
            state: State::Acquired,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref()
    }

    fn size(&self) -> usize {
        self.record().map_or(0, Record::size)
    }
}

impl HeldRecords {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn get(&self, key: Key) -> Option<&Held> {
        self.all.get(&key)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Held> {
        self.all.get_mut(&key)
    }

    pub fn is(&self, key: Key, state: State) -> bool {
        self.get(key).is_some_and(|held| held.state == state)
    }

    pub fn select(&self, is_wanted: impl Fn(&Held) -> bool) -> Vec<Key> {
        let wanted = self.all.iter().filter(|(_, held)| is_wanted(held));
        wanted.map(|(&key, _)| key).collect()
    }

    pub fn of_partition(&self, partition: PartitionId) -> impl Iterator<Item = Key> {
        (self
            .all
            .range((partition, i64::MIN)..=(partition, i64::MAX)))
        .map(|(&key, _)| key)
    }

    /// For a record that is not held.
    pub fn insert(&mut self, key: Key, held: Held) {
        self.by_age.insert((held.since, key));
        self.all.insert(key, held);
    }

    pub fn set_record(&mut self, key: Key, record: Record) {
        if let Some(held) = self.all.get_mut(&key) {
            self.bytes = self.bytes + record.size() - held.size();
            held.record = Some(record);
        }
    }

    pub fn set(&mut self, key: Key, state: State) {
        if let Some(held) = self.all.get_mut(&key) {
            let old = std::mem::replace(&mut held.state, state);
            self.list(key, old, false);
            self.list(key, state, true);
        }
    }

    pub fn remove(&mut self, key: Key) -> Option<Held> {
        let held = self.all.remove(&key)?;
        self.list(key, held.state, false);
        self.by_age.remove(&(held.since, key));
        self.bytes -= held.size();
        Some(held)
    }

    fn list(&mut self, key: Key, state: State, is_added: bool) {
        fn change<T: Ord>(list: &mut BTreeSet<T>, item: T, is_added: bool) {
            _ = if is_added {
                list.insert(item)
            } else {
                list.remove(&item)
            };
        }
        match state {
            State::Ready => change(&mut self.ready, key, is_added),
            State::InFlight(id, deadline) => {
                change(&mut self.ack_deadlines, (deadline, key), is_added);
                _ = if is_added {
                    self.in_flight.insert(id, key)
                } else {
                    self.in_flight.remove(&id)
                };
            }
            State::Backoff(due) => change(&mut self.backoffs, (due, key), is_added),
            State::DeadLetter(due) => change(&mut self.dead_letters, (due, key), is_added),
            State::Acquired | State::Blocked | State::Producing | State::WritingDeadLetter => {}
        }
    }
}
