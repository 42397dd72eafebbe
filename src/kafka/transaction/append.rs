//! Writes records into the open transaction, and finds those that Kafka refuses.
//!
//! A refused batch takes no sequence numbers and spoils no transaction, so its other records are
//! simply sent again.
//!
//! Invariant: a partition has one batch under way, which is sent unchanged until it is answered.

use std::collections::{BTreeMap, HashMap, VecDeque};

use bytes::Bytes;
use futures_util::future::join_all;
use kafka_protocol::{
    ResponseError,
    messages::{
        ProduceRequest,
        produce_request::{PartitionProduceData, TopicProduceData},
        produce_response::PartitionProduceResponse,
    },
};
use tokio::time::{Instant, sleep};

use super::{
    batch::{self, Codec, ProducerEpoch},
    producer::TransactionalProducer,
};
use crate::{
    kafka::{
        Error, Fault,
        wire::{by_topic, is_retriable, quick_backoff, text},
    },
    model::{Broker, NewRecord, TopicPartition},
};

/// Under the default of `max.message.bytes`.
const BATCH_BYTES: usize = 1_000_000;
/// The most that frames a record or a header in a batch.
const FRAMING: usize = 24;
const ALL_REPLICAS: i16 = -1;

/// A record with its partition and its timestamp.
pub struct Placed {
    /// Records of one unit are written together or not at all.
    pub unit: usize,
    pub partition: TopicPartition,
    pub record: NewRecord,
}

/// By unit.
pub type Refusals = BTreeMap<usize, Error>;

struct Queue<'a> {
    waiting: VecDeque<&'a Placed>,
    sent: Option<Sent<'a>>,
    /// Halved when the topic refuses a batch and does not say for which record.
    max_bytes: usize,
    /// The next record was too large alone.
    needs_zstd: bool,
}

struct Sent<'a> {
    records: Vec<&'a Placed>,
    bytes: Bytes,
    codec: Codec,
    /// An earlier attempt may have stored it.
    is_repeated: bool,
}

fn size(placed: &Placed) -> usize {
    placed.record.payload_bytes() + FRAMING * (1 + placed.record.headers.len())
}

impl<'a> Queue<'a> {
    fn prepare(
        &mut self,
        refusals: &Refusals,
        producer: ProducerEpoch,
        sequence: i32,
        codec: Codec,
    ) -> Result<(), Error> {
        if self.sent.is_some() {
            return Ok(());
        }
        let is_alone = std::mem::take(&mut self.needs_zstd);
        let mut room = if is_alone { 0 } else { self.max_bytes };
        let mut records = Vec::new();
        while let Some(next) =
            (self.waiting).pop_front_if(|next| records.is_empty() || size(next) <= room)
        {
            if !refusals.contains_key(&next.unit) {
                room = room.saturating_sub(size(next));
                records.push(next);
            }
        }
        if !records.is_empty() {
            let codec = if is_alone { Codec::Zstd } else { codec };
            let plain = Vec::from_iter(records.iter().map(|placed| &placed.record));
            let bytes = batch::encode(&plain, producer, sequence, codec);
            self.sent = Some(Sent {
                bytes: bytes.map_err(|error| Fault::Retriable.because(error.to_string()))?,
                records,
                codec,
                is_repeated: false,
            });
        }
        Ok(())
    }

    /// Returns how many records were stored. Fails if the transaction cannot go on.
    fn on_answer(
        &mut self,
        answer: &PartitionProduceResponse,
        refusals: &mut Refusals,
    ) -> Result<usize, Error> {
        let Some(sent) = self.sent.take() else {
            return Ok(0);
        };
        let error = match Error::check(answer.error_code) {
            Err(error) if answer.error_code != ResponseError::DuplicateSequenceNumber.code() => {
                error
            }
            _ => return Ok(sent.records.len()),
        };
        let is_refusal =
            error.is_permanent() || matches!(error.fault, Fault::TooLarge | Fault::Corrupt);
        if !is_refusal && is_retriable(answer.error_code) {
            self.sent = Some(sent);
            return Ok(0);
        } else if !is_refusal || sent.is_repeated {
            return Err(error);
        }
        let mut refuse = |placed: &Placed, words: Option<&str>| {
            let message = format!("{}: {}", placed.partition, words.unwrap_or(&error.message));
            refusals.insert(placed.unit, error.fault.because(message));
        };
        let named = (answer.record_errors.iter()).filter_map(|named| {
            let placed = sent.records.get(usize::try_from(named.batch_index).ok()?)?;
            Some((placed, named.batch_index_error_message.as_deref()))
        });
        let named = Vec::from_iter(named);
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
            all => self.max_bytes = all.iter().map(|placed| size(placed)).sum::<usize>() / 2,
        }
        (sent.records.into_iter().rev()).for_each(|placed| self.waiting.push_front(placed));
        Ok(0)
    }
}

