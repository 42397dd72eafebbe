//! Fetches the partitions that it is told to, and belongs to no group.
//!
//! Back-pressure is simply not calling [`Reader::poll`]: librdkafka stops at its prefetch limit.
//! Nothing is ever paused, since a pause throws the prefetch away and can lose a start offset.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use bytes::BytesMut;
use rdkafka::ClientConfig;

use super::{
    Account, Bell, Error, Fault, Settings,
    ffi::{Event, EventKind, Handle, List, Request},
};
use crate::model::{Cursor, Isolation, Partition, Record};

#[derive(Debug)]
pub enum ReaderEvent {
    Records(Partition, Vec<Record>),
    /// Nothing before this offset is left to read.
    Reached(Partition, i64),
    /// The reader's place is not in the log.
    OutOfRange(Partition),
    /// The next record cannot be decoded. Later ones may follow all the same.
    Unreadable(Partition, Error),
    Failed(Partition, Error),
}

impl ReaderEvent {
    pub fn partition(&self) -> &Partition {
        use ReaderEvent::*;
        let (Records(it, _) | Reached(it, _) | OutOfRange(it) | Unreadable(it, _) | Failed(it, _)) =
            self;
        it
    }
}

pub struct Reader {
    handle: Handle,
    reading: HashSet<Partition>,
    arena: BytesMut,
}

impl Reader {
    /// For [`Reader::steer`]: whatever a partition's first offset is.
    pub const BEGINNING: Cursor = Cursor {
        offset: rdkafka::bindings::RD_KAFKA_OFFSET_BEGINNING as i64,
        leader_epoch: None,
    };

    /// `group` is never joined. It keeps librdkafka's coordinator lookups within the caller's ACLs.
    pub fn new(
        settings: &Settings,
        group: Option<&str>,
        client_id: &str,
        isolation: Isolation,
        bell: Bell,
    ) -> Result<Self, Error> {
        Self::with(settings, |it| it.reader(group, client_id, isolation), &bell)
    }

    /// For the first record at many places: it fetches little, and does not wait for more.
    pub fn peeking(settings: &Settings, bell: Bell) -> Result<Self, Error> {
        Self::with(settings, Account::peeker, &bell)
    }

    fn with(
        settings: &Settings,
        profile: impl FnOnce(&Account) -> ClientConfig,
        bell: &Bell,
    ) -> Result<Self, Error> {
        Ok(Self {
            handle: Handle::consumer(settings, profile, bell)?,
            reading: HashSet::new(),
            arena: BytesMut::new(),
        })
    }

    /// Starts each partition at its cursor, or stops it. What was prefetched for it is dropped.
    pub fn steer(&mut self, changes: &HashMap<Partition, Option<Cursor>>) -> Result<(), Error> {
        let stopping: HashSet<_> = changes.keys().filter(|p| self.reading.remove(p)).collect();
        if !stopping.is_empty() {
            self.handle.remove(&List::of(stopping.iter().copied())?)?;
        }
        let starting = || {
            changes
                .iter()
                .filter_map(|(p, cursor)| Some((p, (*cursor)?)))
        };
        if starting().next().is_some() {
            self.handle.add(&List::at(starting())?)?;
            self.reading.extend(starting().map(|(p, _)| p.clone()));
            // Left alone, librdkafka takes up to ten seconds to look for an added partition.
            let new = starting().filter(|(p, _)| !stopping.contains(p));
            if let Some(refresh) = Request::refresh(new.map(|(p, _)| &p.topic)) {
                refresh.send(&self.handle, &self.handle.events, Duration::from_secs(2))?;
            }
        }
        Ok(())
    }

    /// Whether it has gone on into a re-created topic at its place in the old one, or needs the
    /// newer settings to connect. Ask after a poll, and if so discard what that gave.
    pub fn is_spent(&self) -> bool {
        self.handle.has_seen_rebirth() || self.handle.is_locked_out()
    }

    /// If not, the bell will not ring for what is left.
    pub fn is_drained(&self) -> bool {
        self.handle.events.is_empty()
    }

    /// Takes what has been fetched, stopping soon after `budget` bytes.
    pub fn poll(&mut self, mut budget: usize) -> Vec<ReaderEvent> {
        self.handle.take_errors();
        let mut events = Vec::new();
        while budget > 0
            && let Some(event) = self.handle.events.poll()
        {
            if event.kind() == EventKind::Error {
                events.extend(trouble(&event));
                continue;
            }
            let Some(fetched) = event.fetched(&mut self.arena) else {
                continue;
            };
            let partition = || Partition::new(fetched.topic.to_string_lossy(), fetched.partition);
            let record = match fetched.record {
                Ok(record) => record,
                Err(error) => {
                    events.push(ReaderEvent::Unreadable(partition(), error));
                    continue;
                }
            };
            budget = budget.saturating_sub(record.size());
            match events.last_mut() {
                Some(ReaderEvent::Records(last, records))
                    if last.index == fetched.partition
                        && last.topic.as_bytes() == fetched.topic.to_bytes() =>
                {
                    records.push(record);
                }
                _ => events.push(ReaderEvent::Records(partition(), vec![record])),
            }
        }
        events
    }
}

fn trouble(event: &Event) -> Option<ReaderEvent> {
    let error = event.outcome().err()?;
    // An error without a partition is about the group, which a reader does not use.
    let place = event.place()?;
    let (partition, offset) = (place.partition, place.stored.cursor.offset);
    Some(match error.fault {
        Fault::EndOfPartition => ReaderEvent::Reached(partition, offset),
        Fault::OutOfRange => ReaderEvent::OutOfRange(partition),
        Fault::Corrupt => ReaderEvent::Unreadable(partition, error),
        // The topic watcher reports these, once it is sure.
        Fault::UnknownTopic | Fault::UnknownPartition => return None,
        _ => ReaderEvent::Failed(partition, error),
    })
}
