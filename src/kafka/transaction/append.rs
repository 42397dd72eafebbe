//! Writes records into the open transaction, in rounds of Produce requests.
//!
//! Invariant: a write fails only once Kafka has stored or refused nothing for a whole time limit.
//! A throttle does not count towards that.

use std::collections::{BTreeMap, HashMap};

use futures_util::future::join_all;
use kafka_protocol::messages::{
    ProduceRequest,
    produce_request::{PartitionProduceData, TopicProduceData},
    produce_response::PartitionProduceResponse,
};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    REQUEST_TIMEOUT,
    batch::Codec,
    producer::TransactionalProducer,
    queue::{Placed, Queue, Refusals, Round},
};
use crate::{
    kafka::{
        Error, Fault,
        wire::{by_topic, quick_backoff, text, timed_out},
    },
    model::{Broker, TopicPartition},
};

const ALL_REPLICAS: i16 = -1;
/// The most that a request adds to one batch, apart from the transactional id.
const REQUEST_FRAMING: usize = 700;

type Queues<'a> = BTreeMap<&'a TopicPartition, Queue<'a>>;
type Answers = HashMap<TopicPartition, Result<PartitionProduceResponse, Error>>;

impl TransactionalProducer {
    pub fn throttled_until(&self) -> Option<Instant> {
        self.client.throttled_until::<ProduceRequest>()
    }

    /// No more than fits in one request, since all its partitions may have one leader.
    pub fn round_bytes(&self) -> usize {
        self.pace.round_bytes().min(self.max_batch_bytes())
    }

    fn max_batch_bytes(&self) -> usize {
        let limit = self.client.settings().kafka_config().max_request_bytes();
        limit.saturating_sub(REQUEST_FRAMING + self.id().len())
    }

    /// Adds to `refusals` even if it fails. A refused unit's other records may be written.
    pub async fn append(
        &mut self,
        records: &[Placed],
        refusals: &mut Refusals,
    ) -> Result<(), Error> {
        // Kafka's timer starts with a transaction's first partition.
        if !self.has_written() {
            self.wait_out_throttle().await;
        }
        let mut queues = Queues::new();
        for placed in records {
            let queue = queues.entry(&placed.partition).or_default();
            queue.waiting.push_back(placed);
        }
        let names = Vec::from_iter(queues.keys().copied());
        let denied = (self.add_partitions(&names, Instant::now() + REQUEST_TIMEOUT)).await?;
        for placed in (records.iter()).filter(|placed| denied.contains(&placed.partition.topic)) {
            let message = format!(
                "the server's Kafka account may not write to {}",
                placed.partition.topic
            );
            refusals.insert(placed.unit, Fault::Denied.because(message));
        }
        let began = Instant::now();
        let outcome = self.send_rounds(queues, refusals).await;
        self.pace.add_writing(began.elapsed());
        outcome
    }

    /// Returns whether there was one.
    async fn wait_out_throttle(&self) -> bool {
        let until = self.throttled_until();
        if let Some(until) = until {
            sleep_until(until).await;
        }
        until.is_some()
    }

    async fn send_rounds(
        &mut self,
        mut queues: Queues<'_>,
        refusals: &mut Refusals,
    ) -> Result<(), Error> {
        let mut backoff = quick_backoff();
        let mut last_progress = Instant::now();
        loop {
            let bytes = self.prepare_round(&mut queues, refusals).await?;
            if bytes == 0 {
                return Ok(());
            }
            let before_throttle = Instant::now();
            if self.wait_out_throttle().await {
                last_progress += before_throttle.elapsed();
            }
            let (began, time_limit) = (Instant::now(), self.pace.time_limit(bytes));
            let answers = self.send_batches(&queues, began + time_limit).await?;
            let mut carried = 0;
            let mut failure = None;
            for (&name, queue) in &mut queues {
                let Some(size) = queue.sent.as_ref().map(|sent| sent.size) else {
                    continue;
                };
                let silence = Err(timed_out());
                let stored = queue.on_answer(answers.get(name).unwrap_or(&silence), refusals)?;
                let sequence = self.sequences.entry(name.clone()).or_default();
                *sequence = sequence.wrapping_add(stored as i32) & i32::MAX;
                match &queue.sent {
                    Some(sent) => failure = sent.failure.clone().map(|error| (name, error)),
                    None => carried += size,
                }
            }
            let now = Instant::now();
            if carried > 0 {
                last_progress = now;
            }
            let Some((name, error)) = failure else {
                let cost = self.throttled_until().unwrap_or(now) - began;
                self.pace.on_carried(carried, cost);
                continue;
            };
            self.last_failure = Some(now);
            if now - began >= time_limit {
                self.pace.on_silence(bytes, now - began);
            }
            if now - last_progress >= REQUEST_TIMEOUT {
                return Err(Fault::Retriable
                    .because(format!("{name} did not store the records in time: {error}")));
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// Returns the size of the round, which is 0 once nothing is left to send.
    async fn prepare_round(
        &mut self,
        queues: &mut Queues<'_>,
        refusals: &mut Refusals,
    ) -> Result<usize, Error> {
        queues.retain(|_, queue| queue.sent.is_some() || !queue.waiting.is_empty());
        let config = self.client.settings().kafka_config();
        let repeated = queues.values().filter_map(|queue| queue.sent.as_ref());
        let mut round = Round {
            bytes: repeated.map(|sent| sent.size).sum(),
            producer: self.epoch(Instant::now() + REQUEST_TIMEOUT).await?,
            codec: (config.codec())
                .and_then(|name| name.parse().ok())
                .unwrap_or(Codec::None),
            room: self.round_bytes(),
            max_batch_bytes: self.max_batch_bytes(),
        };
        for (&name, queue) in queues {
            let sequence = self.sequences.get(name).copied().unwrap_or(0);
            queue.prepare(&mut round, sequence, refusals)?;
        }
        Ok(round.bytes)
    }

    /// Fails at once if a topic is gone.
    async fn send_batches(
        &mut self,
        queues: &Queues<'_>,
        deadline: Instant,
    ) -> Result<Answers, Error> {
        let topics = queues.keys().map(|name| name.topic.clone()).collect();
        let metadata = (self.client.metadata(topics, self.last_failure, deadline)).await;
        let mut answers = Answers::new();
        let mut by_leader = HashMap::<&Broker, Vec<_>>::new();
        for (&name, queue) in queues {
            let Some(sent) = &queue.sent else {
                continue;
            };
            let leader = match &metadata[&name.topic] {
                Ok(topic) => (topic.leader(name.index))
                    .ok_or_else(|| Fault::Retriable.because("it has no leader")),
                Err(error) if error.fault == Fault::UnknownTopic => return Err(error.clone()),
                Err(error) => Err(error.clone()),
            };
            match leader {
                Ok(leader) => {
                    let data = (PartitionProduceData::default().with_index(name.index))
                        .with_records(Some(sent.bytes.clone()));
                    (by_leader.entry(&leader.broker).or_default()).push((name, data));
                }
                Err(error) => drop(answers.insert(name.clone(), Err(error))),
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
        for topic in (responses.into_iter().flatten()).flat_map(|response| response.responses) {
            answers.extend(topic.partition_responses.into_iter().map(|answer| {
                let name = TopicPartition::new(topic.name.as_str(), answer.index);
                (name, Ok(answer))
            }));
        }
        Ok(answers)
    }
}
