//! What an operator does to a running group: explain its lag, skip a record, pause it, or end a session.
//!
//! A skip or a pause is sent to the partition's owner repeatedly, until the group's commits show it.
//! So the command takes effect even if partitions move meanwhile, or else the caller gets an error.

mod explain;
mod fleet;
mod local;
mod messages;
mod owners;
mod pause;
mod skip;

use std::sync::Arc;

pub use fleet::{Answers, Peers};
pub use local::LocalSessions;
pub use messages::*;
pub use skip::SkipCommand;

use crate::{
    groups::{Groups, dead_letters::DeadLetters},
    kafka::Readers,
    lag::Lag,
};

pub struct Operator {
    pub local: LocalSessions,
    pub peers: Arc<dyn Peers>,
    pub groups: Groups,
    pub dead_letters: DeadLetters,
    pub lag: Arc<Lag>,
    pub readers: Readers,
}
