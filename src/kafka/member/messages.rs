//! What a member asks its coordinator, and what it hears, apart from any version's encoding.

use std::{collections::BTreeSet, time::Duration};

use bytes::Bytes;

use crate::model::{Generation, PartitionId, TopicName};

#[derive(Clone, Debug)]
pub enum Request {
    /// The coordinator holds this and a Sync until the other members are ready.
    Join {
        /// Empty for a new member.
        member_id: String,
        subscription: Bytes,
        time_limit: Duration,
    },
    Sync {
        generation: Generation,
        /// From the leader: each member's id and assignment.
        assignments: Vec<(String, Bytes)>,
        time_limit: Duration,
    },
    Heartbeat(Generation),
    Leave(String),
    /// The heartbeat of a group whose coordinator assigns. Its epoch may also join or leave.
    FullHeartbeat {
        generation: Generation,
        topics: Vec<TopicName>,
        owned: BTreeSet<PartitionId>,
    },
}

#[derive(Debug)]
pub enum Answer {
    /// A new member must join again with this id.
    MemberId(String),
    Joined {
        generation: Generation,
        /// Set for the leader.
        members: Option<Vec<JoinedMember>>,
        /// The group keeps its assignment, since a static leader has come back.
        skips_assignment: bool,
    },
    Synced(Bytes),
    Done,
    Epoch {
        epoch: i32,
        interval: Duration,
        /// Unset if it has not changed.
        assignment: Option<BTreeSet<PartitionId>>,
    },
}

#[derive(Clone, Debug)]
pub struct JoinedMember {
    pub member_id: String,
    pub instance_id: Option<String>,
    /// Another client wrote these bytes, so they may be anything.
    pub subscription: Bytes,
}

impl Request {
    /// Set if the coordinator may hold it, so that it needs a connection to itself.
    pub fn held_for(&self) -> Option<Duration> {
        match self {
            Self::Join { time_limit, .. } | Self::Sync { time_limit, .. } => Some(*time_limit),
            _ => None,
        }
    }
}
