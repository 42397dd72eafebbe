//! Everything that talks to Kafka.
//!
//! | Part | Job |
//! |---|---|
//! | [`codec`] | Decodes responses and record batches. No I/O |
//! | [`wire`] | Connections, TLS, SASL, routing and throttling |
//! | [`admin`] | Offsets, groups, settings and rights |
//! | [`fetch`] | Reads partitions |
//! | [`member`] | Membership of a group, and a member's commits |
//! | [`producer`] | Produces, through librdkafka |
//! | [`share`] | A share group's settings, fetches and acks |
//! | [`transaction`] | One session's transactions |
//! | [`ffi`] | The `unsafe` code |
//! | [`settings`] | One configuration for all of these |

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
pub use member::{Identity, Member, MemberEvent, Members, PartitionCounts, Predecessor};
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
