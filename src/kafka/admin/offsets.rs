//! Asks partitions' leaders for offsets, with one request for each broker.
//!
//! Invariant: each request names the leader epoch that we know, so a former leader refuses it. A
//! position that it returns has that epoch, which lets a later fetch detect a truncation.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use kafka_protocol::messages::{
    ListOffsetsRequest,
    list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Admin, by_topic};
use crate::{
    kafka::{
        Error, Fault,
        codec::known,
        wire::{CONSUMER_REPLICA_ID, epoch_ends_request, text},
    },
    model::{Broker, FetchPosition, Isolation, OffsetSpec, TopicName, TopicPartition},
    single_flight::SingleFlight,
};

const LATEST_TIMESTAMP: i64 = -1;
const EARLIEST_TIMESTAMP: i64 = -2;

/// A partition whose leader did not answer is left out.
type Found = BTreeMap<TopicPartition, Option<FetchPosition>>;
type Answers = Vec<(TopicPartition, Result<Option<FetchPosition>, Error>)>;
/// Partitions of one leader, each with its leader epoch.
type Led = HashMap<TopicPartition, Option<i32>>;
type Question = (Vec<TopicPartition>, OffsetSpec, Isolation);
pub type OffsetLookups = Mutex<HashMap<Question, Weak<SingleFlight<Result<Found, Error>>>>>;

