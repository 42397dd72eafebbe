//! Everything that touches librdkafka. All `unsafe` code is in [`ffi`].
//!
//! Calls on a [`Reader`], [`Member`] or [`Cluster`] may block, and so may dropping one: keep them
//! off the runtime's workers. [`Admin`] and [`Producer`] see to that themselves.

mod admin;
mod cluster;
mod error;
#[allow(unsafe_code)]
mod ffi;
mod member;
mod producer;
mod reader;
mod settings;

pub use admin::{Admin, Layout, Layouts};
pub use cluster::Cluster;
pub use error::{Error, Fault};
pub use ffi::ClassicGroup;
pub use member::{Member, MemberEvent};
pub use producer::{Produced, Producer};
pub use reader::{Reader, ReaderEvent};
pub use settings::{PEEK_BYTES, Settings};

/// Rung whenever a handle has something new to poll.
pub type Bell = std::sync::Arc<tokio::sync::Notify>;
