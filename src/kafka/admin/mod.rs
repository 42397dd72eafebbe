//! Requests about offsets, groups, settings and rights, batched by broker.
//!
//! Invariants: every call ends by its deadline, which only a throttle or a slow link moves back. A
//! write is sent at most once, and never after its call has ended.

mod batcher;
mod commits;
mod configs;
mod coordinators;
mod creation;
mod describe;
mod groups;
mod offsets;
mod rights;
mod transactions;
mod watermarks;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use batcher::Batcher;
pub(super) use commits::send_commit;
use commits::{FetchOffsets, FetchShareOffsets};
use coordinators::Coordinators;
pub use creation::Creation;
use describe::DescribeGroups;
use groups::DeleteGroups;
use kafka_protocol::messages::BrokerId;
use offsets::OffsetLookups;
pub use rights::{Operation, Operations};
use tokio::time::Instant;
pub use transactions::OpenTransaction;
pub use watermarks::{Watermarks, require_all};

use super::{Client, Error, MetadataByTopic, codec::known, wire::by_topic};
use crate::model::TopicName;

#[derive(Clone)]
pub struct Admin {
    pub(super) client: Client,
    coordinators: Arc<Coordinators>,
    offset_lookups: Arc<OffsetLookups>,
    batchers: Arc<Batchers>,
}

/// Brokers' ids.
pub struct Replicas {
    pub leader: Option<i32>,
    pub all: Vec<i32>,
    pub in_sync: Vec<i32>,
}

#[derive(Default)]
struct Batchers {
    describe: Arc<Batcher<DescribeGroups<false>>>,
    describe_with_rights: Arc<Batcher<DescribeGroups<true>>>,
    offsets: Arc<Batcher<FetchOffsets<false>>>,
    stable_offsets: Arc<Batcher<FetchOffsets<true>>>,
    share_offsets: Arc<Batcher<FetchShareOffsets>>,
    delete: Arc<Batcher<DeleteGroups>>,
}

impl Admin {
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.with_own_connections(),
            coordinators: Arc::new(Coordinators::new()),
            offset_lookups: Arc::default(),
            batchers: Arc::default(),
        }
    }

    /// By partition.
    pub async fn replicas(
        &self,
        topic: &TopicName,
        deadline: Instant,
    ) -> Result<BTreeMap<i32, Replicas>, Error> {
        let names = [topic.clone()].into();
        let response = self
            .client
            .request_metadata(Some(&names), false, deadline)
            .await?;
        let ids = |brokers: &[BrokerId]| brokers.iter().map(|id| id.0).collect();
        let mut replicas = BTreeMap::new();
        for topic in response.topics {
            Error::check(topic.error_code)?;
            replicas.extend(topic.partitions.iter().map(|partition| {
                let replicas = Replicas {
                    leader: known(partition.leader_id.0),
                    all: ids(&partition.replica_nodes),
                    in_sync: ids(&partition.isr_nodes),
                };
                (partition.partition_index, replicas)
            }));
        }
        Ok(replicas)
    }

    /// From a request that is sent after this call.
    pub async fn topic_metadata(
        &self,
        topics: BTreeSet<TopicName>,
        deadline: Instant,
    ) -> MetadataByTopic {
        self.client
            .metadata(topics, Some(Instant::now()), deadline)
            .await
    }
}
