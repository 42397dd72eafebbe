//! Requests about offsets, groups, settings and rights, batched by broker.
//!
//! Invariants: every call ends by its deadline. A write is sent at most once, and never after it.

mod batcher;
mod commits;
mod configs;
mod coordinators;
mod describe;
mod groups;
mod offsets;
mod rights;
mod transactions;
mod watermarks;

use std::{collections::BTreeSet, sync::Arc};

use batcher::Batcher;
use commits::{FetchOffsets, FetchShareOffsets};
use coordinators::Coordinators;
use describe::DescribeGroups;
use groups::DeleteGroups;
use itertools::Itertools;
use offsets::OffsetLookups;
pub use rights::{Operation, Operations};
use tokio::time::Instant;
pub use transactions::OpenTransaction;
pub use watermarks::{Watermarks, require_all};

use super::{Client, MetadataByTopic};
use crate::model::{TopicName, TopicPartition};

#[derive(Clone)]
pub struct Admin {
    client: Client,
    coordinators: Arc<Coordinators>,
    offset_lookups: Arc<OffsetLookups>,
    batchers: Arc<Batchers>,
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

/// Nests partitions under their topics, as requests do.
fn by_topic<'a, P, T>(
    partitions: impl IntoIterator<Item = (&'a TopicPartition, P)>,
    topic: impl Fn(&str, Vec<P>) -> T,
) -> Vec<T> {
    let named = partitions
        .into_iter()
        .map(|(partition, item)| (&*partition.topic, item));
    named
        .into_group_map()
        .into_iter()
        .map(|(name, items)| topic(name, items))
        .collect()
}
