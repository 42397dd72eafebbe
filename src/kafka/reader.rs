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
    Error, Fault, KafkaConfig, Pace, Settings, SharedNotify,
    ffi::{Fetched, Handle, List, Prefetch, Queue, Request},
};
use crate::model::{FetchPosition, Isolation, Record, TopicId, TopicPartition};

#[derive(Debug)]
pub enum ReaderEvent {
    Records(TopicPartition, Vec<Record>),
    /// Nothing before this offset is left to read.
    Reached(TopicPartition, i64),
    /// This offset is not in the log. It is negative if librdkafka has detected a truncation.
    OutOfRange(TopicPartition, i64),
    /// The next record cannot be decoded. Later ones may follow all the same.
    Unreadable(TopicPartition, Error),
    Failed(TopicPartition, Error),
}

impl ReaderEvent {
    pub fn partition(&self) -> &TopicPartition {
        use ReaderEvent::*;
        let (Records(partition, _)
        | Reached(partition, _)
        | OutOfRange(partition, _)
        | Unreadable(partition, _)
        | Failed(partition, _)) = self;
        partition
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Records(_, records) => records.iter().map(Record::size).sum(),
            _ => 0,
        }
    }
}

pub struct Reader {
    prefetch: Prefetch,
    /// Answers to refreshes, which nobody reads.
    replies: Queue,
    handle: Handle,
    reading: HashSet<TopicPartition>,
    arena: BytesMut,
}

impl Reader {
    /// For [`Reader::set_positions`]: whatever a partition's first offset is.
    pub const BEGINNING: FetchPosition = FetchPosition {
        offset: rdkafka::bindings::RD_KAFKA_OFFSET_BEGINNING as i64,
        leader_epoch: None,
    };

    /// `group` is never joined. It keeps librdkafka's coordinator lookups within the caller's ACLs.
    pub fn new(
        settings: &Settings,
        group: Option<&str>,
        client_id: &str,
        isolation: Isolation,
        pace: Pace,
        notify: SharedNotify,
    ) -> Result<Self, Error> {
        Self::with(
            settings,
            |config| config.reader(group, client_id, isolation, pace),
            &notify,
        )
    }

    /// For the first record at many offsets: it fetches little, and does not wait for more.
    pub fn peeking(settings: &Settings, notify: SharedNotify) -> Result<Self, Error> {
        Self::with(settings, KafkaConfig::peeker, &notify)
    }

    fn with(
        settings: &Settings,
        profile: impl FnOnce(&KafkaConfig) -> ClientConfig,
        notify: &SharedNotify,
    ) -> Result<Self, Error> {
        let handle = Handle::consumer(settings, profile, notify)?;
        Ok(Self {
            prefetch: handle.prefetch(notify),
            replies: handle.new_queue(&SharedNotify::default()),
            handle,
            reading: HashSet::new(),
            arena: BytesMut::new(),
        })
    }

    /// Starts each partition at its position, or stops it. What was prefetched for it is dropped.
    pub fn set_positions(
        &mut self,
        changes: &HashMap<TopicPartition, Option<FetchPosition>>,
    ) -> Result<(), Error> {
        let stopping: HashSet<_> = changes.keys().filter(|p| self.reading.remove(p)).collect();
        if !stopping.is_empty() {
            self.prefetch
                .forget(|partition| stopping.contains(partition));
            self.handle.remove(&List::of(stopping.iter().copied())?)?;
        }
        let starting = || {
            changes
                .iter()
                .filter_map(|(p, position)| Some((p, (*position)?)))
        };
        if starting().next().is_some() {
            self.handle.add(&List::at(starting())?)?;
            self.reading.extend(starting().map(|(p, _)| p.clone()));
            // Left alone, librdkafka takes up to ten seconds to look for an added partition.
            let new = starting().filter(|(p, _)| !stopping.contains(p));
            if let Some(refresh) = Request::refresh(new.map(|(p, _)| &p.topic)) {
                while self.replies.poll().is_some() {}
                refresh.send(&self.handle, &self.replies, Duration::from_secs(2))?;
            }
        }
        Ok(())
    }

    /// Whether it has gone on into a recreated topic at its offset in the old one, or needs the
    /// newer settings to connect. Ask after a poll, and if so discard what that gave.
    pub fn needs_replacement(&self) -> bool {
        !self.replaced_topics().is_empty() || self.handle.is_locked_out()
    }

    /// The old ids of the topics that it has seen recreated.
    pub fn replaced_topics(&self) -> Vec<TopicId> {
        self.handle.replaced_topics()
    }

    /// If not, no notification comes for what is left.
    pub fn is_drained(&self) -> bool {
        self.prefetch.is_empty()
    }

    /// Takes what has been fetched, stopping soon after `budget` bytes.
    pub fn poll(&mut self, mut budget: usize) -> Vec<ReaderEvent> {
        self.handle.take_errors();
        let mut events = Vec::new();
        while budget > 0
            && let Some(size) = self.prefetch.next(|message| {
                let fetched = message.fetched(&mut self.arena);
                let size = match &fetched {
                    Fetched::Record(record) => record.size(),
                    _ => 0,
                };
                match (fetched, events.last_mut()) {
                    (Fetched::Record(record), Some(ReaderEvent::Records(last, records)))
                        if message.is_of(last) =>
                    {
                        records.push(record);
                    }
                    (fetched, _) => events.extend(event(message.partition(), fetched)),
                }
                size
            })
        {
            budget = budget.saturating_sub(size);
        }
        events
    }
}

fn event(partition: TopicPartition, fetched: Fetched) -> Option<ReaderEvent> {
    Some(match fetched {
        Fetched::Record(record) => ReaderEvent::Records(partition, vec![record]),
        Fetched::Unreadable(error) => ReaderEvent::Unreadable(partition, error),
        Fetched::Error(error, offset) => match error.fault {
            Fault::EndOfPartition => ReaderEvent::Reached(partition, offset),
            Fault::OutOfRange => ReaderEvent::OutOfRange(partition, offset),
            Fault::Corrupt => ReaderEvent::Unreadable(partition, error),
            // The topic watcher reports these, once it is sure.
            Fault::UnknownTopic | Fault::UnknownPartition => return None,
            _ => ReaderEvent::Failed(partition, error),
        },
    })
}
