//! Metadata requests, which fill the cache.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use kafka_protocol::messages::{
    MetadataRequest, MetadataResponse, metadata_request::MetadataRequestTopic,
    metadata_response::MetadataResponseTopic,
};
use tokio::time::{Instant, timeout_at};

use super::{Client, Leader, MetadataByTopic, TopicMetadata, text, timed_out};
use crate::{
    kafka::{Error, Fault, codec::known},
    model::{Broker, Topic, TopicId, TopicName},
};

impl Client {
    /// As of the last Metadata response, sorted by id.
    pub fn brokers(&self) -> Vec<Broker> {
        let mut brokers = Vec::from_iter(self.cluster.metadata.brokers.lock().values().cloned());
        brokers.sort_by_key(|broker| broker.id);
        brokers
    }

    pub fn broker(&self, id: i32) -> Option<Broker> {
        self.cluster.metadata.brokers.lock().get(&id).cloned()
    }

    /// With no `names`, it asks for every topic.
    pub async fn request_metadata(
        &self,
        names: Option<&BTreeSet<TopicName>>,
        with_rights: bool,
        deadline: Instant,
    ) -> Result<MetadataResponse, Error> {
        let topic = |name: &TopicName| MetadataRequestTopic::default().with_name(Some(text(name)));
        let build = |version| {
            MetadataRequest::default()
                .with_topics(names.map(|names| names.iter().map(topic).collect()))
                .with_allow_auto_topic_creation(false)
                .with_include_topic_authorized_operations(with_rights && version >= 8)
        };
        let response = self.send(None, deadline, build).await?;
        // A broker that has just started knows neither brokers nor topics.
        if response.brokers.is_empty() {
            return Err(Fault::Retriable.because("the broker is not ready: it knows of no brokers"));
        }
        let brokers = response
            .brokers
            .iter()
            .map(|broker| Broker::new(*broker.node_id, &broker.host, broker.port));
        *self.cluster.metadata.brokers.lock() = brokers.map(|broker| (broker.id, broker)).collect();
        self.settings()
            .broker_count
            .store(response.brokers.len(), Relaxed);
        Ok(response)
    }

    /// Every topic. One that Kafka cannot describe now has no partitions.
    pub async fn list_topics(&self, deadline: Instant) -> Result<Vec<Topic>, Error> {
        let response = self.request_metadata(None, false, deadline).await?;
        let topic = |topic: &MetadataResponseTopic| {
            Some(Topic {
                name: topic.name.as_ref()?.as_str().into(),
                id: TopicId::new(topic.topic_id.as_u128()),
                partition_count: topic.partitions.len() as i32,
                replication_factor: topic
                    .partitions
                    .first()
                    .map_or(0, |first| first.replica_nodes.len() as i32),
            })
        };
        Ok(response.topics.iter().filter_map(topic).collect())
    }

    /// An entry for each of `names`, from a request that was sent after `since` if that is set.
    pub async fn metadata(
        &self,
        mut names: BTreeSet<TopicName>,
        since: Option<Instant>,
        deadline: Instant,
    ) -> MetadataByTopic {
        let cache = &self.cluster.metadata;
        let mut found = MetadataByTopic::new();
        cache.take_cached(&mut names, since, &mut found);
        if names.is_empty() {
            return found;
        }
        let _permit = timeout_at(deadline, cache.requests.acquire()).await;
        cache.take_cached(&mut names, since, &mut found);
        if names.is_empty() {
            return found;
        }
        let asked_at = Instant::now();
        let response = self.request_metadata(Some(&names), false, deadline).await;
        for topic in response.iter().flat_map(|response| &response.topics) {
            let Some(name) = topic
                .name
                .as_ref()
                .and_then(|name| names.take(name.as_str()))
            else {
                continue;
            };
            let metadata = self.read_topic(topic, asked_at).map(Arc::new);
            match &metadata {
                Ok(metadata) => cache.topics.lock().put(name.clone(), metadata.clone()),
                Err(_) => cache.topics.lock().pop(&name),
            };
            found.insert(name, metadata);
        }
        let error = response.err().unwrap_or_else(timed_out);
        found.extend(names.into_iter().map(|name| (name, Err(error.clone()))));
        found
    }

    /// For a topic whose leader did not answer.
    pub fn forget_metadata(&self, topic: &TopicName) {
        self.cluster.metadata.topics.lock().pop(topic);
    }

    fn read_topic(
        &self,
        topic: &MetadataResponseTopic,
        asked_at: Instant,
    ) -> Result<TopicMetadata, Error> {
        Error::check(topic.error_code)?;
        let mut leaders = vec![None; topic.partitions.len()];
        for partition in &topic.partitions {
            if let Some(slot) = leaders.get_mut(partition.partition_index as usize) {
                let epoch = known(partition.leader_epoch);
                *slot = self
                    .broker(*partition.leader_id)
                    .map(|broker| Leader { broker, epoch });
            }
        }
        Ok(TopicMetadata {
            id: TopicId::new(topic.topic_id.as_u128()),
            leaders,
            asked_at,
        })
    }
}
