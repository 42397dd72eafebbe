//! Forms one partition's records into batches, and finds those that Kafka refuses. Does no I/O.
//!
//! A refused batch takes no sequence numbers and spoils no transaction, so its other records are
//! simply sent again.
//!
//! Invariant: a partition has one batch under way, which is sent unchanged until it is answered.

use std::collections::{BTreeMap, HashMap, VecDeque};

use bytes::Bytes;
use kafka_protocol::{ResponseError, messages::produce_response::PartitionProduceResponse};

use super::batch::{self, Codec, ProducerEpoch};
use crate::{
    kafka::{Error, Fault, wire::is_retriable},
    model::{NewRecord, TopicPartition},
};

/// Under the default of `max.message.bytes`.
const BATCH_BYTES: usize = 1_000_000;
/// The most that frames a record or a header in a batch.
const FRAMING: usize = 24;
/// The most that a batch adds to a request: its header, its topic's name, and its codec's frames.
const BATCH_FRAMING: usize = 600;

/// A record with its partition and its timestamp.
pub struct Placed {
    /// Records of one unit are written together or not at all.
    pub unit: usize,
    pub partition: TopicPartition,
    pub record: NewRecord,
}

impl Placed {
    fn size(&self) -> usize {
        self.record.payload_bytes() + FRAMING * (1 + self.record.headers.len())
    }
}

/// By unit.
pub type Refusals = BTreeMap<usize, Error>;

/// How many records belong to the first units that one round of `room` bytes can hold. The first
/// unit always counts.
pub fn count_fitting(records: &[Placed], room: usize) -> usize {
    let mut batches = HashMap::<_, usize>::new();
    let (mut count, mut bytes) = (0, 0);
    for unit in records.chunk_by(|a, b| a.unit == b.unit) {
        for placed in unit {
            let batch = batches.entry(&placed.partition).or_default();
            *batch += placed.size();
            bytes += placed.size();
            if *batch > BATCH_BYTES || bytes + BATCH_FRAMING * batches.len() > room {
                return if count == 0 { unit.len() } else { count };
            }
        }
        count += unit.len();
    }
    count
}

/// One batch at most for each partition, which all go out together.
pub struct Round {
    pub producer: ProducerEpoch,
    pub codec: Codec,
    /// Only a single record may take more.
    pub room: usize,
    /// No batch may take more, since it would not fit in a request.
    pub max_batch_bytes: usize,
    /// So far, before compression.
    pub bytes: usize,
}

pub struct Queue<'a> {
    pub waiting: VecDeque<&'a Placed>,
    pub sent: Option<Sent<'a>>,
    /// Halved when the topic refuses a batch and does not say for which record.
    max_bytes: usize,
    /// The next record was too large alone.
    needs_zstd: bool,
}

pub struct Sent<'a> {
    records: Vec<&'a Placed>,
    pub bytes: Bytes,
    /// What it takes of a round.
    pub size: usize,
    codec: Codec,
    /// Why the last attempt failed. It may have stored the batch all the same.
    pub failure: Option<Error>,
}

impl Default for Queue<'_> {
    fn default() -> Self {
        Self {
            waiting: VecDeque::new(),
            sent: None,
            max_bytes: BATCH_BYTES,
            needs_zstd: false,
        }
    }
}

impl<'a> Queue<'a> {
    /// Adds its next batch to the round, if it has none under way and there is room.
    pub fn prepare(
        &mut self,
        round: &mut Round,
        sequence: i32,
        refusals: &mut Refusals,
    ) -> Result<(), Error> {
        while self.sent.is_none() {
            let (records, size) = self.take_records(round, refusals);
            if records.is_empty() {
                break;
            }
            let codec = if std::mem::take(&mut self.needs_zstd) {
                Codec::Zstd
            } else {
                round.codec
            };
            let plain = Vec::from_iter(records.iter().map(|placed| &placed.record));
            let bytes = batch::encode(&plain, round.producer, sequence, codec);
            let sent = Sent {
                bytes: bytes.map_err(|error| Fault::Retriable.because(error.to_string()))?,
                records,
                size: size + BATCH_FRAMING,
                codec,
                failure: None,
            };
            if sent.bytes.len() > round.max_batch_bytes {
                let error = Fault::TooLarge.because("the record does not fit in max.request.size");
                self.on_refused(sent, &error, Vec::new(), refusals);
            } else {
                round.bytes += sent.size;
                self.sent = Some(sent);
            }
        }
        Ok(())
    }

    fn take_records(&mut self, round: &Round, refusals: &Refusals) -> (Vec<&'a Placed>, usize) {
        let left = round.room.saturating_sub(round.bytes + BATCH_FRAMING);
        let room = if self.needs_zstd {
            0
        } else {
            left.min(self.max_bytes)
        };
        let (mut records, mut size) = (Vec::new(), 0);
        while let Some(next) = self.waiting.pop_front_if(|next| {
            if records.is_empty() {
                round.bytes == 0 || next.size() <= left
            } else {
                size + next.size() <= room
            }
        }) {
            if !refusals.contains_key(&next.unit) {
                size += next.size();
                records.push(next);
            }
        }
        (records, size)
    }

    /// Returns how many records were stored. Fails if the transaction cannot go on.
    pub fn on_answer(
        &mut self,
        answer: &Result<PartitionProduceResponse, Error>,
        refusals: &mut Refusals,
    ) -> Result<usize, Error> {
        let Some(mut sent) = self.sent.take() else {
            return Ok(0);
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err(error) => {
                sent.failure = Some(error.clone());
                self.sent = Some(sent);
                return Ok(0);
            }
        };
        let error = match Error::check(answer.error_code) {
            Err(error) if answer.error_code != ResponseError::DuplicateSequenceNumber.code() => {
                error
            }
            _ => return Ok(sent.records.len()),
        };
        let is_refusal =
            error.is_permanent() || matches!(error.fault, Fault::TooLarge | Fault::Corrupt);
        if error.throttles_write() || !is_refusal && is_retriable(answer.error_code) {
            sent.failure = Some(error);
            self.sent = Some(sent);
            return Ok(0);
        } else if !is_refusal || sent.failure.is_some() {
            return Err(error);
        }
        let named = (answer.record_errors.iter()).filter_map(|named| {
            let placed = sent.records.get(usize::try_from(named.batch_index).ok()?)?;
            Some((*placed, named.batch_index_error_message.as_deref()))
        });
        let named = named.collect();
        self.on_refused(sent, &error, named, refusals);
        Ok(0)
    }

    /// `named` has the records that the broker blames, with its words.
    fn on_refused(
        &mut self,
        sent: Sent<'a>,
        error: &Error,
        named: Vec<(&Placed, Option<&str>)>,
        refusals: &mut Refusals,
    ) {
        let mut refuse = |placed: &Placed, words: Option<&str>| {
            let message = format!("{}: {}", placed.partition, words.unwrap_or(&error.message));
            refusals.insert(placed.unit, error.fault.because(message));
        };
        match &sent.records[..] {
            _ if !named.is_empty() => named
                .into_iter()
                .for_each(|(placed, words)| refuse(placed, words)),
            all if error.fault == Fault::Denied => {
                all.iter().for_each(|placed| refuse(placed, None))
            }
            // A topic's limit applies after compression, so the source may have taken it so.
            [_] if error.fault == Fault::TooLarge && sent.codec != Codec::Zstd => {
                self.needs_zstd = true
            }
            [only] => refuse(only, None),
            _ => self.max_bytes = (sent.size - BATCH_FRAMING) / 2,
        }
        (sent.records.into_iter().rev()).for_each(|placed| self.waiting.push_front(placed));
    }
}
