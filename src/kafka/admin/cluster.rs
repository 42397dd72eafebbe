//! Admin calls about partitions and brokers.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{Admin, desk::too_late};
use crate::{
    kafka::{
        Error,
        cluster::NAMES_PER_REQUEST,
        ffi::{Entry, Event, Request},
    },
    model::{Broker, Isolation, OffsetSpec, TopicId, TopicName, TopicPartition},
    single_flight::SingleFlight,
};

/// librdkafka merges the brokers' answers in quadratic time.
const PARTITIONS_PER_REQUEST: usize = 1000;

pub struct TopicMetadata {
    pub id: Option<TopicId>,
    /// One item for each partition.
    pub leaders: Vec<Option<Broker>>,
}

pub type MetadataByTopic = HashMap<TopicName, Result<TopicMetadata, Error>>;

type Found = Result<BTreeMap<TopicPartition, Option<i64>>, Error>;
pub(super) type OffsetLookups =
    Mutex<HashMap<(Vec<TopicPartition>, OffsetSpec, Isolation), Weak<SingleFlight<Found>>>>;

impl TopicMetadata {
    /// The partitions that have a leader.
    pub fn led(&self, topic: &TopicName) -> impl Iterator<Item = TopicPartition> {
        let led = (0..)
            .zip(&self.leaders)
            .filter(|(_, leader)| leader.is_some());
        led.map(|(index, _)| TopicPartition::new(topic.clone(), index))
    }
}

impl Admin {
    pub async fn topic_metadata(
        &self,
        topics: BTreeSet<TopicName>,
        deadline: Instant,
    ) -> MetadataByTopic {
        let describe = |names: Vec<TopicName>| async move {
            let request = Request::DescribeTopics(names.clone());
            let failed = |error: Error| {
                names
                    .into_iter()
                    .map(|name| (name, Err(error.clone())))
                    .collect()
            };
            (self
                .call(request, deadline, |event| event.topic_metadata())
                .await)
                .unwrap_or_else(failed)
        };
        let topics = Vec::from_iter(topics);
        let calls: Vec<_> = topics
            .chunks(NAMES_PER_REQUEST)
            .map(Vec::from)
            .map(describe)
            .collect();
        join_all(calls).await.into_iter().flatten().collect()
    }

    /// The offset at `offset_spec`, or `None` for a time after the last record. A partition whose
    /// leader did not answer is left out.
    pub async fn offsets(
        &self,
        partitions: &[TopicPartition],
        offset_spec: OffsetSpec,
        isolation: Isolation,
        deadline: Instant,
    ) -> Found {
        let call = self.find_offsets(partitions, offset_spec, isolation, deadline);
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
        let shared = flight.run(Duration::ZERO, call);
        // A call ends by its own deadline, with what it has. This one is for the wait before it.
        timeout_at(deadline + Duration::from_millis(50), shared)
            .await
            .unwrap_or_else(|_| Err(too_late()))
    }

    async fn find_offsets(
        &self,
        partitions: &[TopicPartition],
        offset_spec: OffsetSpec,
        isolation: Isolation,
        deadline: Instant,
    ) -> Found {
        let topics = partitions
            .iter()
            .map(|partition| partition.topic.clone())
            .collect();
        let topic_metadata = self.topic_metadata(topics, deadline).await;
        let refuse = |partition: &TopicPartition, error: &Error| match error.is_permanent() {
            true => Err(error.fault.because(format!("{partition}: {error}"))),
            false => Ok(()),
        };
        let mut led = Vec::new();
        let mut offsets = BTreeMap::new();
        for partition in partitions {
            match topic_metadata.get(&partition.topic) {
                Some(Err(error)) => refuse(partition, error)?,
                Some(Ok(metadata))
                    if matches!(
                        metadata.leaders.get(partition.index as usize),
                        Some(Some(_))
                    ) =>
                {
                    led.push(partition.clone());
                }
                _ => {}
            }
        }
        for (partition, found) in self
            .offsets_of_led(&led, offset_spec, isolation, deadline)
            .await
        {
            match found {
                Ok(offset) => drop(offsets.insert(partition, offset)),
                Err(error) => refuse(&partition, &error)?,
            }
        }
        Ok(offsets)
    }

    /// One partition without a leader would fail them all, after the whole wait.
    pub async fn offsets_of_led(
        &self,
        partitions: &[TopicPartition],
        offset_spec: OffsetSpec,
        isolation: Isolation,
        deadline: Instant,
    ) -> Vec<(TopicPartition, Result<Option<i64>, Error>)> {
        const NO_SUCH_TIME: i64 = -1;
        let read = |entry: Entry| match (entry.outcome, entry.stored.position.offset, offset_spec) {
            (Err(error), ..) => Some((entry.partition, Err(error))),
            (_, offset @ 0.., _) => Some((entry.partition, Ok(Some(offset)))),
            (_, NO_SUCH_TIME, OffsetSpec::Time(_)) => Some((entry.partition, Ok(None))),
            // librdkafka reports a broker that failed as a negative offset without an error.
            _ => None,
        };
        let list = |partitions: Vec<TopicPartition>| async move {
            let request = Request::ListOffsets {
                partitions: partitions.clone(),
                offset_spec,
                isolation,
            };
            match self
                .call(request, deadline, |event| event.listed_offsets())
                .await
            {
                Ok(entries) => entries.into_iter().filter_map(read).collect(),
                Err(error) => Vec::from_iter(
                    partitions
                        .into_iter()
                        .map(|partition| (partition, Err(error.clone()))),
                ),
            }
        };
        let calls: Vec<_> = partitions
            .chunks(PARTITIONS_PER_REQUEST)
            .map(Vec::from)
            .map(list)
            .collect();
        join_all(calls).await.concat()
    }

    pub async fn topic_settings(
        &self,
        topic: &TopicName,
        deadline: Instant,
    ) -> Result<HashMap<String, String>, Error> {
        let request = Request::TopicSettings(topic.clone());
        self.call(request, deadline, |event| event.settings()).await
    }

    /// Whether the broker checks no rights. In doubt, no.
    pub async fn is_open_to_all(&self, broker: i32, deadline: Instant) -> bool {
        let read = |event: &Event| Ok(event.settings()?.remove("authorizer.class.name"));
        let authorizer = self.call(Request::BrokerSettings(broker), deadline, read);
        matches!(authorizer.await, Ok(Some(name)) if name.is_empty())
    }
}
