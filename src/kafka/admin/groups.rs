//! Lists and deletes groups.

use futures_util::future::join_all;
use kafka_protocol::messages::{DeleteGroupsRequest, ListGroupsRequest, list_groups_response};
use tokio::time::Instant;

use super::{
    Admin,
    batcher::{ByGroup, GroupRequest},
};
use crate::{
    kafka::{Client, Error, wire::text},
    model::{Broker, GroupState, ListedGroup, Protocol, is_consumer_protocol},
};

impl Admin {
    /// The groups that consume, and an error for each broker that did not list its own.
    pub async fn list_groups(
        &self,
        deadline: Instant,
    ) -> Result<(Vec<ListedGroup>, Vec<Error>), Error> {
        // A broker that has just joined may already be a coordinator.
        self.client
            .request_metadata(Some(&[].into()), false, deadline)
            .await?;
        let list = |broker: Broker| async move {
            let response = self
                .client
                .send(Some(&broker), deadline, |_| ListGroupsRequest::default())
                .await?;
            Error::check(response.error_code).map(|()| response.groups)
        };
        let mut groups = Vec::new();
        let mut errors = Vec::new();
        for listing in join_all(self.client.brokers().into_iter().map(list)).await {
            match listing {
                Ok(listed) => groups.extend(listed.iter().filter_map(listed_group)),
                Err(error) => errors.push(error),
            }
        }
        Ok((groups, errors))
    }

    /// Kafka refuses while the group has members.
    pub async fn delete_group(&self, group: &str, deadline: Instant) -> Result<(), Error> {
        self.client.settings().check_writable()?;
        self.batched(&self.batchers.delete, group, deadline).await
    }
}

fn listed_group(group: &list_groups_response::ListedGroup) -> Option<ListedGroup> {
    let protocol = match group.group_type.to_ascii_lowercase().as_str() {
        // A broker that names no type has only classic groups.
        "" | "classic" if is_consumer_protocol(&group.protocol_type) => Protocol::Classic,
        "consumer" => Protocol::Consumer,
        "streams" => Protocol::Streams,
        "share" => Protocol::Share,
        _ => return None,
    };
    Some(ListedGroup {
        id: group.group_id.to_string(),
        state: GroupState::named(&group.group_state),
        protocol,
    })
}

pub struct DeleteGroups;

impl GroupRequest for DeleteGroups {
    type Output = ();
    const IS_WRITE: bool = true;

    async fn send(
        client: &Client,
        broker: Option<&Broker>,
        groups: &[String],
        deadline: Instant,
    ) -> Result<ByGroup<()>, Error> {
        let build = |_| {
            DeleteGroupsRequest::default()
                .with_groups_names(groups.iter().map(|group| text(group)).collect())
        };
        let results = client
            .send(broker, deadline, build)
            .await?
            .results
            .into_iter();
        Ok(results
            .map(|result| (result.group_id.to_string(), Error::check(result.error_code)))
            .collect())
    }
}
