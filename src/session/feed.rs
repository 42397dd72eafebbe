//! Brings records from a session's own reader to its machine.

use std::{collections::HashMap, time::Instant};

use super::{Start, machine::Machine};
use crate::{
    kafka::{self, Reader, ReaderEvent},
    model::{Cursor, Partition, TopicId, TopicName},
    topics::Catalog,
};

pub struct Feed {
    reader: Reader,
    /// Every topic that this reader has read, as librdkafka remembers it.
    known: HashMap<TopicName, Option<TopicId>>,
    changes: HashMap<Partition, Option<Cursor>>,
    trust: Trust,
}

/// Whether what the reader gives is from the topics that the machine has in mind.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    Whole,
    Lost,
    /// The cluster is being looked at, after which the reader is replaced.
    Looking,
}

impl Feed {
    pub fn new(reader: Reader) -> Self {
        Self {
            reader,
            known: HashMap::new(),
            changes: HashMap::new(),
            trust: Trust::Whole,
        }
    }

    pub fn assigned(&mut self, starts: &[Start]) {
        let topics = starts
            .iter()
            .map(|s| (s.partition.topic.clone(), s.topic_id));
        self.known.extend(topics);
    }

    /// Takes effect at [`Feed::flush`].
    pub fn steer(&mut self, partition: Partition, cursor: Option<Cursor>) {
        self.changes.insert(partition, cursor);
    }

    pub fn flush(&mut self) -> Result<(), kafka::Error> {
        self.reader.steer(&std::mem::take(&mut self.changes))
    }

    /// Replaces the reader if a topic that it knows is gone, and returns the old one. Its leader
    /// epochs could stall a new topic of the same name.
    pub fn renew_if_stale(
        &mut self,
        catalog: &Catalog,
        machine: &mut Machine,
    ) -> Result<Option<Reader>, kafka::Error> {
        let before = self.known.len();
        self.known.retain(|name, id| catalog.has(name, *id));
        (self.known.len() < before)
            .then(|| self.renew(machine))
            .transpose()
    }

    /// Says once that the reader is spent. Nothing flows from then on: take a
    /// fresh look at the cluster, and call [`Feed::looked`].
    pub fn needs_look(&mut self) -> bool {
        let needs_look = self.trust == Trust::Lost;
        if needs_look {
            self.trust = Trust::Looking;
        }
        needs_look
    }

    /// Returns the old reader, unless the look has replaced it already.
    pub fn looked(&mut self, machine: &mut Machine) -> Result<Option<Reader>, kafka::Error> {
        (self.trust == Trust::Looking)
            .then(|| self.renew(machine))
            .transpose()
    }

    fn renew(&mut self, machine: &mut Machine) -> Result<Reader, kafka::Error> {
        let fresh = self.reader.afresh()?;
        machine.fetch_again();
        self.trust = Trust::Whole;
        Ok(std::mem::replace(&mut self.reader, fresh))
    }

    pub fn has_more(&self) -> bool {
        self.trust == Trust::Whole && !self.reader.is_drained()
    }

    /// Hands over what the machine has room for.
    pub fn pour(&mut self, now: Instant, machine: &mut Machine) -> Result<(), kafka::Error> {
        if self.trust != Trust::Whole {
            return Ok(());
        }
        let (events, mut outcome) = (self.reader.poll(machine.appetite()), Ok(()));
        if self.reader.is_spent() {
            self.trust = Trust::Lost;
            return outcome;
        }
        for event in events {
            match event {
                ReaderEvent::Records(partition, records) => machine.fetched(&partition, records),
                ReaderEvent::Reached(partition, offset) => machine.reached(&partition, offset),
                ReaderEvent::OutOfRange(partition) => machine.out_of_range(&partition),
                ReaderEvent::Unreadable(partition, error) => {
                    machine.unreadable(&partition, &error.message);
                }
                ReaderEvent::Failed(_, error) if error.is_permanent() => outcome = Err(error),
                ReaderEvent::Failed(partition, error) => {
                    machine.fetch_failed(now, &partition, &error.message);
                }
            }
        }
        outcome
    }
}
