//! `topicwire topics create`.

use clap::value_parser;

use super::argument::TopicArgument;
use crate::{
    api::v1::{self, topic_service_client::TopicServiceClient},
    cli::{
        client::answer,
        connection::Channel,
        output::{Format, print_all, remark},
    },
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    topic: TopicArgument,

    /// How many partitions it has [default: the broker's]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    partitions: Option<u32>,

    /// How many brokers hold each partition [default: the broker's]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    replication_factor: Option<u32>,

    /// One of Kafka's settings for the topic, such as retention.ms=86400000; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = config)]
    config: Vec<v1::TopicConfig>,

    /// Succeed if the topic exists already, and leave it as it is
    #[arg(long)]
    if_not_exists: bool,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

fn config(text: &str) -> Result<v1::TopicConfig, &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok(v1::TopicConfig {
        name: name.trim().to_owned(),
        value: value.trim().to_owned(),
    })
}

pub async fn run(channel: Channel, options: Options) -> anyhow::Result<()> {
    let request = v1::CreateTopicRequest {
        topic: options.topic.required()?,
        partition_count: options.partitions.unwrap_or_default(),
        replication_factor: options.replication_factor.unwrap_or_default(),
        configs: options.config,
        if_not_exists: options.if_not_exists,
    };
    let response = answer(TopicServiceClient::new(channel).create_topic(request)).await?;
    if !response.created {
        remark("the topic exists already, and is left as it is");
    }
    Ok(print_all(options.format, response.topic.as_slice())?)
}
