//! The session's own reader and the shared one, around the real routes and buffer.

use std::collections::{BTreeMap, BTreeSet};

use super::log::Log;
use crate::{
    kafka::{ReaderEvent, SharedNotify},
    model::{FetchPosition, TopicPartition},
    session::feed::{ListenerId, Routes, Tails},
};

/// A dozen records or so, so that a listener soon falls out of it.
const BUFFER_BYTES: usize = 4000;

/// Where a reader is in each partition.
#[derive(Default)]
struct Reader(BTreeMap<TopicPartition, i64>);

pub struct Sources {
    pub routes: Routes,
    tails: Tails,
    /// Unset for a session with a group.
    id: Option<ListenerId>,
    /// Another listener, which comes and goes.
    neighbour: ListenerId,
    own: Reader,
    shared: Reader,
    pub happened: BTreeSet<&'static str>,
}

impl Reader {
    fn steer(
        &mut self,
        changes: impl IntoIterator<Item = (TopicPartition, Option<FetchPosition>)>,
    ) {
        for (partition, position) in changes {
            match position {
                Some(position) => self.0.insert(partition, position.offset),
                None => self.0.remove(&partition),
            };
        }
    }

    fn fetch(&mut self, partition: &TopicPartition, log: &Log, most: usize) -> Option<ReaderEvent> {
        let (next, partition) = (self.0.get_mut(partition)?, partition.clone());
        if *next < log.first {
            return Some(ReaderEvent::OutOfRange(partition));
        }
        let records = Vec::from_iter(log.between(*next, log.end).take(most).cloned());
        *next = records.last().map_or(log.end, |it| it.next().offset);
        Some(match records.is_empty() {
            true => ReaderEvent::Reached(partition, log.end),
            false => ReaderEvent::Records(partition, records),
        })
    }
}

impl Sources {
    pub fn new(is_listener: bool) -> Self {
        let mut tails = Tails::new(BUFFER_BYTES);
        Self {
            routes: Routes::default(),
            id: is_listener.then(|| tails.enrol(SharedNotify::default())),
            neighbour: tails.enrol(SharedNotify::default()),
            tails,
            own: Reader::default(),
            shared: Reader::default(),
            happened: BTreeSet::new(),
        }
    }

    pub fn flush(&mut self) {
        self.routes.settle(self.id.map(|id| (&mut self.tails, id)));
        self.own.steer(self.routes.take_changes());
    }

    pub fn lose_own_reader(&mut self) {
        self.routes.detach();
        self.own = Reader::default();
    }

    /// The shared reader fetches, or something befalls it, while the session does nothing.
    pub fn churn(&mut self, partition: &TopicPartition, log: &Log, dice: &mut fastrand::Rng) {
        match dice.u8(..12) {
            0 => self.tails.leave(self.neighbour, partition),
            1..3 => {
                self.tails.join(
                    self.neighbour,
                    (partition, None),
                    FetchPosition::at(log.end),
                    true,
                );
            }
            3 => {
                self.shared = Reader::default();
                self.tails.fetch_again();
            }
            // It has yet to hear of the latest changes.
            4 => self
                .shared
                .fetch(partition, log, 3)
                .into_iter()
                .for_each(|it| self.tails.hear(it)),
            _ => self.pump(partition, log, dice.usize(1..12)),
        }
        self.tails.read(self.neighbour, usize::MAX);
    }

    fn pump(&mut self, partition: &TopicPartition, log: &Log, most: usize) {
        self.shared.steer(self.tails.take_changes());
        self.shared
            .fetch(partition, log, most)
            .into_iter()
            .for_each(|it| self.tails.hear(it));
    }

    /// What the session gets from both.
    pub fn fetch(
        &mut self,
        partition: &TopicPartition,
        log: &Log,
        dice: &mut fastrand::Rng,
    ) -> Vec<ReaderEvent> {
        if self.routes.is_waiting() {
            self.routes.attach();
            self.own.steer(self.routes.take_changes());
        }
        let mut events = Vec::from_iter(self.own.fetch(partition, log, dice.usize(1..12)));
        let at_end = self.routes.passed(&events);
        let Some(id) = self.id else { return events };
        if self.routes.rejoin(Some((&mut self.tails, id)), &at_end) > 0 {
            self.happened.insert("a return to the shared reader");
        }
        self.own.steer(self.routes.take_changes());
        self.pump(partition, log, dice.usize(1..12));
        let (shared, ousted) = self
            .routes
            .read_shared(&mut self.tails, id, dice.usize(1..3000));
        if ousted > 0 {
            self.happened.insert("a fall behind the shared reader");
        }
        events.extend(shared);
        events
    }
}
