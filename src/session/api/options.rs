//! The one table of which options and commands each kind of session allows.

use super::SessionKind;
use crate::model::Problem;

/// What only some kinds of session have. Each is printed as its field's path in a request.
#[derive(Clone, Copy, Debug, strum::Display)]
pub enum SessionOption {
    #[strum(to_string = "open.partitions")]
    Partitions,
    #[strum(to_string = "open.missing_offset")]
    MissingOffset,
    #[strum(to_string = "open.start_offsets")]
    StartOffsets,
    #[strum(to_string = "open.retry.retry_topic")]
    RetryTopic,
    #[strum(to_string = "open.one_per_key")]
    OnePerKey,
    #[strum(to_string = "open.stop_at_end")]
    StopAtEnd,
    #[strum(to_string = "open.filter")]
    Filter,
    #[strum(to_string = "open.replace_filter")]
    ReplaceFilter,
    #[strum(to_string = "open.end")]
    End,
    #[strum(to_string = "open.last")]
    Last,
    #[strum(to_string = "open.transactional")]
    Transactional,
    #[strum(to_string = "open.peek_group")]
    PeekGroup,
    #[strum(to_string = "open.window.max_ahead")]
    MaxAhead,
    #[strum(to_string = "seek")]
    Seek,
    #[strum(to_string = "catch_up")]
    CatchUp,
    #[strum(to_string = "pause.partitions")]
    PausePartitions,
    #[strum(to_string = "resume.partitions")]
    ResumePartitions,
    #[strum(to_string = "resubscribe.partitions")]
    ResubscribePartitions,
}

impl SessionKind {
    /// Fails, with the reason, unless this kind of session allows the option.
    pub fn check(&self, option: SessionOption) -> Result<(), Problem> {
        use SessionKind::*;
        use SessionOption::*;
        const NOT_IN_QUEUE: &str =
            "it cannot apply to a queue, whose workers share partitions and have no offsets";
        let (is_allowed, fault) = match option {
            Partitions
            | MissingOffset
            | OnePerKey
            | StopAtEnd
            | Filter
            | End
            | MaxAhead
            | Seek
            | CatchUp
            | PausePartitions
            | ResumePartitions
            | ResubscribePartitions => (
                matches!(
                    self,
                    Groupless | Broadcast(_) | ManualAssignment(_) | Member(..)
                ),
                NOT_IN_QUEUE,
            ),
            StartOffsets | Last => (
                matches!(self, Groupless | Broadcast(_)),
                "a group begins at its committed offsets, so this is refused with `group`",
            ),
            PeekGroup => (
                matches!(self, Groupless),
                "it is refused with `group`, `broadcast` and `queue`",
            ),
            ReplaceFilter => (
                matches!(self, ManualAssignment(_) | Member(..)),
                "it needs `group`",
            ),
            RetryTopic => (matches!(self, Member(..)), "it needs `group` and `topics`"),
            Transactional => (
                matches!(self, Member(..)),
                "it needs `group` and `topics`, since only the group can fence an earlier owner",
            ),
        };
        if is_allowed {
            return Ok(());
        }
        let fault = if self.is_queue() { NOT_IN_QUEUE } else { fault };
        Err(Problem::invalid(&option.to_string(), fault))
    }
}
