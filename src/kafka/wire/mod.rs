//! A small client of Kafka's protocol: connections, TLS, SASL, versions, routing and throttling.
//!
//! It sends one request at a time on a connection, since a broker answers them one at a time.

mod cache;
mod client;
mod connection;
mod failure;
mod metadata;
mod pool;
mod sasl;

pub use cache::{Leader, MetadataByTopic, TopicMetadata};
pub use client::{Client, timed_out};

use kafka_protocol::protocol::StrBytes;

/// A name or an id as a request carries it.
pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}
