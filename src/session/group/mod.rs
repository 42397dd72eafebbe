//! A session's consumer group: [`Membership`] decides without I/O, and [`GroupClient`] acts.

mod client;
mod commit_metadata;
mod commit_order;
mod membership;
mod rebalance_trigger;

pub use client::{Entry, Exit, GroupClient, GroupResult};
pub use membership::Input;
#[cfg(test)]
pub use membership::{GroupAction, GroupCheck, Membership};
