//! Consumer groups as Kafka describes them.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::{AclFilter, FetchPosition, PartitionId, TopicName, TopicPartition};

/// Where Kafka keeps every group's commits and members.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// The partition of that topic, by Kafka's rule: the size of Java's `hashCode`,
/// in which the least integer counts as zero.
pub fn offsets_partition(group: &str, partition_count: i32) -> i32 {
    let step = |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(i32::from(unit));
    let hash = group.encode_utf16().fold(0, step);
    hash.checked_abs().unwrap_or(0) % partition_count
}

/// Printed under the names that Kafka's tools use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum Assignor {
    #[strum(serialize = "cooperative-sticky")]
    CooperativeSticky,
    #[strum(serialize = "range")]
    Range,
    #[strum(serialize = "roundrobin")]
    RoundRobin,
    #[strum(serialize = "the broker's (KIP-848)")]
    Broker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupState {
    Stable,
    Rebalancing,
    Empty,
    /// Being deleted, or not known to Kafka.
    Dead,
    Unknown,
}

impl GroupState {
    /// From Kafka's name for the state of any type of group.
    pub fn named(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "stable" => Self::Stable,
            "empty" => Self::Empty,
            "dead" => Self::Dead,
            "" | "unknown" => Self::Unknown,
            _ => Self::Rebalancing,
        }
    }

    pub fn has_no_members(self) -> bool {
        matches!(self, Self::Empty | Self::Dead)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Classic,
    /// KIP-848, under which the broker assigns.
    Consumer,
    /// KIP-1071, for Kafka Streams. It commits as a consumer group does.
    Streams,
    /// KIP-932. The broker tracks each record, so it has no commits.
    Share,
}

/// Whether a classic group with this protocol type consumes. Kafka Connect's, for one, does not.
pub fn is_consumer_protocol(protocol_type: &str) -> bool {
    matches!(protocol_type, "" | "consumer")
}

#[derive(Clone, Debug)]
pub struct ListedGroup {
    pub id: String,
    pub state: GroupState,
    pub protocol: Protocol,
}

#[derive(Clone, Debug)]
pub struct GroupDescription {
    pub state: GroupState,
    pub protocol: Protocol,
    /// Set only for a classic group.
    pub protocol_type: String,
    /// Empty while a classic group rebalances.
    pub assignor: String,
    pub members: Vec<GroupMember>,
    /// The ids of members whose partitions are unknown.
    pub unreadable_members: Vec<String>,
    pub coordinator: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupMember {
    pub id: String,
    /// Empty unless the member is static.
    pub instance_id: String,
    pub client_id: String,
    pub host: String,
    pub partitions: BTreeSet<TopicPartition>,
    /// Of a classic member's subscription, while its group is stable.
    pub topics_hash: Option<u64>,
}

/// For comparisons within one process.
pub fn topics_hash(topics: &BTreeSet<TopicName>) -> u64 {
    let mut hasher = DefaultHasher::new();
    topics.hash(&mut hasher);
    hasher.finish()
}

/// A classic group assigns by name. A coordinator assigns by topic id, and may know a topic before
/// the member does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AssignedPartition {
    Named(TopicPartition),
    ById(PartitionId),
}

impl AssignedPartition {
    pub fn name(&self) -> Option<&TopicPartition> {
        match self {
            Self::Named(name) => Some(name),
            Self::ById(_) => None,
        }
    }

    pub fn id(&self) -> Option<PartitionId> {
        match self {
            Self::Named(_) => None,
            Self::ById(id) => Some(*id),
        }
    }
}

impl GroupMember {
    /// Unset for a native consumer. A session's Kafka client id ends with its own.
    pub fn session_id(&self) -> Option<&str> {
        let (_, id) = self.client_id.rsplit_once('.')?;
        (id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
    }

    pub fn restrict(&mut self, topics: &AclFilter) {
        self.partitions
            .retain(|partition| topics.admits(&partition.topic));
    }
}

/// What a coordinator checks in a commit, to fence a member that has lost its partitions.
#[derive(Clone, Debug)]
pub struct Generation {
    pub member_id: String,
    /// A classic group's generation, or the member's epoch under KIP-848.
    pub id: i32,
}

/// A committed offset. Other clients may have put any bytes in its metadata.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StoredOffset {
    pub position: FetchPosition,
    pub metadata: Vec<u8>,
}

pub type StoredOffsets = BTreeMap<TopicPartition, StoredOffset>;

/// How far a share group has got in a partition.
#[derive(Clone, Copy, Debug)]
pub struct ShareOffset {
    /// Every record before it is settled.
    pub start_offset: i64,
    /// Later records may be settled too, so only the broker knows it. Unset before Kafka 4.2.
    pub lag: Option<i64>,
}

impl From<ShareOffset> for StoredOffset {
    fn from(offset: ShareOffset) -> Self {
        Self {
            position: FetchPosition::at(offset.start_offset),
            metadata: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Broker {
    pub id: i32,
    pub address: Arc<str>,
}

impl Broker {
    pub fn new(id: i32, host: &str, port: i32) -> Self {
        let address = match host.contains(':') && !host.starts_with('[') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        Self {
            id,
            address: address.into(),
        }
    }
}
