//! Everything that talks to Kafka.
//!
//! | Part | Job |
//! |---|---|
//! | [`codec`] | Decodes responses and record batches. No I/O |
//! | [`wire`] | Connections, TLS, SASL, routing and throttling |
//! | [`admin`] | Offsets, groups, settings and rights |
//! | [`fetch`] | Reads partitions |
//! | [`member`] | Membership of a group. A classic group's goes through librdkafka |
//! | [`producer`] | Produces, through librdkafka |
//! | [`share`] | A share group's settings, fetches and acks |
//! | [`transaction`] | One session's transactions |
//! | [`ffi`] | The `unsafe` code. A handle is one librdkafka client, with its own threads |
//! | [`settings`] | One configuration for all of these |
//!
//! Calls on a classic [`Member`] may block, and so may dropping one: keep them off the runtime's workers.

mod admin;
mod codec;
mod error;
mod fetch;
#[allow(unsafe_code)]
mod ffi;
mod member;
mod oauth;
mod producer;
mod settings;
mod share;
mod transaction;
mod wire;

pub use admin::{Admin, Creation, OpenTransaction, Operation, Operations, Watermarks, require_all};
pub use codec::{AckType, ShareAcks, SizeLimit, Wire, consumer_assignment};
pub use error::{Error, Fault};
pub use fetch::{FetchMode, PEEK_BYTES, PositionChanges, Reader, ReaderEvent, Readers, Scan};
pub use member::{GroupType, Heartbeats, Member, MemberEvent};
pub use producer::{Produced, Producer};
pub use settings::{KafkaConfig, RegistryConfig, Settings, Sources, brokers};
pub use share::{
    AckOutcome, Acknowledged, Acquired, FetchPace, FetchPlan, ShareConfig, ShareFetched,
    ShareSession,
};
pub use transaction::{Transactions, Unit};
pub use wire::{Client, MetadataByTopic};

/// Notified whenever a reader or a member has something new to poll.
pub type SharedNotify = std::sync::Arc<tokio::sync::Notify>;
