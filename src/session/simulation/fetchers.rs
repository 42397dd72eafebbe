//! The session's own reader and the shared one, around the real routes and buffer.

use std::collections::{BTreeMap, BTreeSet};

use super::log::Log;
use crate::{
    kafka::{PositionChanges, ReaderEvent, SharedNotify},
    model::{FetchPosition, TopicPartition},
    session::fetch::{FanoutBuffer, Routes, SubscriberId},
};

/// A dozen records or so, so that a subscriber soon falls out of it.
const BUFFER_BYTES: usize = 4000;

/// Where a reader is in each partition.
#[derive(Default)]
struct Reader(BTreeMap<TopicPartition, i64>);

pub struct Fetchers {
    pub routes: Routes,
    buffer: FanoutBuffer,
    id: SubscriberId,
    /// Another subscriber, which comes and goes.
    neighbour: SubscriberId,
    own: Reader,
    shared: Reader,
    pub happened: BTreeSet<&'static str>,
}

impl Reader {
    fn request(&mut self, changes: PositionChanges) {
        for (partition, position) in changes {
            match position {
                Some((position, _)) => self.0.insert(partition, position.offset),
                None => self.0.remove(&partition),
            };
        }
    }

    fn fetch(&mut self, partition: &TopicPartition, log: &Log, most: usize) -> Option<ReaderEvent> {
        let next = self.0.get_mut(partition)?;
        let partition = partition.clone();
        if *next < log.first {
            return Some(ReaderEvent::OutOfRange(partition));
        }
        let records = Vec::from_iter(log.between(*next, log.end).take(most).cloned());
        *next = records
            .last()
            .map_or(log.end, |record| record.next().offset);
        Some(match records.is_empty() {
            true => ReaderEvent::Reached(partition, FetchPosition::at(log.end)),
            false => ReaderEvent::Records(partition, records),
        })
    }
}

impl Fetchers {
    pub fn new(is_member: bool) -> Self {
        let mut buffer = FanoutBuffer::new(BUFFER_BYTES);
        Self {
            routes: Routes::default(),
            id: buffer.add_subscriber(SharedNotify::default(), is_member),
            neighbour: buffer.add_subscriber(SharedNotify::default(), false),
            buffer,
            own: Reader::default(),
            shared: Reader::default(),
            happened: BTreeSet::new(),
        }
    }

    pub fn flush(&mut self) {
        self.routes.apply_requests(&mut self.buffer, self.id);
        self.own.request(self.routes.take_changes());
    }

    /// The shared reader fetches, or something befalls it, while the session does nothing.
    pub fn churn(&mut self, partition: &TopicPartition, log: &Log, rng: &mut fastrand::Rng) {
        match rng.u8(..12) {
            0 => self.buffer.leave(self.neighbour, partition),
            1..3 => {
                self.buffer.join(
                    self.neighbour,
                    (partition, None),
                    FetchPosition::at(log.end),
                    true,
                );
            }
            3 => self.buffer.set_throttled(rng.u8(..3) == 0),
            // It has yet to hear of the latest changes.
            4 => self
                .shared
                .fetch(partition, log, 3)
                .into_iter()
                .for_each(|event| self.buffer.on_reader_event(event)),
            _ => self.fetch_shared(partition, log, rng.usize(1..12)),
        }
        self.buffer.read(self.neighbour, usize::MAX);
    }

    fn fetch_shared(&mut self, partition: &TopicPartition, log: &Log, most: usize) {
        self.shared.request(self.buffer.take_changes());
        self.shared
            .fetch(partition, log, most)
            .into_iter()
            .for_each(|event| self.buffer.on_reader_event(event));
    }

    /// What the session gets from both.
    pub fn fetch(
        &mut self,
        partition: &TopicPartition,
        log: &Log,
        rng: &mut fastrand::Rng,
    ) -> Vec<ReaderEvent> {
        self.own.request(self.routes.take_changes());
        let mut events = Vec::from_iter(self.own.fetch(partition, log, rng.usize(1..12)));
        let id = self.id;
        if self.routes.rejoin(&mut self.buffer, id, &events) > 0 {
            self.happened.insert("a return to the shared reader");
        }
        self.own.request(self.routes.take_changes());
        self.fetch_shared(partition, log, rng.usize(1..12));
        let (shared, evicted) = self
            .routes
            .read_shared(&mut self.buffer, id, rng.usize(1..3000));
        if evicted > 0 {
            self.happened.insert("a fall behind the shared reader");
        }
        events.extend(shared);
        events
    }
}
