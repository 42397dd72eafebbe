//! What a client asks of a session, checked and with its defaults filled in.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::model::{
    Assignor, Filter, Isolation, OffsetSpec, Problem, ResumeOffset, TopicName, TopicPartition,
};

#[derive(Clone, Debug)]
pub struct Spec {
    pub source: Source,
    pub group: Option<Group>,
    /// The id of its broadcast group. Never set with `group`.
    pub broadcast: Option<String>,
    pub start: OffsetSpec,
    pub missing_offset: Option<MissingOffset>,
    pub start_offsets: BTreeMap<TopicPartition, ResumeOffset>,
    pub auto_ack: bool,
    pub window: Window,
    pub retry: Option<RetryPolicy>,
    pub one_per_key: bool,
    pub start_paused: bool,
    pub isolation: Isolation,
    pub client_id: String,
    pub stop_at_end: bool,
    pub limit: Option<u64>,
    pub drain_timeout: Duration,
    pub max_drain_timeout: Duration,
}

impl Spec {
    /// The group that it commits for.
    pub fn group_id(&self) -> Option<&str> {
        (self.group.as_ref().map(|group| group.id.as_str())).or(self.broadcast.as_deref())
    }

    pub fn dead_letter_topic(&self) -> Option<&TopicName> {
        Some(&self.retry.as_ref()?.dead_letters.as_ref()?.topic)
    }

    pub fn joins(&self) -> bool {
        self.group.is_some() && matches!(self.source, Source::Topics(_))
    }
}

#[derive(Clone, Debug)]
pub enum Source {
    Topics(Filter),
    Partitions(BTreeSet<TopicPartition>),
}

impl Source {
    /// A session that read its own dead letters would write them again for ever.
    pub fn check_spares(
        &self,
        field: &str,
        dead_letters: Option<&TopicName>,
    ) -> Result<(), Problem> {
        let is_named = |topic: &&TopicName| match self {
            Self::Topics(filter) => filter.names().contains(*topic),
            Self::Partitions(listed) => listed.iter().any(|it| it.topic == **topic),
        };
        dead_letters.filter(is_named).map_or(Ok(()), |topic| {
            let fault = format!("a session cannot read {topic} and send its dead letters there");
            Err(Problem::invalid(field, fault))
        })
    }
}

#[derive(Clone, Debug)]
pub struct RetryPolicy {
    /// Unset: a record is retried for ever.
    pub dead_letters: Option<DeadLetterPolicy>,
}

#[derive(Clone, Debug)]
pub struct DeadLetterPolicy {
    pub topic: TopicName,
    pub max_attempts: u32,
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
