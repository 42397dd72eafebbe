//! Turns the flags of `consume` into an Open.

use anyhow::{bail, ensure};

use super::{
    client::RECEIVE_BYTES,
    connection::Channel,
    position::{PositionArg, offset_in, parse_position},
    topics::{self, FilterOptions},
};
use crate::api::v1::{self, open::Membership};

#[derive(clap::Args)]
#[group(id = "subscription")]
#[command(group = clap::ArgGroup::new("source").args(["topic", "pattern"]).required(true).multiple(true))]
pub struct Options {
    #[command(flatten)]
    filter: FilterOptions,

    /// Only this partition of each --topic, without joining a group; repeatable
    #[arg(long, value_name = "NUMBER", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["pattern", "exclude", "assignor"], value_parser = clap::value_parser!(i32).range(0..))]
    partition: Vec<i32>,

    /// Share the partitions with this consumer group, and commit for it
    #[arg(long, value_name = "ID")]
    group: Option<String>,

    /// Read every partition under a group of its own, which shows in lag and is deleted at the end
    #[arg(long, value_name = "PREFIX", conflicts_with = "group")]
    broadcast: Option<String>,

    /// How the group shares partitions [default: as its members do, or cooperative-sticky]
    #[arg(long, value_enum, requires = "group")]
    assignor: Option<Assignor>,

    /// Where to begin: earliest, latest, a time (2026-03-01T12:00Z), an age (15m) or an offset.
    /// A group that has offsets goes on from them [default: earliest with --group, else latest]
    #[arg(long, value_name = "POSITION", value_parser = parse_position)]
    from: Option<PositionArg>,

    /// Stop after this many records
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,

    /// Stop at the end that the partitions have now
    #[arg(long)]
    stop_at_end: bool,

    /// How many records may be in flight, unacked, at once
    #[arg(long, value_name = "COUNT", default_value_t = 500)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    window: u32,

    /// Also print the records of open and aborted transactions
    #[arg(long)]
    read_uncommitted: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Assignor {
    CooperativeSticky = v1::Assignor::CooperativeSticky as isize,
    Range = v1::Assignor::Range as isize,
    #[value(alias = "roundrobin")]
    RoundRobin = v1::Assignor::RoundRobin as isize,
    Broker = v1::Assignor::Broker as isize,
}

impl Options {
    pub async fn open(self, channel: &Channel) -> anyhow::Result<v1::Open> {
        let broadcast = self
            .broadcast
            .map(|prefix| Membership::Broadcast(v1::Broadcast { prefix }));
        let mut open = v1::Open {
            topics: self.partition.is_empty().then(|| self.filter.filter()),
            partitions: self.filter.partitions(&self.partition),
            membership: self
                .group
                .map(|id| {
                    let assignor = self.assignor.map_or(0, |assignor| assignor as i32);
                    Membership::Group(v1::GroupMembership { id, assignor })
                })
                .or(broadcast),
            ack_mode: v1::AckMode::Manual.into(),
            window: Some(v1::Window {
                max_records: self.window,
                max_message_bytes: RECEIVE_BYTES,
                ..Default::default()
            }),
            read_uncommitted: self.read_uncommitted,
            client_id: "topicwire-consume".to_owned(),
            stop_at_end: self.stop_at_end,
            limit: self.limit.unwrap_or(0),
            ..Default::default()
        };
        match self.from {
            None => {}
            Some(PositionArg::At(at)) => open.start = Some(v1::Position { at: Some(at) }),
            Some(PositionArg::Offset(_)) if is_in_group(&open) => {
                bail!("--from with an offset cannot go with --group, which keeps its own offsets")
            }
            Some(PositionArg::Offset(offset)) => {
                open.start_offsets = everywhere_at(offset, &open, channel).await?;
            }
        }
        Ok(open)
    }
}

/// Such a session goes on from the group's commits.
pub fn is_in_group(open: &v1::Open) -> bool {
    matches!(open.membership, Some(Membership::Group(_)))
}

async fn everywhere_at(
    offset: i64,
    open: &v1::Open,
    channel: &Channel,
) -> anyhow::Result<Vec<v1::PartitionOffset>> {
    let at = |topic: &str, index| offset_in(topic, index, offset);
    let Some(filter) = &open.topics else {
        return Ok(open
            .partitions
            .iter()
            .map(|listed| at(&listed.topic, listed.partition()))
            .collect());
    };
    let topics = topics::list(channel.clone(), filter.clone()).await?;
    ensure!(
        !topics.is_empty(),
        "--from with an offset needs a topic that exists"
    );
    let partitions = topics
        .iter()
        .flat_map(|topic| (0..topic.partition_count).map(|index| at(&topic.name, index)));
    Ok(partitions.collect())
}
