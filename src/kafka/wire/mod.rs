//! A small client of Kafka's protocol: connections, TLS, SASL, versions, routing and throttling.
//!
//! It sends one request at a time on a connection, since a broker answers them one at a time.

mod brokers;
mod cache;
mod client;
mod comparison;
mod connection;
mod coordinator;
mod deadline;
mod epochs;
mod metadata;
mod pacer;
mod pool;
mod sasl;
mod socket;
mod throttles;

pub use cache::{Leader, MetadataByTopic, TopicMetadata, Validity};
pub use client::{Client, HeldConnection};
pub use connection::Connection;
pub use coordinator::{
    Coordinator, CoordinatorKind, FIRST_BATCHED_FIND_VERSION, find_coordinator, first_coordinator,
    is_retriable, quick_backoff,
};
pub use deadline::{Deadline, timed_out};
pub use epochs::epoch_ends_request;
use itertools::Itertools;

use crate::model::TopicPartition;

use kafka_protocol::protocol::StrBytes;

pub const CONSUMER_REPLICA_ID: i32 = -1;

/// A name or an id as a request carries it.
pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

/// Nests partitions under their topics, as requests do.
pub fn by_topic<'a, P, T>(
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
