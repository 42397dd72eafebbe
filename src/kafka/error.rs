//! The one table from Kafka's error codes to what they mean for us.

use std::fmt::Display;

use rdkafka::{
    bindings::rd_kafka_resp_err_t as Code,
    error::{KafkaError, RDKafkaErrorCode},
};

use crate::model::{Problem, Reason};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub fault: Fault,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Worth another try. Codes that we do not know count as this.
    Retriable,
    /// The connection failed. Even wrong credentials are worth another try, since they can be
    /// reloaded, so use [`Error::is_retriable`] to test for this fault and the one above together.
    Unreachable(ConnectFailure),
    Denied,
    /// No retry can help.
    Refused,
    /// An admin call is refused for good. For a write, see [`Error::throttles_write`].
    PolicyViolation,
    /// The broker is too old for the request, or has its feature turned off.
    Unsupported,
    UnknownTopic,
    UnknownPartition,
    UnknownGroup,
    /// The caller is not, or is no longer, a member of the group.
    NotMember,
    /// The group waits for its members to join or to sync.
    Rebalancing,
    /// The group's generation, or the member's epoch, has moved on.
    StaleGeneration,
    /// Another member has the instance id.
    InstanceIdTaken,
    AssignorConflict,
    HasMembers,
    /// A member of the group reads the topic.
    Subscribed,
    /// The group has a commit in a transaction that is still open.
    OpenTransaction,
    OutOfRange,
    /// The bytes of a batch make no sense.
    Corrupt,
    /// The bytes of a response make no sense. The next one may be sound.
    Malformed,
    TooLarge,
    /// Of a commit: one partition's, or that of all together.
    MetadataTooLarge,
    QueueFull,
    /// Nothing was sent, since a quota or the link allows no more for now.
    Deferred,
    /// A transaction is aborted, and cannot be written again.
    TransactionLost,
    /// A transaction may or may not be committed.
    OutcomeUnknown,
    /// The producer or the member is of no more use.
    Fatal,
}

/// Why a broker cannot be reached. Each text tells the operator what to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum ConnectFailure {
    #[strum(to_string = "no broker answers")]
    NoResponse,
    #[strum(to_string = "the broker hangs up, so check security.protocol")]
    HungUp,
    #[strum(to_string = "the answer is not Kafka's, so check the port and security.protocol")]
    NotKafka,
    #[strum(to_string = "the broker's answer is malformed")]
    Malformed,
    #[strum(to_string = "TLS failed, so check security.protocol and the client's certificate")]
    Tls,
    #[strum(to_string = "the broker's certificate is not trusted")]
    Certificate,
    #[strum(to_string = "the broker refuses the credentials")]
    Credentials,
    #[strum(to_string = "there is no OAuth token")]
    NoToken,
    #[strum(to_string = "the broker's metadata is outdated")]
    Outdated,
}

impl ConnectFailure {
    pub(super) fn at(self, address: &str, details: impl Display) -> Error {
        Fault::Unreachable(self).because(format!("{self}: {address}: {details}"))
    }

    pub(super) fn silent(address: &str) -> Error {
        Self::NoResponse.at(address, "it did not answer in time")
    }
}

impl Fault {
    pub(super) fn of(code: i32) -> Self {
        use Code::*;
        let Ok(code) = Code::try_from(code) else {
            return Self::Retriable;
        };
        match code {
            RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED
            | RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED
            | RD_KAFKA_RESP_ERR_TRANSACTIONAL_ID_AUTHORIZATION_FAILED
            | RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED => Self::Denied,
            RD_KAFKA_RESP_ERR_INVALID_GROUP_ID
            | RD_KAFKA_RESP_ERR_INVALID_SESSION_TIMEOUT
            | RD_KAFKA_RESP_ERR_INVALID_TRANSACTION_TIMEOUT
            | RD_KAFKA_RESP_ERR_GROUP_MAX_SIZE_REACHED
            | RD_KAFKA_RESP_ERR_UNSUPPORTED_ASSIGNOR
            | RD_KAFKA_RESP_ERR_UNSUPPORTED_FOR_MESSAGE_FORMAT
            | RD_KAFKA_RESP_ERR_INVALID_REQUEST
            | RD_KAFKA_RESP_ERR_INVALID_RECORD
            | RD_KAFKA_RESP_ERR__INVALID_DIFFERENT_RECORD
            | RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP
            | RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION
            | RD_KAFKA_RESP_ERR__UNSUPPORTED_FEATURE
            | RD_KAFKA_RESP_ERR__INVALID_ARG => Self::Refused,
            RD_KAFKA_RESP_ERR_POLICY_VIOLATION => Self::PolicyViolation,
            RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART
            | RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_ID
            | RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC => Self::UnknownTopic,
            RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION => Self::UnknownPartition,
            RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND => Self::UnknownGroup,
            RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID | RD_KAFKA_RESP_ERR_FENCED_MEMBER_EPOCH => {
                Self::NotMember
            }
            RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS => Self::Rebalancing,
            RD_KAFKA_RESP_ERR_ILLEGAL_GENERATION | RD_KAFKA_RESP_ERR_STALE_MEMBER_EPOCH => {
                Self::StaleGeneration
            }
            RD_KAFKA_RESP_ERR_FENCED_INSTANCE_ID | RD_KAFKA_RESP_ERR_UNRELEASED_INSTANCE_ID => {
                Self::InstanceIdTaken
            }
            RD_KAFKA_RESP_ERR_INCONSISTENT_GROUP_PROTOCOL => Self::AssignorConflict,
            RD_KAFKA_RESP_ERR_NON_EMPTY_GROUP => Self::HasMembers,
            RD_KAFKA_RESP_ERR_GROUP_SUBSCRIBED_TO_TOPIC => Self::Subscribed,
            RD_KAFKA_RESP_ERR_UNSTABLE_OFFSET_COMMIT => Self::OpenTransaction,
            RD_KAFKA_RESP_ERR_UNSUPPORTED_VERSION => Self::Unsupported,
            RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE => Self::OutOfRange,
            RD_KAFKA_RESP_ERR_INVALID_MSG => Self::Corrupt,
            RD_KAFKA_RESP_ERR__BAD_MSG => Self::Malformed,
            RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE | RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE => {
                Self::TooLarge
            }
            RD_KAFKA_RESP_ERR_OFFSET_METADATA_TOO_LARGE
            | RD_KAFKA_RESP_ERR_INVALID_COMMIT_OFFSET_SIZE => Self::MetadataTooLarge,
            RD_KAFKA_RESP_ERR__QUEUE_FULL => Self::QueueFull,
            RD_KAFKA_RESP_ERR__FATAL => Self::Fatal,
            _ => Self::Retriable,
        }
    }