impl Admin {
    /// The position at `offset_spec`, or `None` for a time after the last record. Callers with the
    /// same question share a request.
    pub(super) async fn offsets(
        &self,
        partitions: &[TopicPartition],
        offset_spec: OffsetSpec,
        isolation: Isolation,
        deadline: Instant,
    ) -> Result<Found, Error> {
        let flight = {
            let mut lookups = self.offset_lookups.lock();
            if lookups.len() == lookups.capacity() {
                lookups.retain(|_, flight| flight.strong_count() > 0);
            }
            let known = lookups
                .entry((partitions.into(), offset_spec, isolation))
                .or_default();
            let flight = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&flight);
            flight
        };
        let call = async {
            found(
                self.list_offsets(partitions, offset_spec, isolation, deadline)
                    .await,
            )
        };
        // A call ends by its own deadline, with what it has. This one is for the wait before it.
        let wait = self.client.deadline(deadline + Duration::from_millis(50));
        wait.limit(flight.run(Duration::ZERO, call)).await?
    }

    /// The same, with an outcome for each partition.
    pub async fn list_offsets(
        &self,
        partitions: &[TopicPartition],
        offset_spec: OffsetSpec,
        isolation: Isolation,
        deadline: Instant,
    ) -> Answers {
        let timestamp = match offset_spec {
            OffsetSpec::Earliest => EARLIEST_TIMESTAMP,
            OffsetSpec::Latest => LATEST_TIMESTAMP,
            OffsetSpec::Time(millis) => millis.max(0),
        };
        let ask = |broker: Broker, led: Led| async move {
            let build = |_| {
                let partitions = led.iter().map(|(partition, epoch)| {
                    let asked = ListOffsetsPartition::default()
                        .with_partition_index(partition.index)
                        .with_timestamp(timestamp);
                    (
                        partition,
                        asked.with_current_leader_epoch(epoch.unwrap_or(-1)),
                    )
                });
                let topic = |name: &str, partitions| {
                    ListOffsetsTopic::default()
                        .with_name(text(name))
                        .with_partitions(partitions)
                };
                ListOffsetsRequest::default()
                    .with_replica_id(CONSUMER_REPLICA_ID.into())
                    .with_isolation_level((isolation == Isolation::ReadCommitted).into())
                    .with_topics(by_topic(partitions, topic))
            };
            let mut answers = Answers::new();
            for topic in self
                .client
                .send(Some(&broker), deadline, build)
                .await?
                .topics
            {
                let name = TopicName::from(topic.name.as_str());
                for answer in topic.partitions {
                    let partition = TopicPartition::new(name.clone(), answer.partition_index);
                    let leader_epoch = led.get(&partition).copied().flatten();
                    let position = known(answer.offset).map(|offset| FetchPosition {
                        offset,
                        leader_epoch,
                    });
                    answers.push((
                        partition,
                        Error::check(answer.error_code).map(|()| position),
                    ));
                }
            }
            Ok(answers)
        };
        self.ask_leaders(partitions.into(), deadline, ask).await
    }

    /// For each partition, the newest epoch in the leader's log that is not later than the given
    /// one, and where it ends. `None` if the leader cannot say.
    pub async fn epoch_ends(
        &self,
        epochs: &BTreeMap<TopicPartition, i32>,
        deadline: Instant,
    ) -> Result<Found, Error> {
        let ask = |broker: Broker, led: Led| async move {
            let build = |_| {
                let asked = led.iter();
                epoch_ends_request(
                    asked.map(|(name, current)| (name, Some(epochs[name]), *current)),
                )
            };
            let topics = match self.client.send(Some(&broker), deadline, build).await {
                Err(error) if error.fault == Fault::Unsupported => {
                    return Ok(led
                        .into_keys()
                        .map(|partition| (partition, Ok(None)))
                        .collect());
                }
                response => response?.topics,
            };
            let answers = topics.iter().flat_map(|topic| {
                topic.partitions.iter().map(|answer| {
                    let end = known(answer.end_offset).map(|offset| FetchPosition {
                        offset,
                        leader_epoch: known(answer.leader_epoch),
                    });
                    (
                        TopicPartition::new(topic.topic.as_str(), answer.partition),
                        Error::check(answer.error_code).map(|()| end),
                    )
                })
            });
            Ok(answers.collect())
        };
        found(
            self.ask_leaders(epochs.keys().cloned().collect(), deadline, ask)
                .await,
        )
    }

    /// Goes by the cached leaders first, and asks once more where those were out of date.
    async fn ask_leaders<F: Future<Output = Result<Answers, Error>>>(
        &self,
        mut open: Vec<TopicPartition>,
        deadline: Instant,
        ask: impl Fn(Broker, Led) -> F,
    ) -> Answers {
        let mut answers = HashMap::new();
        for since in [None, Some(Instant::now())] {
            let topics = open
                .iter()
                .map(|partition| partition.topic.clone())
                .collect();
            let metadata = self.client.metadata(topics, since, deadline).await;
            let mut by_leader = HashMap::<Broker, Led>::new();
            for partition in &open {
                match metadata[&partition.topic]
                    .as_ref()
                    .map(|topic| topic.leader(partition.index))
                {
                    Ok(Some(leader)) => {
                        _ = by_leader
                            .entry(leader.broker.clone())
                            .or_default()
                            .insert(partition.clone(), leader.epoch)
                    }
                    Ok(None) => {}
                    Err(error) => _ = answers.insert(partition.clone(), Err(error.clone())),
                }
            }
            let calls = Vec::from_iter(by_leader.into_iter().map(|(broker, led)| ask(broker, led)));
            answers.extend(join_all(calls).await.into_iter().flatten().flatten());
            open.retain(|partition| {
                answers
                    .get(partition)
                    .is_none_or(|answer| answer.as_ref().is_err_and(|error| !error.is_permanent()))
            });
        }
        open.iter()
            .for_each(|partition| self.client.forget_metadata(&partition.topic));
        answers.into_iter().collect()
    }
}

/// Fails if Kafka refuses any partition for good.
fn found(answers: Answers) -> Result<Found, Error> {
    let entry = |(partition, answer): (TopicPartition, Result<_, Error>)| match answer {
        Ok(position) => Some(Ok((partition, position))),
        Err(error) if error.is_permanent() => {
            Some(Err(error.fault.because(format!("{partition}: {error}"))))
        }
        Err(_) => None,
    };
    answers.into_iter().filter_map(entry).collect()
}
