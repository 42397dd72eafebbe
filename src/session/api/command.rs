//! What a client tells its session.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    options::SessionOption,
    spec::{DeliveryConfig, SessionKind, Source},
};
use crate::{
    memory::Reservation,
    model::{OffsetSpec, Output, Problem, ResumeOffset, TopicPartition, limits},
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
    /// Outputs that are malformed fail their records' attempt, so they are no error of the command.
    AckWithOutputs(Vec<u64>, Result<Vec<Output>, Problem>),
    Nack(Nack),
    Extend(Vec<u64>),
    Release(Vec<u64>),
    Commit,
    /// Boxed, since every session has room for 32 requests of the largest kind.
    Resubscribe(Box<Source>),
    Seek {
        seek: Seek,
        resume: bool,
    },
    CatchUp {
        until_settled: bool,
    },
    Confirm(Confirm),
    Pause(Scope),
    Resume(Scope),
    Close,
    /// The client will send nothing more.
    HalfClose,
    /// The request stream broke, for this cause, and nothing more can be read from it.
    Malformed(Problem),
}

#[derive(Debug)]
pub struct Confirm {
    pub id: u64,
    pub offsets: BTreeMap<TopicPartition, ResumeOffset>,
    pub has_failed: bool,
}

#[derive(Debug)]
pub struct Nack {
    pub ids: Vec<u64>,
    /// Unset: back off.
    pub delay: Option<Duration>,
    pub reason: Arc<str>,
    pub dead_letter: bool,
    pub blame: Blame,
}

/// Which of a Nack's records are at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    Each,
    /// They failed together, and any of them may be the cause.
    Batch,
    /// With its delivery id.
    Culprit(u64),
}

impl Command {
    /// Whether it is the client's answer for records or partitions that it has received.
    pub fn is_answer(&self) -> bool {
        matches!(
            self,
            Self::Ack { .. }
                | Self::AckWithOutputs(..)
                | Self::Nack(_)
                | Self::Extend(_)
                | Self::Release(_)
                | Self::Confirm(_)
        )
    }

    /// Fails unless this kind of session allows the command.
    pub fn check(&self, kind: &SessionKind) -> Result<(), Problem> {
        let option = match self {
            Self::Seek { .. } => SessionOption::Seek,
            Self::CatchUp { .. } => SessionOption::CatchUp,
            Self::Pause(Scope::Listed(_)) => SessionOption::PausePartitions,
            Self::Resume(Scope::Listed(_)) => SessionOption::ResumePartitions,
            Self::Resubscribe(source) if matches!(**source, Source::Partitions(_)) => {
                SessionOption::ResubscribePartitions
            }
            Self::Ack { .. } | Self::AckWithOutputs(..) | Self::Nack(_) => return Ok(()),
            Self::Extend(_) | Self::Release(_) | Self::Commit | Self::Close => return Ok(()),
            Self::Resubscribe(_) | Self::Pause(_) | Self::Resume(_) => return Ok(()),
            Self::Confirm(_) | Self::HalfClose | Self::Malformed(_) => return Ok(()),
        };
        kind.check("", option)
    }

    pub fn needs_manual_acks(field: &str) -> Problem {
        Problem::invalid(
            field,
            "with ACK_MODE_AUTO a record is acked once it is sent",
        )
    }
}

impl Nack {
    pub fn check(&self, config: &DeliveryConfig) -> Result<(), Problem> {
        if config.auto_ack {
            return Err(Command::needs_manual_acks("nack"));
        } else if self.dead_letter && config.max_attempts.is_none() {
            let fault = "the session has no `retry.dead_letter_topic`";
            return Err(Problem::invalid("nack.dead_letter", fault));
        }
        Ok(())
    }

    /// What an output that can never be written makes of its ack, which has `record_count` records.
    pub fn for_outputs(cause: &str, record_count: usize) -> Self {
        let reason = format!("an output cannot be written: {cause}");
        Self {
            ids: Vec::new(),
            delay: None,
            reason: reason[..reason.floor_char_boundary(limits::NACK_REASON_BYTES)].into(),
            dead_letter: false,
            blame: if record_count > 1 {
                Blame::Batch
            } else {
                Blame::Each
            },
        }
    }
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
