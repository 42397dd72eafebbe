//! What a client asks of a session, checked and with its defaults filled in.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::Retries;
use crate::groups::broadcast;
use crate::model::{
    Assignor, Filter, FilterHash, Isolation, OffsetSpec, Problem, RecordFilter, ResumeOffset,
    TopicName, TopicPartition, reserved_topic,
};

/// The `max_attempts` of a queue that sets none. It has a dead-letter topic all the same.
pub const UNLIMITED_ATTEMPTS: u32 = u32::MAX;

#[derive(Clone, Debug)]
pub struct Spec {
    pub kind: SessionKind,
    pub source: Source,
    pub start: OffsetSpec,
    /// The client chose it.
    pub has_own_start: bool,
    pub missing_offset: Option<MissingOffset>,
    pub start_offsets: BTreeMap<TopicPartition, ResumeOffset>,
    /// The group from whose commits a groupless session reads.
    pub peeked_group: Option<String>,
    pub last: Option<u32>,
    pub end: Option<End>,
    pub filter: Option<Arc<RecordFilter>>,
    pub replaces_filter: bool,
    pub decodes: bool,
    pub isolation: Isolation,
    pub delivery: DeliveryConfig,
    pub dead_letter_topic: Option<TopicName>,
    pub retries: Retries,
    pub require_topics: bool,
    pub reports_readiness: bool,
    pub client_id: String,
    /// The client chose it, so its place outlasts the session.
    pub instance_id: Option<String>,
}

#[derive(Clone, Debug)]
pub enum End {
    At(OffsetSpec),
    Offsets(BTreeMap<TopicPartition, ResumeOffset>),
}

impl Spec {
    /// For its commits. A broadcast's group has no other member to protect.
    pub fn filter_hash(&self) -> Option<FilterHash> {
        let filter = self
            .filter
            .as_ref()
            .filter(|_| self.kind.resumes_from_commits());
        filter.map(|filter| filter.hash())
    }

    pub fn is_reserved_for_group(&self, topic: &TopicName) -> bool {
        match &self.kind {
            SessionKind::Member(group, _) => reserved_topic::retry_topic(group) == *topic,
            SessionKind::Queue(group) => reserved_topic::dead_letter_topic(group) == *topic,
            _ => false,
        }
    }

    /// A session that read the records that it forwards would forward them again for ever.
    pub fn check_source(&self, source: &Source, fields: [&str; 2]) -> Result<(), Problem> {
        if let Some(topic) = (self.dead_letter_topic.as_ref()).filter(|topic| source.names(topic)) {
            let fault = format!("a session cannot read {topic} and send its dead letters there");
            return Err(Problem::invalid(fields[0], fault));
        }
        let named = self
            .retries
            .topic
            .as_ref()
            .filter(|topic| source.names(topic));
        named.map_or(Ok(()), |topic| {
            let fault = format!("{topic} is the retry topic, which is read without being named");
            Err(Problem::invalid(fields[1], fault))
        })
    }
}

/// How a session relates to a consumer group. Each kind with a group has its id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SessionKind {
    /// Reads every partition, and commits nothing.
    Groupless,
    /// Reads every partition, and commits for a group of its own, which is deleted at its end.
    Broadcast(String),
    /// Reads the partitions that it lists, and commits for a group without joining it.
    ManualAssignment(String),
    /// Joins a group. Without an assignor, it uses that of the other members.
    Member(String, Option<Assignor>),
    /// Joins a share group.
    Queue(String),
}

impl SessionKind {
    pub fn group_id(&self) -> Option<&str> {
        match self {
            Self::Groupless => None,
            Self::Broadcast(id)
            | Self::ManualAssignment(id)
            | Self::Member(id, _)
            | Self::Queue(id) => Some(id),
        }
    }

    /// What grants and dashboards go by: the group's id, or a broadcast's prefix.
    pub fn lasting_name(&self) -> Option<&str> {
        match self {
            Self::Broadcast(id) => broadcast::prefix_of(id),
            kind => kind.group_id(),
        }
    }

    pub fn is_queue(&self) -> bool {
        matches!(self, Self::Queue(_))
    }

    pub fn joins(&self) -> bool {
        matches!(self, Self::Member(..))
    }

    /// Whether its partitions begin at the group's committed offsets.
    pub fn resumes_from_commits(&self) -> bool {
        matches!(self, Self::ManualAssignment(_) | Self::Member(..))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DeliveryConfig {
    pub window: Window,
    pub auto_ack: bool,
    pub order: Order,
    pub is_transactional: bool,
    pub has_retry_policy: bool,
    pub has_circuit_breaker: bool,
    /// Set if there is a dead-letter topic. Otherwise a record is retried for ever.
    pub max_attempts: Option<u32>,
    pub start_paused: bool,
    pub stop_at_end: bool,
    /// No record is sent from a partition's end offset on.
    pub has_end: bool,
    pub reports_progress: bool,
    /// A session without a group goes through its commits too, which store nothing.
    pub reports_positions: bool,
    pub confirms_rebalances: bool,
    pub limit: Option<u64>,
    pub drain_timeout: Duration,
    /// The longest `drain_timeout` of any session.
    pub max_drain_timeout: Duration,
}

/// Which records a record that has failed holds back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    None,
    Key,
    Partition,
}

impl DeliveryConfig {
    /// Unset if no number of failures makes a record a dead letter.
    pub fn attempt_limit(&self) -> Option<u32> {
        self.max_attempts.filter(|&max| max != UNLIMITED_ATTEMPTS)
    }

    pub fn is_out_of_attempts(&self, attempts: u32) -> bool {
        self.max_attempts.is_some_and(|max| attempts >= max)
    }
}

#[derive(Clone, Debug)]
pub enum Source {
    Topics(Filter),
    Partitions(BTreeSet<TopicPartition>),
}

impl Source {
    pub fn has_pattern(&self) -> bool {
        matches!(self, Self::Topics(filter) if filter.has_pattern())
    }

    fn names(&self, topic: &TopicName) -> bool {
        match self {
            Self::Topics(filter) => filter.names().contains(topic),
            Self::Partitions(listed) => listed.iter().any(|partition| partition.topic == *topic),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingOffset {
    Earliest,
    Start,
    Fail,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub max_records: usize,
    /// Set if the window sizes itself, between this and `max_records`.
    pub min_records: Option<usize>,
    pub max_bytes: usize,
    pub max_message_bytes: usize,
    pub ack_timeout: Duration,
    /// The client chose it, and so expects a job to take that long.
    pub has_own_ack_timeout: bool,
    pub max_ahead: u64,
    /// Under partition order, how many partitions the client handles at once.
    pub concurrency: usize,
}

impl Window {
    /// How many records the client can count on getting without an ack.
    pub fn least_records(&self) -> usize {
        self.min_records.unwrap_or(self.max_records)
    }
}
