//! `topicwire topics`.

mod argument;
mod create;
pub mod describe;

use std::io::{self, Write};

use itertools::iproduct;
use serde_json::{Value, json};

use super::{
    client::{all_pages, answer, failure},
    connection::{Channel, Server, connect},
    output::{Columns, Format, Row, or_dash, print_all, remark},
};
use crate::{
    api::v1::{self, topic_service_client::TopicServiceClient, watch_topics_response::Event},
    model::text::json_line,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the topics that exist
    List(Options),
    /// Print a topic's partitions, leaders and offsets, and the groups that read it
    Describe(describe::Options),
    /// Create a topic
    Create(create::Options),
    /// Print the topics that exist, and then each change
    Watch(Options),
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    filter: FilterOptions,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Debug, clap::Args)]
pub struct FilterOptions {
    /// A topic, by name; repeatable
    #[arg(long, value_name = "NAME")]
    pub topic: Vec<String>,

    /// Topics whose whole name matches this regular expression
    #[arg(long, value_name = "REGEX")]
    pub pattern: Option<String>,

    /// Exclude topics that match this regular expression from --pattern
    #[arg(long, value_name = "REGEX")]
    pub exclude: Option<String>,

    /// Let --pattern match internal topics, such as __consumer_offsets
    #[arg(long)]
    include_internal: bool,
}

impl FilterOptions {
    pub fn is_chosen(&self) -> bool {
        !self.topic.is_empty() || self.pattern.is_some()
    }

    /// These partitions of each named topic.
    pub fn partitions(&self, indexes: &[i32]) -> Vec<v1::TopicPartition> {
        let partition = |(topic, &index): (&String, _)| v1::TopicPartition {
            topic: topic.clone(),
            partition: Some(index),
        };
        iproduct!(&self.topic, indexes).map(partition).collect()
    }

    /// With neither names nor a pattern, it takes every topic.
    pub fn filter(&self) -> v1::TopicFilter {
        let everything = self.topic.is_empty().then(|| ".*".to_owned());
        v1::TopicFilter {
            names: self.topic.clone(),
            pattern: self.pattern.clone().or(everything).unwrap_or_default(),
            exclude_pattern: self.exclude.clone().unwrap_or_default(),
            include_internal: self.include_internal,
        }
    }
}

pub async fn run(server: &Server, command: Command) -> anyhow::Result<()> {
    let channel = connect(server).await?;
    match command {
        Command::List(options) => Ok(print_all(
            options.format,
            &list(channel, options.filter.filter()).await?,
        )?),
        Command::Describe(options) => describe::run(channel, options).await,
        Command::Create(options) => create::run(channel, options).await,
        Command::Watch(options) => watch(channel, options).await,
    }
}

pub async fn list(channel: Channel, filter: v1::TopicFilter) -> anyhow::Result<Vec<v1::Topic>> {
    let mut client = TopicServiceClient::new(channel);
    all_pages(async |page_token| {
        let request = v1::ListTopicsRequest {
            topics: Some(filter.clone()),
            page_token,
            page_size: 0,
        };
        let page = client.list_topics(request).await?.into_inner();
        Ok((page.topics, page.next_page_token))
    })
    .await
}

async fn watch(channel: Channel, options: Options) -> anyhow::Result<()> {
    let topics = Some(options.filter.filter());
    let mut client = TopicServiceClient::new(channel);
    let mut stream = answer(client.watch_topics(v1::WatchTopicsRequest { topics })).await?;
    let mut columns = Columns(vec![8, 24, 10, 8]);
    if options.format == Format::Table {
        writeln!(
            io::stdout(),
            "{}",
            columns.line(&[&["EVENT"], v1::Topic::HEADINGS].concat())
        )?;
    }
    while let Some(response) = stream.message().await.map_err(failure)? {
        let (event, topic) = match response.event {
            Some(Event::Existing(topic)) => ("existing", Some(topic)),
            Some(Event::Created(topic)) => ("created", Some(topic)),
            Some(Event::Changed(topic)) => ("changed", Some(topic)),
            Some(Event::Deleted(topic)) => ("deleted", Some(topic)),
            Some(Event::Synced(_)) => ("synced", None),
            Some(Event::Stale(problem)) => {
                remark(&problem.message);
                ("stale", None)
            }
            Some(Event::Heartbeat(_)) | None => continue,
        };
        let line = match options.format {
            Format::Json => {
                json_line(&json!({"event": event, "topic": topic.map(|topic| topic.json())}))
            }
            Format::Table => {
                let cells = topic.map(|topic| topic.cells()).unwrap_or_default();
                columns.line(&[vec![event.to_owned()], cells].concat())
            }
        };
        writeln!(io::stdout(), "{line}")?;
    }
    Ok(())
}

impl Row for v1::Topic {
    const HEADINGS: &[&str] = &["TOPIC", "PARTITIONS", "REPLICAS", "ID"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            self.partition_count.to_string(),
            self.replication_factor.to_string(),
            or_dash(&self.id),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "name": self.name,
            "id": self.id,
            "partition_count": self.partition_count,
            "replication_factor": self.replication_factor,
            "internal": self.internal,
        })
    }
}
