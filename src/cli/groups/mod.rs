//! `topicwire groups`.

mod backup;
mod delete;
mod inspect;
mod log;
mod reset;

use anyhow::{Context, bail};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{
    client::RECEIVE_BYTES,
    connection::{Channel, Server, connect},
    output::{partition_json, remark, word},
};
use crate::api::v1::{self, group_service_client::GroupServiceClient};

type Client = GroupServiceClient<Channel>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the consumer groups
    List(inspect::List),
    /// Print a group's members and offsets
    Describe(inspect::One),
    /// Delete groups that have no members
    Delete(delete::Groups),
    /// Move the offsets of a group that has no members, or restore them from a file
    Reset(reset::Options),
    /// Delete a group's offsets for topics that it no longer reads
    DeleteOffsets(delete::Offsets),
    /// Print the partition of __consumer_offsets, and the broker, that keep a group
    Locate(inspect::One),
    /// Print the decoded records of __consumer_offsets
    Log(log::Options),
}

pub async fn run(server: &Server, command: Command) -> anyhow::Result<()> {
    let client = Client::new(connect(server).await?);
    let client = client.max_decoding_message_size(RECEIVE_BYTES as usize);
    match command {
        Command::List(options) => inspect::list(client, options).await,
        Command::Describe(options) => inspect::describe(client, options).await,
        Command::Delete(options) => delete::groups(client, options).await,
        Command::Reset(options) => reset::run(client, options).await,
        Command::DeleteOffsets(options) => delete::offsets(client, options).await,
        Command::Locate(options) => inspect::locate(client, options).await,
        Command::Log(options) => log::run(client, options).await,
    }
}

/// One group, named as an argument or as in Kafka's tools.
#[derive(clap::Args)]
struct Named {
    /// The group
    #[arg(value_name = "GROUP")]
    id: Option<String>,

    /// The group, as Kafka's tools name it
    #[arg(long, value_name = "GROUP", conflicts_with = "id")]
    group: Option<String>,
}

impl Named {
    fn optional(self) -> Option<String> {
        self.id.or(self.group)
    }

    fn required(self) -> anyhow::Result<String> {
        self.optional().context("name a group")
    }
}

#[derive(clap::Args)]
pub struct Selection {
    /// Groups, by id
    #[arg(value_name = "GROUP")]
    ids: Vec<String>,

    /// A group, as Kafka's tools name it; repeatable
    #[arg(long, value_name = "GROUP")]
    group: Vec<String>,

    /// Groups whose whole id matches this regular expression
    #[arg(long, value_name = "REGEX")]
    pattern: Option<String>,

    /// Exclude groups that match this regular expression from --pattern
    #[arg(long, value_name = "REGEX", requires = "pattern")]
    exclude: Option<String>,
}

impl Selection {
    /// `None` if nothing was chosen.
    pub fn filter(self) -> Option<v1::GroupFilter> {
        let ids = [self.ids, self.group].concat();
        (!ids.is_empty() || self.pattern.is_some()).then(|| v1::GroupFilter {
            ids,
            pattern: self.pattern.unwrap_or_default(),
            exclude_pattern: self.exclude.unwrap_or_default(),
        })
    }
}

#[derive(clap::Args)]
struct Execution {
    /// Apply the changes. Without this, the command is a dry run
    #[arg(long)]
    execute: bool,

    /// Only show what would be done, which is the default
    #[arg(long, conflicts_with = "execute")]
    dry_run: bool,
}

impl Execution {
    /// Ends a command that has printed its plan or its results.
    fn conclude(&self, changes: usize, failures: usize) -> anyhow::Result<()> {
        if !self.execute && changes > 0 {
            remark("nothing was changed; add --execute to do this");
        }
        match (failures, self.execute) {
            (0, _) => Ok(()),
            (_, true) => bail!("{failures} of {} failed", changes + failures),
            (_, false) => bail!("{failures} of {} would fail", changes + failures),
        }
    }
}

fn protocol(protocol: v1::GroupProtocol) -> String {
    word(protocol.as_str_name(), "GROUP_PROTOCOL_")
}

fn member_json(member: &v1::Member) -> Value {
    json!({
        "member_id": member.member_id,
        "instance_id": member.instance_id,
        "client_id": member.client_id,
        "host": member.host,
        "partitions": member.partitions.iter().map(partition_json).collect::<Value>(),
    })
}

/// `orders:0,1 payments:2`.
fn assignment(member: &v1::Member) -> String {
    let topics = member.partitions.chunk_by(|a, b| a.topic == b.topic);
    let topic = |all: &[v1::TopicPartition]| {
        format!(
            "{}:{}",
            all[0].topic,
            all.iter().map(|partition| partition.partition()).join(",")
        )
    };
    topics.map(topic).join(" ")
}