impl TransactionalProducer {
    /// Adds to `refusals` even if it fails. A refused unit's other records may be written.
    pub async fn append(
        &mut self,
        records: &[Placed],
        refusals: &mut Refusals,
        deadline: Instant,
    ) -> Result<(), Error> {
        let mut queues = BTreeMap::new();
        for placed in records {
            let queue = queues.entry(&placed.partition).or_insert_with(|| Queue {
                waiting: VecDeque::new(),
                sent: None,
                max_bytes: BATCH_BYTES,
                needs_zstd: false,
            });
            queue.waiting.push_back(placed);
        }
        let names = Vec::from_iter(queues.keys().copied());
        let denied = self.add_partitions(&names, deadline).await?;
        for placed in (records.iter()).filter(|placed| denied.contains(&placed.partition.topic)) {
            let message = format!(
                "the server's Kafka account may not write to {}",
                placed.partition.topic
            );
            refusals.insert(placed.unit, Fault::Denied.because(message));
        }
        let config = self.client.settings().kafka_config();
        let codec = config
            .codec()
            .and_then(|name| name.parse().ok())
            .unwrap_or(Codec::None);
        let producer = self.epoch(deadline).await?;
        let mut backoff = quick_backoff();
        let mut failed_at = None;
        loop {
            for (&name, queue) in &mut queues {
                let sequence = self.sequences.get(name).copied().unwrap_or(0);
                queue.prepare(refusals, producer, sequence, codec)?;
            }
            queues.retain(|_, queue| queue.sent.is_some());
            if queues.is_empty() {
                return Ok(());
            } else if Instant::now() >= deadline {
                return Err(Fault::Retriable.because("Kafka did not store the records in time"));
            }
            let answers = self.send_batches(&queues, failed_at.take(), deadline).await;
            for (&name, queue) in &mut queues {
                let stored = answers
                    .get(name)
                    .map_or(Ok(0), |answer| queue.on_answer(answer, refusals))?;
                let sequence = self.sequences.entry(name.clone()).or_default();
                *sequence = sequence.wrapping_add(stored as i32) & i32::MAX;
                if let Some(sent) = &mut queue.sent {
                    sent.is_repeated = true;
                    failed_at = Some(Instant::now());
                }
            }
            if failed_at.is_some() {
                sleep(backoff.next_delay()).await;
            }
        }
    }

    /// Leaves out the partitions whose leaders did not answer.
    async fn send_batches(
        &mut self,
        queues: &BTreeMap<&TopicPartition, Queue<'_>>,
        failed_at: Option<Instant>,
        deadline: Instant,
    ) -> HashMap<TopicPartition, PartitionProduceResponse> {
        let topics = queues.keys().map(|name| name.topic.clone()).collect();
        let metadata = self.client.metadata(topics, failed_at, deadline).await;
        let mut by_leader = HashMap::<&Broker, Vec<_>>::new();
        for (&name, queue) in queues {
            let leader =
                (metadata[&name.topic].as_ref().ok()).and_then(|topic| topic.leader(name.index));
            if let Some((leader, sent)) = leader.zip(queue.sent.as_ref()) {
                let data = (PartitionProduceData::default().with_index(name.index))
                    .with_records(Some(sent.bytes.clone()));
                by_leader
                    .entry(&leader.broker)
                    .or_default()
                    .push((name, data));
            }
        }
        let mut calls = Vec::new();
        for (broker, batches) in by_leader {
            let topic = |name: &str, data| {
                (TopicProduceData::default().with_name(text(name))).with_partition_data(data)
            };
            let request = ProduceRequest::default()
                .with_transactional_id(Some(text(self.id())))
                .with_acks(ALL_REPLICAS)
                .with_timeout_ms((deadline - Instant::now()).as_millis() as i32)
                .with_topic_data(by_topic(batches, topic));
            calls.push((self.client).send(Some(broker), deadline, move |_| request.clone()));
        }
        let responses = join_all(calls).await;
        self.has_unanswered_write |= responses.iter().any(Result::is_err);
        let mut answers = HashMap::new();
        for topic in responses
            .into_iter()
            .flatten()
            .flat_map(|response| response.responses)
        {
            let named = |answer: PartitionProduceResponse| {
                (
                    TopicPartition::new(topic.name.as_str(), answer.index),
                    answer,
                )
            };
            answers.extend(topic.partition_responses.into_iter().map(named));
        }
        answers
    }
}
