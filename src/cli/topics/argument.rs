//! The argument with which a command names one topic.

use anyhow::Context;

#[derive(clap::Args)]
pub struct TopicArgument {
    /// The topic
    #[arg(value_name = "TOPIC")]
    name: Option<String>,

    /// The topic, as Kafka's tools name it
    #[arg(long, value_name = "TOPIC", conflicts_with = "name")]
    topic: Option<String>,
}

impl TopicArgument {
    pub fn required(self) -> anyhow::Result<String> {
        self.name.or(self.topic).context("name a topic")
    }
}
