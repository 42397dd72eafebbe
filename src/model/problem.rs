//! What went wrong, in the words of the API.

/// The names are part of the API: add, never rename. `docs/errors.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::EnumIter)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    AccessDenied,
    AckTimeout,
    AlreadyDeadLettered,
    AlreadyOpen,
    AssignorConflict,
    CircuitClosed,
    CircuitOpened,
    CommitFailed,
    ConfirmOverdue,
    CredentialsExpired,
    DeadLetterFailed,
    EndNotInLog,
    EndedByOperator,
    EventsUnread,
    FetchFailed,
    FilterConflict,
    ForeignRecord,
    GroupHasMembers,
    GroupNotFound,
    GroupNotIdle,
    HalfClosed,
    HistoryRemoved,
    IdlenessUnknown,
    InstanceIdTaken,
    Internal,
    InvalidArgument,
    KafkaDenied,
    KafkaRefused,
    KafkaUnavailable,
    LockLost,
    MaxAheadReached,
    MemberUnreadable,
    MemoryBudgetFull,
    NativeConsumer,
    NoCommittedOffset,
    NoDeadLetterTopic,
    NoGroup,
    NoRetryTopic,
    NoSchemaRegistry,
    NotAuthenticated,
    NotMonitored,
    NotOpen,
    NotPending,
    NothingToUndo,
    OffsetOutOfRange,
    OutputFailed,
    PartitionNotFound,
    PartitionNotOwned,
    PartitionsLost,
    PartitionsUnassigned,
    PatternLooksLikeGlob,
    PatternMatchesInPart,
    PatternMatchesNothing,
    PausedByOperator,
    PeerUnavailable,
    ProducerFull,
    ProgressMapFull,
    ProgressNotStored,
    QueueHeldUp,
    QueueMayDrop,
    QueueUnfit,
    ReadOnly,
    RecordSkipped,
    RecordTooLarge,
    RecordUnreadable,
    RecordsExpired,
    RegistryUnavailable,
    ResumedByOperator,
    RetryTopicFailed,
    RetryTopicUnfit,
    RightsChanged,
    SchemaNotFound,
    SchemaUnusable,
    SessionClosing,
    SessionNotFound,
    ShuttingDown,
    StartIgnored,
    StartNotStored,
    TooManyCommits,
    TooManyGroups,
    TooManySessions,
    TooManyWatches,
    TopicExists,
    TopicInUse,
    TopicNotFound,
    TopicRecreated,
    TransactionAborted,
    TransactionOpen,
    Undecodable,
    UnknownId,
    WindowFullOfNacks,
    WrongGroupType,
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem {
            reason: self,
            message: message.into(),
            field: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
    /// The field of the request that is at fault.
    pub field: Option<String>,
}

impl Problem {
    pub fn invalid(field: &str, fault: impl std::fmt::Display) -> Self {
        Self {
            reason: Reason::InvalidArgument,
            message: format!("{field}: {fault}"),
            field: Some(field.to_owned()),
        }
    }
}
