//! A topic that is to be created.

use std::collections::BTreeMap;

use super::TopicName;

/// What is unset takes the broker's default.
#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    pub name: TopicName,
    pub partition_count: Option<i32>,
    pub replication_factor: Option<i16>,
    pub settings: BTreeMap<String, String>,
}
