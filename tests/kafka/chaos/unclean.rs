//! Unclean leader elections, which give offsets that were read to other records.
//!
//! The other checks know a record by its offset, so this has a topic and two clients of its own: a
//! group's member, and one that keeps its own offset. They go through the same instances, under the
//! same faults. A record is known here by the number in its timestamp.

use std::{cell::Cell, collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::{client::CLIENT_ID, cluster::TestCluster, journal::now};
use crate::support::{v1::consumer_service_client::ConsumerServiceClient, *};

/// An offset, and the number of the record that had it.
type Numbered = (i64, i64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Heard {
    Record(Numbered),
    /// A notice that reading goes on at this offset.
    Truncation(i64),
}

/// What the two clients heard, and what the log holds in the end.
#[derive(Clone, Debug, Default)]
pub struct Elections {
    pub log: Vec<Numbered>,
    /// The offset at which each election cut the log.
    pub cuts: Vec<i64>,
    pub member: Vec<Heard>,
    pub groupless: Vec<Heard>,
}

pub struct UncleanTopic<'a> {
    cluster: &'a TestCluster,
    topic: String,
    next_number: Cell<i64>,
    seen: Arc<Mutex<Elections>>,
    clients: Mutex<Vec<AbortOnDropHandle<()>>>,
}

impl<'a> UncleanTopic<'a> {
    pub async fn start(cluster: &'a TestCluster, instances: [&str; 2]) -> Self {
        let topic = unique("unclean");
        let settings = json!({"min.insync.replicas": 1});
        let create = json!({"op": "create", "topic": topic, "partitions": 1, "brokers": [1, 2], "settings": settings});
        cluster.kafka.ask(create).await;
        let seen = Arc::<Mutex<Elections>>::default();
        let all = of_topic(&topic).at_earliest().with(|open| {
            open.ack_mode = v1::AckMode::Manual.into();
            open.client_id = CLIENT_ID.into();
        });
        let mut clients = Vec::new();
        for open in [all.clone().in_group(&topic), all] {
            let client = consume(Proxy::to(&instances).await, open, seen.clone());
            clients.push(AbortOnDropHandle::new(tokio::spawn(client)));
        }
        Self {
            cluster,
            topic,
            next_number: now().into(),
            seen,
            clients: clients.into(),
        }
    }

    /// Returns the first record's offset once both clients have the last.
    async fn write(&self, count: i64) -> i64 {
        let first = self.next_number.replace(self.next_number.get() + count);
        let records = (first..first + count).map(|number| json!({"timestamp": number, "size": 20}));
        let settings = json!({"compression.type": "lz4", "batch.size": 500});
        let offset = self
            .cluster
            .kafka
            .write(&self.topic, records, settings)
            .await[0]
            .1;
        let last = Heard::Record((offset + count - 1, first + count - 1));
        comes_true(async || {
            let seen = self.seen.lock();
            seen.member.contains(&last) && seen.groupless.contains(&last)
        })
        .await;
        offset
    }

    /// The leader takes records alone and dies, and its stale follower is elected.
    pub async fn elect(&self, replacements: i64) -> bool {
        let kafka = &self.cluster.kafka;
        let replicas = async || {
            kafka
                .ask(json!({"op": "replicas", "topic": self.topic}))
                .await
        };
        let is_replicated = async || replicas().await["isr"] == json!([1, 2]);
        eventually("both replicas are in sync", is_replicated).await;
        self.write(30).await;
        let leader = usize::from(replicas().await["leader"] == 2);
        let mut follower = self.cluster.nodes[1 - leader].lock().await;
        let mut leader = self.cluster.nodes[leader].lock().await;
        follower.stop("TERM").await;
        let cut = self.write(50).await;
        leader.stop("KILL").await;
        follower.start().await;
        let elect = json!({"op": "elect-unclean", "topic": self.topic});
        eventually("the follower leads", async || {
            kafka.ask(elect.clone()).await == true
        })
        .await;
        self.seen.lock().cuts.push(cut);
        let (first, ()) = tokio::join!(self.write(replacements), leader.start());
        eventually("the old leader is in sync", is_replicated).await;
        kafka.ask(json!({"op": "elect"})).await;
        first == cut
    }

    pub async fn finish(&self) -> Elections {
        self.write(1).await;
        self.clients.lock().clear();
        let numbered = |record: &serde_json::Value| {
            record["offset"].as_i64().zip(record["timestamp"].as_i64())
        };
        let log = self
            .cluster
            .kafka
            .read(&self.topic)
            .await
            .iter()
            .filter_map(numbered)
            .collect();
        Elections {
            log,
            ..self.seen.lock().clone()
        }
    }
}

async fn consume(proxy: Proxy, mut open: v1::Open, seen: Arc<Mutex<Elections>>) {
    loop {
        session(&proxy, &mut open, &seen).await.ok();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Without a group, it keeps its position in `open`.
async fn session(
    proxy: &Proxy,
    open: &mut v1::Open,
    seen: &Mutex<Elections>,
) -> Result<(), Status> {
    let is_member = open.membership.is_some();
    let note = |heard| match is_member {
        true => seen.lock().member.push(heard),
        false => seen.lock().groupless.push(heard),
    };
    let (commands, requests) = mpsc::channel(16);
    commands
        .send(request(Command::Open(open.clone()), ""))
        .await
        .ok();
    let mut client = ConsumerServiceClient::new(proxy.channel());
    let mut events = client
        .subscribe(ReceiverStream::new(requests))
        .await?
        .into_inner();
    while let Some(response) = events.message().await? {
        match response.event.unwrap() {
            Event::Assigned(assigned) if !is_member && !assigned.partitions.is_empty() => {
                open.start_offsets = assigned.partitions;
            }
            Event::Notice(notice)
                if notice.problem.as_ref().unwrap().reason == "OFFSET_OUT_OF_RANGE" =>
            {
                note(Heard::Truncation(notice.offset()));
            }
            Event::Batch(batch) => {
                let mut through = 0;
                for record in &batch.records {
                    note(Heard::Record((record.offset(), record.timestamp_ms())));
                    through = record.id;
                    for position in &mut open.start_offsets {
                        position.offset = Some(record.offset() + 1);
                        position.leader_epoch = batch.leader_epoch;
                    }
                }
                let ack = Command::Ack(v1::Ack {
                    ids: Vec::new(),
                    through,
                    produce: Vec::new(),
                });
                commands.send(request(ack, "")).await.ok();
            }
            _ => {}
        }
    }
    Ok(())
}

impl Elections {
    /// The member may repeat records after other faults. The client with its own offset may not.
    pub fn breaches(&self) -> Vec<String> {
        let mut breaches = Vec::new();
        for (who, heard, most) in [
            ("the member", &self.member, usize::MAX),
            ("the groupless client", &self.groupless, 1),
        ] {
            let mut counts = BTreeMap::<Numbered, usize>::new();
            for heard in heard {
                match heard {
                    Heard::Record(record) => *counts.entry(*record).or_default() += 1,
                    Heard::Truncation(offset) if !self.cuts.contains(offset) => {
                        breaches.push(format!("{who} was sent to offset {offset}"));
                    }
                    Heard::Truncation(_) => {}
                }
            }
            let missed = self
                .log
                .iter()
                .filter(|record| !counts.contains_key(record));
            breaches.extend(missed.map(|record| format!("{who} missed {record:?}")));
            let repeated = counts.iter().filter(|&(_, &count)| count > most);
            breaches.extend(repeated.map(|(record, _)| format!("{who} had {record:?} again")));
        }
        let silent = self
            .cuts
            .iter()
            .filter(|&&cut| !self.groupless.contains(&Heard::Truncation(cut)));
        breaches.extend(
            silent.map(|cut| format!("the groupless client was not told of the cut at {cut}")),
        );
        breaches
    }
}
