//! Metadata requests, which renew the list of brokers and the cache of leaders.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use kafka_protocol::messages::{
    MetadataRequest, MetadataResponse, metadata_request::MetadataRequestTopic,
    metadata_response::MetadataResponseTopic,
};
use tokio::time::Instant;

use super::{
    Client, MetadataByTopic, brokers::listed_brokers, client::PooledConnection, text, timed_out,
};
use crate::{
    kafka::{Error, Fault, error::ConnectFailure},
    model::{Broker, Topic, TopicId, TopicName},
};

/// A broker that was dropped longer ago than this may be back.
const DROPPED_RECHECK: Duration = Duration::from_millis(100);

/// What one broker says of the cluster.
pub(super) struct View {
    pub address: Arc<str>,
    pub asked_at: Instant,
    pub response: MetadataResponse,
}

async fn ask(
    mut connection: PooledConnection<'_>,
    names: Option<&BTreeSet<TopicName>>,
    with_rights: bool,
) -> Result<View, Error> {
    let (address, asked_at) = (connection.address().clone(), Instant::now());
    let version = connection.version::<MetadataRequest>()?;
    let topic = |name: &TopicName| MetadataRequestTopic::default().with_name(Some(text(name)));
    let request = MetadataRequest::default()
        .with_topics(names.map(|names| names.iter().map(topic).collect()))
        .with_allow_auto_topic_creation(false)
        .with_include_topic_authorized_operations(with_rights && version >= 8);
    let size = connection.send(&request, version).await?;
    let response = connection.receive::<MetadataRequest>(size, version).await?;
    // A broker that has just started knows neither brokers nor topics.
    if response.brokers.is_empty() {
        return Err(Fault::Retriable.because("the broker is not ready: it knows of no brokers"));
    }
    Ok(View {
        address,
        asked_at,
        response,
    })
}

impl Client {
    /// As of the last Metadata response, sorted by id.
    pub fn brokers(&self) -> Vec<Broker> {
        let mut brokers = Vec::from_iter(self.cluster.brokers.lock().listed.values().cloned());
        brokers.sort_by_key(|broker| broker.id);
        brokers
    }

    pub fn broker(&self, id: i32) -> Option<Broker> {
        self.cluster.brokers.lock().listed.get(&id).cloned()
    }

    /// How long metadata is used before a broker is asked again, and another for comparison.
    pub fn metadata_max_age(&self) -> Duration {
        self.settings().kafka_config().transport.metadata_max_age
    }

    /// Fails for a broker that the cluster has dropped. It may still take itself for a leader or a
    /// coordinator, and give no error.
    pub(super) async fn check_listed(
        &self,
        address: &Arc<str>,
        deadline: Instant,
    ) -> Result<(), Error> {
        let dropped_as_of = || {
            let brokers = self.cluster.brokers.lock();
            (brokers.asked_at).filter(|_| brokers.dropped.contains_key(address))
        };
        if dropped_as_of().is_some_and(|asked_at| asked_at.elapsed() > DROPPED_RECHECK) {
            Box::pin(self.request_metadata(Some(&[].into()), false, deadline)).await?;
        }
        match dropped_as_of() {
            Some(_) => Err(ConnectFailure::NoResponse.at(address, "it has left the cluster")),
            None => Ok(()),
        }
    }

    /// From any broker that knows the leader epochs that we do.
    pub(super) async fn current_view(
        &self,
        names: Option<&BTreeSet<TopicName>>,
        with_rights: bool,
        deadline: Instant,
    ) -> Result<View, Error> {
        let ask = |connection| async move {
            let view = ask(connection, names, with_rights).await?;
            if (self.cluster.metadata).is_ahead_of(&view.response, view.asked_at) {
                return Err(ConnectFailure::Outdated.at(&view.address, "it names former leaders"));
            }
            Ok(view)
        };
        (self.with_connection::<MetadataRequest, _, _>(None, deadline, ask)).await
    }

    pub(super) async fn view_of(
        &self,
        address: &Arc<str>,
        names: &BTreeSet<TopicName>,
        deadline: Instant,
    ) -> Result<View, Error> {
        let ask = |connection| ask(connection, Some(names), false);
        (self.with_connection::<MetadataRequest, _, _>(Some(address), deadline, ask)).await
    }

    pub(super) fn learn(&self, view: &View) {
        self.learn_of(view, &mut BTreeSet::new(), &mut MetadataByTopic::new());
    }

    fn learn_of(&self, view: &View, wanted: &mut BTreeSet<TopicName>, found: &mut MetadataByTopic) {
        let listed = listed_brokers(&view.response);
        self.settings().broker_count.store(listed.len(), Relaxed);
        self.cluster.brokers.lock().update(listed, view.asked_at);
        (self.cluster.metadata).update(&view.response, view.asked_at, wanted, found);
    }

    /// With no `names`, it asks for every topic.
    pub async fn request_metadata(
        &self,
        names: Option<&BTreeSet<TopicName>>,
        with_rights: bool,
        deadline: Instant,
    ) -> Result<MetadataResponse, Error> {
        let view = self.current_view(names, with_rights, deadline).await?;
        self.learn(&view);
        Ok(view.response)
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
        let since = since.max(Instant::now().checked_sub(self.metadata_max_age()));
        let deadline = self.deadline(deadline);
        let cache = &self.cluster.metadata;
        let mut found = MetadataByTopic::new();
        cache.take_cached(&mut names, since, &mut found);
        if names.is_empty() {
            return found;
        }
        let _permit = deadline.limit(cache.requests.acquire()).await;
        cache.take_cached(&mut names, since, &mut found);
        if names.is_empty() {
            return found;
        }
        let view = self.current_view(Some(&names), false, deadline.at()).await;
        if let Ok(view) = &view {
            self.learn_of(view, &mut names, &mut found);
        }
        let error = view.err().unwrap_or_else(timed_out);
        found.extend(names.into_iter().map(|name| (name, Err(error.clone()))));
        found
    }

    /// For a topic whose leader did not answer.
    pub fn forget_metadata(&self, topic: &TopicName) {
        self.cluster.metadata.doubt(topic);
    }
}
