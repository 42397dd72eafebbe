//! One entry of a reader's queue: a partition's part of a response, or an event.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use crate::{
    kafka::{
        ReaderEvent,
        codec::{AbortedTransaction, DecodeOptions, RecordDecoder},
        fetch::{memory::ResponseMemory, partition::Output},
    },
    model::{FetchPosition, Record, TopicIdPartition, TopicPartition},
};

/// A fast consumer finishes a partition's part of a response within this, and so pays nothing for turns.
pub const TURN: Duration = Duration::from_millis(100);
/// The next turn decompresses the open batch again, at about a byte a nanosecond. A turn lasts this
/// many times as long as that takes.
const TURN_NANOS_PER_BYTE: u64 = 200;

pub enum Item {
    Batches(Box<Batches>),
    Event(ReaderEvent),
}

pub struct Batches {
    pub partition: TopicIdPartition,
    pub decoder: RecordDecoder,
    /// It has no record before this offset.
    pub start: i64,
    pub arrived: Instant,
    /// Unset until it has given a record in this turn. Before that, dropping it or ending its turn
    /// would lose the work of skipping to that record.
    turn: Option<Turn>,
    source: Bytes,
    aborted: Vec<AbortedTransaction>,
    options: DecodeOptions,
    _memory: Arc<ResponseMemory>,
}

struct Turn {
    start: Instant,
    last_record_bytes: usize,
}

impl Item {
    pub fn new(
        now: Instant,
        partition: TopicIdPartition,
        output: Output,
        memory: &Arc<ResponseMemory>,
        options: DecodeOptions,
    ) -> Self {
        match output {
            Output::Event(event) => Self::Event(event),
            Output::Batches(source, position, aborted) => Self::Batches(Box::new(Batches {
                partition,
                decoder: RecordDecoder::new(source.clone(), position, aborted.clone(), options),
                start: position.offset,
                arrived: now,
                turn: None,
                source,
                aborted,
                options,
                _memory: memory.clone(),
            })),
        }
    }

    pub fn partition(&self) -> &TopicPartition {
        match self {
            Self::Batches(batches) => &batches.partition.name,
            Self::Event(event) => event.partition(),
        }
    }

    /// Before decompression.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Batches(batches) => batches.bytes(),
            Self::Event(_) => 0,
        }
    }

    /// Frees its decompressor. It goes on from the same record later.
    pub fn end_turn(&mut self) {
        if let Self::Batches(batches) = self {
            batches.go_to(batches.decoder.position());
        }
    }
}

impl Batches {
    pub fn bytes(&self) -> usize {
        self.source.len()
    }

    pub fn has_given(&self) -> bool {
        self.turn.is_some()
    }

    pub fn on_given(&mut self, now: Instant, last: &Record) {
        self.turn = Some(Turn {
            start: self.turn.as_ref().map_or(now, |turn| turn.start),
            last_record_bytes: last.size(),
        });
    }

    pub fn has_had_its_turn(&self, now: Instant) -> bool {
        self.turn.as_ref().is_some_and(|turn| {
            let repeated_bytes = self.decoder.records_read_of_batch() * turn.last_record_bytes;
            let longer = (repeated_bytes as u64).saturating_mul(TURN_NANOS_PER_BYTE);
            now - turn.start >= TURN + Duration::from_nanos(longer)
        })
    }

    /// `position` must not be before `start`.
    pub fn go_to(&mut self, position: FetchPosition) {
        let (source, aborted) = (self.source.clone(), self.aborted.clone());
        self.decoder = RecordDecoder::new(source, position, aborted, self.options);
        self.turn = None;
    }
}
