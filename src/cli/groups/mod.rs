//! `topicwire groups`.

mod backup;
mod csv;
mod delete;
mod inspect;
mod log;
mod passed;
mod pause;
mod reset;
mod skip;
mod tables;

use itertools::Itertools;
use serde_json::{Value, json};

use super::{
    arguments::{Execution, Named},
    client::{RECEIVE_BYTES, operator},
    connection::{Channel, Server, connect},
    output::{partition_json, word},
};
use crate::api::v1::{self, group_service_client::GroupServiceClient};

type Client = GroupServiceClient<Channel>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the consumer groups
    List(inspect::List),
    /// Print a group's members and offsets
    Describe(inspect::One),
    /// Print which groups have passed a record
    Passed(passed::Options),
    /// Delete groups that have no members
    Delete(delete::Groups),
    /// Move the offsets of a group that has no members, or restore them from a file
    Reset(reset::Options),
    /// Restore the offsets from before the group's last reset or deletion
    Undo(reset::Undo),
    /// Settle one record, or dead-letter it, while the group runs or is stopped
    Skip(skip::Options),
    /// Stop sending a group's records, or those of some partitions
    Pause(pause::Pause),
    /// End a pause
    Resume(pause::Resume),
    /// Delete a group's offsets for topics that it no longer reads
    DeleteOffsets(delete::Offsets),
    /// Print the partition of __consumer_offsets, and the broker, that keep a group
    Locate(inspect::One),
    /// Print the decoded records of __consumer_offsets
    Log(log::Options),
}

pub async fn run(server: &Server, command: Command) -> anyhow::Result<()> {
    let channel = connect(server).await?;
    let client = Client::new(channel.clone());
    let client = client.max_decoding_message_size(RECEIVE_BYTES as usize);
    match command {
        Command::List(options) => inspect::list(client, options).await,
        Command::Describe(options) => inspect::describe(client, options).await,
        Command::Passed(options) => passed::run(channel, options).await,
        Command::Delete(options) => delete::groups(client, options).await,
        Command::Reset(options) => reset::run(client, options).await,
        Command::Undo(options) => reset::undo(operator(channel), options).await,
        Command::Skip(options) => skip::run(operator(channel), options).await,
        Command::Pause(options) => pause::pause(channel, options).await,
        Command::Resume(options) => pause::resume(channel, options).await,
        Command::DeleteOffsets(options) => delete::offsets(client, options).await,
        Command::Locate(options) => inspect::locate(client, options).await,
        Command::Log(options) => log::run(client, options).await,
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
