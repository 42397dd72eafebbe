//! Positions in a partition's log.

use super::TopicId;

/// An offset as ListOffsets is asked for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OffsetSpec {
    Earliest,
    Latest,
    /// Milliseconds since the epoch.
    Time(i64),
}

/// The next offset to read. With its leader epoch, a reader detects a truncated log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FetchPosition {
    pub offset: i64,
    pub leader_epoch: Option<i32>,
}

impl FetchPosition {
    pub fn at(offset: i64) -> Self {
        Self {
            offset,
            leader_epoch: None,
        }
    }

    /// An offset that is in the leader's log now can go by the leader's `epoch` from here on.
    pub fn or_epoch(self, epoch: Option<i32>) -> Self {
        Self {
            leader_epoch: self.leader_epoch.or(epoch),
            ..self
        }
    }
}

/// Where a reader left off, and the id that the topic had.
#[derive(Clone, Copy, Debug)]
pub struct ResumeOffset {
    pub position: FetchPosition,
    pub topic_id: Option<TopicId>,
}

/// As text, it is the value of Kafka's `isolation.level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Isolation {
    ReadCommitted,
    ReadUncommitted,
}
