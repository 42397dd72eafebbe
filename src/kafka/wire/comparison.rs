//! Compares what different brokers say of the cluster.
//!
//! A broker that has lost the controller goes on answering with what it last knew, and none of its
//! answers says so. Only another broker's show it.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::join_all;
use itertools::Itertools;
use kafka_protocol::messages::{MetadataResponse, metadata_response::MetadataResponseTopic};
use tokio::time::Instant;

use super::{Client, brokers::listed_brokers, metadata::View};
use crate::{
    kafka::{Error, Fault, codec::known},
    model::{Topic, TopicId},
};

/// A broker that leads none of so many is still found out when the cluster drops it.
const COMPARED_TOPICS: usize = 1000;
const CONFIRMING_BROKERS: usize = 3;

impl View {
    fn lists(&self, address: &Arc<str>) -> bool {
        (listed_brokers(&self.response).values()).any(|broker| broker.address == *address)
    }

    fn lists_more_than(&self, other: &Self) -> bool {
        let theirs = listed_brokers(&other.response);
        (self.response.brokers.iter()).any(|broker| !theirs.contains_key(&broker.node_id))
    }

    /// It has a higher leader epoch. Where the epochs agree, its cluster has dropped the other.
    fn is_ahead_of(&self, other: &Self) -> bool {
        let has_dropped =
            |one: &Self, other: &Self| other.lists(&other.address) && !one.lists(&other.address);
        let evidence = |one: &Self, other: &Self| {
            let has_higher_epoch = has_higher_epoch(&one.response, &other.response);
            (has_higher_epoch, has_dropped(one, other))
        };
        evidence(self, other) > evidence(other, self)
    }
}

fn has_higher_epoch(one: &MetadataResponse, other: &MetadataResponse) -> bool {
    let epochs = |response: &MetadataResponse| {
        let mut epochs = HashMap::new();
        for topic in &response.topics {
            for partition in &topic.partitions {
                let key = (
                    TopicId::new(topic.topic_id.as_u128()),
                    partition.partition_index,
                );
                let epoch = known(partition.leader_epoch).filter(|_| key.0.is_some());
                epochs.extend(epoch.map(|epoch| (key, epoch)));
            }
        }
        epochs
    };
    let theirs = epochs(other);
    (epochs(one).iter()).any(|(key, epoch)| theirs.get(key).is_some_and(|theirs| epoch > theirs))
}

impl Client {
    /// Turns to another broker if that knows more than the one that metadata comes from. It asks one
    /// that the cluster lists, and every address that it does not.
    pub async fn compare_brokers(&self, deadline: Instant) -> Result<(), Error> {
        let deadline = self.deadline(deadline);
        let names = self.cluster.metadata.recent_topics(COMPARED_TOPICS);
        let own = self
            .current_view(Some(&names), false, deadline.at())
            .await?;
        self.learn(&own);
        let own_is_listed = own.lists(&own.address);
        let mut addresses = self.unlisted_addresses();
        addresses.retain(|address| *address != own.address);
        addresses.extend(self.other_brokers(1));
        let ask = |address| self.view_of(address, &names, deadline.at());
        let mut views = Vec::from_iter(
            join_all(addresses.iter().map(ask))
                .await
                .into_iter()
                .flatten(),
        );
        views.retain(|view| view.response.cluster_id == own.response.cluster_id);

        let mut best = &own;
        for view in &views {
            // A bootstrap address may lead to another broker with each connection.
            let is_firmer = !own_is_listed && own.lists(&view.address) && !best.is_ahead_of(view);
            if view.is_ahead_of(best) || is_firmer {
                best = view;
            }
        }
        if best.address != own.address {
            self.prefer(&best.address);
            self.learn(best);
        }
        let is_stale = |view: &&View| view.lists_more_than(best) && !view.is_ahead_of(best);
        let stale = views.iter().chain([&own]).find(is_stale);
        let listed = self.brokers().into_iter().map(|broker| broker.address);
        let current = stale.map(|_| listed.into_iter().join(","));
        if self.settings().kafka_config().set_current_brokers(current)
            && let Some(stale) = stale
        {
            let broker = &*stale.address;
            tracing::warn!(
                broker,
                "a broker answers with outdated metadata, and is avoided"
            );
        }
        Ok(())
    }

