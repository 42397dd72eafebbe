//! A session as ListSessions shows it.

use std::time::SystemTime;

use super::machine::Figures;
use crate::model::{AclFilter, Assignor, TopicName, TopicPartition};

#[derive(Clone, Debug)]
pub struct Summary {
    pub id: String,
    pub client_id: String,
    pub caller: String,
    pub peer: String,
    pub group_id: Option<String>,
    pub assignor: Option<Assignor>,
    pub open_time: SystemTime,
    pub topics: Vec<TopicName>,
    pub partitions: Vec<TopicPartition>,
    pub figures: Figures,
}

impl Summary {
    /// Whether someone who sees only `topics` has a reason to know of it.
    pub fn is_within(&self, topics: &AclFilter) -> bool {
        topics.is_open() || self.topics.iter().any(|it| topics.admits(it))
    }

    pub fn restricted(mut self, topics: &AclFilter) -> Self {
        let count = self.topics.len();
        self.topics.retain(|it| topics.admits(it));
        self.partitions.retain(|it| topics.admits(&it.topic));
        self.figures
            .oldest_unacked
            .take_if(|(it, ..)| !topics.admits(&it.topic));
        if self.topics.len() < count {
            self.figures.last_nack_reason = None;
        }
        self
    }
}
