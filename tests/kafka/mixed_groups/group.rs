//! A group that reads a topic of the same name under steady load, and the checks on it.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::{Value, from_value};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::transport::Channel;

use super::{
    Client, Member,
    member::{Position, member_open},
};
use crate::support::{
    v1::{Assignor, producer_service_client::ProducerServiceClient},
    *,
};

const PARTITIONS: i32 = 6;
/// The time between two writes of the load, and between two looks at the group.
const PACE: Duration = Duration::from_millis(100);

pub struct Group<'a> {
    pub kafka: &'a Kafka,
    pub id: String,
    /// How many members Kafka knows besides `members`. They must hold no partition.
    pub bystanders: usize,
    server: &'a Server,
    members: Vec<Member<'a>>,
    seen_by_leavers: BTreeSet<Position>,
    stop_load: CancellationToken,
    load: AbortOnDropHandle<()>,
}

/// Writes a record to each partition.
async fn write(channel: Channel, topic: &str) -> Vec<Position> {
    let record = |partition| v1::NewRecord {
        partition: Some(partition),
        ..Default::default()
    };
    let request = v1::ProduceRequest {
        encode: None,
        topic: topic.into(),
        records: (0..PARTITIONS).map(record).collect(),
    };
    let response = ProducerServiceClient::new(channel).produce(request).await;
    let results = response.unwrap().into_inner().results;
    let position = |result: &v1::produce_response::Result| {
        assert_eq!(result.problem, None);
        (result.partition(), result.offset())
    };
    results.iter().map(position).collect()
}

/// The latest generation of a classic group, from the offsets log.
pub async fn generation(
    server: &Server,
    group: &str,
) -> v1::watch_offsets_log_response::GroupMetadata {
    let log = server.log(ids(&[group])).await.unwrap().into_iter();
    let mut generations = log.filter_map(|logged| match logged.entry {
        Some(Entry::GroupMetadata(generation)) => Some(generation),
        _ => None,
    });
    generations.next_back().unwrap_or_default()
}

impl<'a> Group<'a> {
    pub async fn new(kafka: &'a Kafka, server: &'a Server) -> Self {
        let id = unique("mixed");
        kafka.create(&id, PARTITIONS).await;
        let stop_load = CancellationToken::new();
        let (channel, topic, stopped) = (server.channel(), id.clone(), stop_load.clone());
        let load = tokio::spawn(async move {
            while !stopped.is_cancelled() {
                write(channel.clone(), &topic).await;
                tokio::time::sleep(PACE).await;
            }
        });
        Self {
            kafka,
            id,
            bystanders: 0,
            server,
            members: Vec::new(),
            seen_by_leavers: BTreeSet::new(),
            stop_load,
            load: AbortOnDropHandle::new(load),
        }
    }

    pub fn open(&self, assignor: Assignor, instance_id: &str) -> v1::Open {
        member_open(of_topic(&self.id), &self.id, assignor, instance_id)
    }

    /// Returns the new member's name, without waiting until it has joined.
    pub async fn add(&mut self, client: Client<'_>, assignor: Assignor) -> String {
        let member = Member::start(self, client, assignor).await;
        self.adopt(member)
    }

    pub fn adopt(&mut self, member: Member<'a>) -> String {
        let name = member.name.clone();
        self.members.push(member);
        name
    }

    pub async fn remove(&mut self, name: &str) {
        let at = self.members.iter().position(|member| member.name == name);
        let seen = self.members.remove(at.unwrap()).leave().await;
        self.seen_by_leavers.extend(seen);
    }

    /// Waits until Kafka shows the partitions shared evenly among the members. Then checks that a
    /// new record in each is read by its owner, and by no other member. Returns Kafka's description.
    pub async fn settles(&self) -> Value {
        let mut description = Value::Null;
        let mut shares = None;
        let is_settled = comes_true(async || {
            tokio::time::sleep(PACE).await;
            // This fails at once if a session has ended.
            self.seen().await;
            description = self.kafka.describe(&self.id).await;
            shares = self.even_shares(&description);
            shares.is_some()
        });
        assert!(is_settled.await, "{} is at {description}", self.id);
        let shares = shares.unwrap();

        let probes = write(self.server.channel(), &self.id).await;
        let mut read = Vec::new();
        comes_true(async || {
            tokio::time::sleep(PACE).await;
            let probed = |seen: &Vec<Position>| {
                let probes = probes.iter().filter(|probe| seen.contains(probe));
                BTreeSet::from_iter(probes.map(|&(partition, _)| partition))
            };
            read = self.seen().await.iter().map(probed).collect();
            shares
                .iter()
                .zip(&read)
                .all(|(share, read)| share.is_subset(read))
        })
        .await;
        assert_eq!(read, shares, "{} is at {description}", self.id);
        description
    }

    /// Each member's partitions, if the group is stable, complete and balanced.
    fn even_shares(&self, description: &Value) -> Option<Vec<BTreeSet<i32>>> {
        let described = description["members"].as_array()?;
        let is_whole = described.len() == self.members.len() + self.bystanders;
        if description["state"] != "Stable" || !is_whole {
            return None;
        }
        let share = |member: &Member| {
            let is_it = |it: &&Value| it["client"].as_str().unwrap().starts_with(&member.name);
            let partitions = described.iter().find(is_it)?["partitions"].clone();
            let partitions: Vec<(String, i32)> = from_value(partitions).unwrap();
            Some(partitions.into_iter().map(|(_, index)| index).collect())
        };
        let shares: Vec<BTreeSet<_>> = self.members.iter().map(share).collect::<Option<_>>()?;
        let owned = Vec::from_iter(shares.iter().flatten());
        assert!(owned.iter().all_unique(), "two owners: {description}");
        let (least, most) = shares.iter().map(BTreeSet::len).minmax().into_option()?;
        (owned.len() == PARTITIONS as usize && most <= least + 1).then_some(shares)
    }

    async fn seen(&self) -> Vec<Vec<Position>> {
        join_all(self.members.iter().map(Member::seen)).await
    }

    pub async fn is_led_by(&self, name: &str) {
        let mut leader = String::new();
        let leads = comes_true(async || {
            leader = generation(self.server, &self.id).await.leader_id;
            leader.starts_with(name)
        });
        assert!(leads.await, "{leader} leads {}, and not {name}", self.id);
    }

    /// Ends the load, and checks that every record has reached some member.
    pub async fn has_lost_nothing(mut self) {
        self.stop_load.cancel();
        (&mut self.load).await.unwrap();
        let last = write(self.server.channel(), &self.id).await;
        eventually("the last records are read", async || {
            tokio::time::sleep(PACE).await;
            let seen = self.seen().await.concat();
            last.iter().all(|position| seen.contains(position))
        })
        .await;
        let mut seen = self.seen_by_leavers;
        seen.extend(
            join_all(self.members.into_iter().map(Member::leave))
                .await
                .concat(),
        );
        let up_to = |(partition, end)| (0..=end).map(move |offset| (partition, offset));
        let written = last.into_iter().flat_map(up_to);
        let lost = Vec::from_iter(written.filter(|position| !seen.contains(position)));
        assert_eq!(lost, [], "{}", self.id);
    }
}
