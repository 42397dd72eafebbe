//! Turns the flags of `consume` into an Open.

use anyhow::{bail, ensure};
use itertools::iproduct;
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp, civil::DateTime, tz::TimeZone};
use tonic::transport::Channel;

use super::topics::{self, FilterOptions};
use crate::api::v1::{self, open::Membership, position::At};

/// The largest message that `consume` takes.
pub const RECEIVE_BYTES: u32 = 256 << 20;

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

    /// How the group shares partitions [default: as its members do, or cooperative-sticky]
    #[arg(long, value_enum, requires = "group")]
    assignor: Option<Assignor>,

    /// Where to begin: earliest, latest, a time (2026-03-01T12:00Z), an age (15m) or an offset.
    /// A group that has offsets goes on from them [default: earliest with --group, else latest]
    #[arg(long, value_name = "PLACE", value_parser = place)]
    from: Option<Place>,

    /// Stop after this many records
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,

    /// Stop at the end that the partitions have now
    #[arg(long)]
    stop_at_end: bool,

    /// How many records may be unacked at once
    #[arg(long, value_name = "COUNT", default_value_t = 500)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    window: u32,

    /// Also print the records of open and aborted transactions
    #[arg(long)]
    read_uncommitted: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Assignor {
    CooperativeSticky,
    Range,
    #[value(alias = "roundrobin")]
    RoundRobin,
    Broker,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    At(At),
    Offset(i64),
}

fn place(text: &str) -> Result<Place, &'static str> {
    let time = |time: Timestamp| {
        let (seconds, nanos) = (time.as_second(), time.subsec_nanosecond());
        Place::At(At::Time(prost_types::Timestamp { seconds, nanos }))
    };
    let local = || {
        TimeZone::system()
            .to_timestamp(text.parse::<DateTime>().ok()?)
            .ok()
    };
    let ago = || {
        let span = text.parse::<Span>().ok()?.abs();
        let age: SignedDuration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        Timestamp::now().checked_sub(age).ok()
    };
    match text.to_lowercase().as_str() {
        "earliest" | "beginning" => Ok(Place::At(At::Earliest(true))),
        "latest" | "end" => Ok(Place::At(At::Latest(true))),
        _ => (text
            .parse()
            .ok()
            .filter(|&offset| offset >= 0)
            .map(Place::Offset))
        .or_else(|| text.parse().ok().map(time))
        .or_else(|| local().map(time))
        .or_else(|| ago().map(time))
        .ok_or("expected earliest, latest, a time (2026-03-01T12:00Z), an age (15m) or an offset"),
    }
}

impl Options {
    pub async fn open(self, channel: &Channel) -> anyhow::Result<v1::Open> {
        let listed = iproduct!(&self.filter.topic, &self.partition);
        let mut open = v1::Open {
            topics: self.partition.is_empty().then(|| self.filter.filter()),
            partitions: Vec::from_iter(listed.map(|(topic, &index)| v1::TopicPartition {
                topic: topic.clone(),
                partition: Some(index),
            })),
            membership: self.group.map(|id| {
                let assignor = match self.assignor {
                    None => v1::Assignor::Unspecified,
                    Some(Assignor::CooperativeSticky) => v1::Assignor::CooperativeSticky,
                    Some(Assignor::Range) => v1::Assignor::Range,
                    Some(Assignor::RoundRobin) => v1::Assignor::RoundRobin,
                    Some(Assignor::Broker) => v1::Assignor::Broker,
                } as i32;
                Membership::Group(v1::GroupMembership { id, assignor })
            }),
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
            Some(Place::At(at)) => open.start = Some(v1::Position { at: Some(at) }),
            Some(Place::Offset(_)) if open.membership.is_some() => {
                bail!("--from with an offset cannot go with --group, which keeps its own offsets")
            }
            Some(Place::Offset(offset)) => {
                open.start_offsets = everywhere_at(offset, &open, channel).await?;
            }
        }
        Ok(open)
    }
}

async fn everywhere_at(
    offset: i64,
    open: &v1::Open,
    channel: &Channel,
) -> anyhow::Result<Vec<v1::PartitionOffset>> {
    let at = |topic: &str, index| v1::PartitionOffset {
        topic: topic.to_owned(),
        partition: Some(index),
        offset: Some(offset),
        topic_id: String::new(),
    };
    let Some(filter) = &open.topics else {
        return Ok(open
            .partitions
            .iter()
            .map(|p| at(&p.topic, p.partition()))
            .collect());
    };
    let topics = topics::list(channel.clone(), filter.clone()).await?;
    ensure!(
        !topics.is_empty(),
        "--from with an offset needs a topic that exists"
    );
    let partitions = topics
        .iter()
        .flat_map(|t| (0..t.partition_count).map(|i| at(&t.name, i)));
    Ok(partitions.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(text: &str) -> i64 {
        match place(text) {
            Ok(Place::At(At::Time(time))) => time.seconds,
            other => panic!("{text}: {other:?}"),
        }
    }

    #[test]
    fn from_takes_places_times_ages_and_offsets() {
        assert_eq!(place("Earliest"), Ok(Place::At(At::Earliest(true))));
        assert_eq!(place("20260301"), Ok(Place::Offset(20_260_301)));
        assert_eq!(seconds("2001-09-09T03:46:40+02:00"), 1_000_000_000);
        assert!((seconds("2001-09-09") - 1_000_000_000).abs() < 86_400);
        for age in ["2d", "48h", "2 days ago"] {
            let expected = Timestamp::now().as_second() - 2 * 86_400;
            assert!((seconds(age) - expected).abs() < 3600, "{age}");
        }
        assert!(place("-1").is_err() && place("yesterday").is_err());
    }
}