    pub fn because(self, message: impl Into<String>) -> Error {
        Error {
            fault: self,
            message: message.into(),
        }
    }
}

impl Error {
    /// Fails unless a response's error code is zero.
    pub(super) fn check(code: i16) -> Result<(), Self> {
        if code == 0 {
            return Ok(());
        }
        let message = match Code::try_from(i32::from(code)) {
            Ok(known) => RDKafkaErrorCode::from(known).to_string(),
            Err(_) => format!("Kafka's error code {code}"),
        };
        Err(Self::of(code.into(), message))
    }

    /// Where a broker refuses one of our settings, the message names it.
    pub(super) fn of(code: i32, words: String) -> Self {
        let advice = match Code::try_from(code) {
            Ok(Code::RD_KAFKA_RESP_ERR_INVALID_SESSION_TIMEOUT) => {
                "; set session.timeout.ms in --kafka-config to a value from the broker's \
                 group.min.session.timeout.ms to its group.max.session.timeout.ms"
            }
            Ok(Code::RD_KAFKA_RESP_ERR_INVALID_TRANSACTION_TIMEOUT) => {
                "; set transaction.timeout.ms in --kafka-config to at most the broker's \
                 transaction.max.timeout.ms"
            }
            _ => "",
        };
        Fault::of(code).because(words + advice)
    }

    /// Fails with one of `errors`, and a permanent one if there is any.
    pub fn check_all(errors: impl Iterator<Item = Self>) -> Result<(), Self> {
        errors.max_by_key(Self::is_permanent).map_or(Ok(()), Err)
    }

    /// Event Hubs answers so to a write or a commit that is over its quota, and stores nothing.
    pub fn throttles_write(&self) -> bool {
        self.fault == Fault::PolicyViolation
    }

    /// Whether a record would fail in the same way if it were written again.
    pub fn refuses_record(&self) -> bool {
        use Fault::*;
        self.is_permanent()
            || matches!(
                self.fault,
                TooLarge | Corrupt | UnknownTopic | UnknownPartition
            )
    }

    /// Whether the same request may succeed later. It may also have been carried out already.
    pub fn is_retriable(&self) -> bool {
        matches!(self.fault, Fault::Retriable | Fault::Unreachable(_))
    }

    pub fn is_permanent(&self) -> bool {
        matches!(
            self.fault,
            Fault::Denied | Fault::Refused | Fault::PolicyViolation | Fault::Unsupported
        )
    }
}

impl From<KafkaError> for Error {
    fn from(error: KafkaError) -> Self {
        match error.rdkafka_error_code() {
            Some(code) => Fault::of(code as i32).because(code.to_string()),
            None => Fault::Refused.because(error.to_string()),
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let reason = match error.fault {
            Fault::Denied => Reason::KafkaDenied,
            Fault::Refused
            | Fault::PolicyViolation
            | Fault::Unsupported
            | Fault::Corrupt
            | Fault::MetadataTooLarge => Reason::KafkaRefused,
            Fault::UnknownGroup => Reason::GroupNotFound,
            Fault::HasMembers => Reason::GroupHasMembers,
            Fault::Subscribed => Reason::TopicInUse,
            Fault::UnknownTopic => Reason::TopicNotFound,
            Fault::UnknownPartition => Reason::PartitionNotFound,
            Fault::AssignorConflict => Reason::AssignorConflict,
            Fault::InstanceIdTaken => Reason::InstanceIdTaken,
            Fault::TooLarge => Reason::RecordTooLarge,
            Fault::QueueFull => Reason::ProducerFull,
            Fault::OutcomeUnknown => Reason::CommitFailed,
            _ => Reason::KafkaUnavailable,
        };
        reason.because(error.message)
    }
}
