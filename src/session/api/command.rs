//! What a client tells its session.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::sync::OwnedSemaphorePermit;

use super::spec::Source;
use crate::{
    memory::Reservation,
    model::{OffsetSpec, Problem, ResumeOffset, TopicPartition},
};

#[derive(Debug)]
pub struct Request {
    /// Empty if the client wants to hear only of a refusal.
    pub command_id: String,
    /// A malformed command takes its turn too, so that replies keep their order.
    pub command: Result<Command, Problem>,
    /// Its room in the session's queue and in the memory budget, until it is handled.
    pub held: Option<(OwnedSemaphorePermit, Reservation)>,
}

#[derive(Debug)]
pub enum Command {
    Ack {
        ids: Vec<u64>,
        through: u64,
    },
    Nack(Nack),
    Extend(Vec<u64>),
    Commit,
    Resubscribe(Source),
    Seek {
        seek: Seek,
        resume: bool,
    },
    CatchUp,
    Pause(Scope),
    Resume(Scope),
    Close,
    /// The client will send nothing more.
    HalfClose,
    /// The request stream broke, for this cause, and nothing more can be read from it.
    Malformed(Problem),
}

#[derive(Debug)]
pub struct Nack {
    pub ids: Vec<u64>,
    /// Unset: back off.
    pub delay: Option<Duration>,
    pub reason: Arc<str>,
    pub dead_letter: bool,
}

#[derive(Debug)]
pub enum Seek {
    Offsets(BTreeMap<TopicPartition, ResumeOffset>),
    OffsetSpec(OffsetSpec, Scope),
}

/// The partitions that a command is for.
#[derive(Debug)]
pub enum Scope {
    All,
    Listed(BTreeSet<TopicPartition>),
}
