//! Turns the flags of `consume` into an Open.

use anyhow::{bail, ensure};

use super::{filter, start};
use crate::{
    api::v1::{self, open::Membership, position::At},
    cli::{
        client::RECEIVE_BYTES,
        connection::Channel,
        position::{PositionArg, parse_position},
        topics::FilterOptions,
    },
};

const WINDOW_RECORDS: u32 = 500;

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

    /// Share the partitions with this consumer group, and commit each record that is written out
    #[arg(long, value_name = "ID")]
    group: Option<String>,

    /// Be a static member of --group under this name, so that a restart causes no rebalance
    #[arg(long, value_name = "ID", requires = "group", conflicts_with_all = ["peek", "partition"])]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    instance_id: Option<String>,

    /// Only read what --group has not settled: join nothing, and commit nothing
    #[arg(long, requires = "group", conflicts_with_all = ["assignor", "replace_filter", "from", "last", "broadcast", "queue"])]
    peek: bool,

    /// Read every partition under a group of its own, which shows in lag and is deleted at the end
    #[arg(long, value_name = "PREFIX", conflicts_with = "group")]
    broadcast: Option<String>,

    /// Take records from this share group, beside its other workers
    #[arg(long, value_name = "ID", conflicts_with_all = ["group", "broadcast", "partition", "last", "to", "stop_at_end", "conditions"])]
    queue: Option<String>,

    /// How the group shares partitions [default: as its members do, or cooperative-sticky]
    #[arg(long, value_enum, requires = "group")]
    assignor: Option<Assignor>,

    /// Where to begin: earliest, latest, a time (2026-03-01T12:00Z), an age (15m) or an offset.
    /// A group that has offsets goes on from them [default: earliest with --group, --to or
    /// --stop-at-end, else latest]
    #[arg(long, value_name = "POSITION", value_parser = parse_position)]
    from: Option<PositionArg>,

    /// Begin each partition this many records before its end, or before --to
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["from", "group"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    last: Option<u32>,

    /// Stop before this time, age or offset, or at the present end if that comes first
    #[arg(long, value_name = "POSITION", value_parser = parse_position)]
    to: Option<PositionArg>,

    /// Stop after this many records
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,

    /// Stop at the end that the partitions have now
    #[arg(long)]
    stop_at_end: bool,

    /// How many records may be in flight, unacked, at once. [default: 500 in a queue, else from 500 up as needed]
    #[arg(long, value_name = "COUNT")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    window: Option<u32>,

    /// Also print the records of open and aborted transactions
    #[arg(long)]
    read_uncommitted: bool,

    /// Print Avro, Protobuf and JSON Schema as JSON. The server needs --schema-registry
    #[arg(long)]
    decode: bool,

    /// Make this command's filter, or its lack of one, that of --group
    #[arg(long, requires = "group")]
    replace_filter: bool,

    #[command(flatten)]
    conditions: filter::Options,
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
        // The API takes an empty `peek_group` for none.
        ensure!(self.group.as_deref() != Some(""), "--group cannot be empty");
        let mut group = self.group;
        let peek_group = group.take_if(|_| self.peek).unwrap_or_default();
        let fixed_window = (self.window).or(self.queue.as_ref().map(|_| WINDOW_RECORDS));
        let mut open = v1::Open {
            topics: self.partition.is_empty().then(|| self.filter.filter()),
            partitions: self.filter.partitions(&self.partition),
            membership: group
                .map(|id| {
                    let assignor = self.assignor.map_or(0, |assignor| assignor as i32);
                    Membership::Group(v1::GroupMembership {
                        id,
                        assignor,
                        instance_id: self.instance_id.unwrap_or_default(),
                    })
                })
                .or(broadcast)
                .or(self.queue.map(|id| Membership::Queue(v1::Queue { id }))),
            ack_mode: v1::AckMode::Manual.into(),
            window: Some(v1::Window {
                auto: fixed_window.is_none(),
                min_records: fixed_window.map_or(WINDOW_RECORDS, |_| 0),
                max_records: fixed_window.unwrap_or_default(),
                max_message_bytes: RECEIVE_BYTES,
                ..Default::default()
            }),
            read_uncommitted: self.read_uncommitted,
            client_id: "topicwire-consume".to_owned(),
            stop_at_end: self.stop_at_end,
            limit: self.limit.unwrap_or(0),
            last: self.last.unwrap_or(0),
            decode: self.decode,
            packed: true,
            filter: self.conditions.filter(),
            replace_filter: self.replace_filter,
            peek_group,
            ..Default::default()
        };
        if matches!(open.membership, Some(Membership::Group(_))) && open.topics.is_some() {
            open.takeover = Some(v1::Takeover::default());
        }
        let position = |at| Some(v1::Position { at: Some(at) });
        let has_offsets = is_in_group(&open) || self.peek;
        match (self.from, self.to) {
            (Some(from), Some(to)) if from.is_after(to) => bail!("--from is after --to"),
            (None, to) if (to.is_some() || open.stop_at_end) && open.last == 0 && !has_offsets => {
                open.start = position(At::Earliest(true))
            }
            (None, _) => {}
            (Some(PositionArg::At(at)), _) => open.start = position(at),
            (Some(PositionArg::Offset(_)), _) if has_offsets => {
                bail!(
                    "--from with an offset cannot go with --group or --queue, which keep their own offsets"
                )
            }
            (Some(PositionArg::Offset(offset)), _) => {
                open.start_offsets = start::everywhere_at("--from", offset, &open, channel).await?;
                start::check_in_log(&open.start_offsets, channel).await?;
            }
        }
        open.end = match self.to {
            None => None,
            Some(PositionArg::At(at)) => Some(v1::End {
                position: position(at),
                offsets: Vec::new(),
            }),
            Some(PositionArg::Offset(offset)) => Some(v1::End {
                position: None,
                offsets: start::everywhere_at("--to", offset, &open, channel).await?,
            }),
        };
        start::remark_on_start(&open, channel).await;
        Ok(open)
    }
}

/// Such a session goes on from where its group is.
pub fn is_in_group(open: &v1::Open) -> bool {
    matches!(
        open.membership,
        Some(Membership::Group(_) | Membership::Queue(_))
    )
}
