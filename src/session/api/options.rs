//! The one table of which options and commands each kind of session allows.

use super::SessionKind;
use crate::model::Problem;

/// What only some kinds of session have. Each is printed as its field's path.
#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum SessionOption {
    Partitions,
    MissingOffset,
    StartOffsets,
    #[strum(to_string = "retry.retry_topic")]
    RetryTopic,
    Order,
    OnePerKey,
    StopAtEnd,
    Filter,
    ReplaceFilter,
    End,
    Last,
    Transactional,
    PeekGroup,
    Takeover,
    #[strum(to_string = "group.instance_id")]
    InstanceId,
    #[strum(to_string = "window.max_ahead")]
    MaxAhead,
    #[strum(to_string = "window.auto")]
    AutoWindow,
    Seek,
    CatchUp,
    ConfirmRebalances,
    #[strum(to_string = "pause.partitions")]
    PausePartitions,
    #[strum(to_string = "resume.partitions")]
    ResumePartitions,
    #[strum(to_string = "resubscribe.partitions")]
    ResubscribePartitions,
}

impl SessionKind {
    /// Fails, with the reason, unless this kind of session allows the option. `prefix` leads to
    /// its field.
    pub fn check(&self, prefix: &str, option: SessionOption) -> Result<(), Problem> {
        use SessionKind::*;
        use SessionOption::*;
        const NOT_IN_QUEUE: &str =
            "it cannot apply to a queue, whose workers share partitions and have no offsets";
        let (is_allowed, fault) = match option {
            Partitions
            | MissingOffset
            | Order
            | OnePerKey
            | StopAtEnd
            | Filter
            | End
            | MaxAhead
            | Seek
            | CatchUp
            | ConfirmRebalances
            | PausePartitions
            | ResumePartitions
            | ResubscribePartitions => (
                matches!(
                    self,
                    Groupless | Broadcast(_) | ManualAssignment(_) | Member(..)
                ),
                NOT_IN_QUEUE,
            ),
            AutoWindow if self.is_queue() => {
                let fault =
                    "what one worker of a queue holds, the others cannot take; set `max_records`";
                return Err(Problem::invalid(&format!("{prefix}{option}"), fault));
            }
            AutoWindow => (true, ""),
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
            RetryTopic | Takeover | InstanceId => {
                (matches!(self, Member(..)), "it needs `group` and `topics`")
            }
            Transactional => (
                matches!(self, Member(..)),
                "it needs `group` and `topics`, since only the group can fence an earlier owner",
            ),
        };
        if is_allowed {
            return Ok(());
        }
        let fault = if self.is_queue() { NOT_IN_QUEUE } else { fault };
        Err(Problem::invalid(&format!("{prefix}{option}"), fault))
    }
}
