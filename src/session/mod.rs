//! One consumer, run for one client.
//!
//! | Part | Job |
//! |---|---|
//! | [`api`] | Settings, commands and events |
//! | [`state`] | Decides what is sent and committed. No I/O |
//! | [`subscription`] | Matches topics as the cluster changes. No I/O |
//! | [`permissions`] | The rights that a session needs |
//! | [`context`] | What a session holds of its instance |
//! | [`missing_topics`] | Creates a missing dead-letter topic or retry topic |
//! | [`writer`] | Writes outputs, retries and dead letters |
//! | [`group`] | Membership and commits |
//! | [`offsets`] | Start offsets, and those of a Seek |
//! | [`fetch`] | Gets records, from the shared fetcher or from one of the session's own |
//! | [`queue`] | Membership of a share group, and its fetches and acks |
//! | [`driver`] | The loop that connects all these, for every kind of session |
//! | [`manager`] | Opens and lists sessions |
//!
//! A part imports only parts in earlier rows.

mod api;
mod context;
mod driver;
mod fetch;
mod group;
mod manager;
mod missing_topics;
mod offsets;
mod permissions;
mod queue;
#[cfg(test)]
mod simulation;
mod state;
mod subscription;
mod writer;

pub use api::*;
pub use context::{Capacity, Permits, Services, Summary, shutting_down};
pub use fetch::SharedFetchers;
pub use manager::Sessions;
