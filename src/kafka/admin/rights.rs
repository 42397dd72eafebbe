//! Asks Kafka what its ACLs allow this account. Nothing is tried, so nothing is changed.

use std::collections::BTreeSet;

use kafka_protocol::messages::DescribeClusterRequest;
use strum::IntoEnumIterator;
use tokio::time::Instant;

use super::Admin;
use crate::{
    kafka::{Error, Fault},
    model::TopicName,
};

/// Numbered as in Kafka's ACLs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumIter)]
pub enum Operation {
    Read = 3,
    Write = 4,
    Delete = 6,
    Describe = 8,
    DescribeConfigs = 10,
}

pub type Operations = BTreeSet<Operation>;

impl Admin {
    pub async fn cluster_rights(&self, deadline: Instant) -> Result<Operations, Error> {
        let build =
            |_| DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
        let response = self.client.send(None, deadline, build).await?;
        operations(
            Error::check(response.error_code).map(|()| response.cluster_authorized_operations),
        )
    }

    /// Leaves out topics that do not exist, for which Kafka does not say.
    pub async fn topic_rights(
        &self,
        topics: &BTreeSet<TopicName>,
        deadline: Instant,
    ) -> Result<Vec<(TopicName, Operations)>, Error> {
        let mut all = Vec::new();
        for topic in self
            .client
            .request_metadata(Some(topics), true, deadline)
            .await?
            .topics
        {
            match (
                topic.name,
                operations(
                    Error::check(topic.error_code).map(|()| topic.topic_authorized_operations),
                ),
            ) {
                (_, Err(error)) if error.fault == Fault::UnknownTopic => {}
                (name, rights) => all.push((name.unwrap_or_default().as_str().into(), rights?)),
            }
        }
        Ok(all)
    }

    /// The group need not exist.
    pub async fn group_rights(&self, group: &str, deadline: Instant) -> Result<Operations, Error> {
        let described = self
            .batched(&self.batchers.describe_with_rights, group, deadline)
            .await;
        operations(described.map(|(_, bits)| bits))
    }
}

/// Every other right implies Describe, so a description that is denied means none.
fn operations(bits: Result<i32, Error>) -> Result<Operations, Error> {
    let bits = match bits {
        Err(error) if error.fault == Fault::Denied => 0,
        bits => bits?,
    };
    Ok(Operation::iter()
        .filter(|&operation| bits & 1 << operation as i32 != 0)
        .collect())
}
