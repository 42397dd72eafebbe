//! Consumer groups as Kafka describes them.

use std::collections::BTreeSet;

use super::{Cursor, Partition};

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
    /// No members, or unknown to Kafka.
    Vacant,
    Rebalancing,
    Stable,
}

#[derive(Clone, Debug)]
pub struct GroupDescription {
    pub state: GroupState,
    /// Whether the broker assigns (KIP-848).
    pub broker_assigns: bool,
    /// Empty while a classic group rebalances.
    pub assignor: String,
    /// What each member holds, by member id.
    pub members: Vec<(String, BTreeSet<Partition>)>,
    pub coordinator: Option<i32>,
}

/// A committed offset. Other clients may have put any bytes in its metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredOffset {
    pub cursor: Cursor,
    pub metadata: Vec<u8>,
}
