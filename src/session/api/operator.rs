//! What an operator tells a session, on a channel apart from its client's.

use std::{collections::BTreeSet, sync::Arc};

use tokio::sync::oneshot;

use crate::model::{
    AclFilter, LoggedRecord, NotPending, PauseChange, Problem, Reason, TopicIdPartition, TopicName,
    TopicPartition,
};

#[derive(Debug)]
pub enum OperatorCommand {
    Record(RecordCommand, oneshot::Sender<RecordOutcome>),
    /// With the partitions, unless it is for the whole group.
    SetPause(Arc<PauseChange>, BTreeSet<TopicPartition>),
    /// With the caller.
    End(String),
}

#[derive(Clone, Debug)]
pub struct RecordCommand {
    pub partition: TopicIdPartition,
    /// Unset: the oldest record that is not settled.
    pub offset: Option<i64>,
    pub logged: Option<LoggedRecord>,
    /// Set to settle the record: by whom and why, for the client.
    pub skip: Option<String>,
}

/// Unset if the session does not have the partition, or cannot answer for the record just now.
pub type RecordOutcome = Option<Result<RecordReport, NotPending>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordReport {
    pub offset: i64,
    pub stage: RecordStage,
    pub attempts: u32,
    pub last_nack_reason: Option<NackReason>,
}

/// Why a record last failed. A handler's error often quotes the record, so this is as secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NackReason {
    pub text: Arc<str>,
    /// Where the record was first read, even if it has been in a retry topic since.
    pub origin: TopicName,
}

impl NackReason {
    /// One nack can fail a batch from several topics, and quote any of its records. So the reason
    /// also needs the right to read the `topics` that its consumer reads.
    pub fn is_readable<'a>(
        &self,
        readable: &AclFilter,
        topics: impl IntoIterator<Item = &'a TopicName>,
    ) -> bool {
        readable.admits(&self.origin) && topics.into_iter().all(|topic| readable.admits(topic))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordStage {
    Unsent,
    Waiting,
    InFlight,
    Backoff,
    Forwarding,
    Blocked,
}

pub fn ended_by(caller: &str) -> Problem {
    Reason::EndedByOperator.because(format!("{caller} has ended the session; open again"))
}
