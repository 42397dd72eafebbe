//! The one table from problems to gRPC statuses.

use std::{collections::HashMap, time::Duration};

use tonic::{
    Code, Status,
    metadata::{MetadataMap, MetadataValue},
};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{
    api::v1,
    model::{Problem, Reason},
};

const DOMAIN: &str = "topicwire";
/// ErrorInfo has the reason too, but most languages need another library to read that.
const REASON_TRAILER: &str = "topicwire-reason";

/// A status rides in trailers, twice, and many clients drop those above 8 KiB.
const MESSAGE_BYTES: usize = 700;

/// `None` for a reason that only ever appears in a notice or a reply.
fn code(reason: Reason) -> Option<Code> {
    use Reason::*;
    Some(match reason {
        InvalidArgument | NotOpen | RecordTooLarge => Code::InvalidArgument,
        TopicNotFound | PartitionNotFound | GroupNotFound | SessionNotFound | SchemaNotFound => {
            Code::NotFound
        }
        AssignorConflict | GroupHasMembers | NoCommittedOffset | KafkaRefused | TooManyGroups
        | NotMonitored | ReadOnly | WrongGroupType | RetryTopicUnfit | HistoryRemoved
        | NativeConsumer | NoDeadLetterTopic | NoRetryTopic | NotPending | NothingToUndo
        | PartitionNotOwned | TopicRecreated | FilterConflict | NoSchemaRegistry
        | ProgressMapFull | QueueUnfit | InstanceIdTaken | SchemaUnusable => {
            Code::FailedPrecondition
        }
        AccessDenied | KafkaDenied => Code::PermissionDenied,
        NotAuthenticated | CredentialsExpired => Code::Unauthenticated,
        KafkaUnavailable | ShuttingDown | CommitFailed | RightsChanged | EndedByOperator
        | PeerUnavailable | DeadLetterFailed | RetryTopicFailed | RegistryUnavailable => {
            Code::Unavailable
        }
        TooManySessions | TooManyWatches | ProducerFull | EventsUnread | MemoryBudgetFull => {
            Code::ResourceExhausted
        }
        AckTimeout => Code::Aborted,
        TopicExists => Code::AlreadyExists,
        Internal => Code::Internal,
        ConfirmOverdue | PatternMatchesNothing => return None,
        AlreadyOpen | FetchFailed | HalfClosed | MaxAheadReached | NoGroup | OffsetOutOfRange
        | PartitionsLost | PartitionsUnassigned | PatternLooksLikeGlob | RecordUnreadable
        | RecordsExpired | SessionClosing | StartIgnored | StartNotStored | TooManyCommits
        | UnknownId | GroupNotIdle | IdlenessUnknown | MemberUnreadable | TopicInUse
        | CircuitOpened | CircuitClosed | WindowFullOfNacks | AlreadyDeadLettered
        | TransactionOpen | ForeignRecord | ProgressNotStored | PausedByOperator
        | RecordSkipped | ResumedByOperator | OutputFailed | QueueMayDrop | QueueHeldUp
        | LockLost | TransactionAborted | EndNotInLog | PatternMatchesInPart | Undecodable => {
            return None;
        }
    })
}

impl From<Problem> for Status {
    fn from(problem: Problem) -> Self {
        let code = code(problem.reason).unwrap_or(Code::Unknown);
        let message = &problem.message[..problem.message.floor_char_boundary(MESSAGE_BYTES)];
        let reason = problem.reason.name();
        let mut details = ErrorDetails::with_error_info(reason, DOMAIN, HashMap::new());
        if let Some(field) = problem.field {
            details.add_bad_request_violation(field, message);
        }
        if matches!(code, Code::Unavailable | Code::ResourceExhausted) {
            details.set_retry_info(Some(Duration::from_secs(1)));
        }
        let mut metadata = MetadataMap::new();
        metadata.insert(REASON_TRAILER, MetadataValue::from_static(reason));
        Status::with_error_details_and_metadata(code, message, details, metadata)
    }
}

impl From<Problem> for v1::Problem {
    fn from(problem: Problem) -> Self {
        Self {
            reason: problem.reason.name().to_owned(),
            message: problem.message,
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn every_released_reason_keeps_its_name_and_its_code() {
        let line = |reason: Reason| match code(reason) {
            Some(code) => format!("{} {code:?}", reason.name()),
            None => reason.name().to_owned(),
        };
        let present = Vec::from_iter(Reason::iter().map(line));
        for released in include_str!("../../tests/released/reasons.txt").lines() {
            let is_kept =
                |line: &String| line == released || line.starts_with(&format!("{released} "));
            assert!(present.iter().any(is_kept), "{released} is gone");
        }
    }

    #[test]
    fn the_manual_has_every_reason_with_its_code() {
        let manual = include_str!("../../docs/errors.md").replace('_', "");
        for reason in Reason::iter() {
            let code = code(reason).map_or(String::new(), |code| format!("{code:?} |"));
            let row = format!("| `{reason:?}` | {code}").to_uppercase();
            assert!(manual.contains(&row), "docs/errors.md lacks {row}");
        }
    }
}
