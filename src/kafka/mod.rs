//! Everything that touches librdkafka. All `unsafe` code is in [`ffi`]. A handle is one
//! librdkafka client, with its own threads and connections.
//!
//! Calls on a [`Reader`], [`Member`] or [`Cluster`] may block, and so may dropping one: keep them
//! off the runtime's workers. [`Admin`] and [`Producer`] see to that themselves.

mod admin;
mod cluster;
mod error;
#[allow(unsafe_code)]
mod ffi;
mod member;
mod oauth;
mod producer;
mod reader;
mod settings;

pub use admin::{Admin, MetadataByTopic, Operation, Operations, TopicMetadata};
pub use cluster::Cluster;
pub use error::{Error, Fault};
pub use ffi::ClassicGroup;
pub use member::{Member, MemberEvent};
pub use producer::{Produced, Producer};
pub use reader::{Reader, ReaderEvent};
pub use settings::{KafkaConfig, PEEK_BYTES, Pace, Settings, Sources, brokers};

/// Notified whenever a handle has something new to poll.
pub type SharedNotify = std::sync::Arc<tokio::sync::Notify>;
