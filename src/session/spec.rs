//! What a client asks of a session, checked and with its defaults filled in.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::model::{Assignor, Filter, Isolation, Partition, Position, Resume};

#[derive(Clone, Debug)]
pub struct Spec {
    pub source: Source,
    pub group: Option<Group>,
    /// The id of its broadcast group. Never set with `group`.
    pub broadcast: Option<String>,
    pub start: Position,
    pub missing_offset: Option<MissingOffset>,
    pub start_offsets: BTreeMap<Partition, Resume>,
    pub auto_ack: bool,
    pub window: Window,
    pub isolation: Isolation,
    pub client_id: String,
    pub stop_at_end: bool,
    pub limit: Option<u64>,
    pub drain_timeout: Duration,
}

impl Spec {
    /// The group that it commits for.
    pub fn group_id(&self) -> Option<&str> {
        (self.group.as_ref().map(|group| group.id.as_str())).or(self.broadcast.as_deref())
    }

    pub fn joins(&self) -> bool {
        self.group.is_some() && matches!(self.source, Source::Topics(_))
    }
}

#[derive(Clone, Debug)]
pub enum Source {
    Topics(Filter),
    Partitions(BTreeSet<Partition>),
}

#[derive(Clone, Debug)]
pub struct Group {
    pub id: String,
    pub assignor: Option<Assignor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingOffset {
    Earliest,
    Start,
    Fail,
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub max_records: usize,
    pub max_bytes: usize,
    pub max_message_bytes: usize,
    pub ack_timeout: Duration,
    pub max_ahead: u64,
}
