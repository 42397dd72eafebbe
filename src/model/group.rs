//! Consumer groups as Kafka describes them.

use std::collections::{BTreeMap, BTreeSet};

use super::{AclFilter, FetchPosition, TopicPartition};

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
    /// Being deleted, or not a consumer group that Kafka knows.
    Dead,
    Unknown,
}

impl GroupState {
    pub fn has_no_members(self) -> bool {
        matches!(self, Self::Empty | Self::Dead)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Classic,
    /// KIP-848, under which the broker assigns.
    Consumer,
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
    /// Empty while a classic group rebalances.
    pub assignor: String,
    pub members: Vec<GroupMember>,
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
}

impl GroupMember {
    pub fn restrict(&mut self, topics: &AclFilter) {
        self.partitions
            .retain(|partition| topics.admits(&partition.topic));
    }
}

/// A committed offset. Other clients may have put any bytes in its metadata.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StoredOffset {
    pub position: FetchPosition,
    pub metadata: Vec<u8>,
}

pub type StoredOffsets = BTreeMap<TopicPartition, StoredOffset>;

#[derive(Clone, Debug)]
pub struct Broker {
    pub id: i32,
    pub address: String,
}
