//! A topic that is to be created, and the commands of Kafka's tools that messages suggest for topics.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::TopicName;

/// What is unset takes the broker's default.
#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    pub name: TopicName,
    pub partition_count: Option<i32>,
    pub replication_factor: Option<i16>,
    pub settings: BTreeMap<String, String>,
}

impl NewTopic {
    /// It quotes nothing, so it is only for settings that the instance chose.
    pub fn command(&self) -> String {
        let partitions = (self.partition_count).map(|count| format!(" --partitions {count}"));
        let settings =
            (self.settings.iter()).map(|(key, value)| format!(" --config {key}={value}"));
        format!(
            "kafka-topics.sh --bootstrap-server BROKER --create --topic {}{}",
            self.name,
            partitions.into_iter().chain(settings).join("")
        )
    }
}

/// `settings` are separated by commas.
pub fn config_command(topic: &str, settings: &str) -> String {
    format!(
        "kafka-configs.sh --bootstrap-server BROKER --alter --entity-type topics --entity-name {topic} \
         --add-config {settings}"
    )
}
