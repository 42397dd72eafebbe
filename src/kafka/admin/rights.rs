//! Asks Kafka what its ACLs allow this account. Nothing is tried, so nothing is changed.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::Admin;
use crate::{
    kafka::{Error, Fault, cluster::NAMES_PER_REQUEST, ffi::Request},
    model::TopicName,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Describe,
    Read,
    Write,
    Delete,
    DescribeConfigs,
}

pub type Operations = BTreeSet<Operation>;

impl Admin {
    pub async fn cluster_rights(&self, deadline: Instant) -> Result<Operations, Error> {
        let request = Request::WithRights(Request::DescribeCluster.into());
        or_none(
            self.call(request, deadline, |event| event.cluster_rights())
                .await,
        )
    }

    /// Leaves out topics that do not exist, for which Kafka does not say.
    pub async fn topic_rights(
        &self,
        topics: &[TopicName],
        deadline: Instant,
    ) -> Result<Vec<(TopicName, Operations)>, Error> {
        let mut all = Vec::new();
        for names in topics.chunks(NAMES_PER_REQUEST) {
            let request = Request::WithRights(Request::DescribeTopics(names.into()).into());
            for (name, rights) in self
                .call(request, deadline, |event| event.topic_rights())
                .await?
            {
                if !rights
                    .as_ref()
                    .is_err_and(|error| error.fault == Fault::UnknownTopic)
                {
                    all.push((name, or_none(rights)?));
                }
            }
        }
        Ok(all)
    }

    /// The group need not exist. The warning on [`Admin::describe_group`] holds here too.
    pub async fn group_rights(&self, group: &str, deadline: Instant) -> Result<Operations, Error> {
        let request = Request::WithRights(Request::DescribeGroup(group.into()).into());
        or_none(
            self.call(request, deadline, |event| event.group_rights())
                .await,
        )
    }
}

/// Every other right implies Describe, so a description that is denied means none.
fn or_none(rights: Result<Operations, Error>) -> Result<Operations, Error> {
    match rights {
        Err(error) if error.fault == Fault::Denied => Ok(Operations::new()),
        rights => rights,
    }
}
