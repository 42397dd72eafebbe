//! A session as ListSessions shows it.

use std::time::SystemTime;

use tokio::sync::mpsc;

use crate::model::{AclFilter, Assignor, TopicName, TopicPartition};
use crate::session::{
    api::{NackReason, OperatorCommand},
    state::Stats,
};

#[derive(Clone, Debug)]
pub struct Summary {
    pub id: String,
    pub client_id: String,
    pub caller: String,
    pub peer: String,
    pub group_id: Option<String>,
    pub assignor: Option<Assignor>,
    pub open_time: SystemTime,
    pub topics: Vec<ReadTopic>,
    pub partitions: Vec<TopicPartition>,
    pub stats: Stats,
    /// It is groupless and behind.
    pub has_own_reader: bool,
    pub dead_letter_topic: Option<TopicName>,
    /// Boxed, so that an idle session's channel is small.
    pub operator: mpsc::Sender<Box<OperatorCommand>>,
}

#[derive(Clone, Debug)]
pub struct ReadTopic {
    pub name: TopicName,
    /// The client asked for it. Otherwise it is read only for the group's retries.
    pub is_source: bool,
}

impl Summary {
    pub fn topic_names(&self) -> impl Iterator<Item = &TopicName> {
        self.topics.iter().map(|topic| &topic.name)
    }

    /// Whether someone who may consume the `readable` topics may see a reason from this session.
    pub fn shows(&self, reason: &NackReason, readable: &AclFilter) -> bool {
        let sources = self.topics.iter().filter(|topic| topic.is_source);
        reason.is_readable(readable, sources.map(|topic| &topic.name))
    }

    /// Whether someone who sees only `topics` has a reason to know of it.
    pub fn is_within(&self, topics: &AclFilter) -> bool {
        topics.is_open() || self.topic_names().any(|topic| topics.admits(topic))
    }

    /// For someone who may describe `topics`, and consume those that are `readable`.
    pub fn restricted(mut self, topics: &AclFilter, readable: &AclFilter) -> Self {
        let reason = self.stats.last_nack_reason.take();
        self.stats.last_nack_reason = reason.filter(|reason| self.shows(reason, readable));
        self.topics.retain(|topic| topics.admits(&topic.name));
        self.partitions
            .retain(|partition| topics.admits(&partition.topic));
        self.dead_letter_topic
            .take_if(|topic| !topics.admits(topic));
        self.stats
            .oldest_unacked
            .take_if(|(partition, ..)| !topics.admits(&partition.topic));
        self
    }
}