    /// Those of `topics` that other brokers still have, under the same id. It is all of them if the
    /// cluster has other brokers, and none answers.
    pub async fn held_by_others(&self, mut topics: Vec<Topic>, deadline: Instant) -> Vec<Topic> {
        let addresses = self.other_brokers(CONFIRMING_BROKERS);
        let names = topics.iter().map(|topic| topic.name.clone()).collect();
        let ask = |address| self.view_of(address, &names, deadline);
        let views = Vec::from_iter(
            join_all(addresses.iter().map(ask))
                .await
                .into_iter()
                .flatten(),
        );
        if views.is_empty() && !addresses.is_empty() {
            return topics;
        }
        let exists = |topic: &&MetadataResponseTopic| {
            !Error::check(topic.error_code)
                .is_err_and(|error| matches!(error.fault, Fault::UnknownTopic | Fault::Denied))
        };
        let answers = views.iter().flat_map(|view| &view.response.topics);
        let ids = answers.filter(exists).filter_map(|topic| {
            Some((
                topic.name.as_ref()?.as_str(),
                TopicId::new(topic.topic_id.as_u128()),
            ))
        });
        let ids = ids.into_group_map();
        topics.retain(|topic| {
            let mut ids = ids.get(&*topic.name).into_iter().flatten();
            ids.any(|&id| !TopicId::differ(id, topic.id))
        });
        topics
    }

    /// Some that the cluster lists, apart from the one that metadata comes from.
    fn other_brokers(&self, count: usize) -> Vec<Arc<str>> {
        let brokers = self.brokers();
        if brokers.len() < 2 {
            return Vec::new();
        }
        let preferred = self.preferred();
        let addresses = brokers.into_iter().map(|broker| broker.address);
        let others = addresses.filter(|address| Some(address) != preferred.as_ref());
        fastrand::choose_multiple(others, count)
    }

    fn unlisted_addresses(&self) -> Vec<Arc<str>> {
        let bootstrap = self.settings().kafka_config().transport.bootstrap.clone();
        let brokers = self.cluster.brokers.lock();
        let all = brokers.dropped.keys().cloned().chain(bootstrap).unique();
        let is_listed =
            |address: &Arc<str>| (brokers.listed.values()).any(|broker| broker.address == *address);
        all.filter(|address| !is_listed(address)).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use kafka_protocol::messages::metadata_response::{
        MetadataResponseBroker, MetadataResponsePartition,
    };
    use uuid::Uuid;

    use super::*;
    use crate::kafka::wire::text;

    /// It has the one partition of `orders`. A broker's port is its id.
    pub fn response(brokers: &[i32], topic_id: u128, leader: i32, epoch: i32) -> MetadataResponse {
        let broker = |&id: &i32| {
            let broker = MetadataResponseBroker::default().with_node_id(id.into());
            broker.with_host(text("kafka")).with_port(id)
        };
        let partition = MetadataResponsePartition::default()
            .with_leader_id(leader.into())
            .with_leader_epoch(epoch);
        let topic = MetadataResponseTopic::default()
            .with_name(Some(text("orders")))
            .with_topic_id(Uuid::from_u128(topic_id))
            .with_partitions(vec![partition]);
        MetadataResponse::default()
            .with_brokers(brokers.iter().map(broker).collect())
            .with_topics(vec![topic])
    }

    #[test]
    fn epochs_show_which_broker_is_ahead_and_else_the_lists_of_brokers_do() {
        let view = |from: i32, brokers: &[i32], topic_id, epoch| View {
            address: format!("kafka:{from}").into(),
            asked_at: Instant::now(),
            response: response(brokers, topic_id, 1, epoch),
        };
        let cases = [
            (view(2, &[1, 2], 7, 5), view(1, &[1, 2], 7, 4), true),
            (view(2, &[2], 7, 4), view(1, &[1, 2], 7, 4), true),
            // Broker 1 lost the controller while broker 2 was down.
            (view(2, &[1, 2], 7, 5), view(1, &[1], 7, 4), true),
            (view(2, &[1, 2], 7, 4), view(1, &[1, 2], 7, 4), false),
            (view(2, &[1, 2], 8, 5), view(1, &[1, 2], 7, 4), false),
        ];
        for (index, (one, other, is_ahead)) in cases.iter().enumerate() {
            assert_eq!(one.is_ahead_of(other), *is_ahead, "case {index}");
            assert!(!other.is_ahead_of(one), "case {index}");
        }
    }
}
