//! Answers a queue session's requests, with the faults of the brokers and of the links to them.

use std::{collections::BTreeMap, time::Duration};

use tokio::task::yield_now;

use super::share_group::{LOCK, Lock, ShareGroup};
use crate::{
    kafka::{AckOutcome, Acknowledged, Error, Fault, FetchPlan, ShareAcks, ShareFetched},
    model::{PartitionId, TopicIdPartition, TopicPartition},
    session::{
        simulation::cluster::{Cluster, Shared},
        state::{Content, QueueRequest, Sample},
    },
};

/// The causes for which Kafka may drop a record that one of our sessions holds.
pub const CUT_OFF: &str = "a drop while cut off";
pub const FROZEN: &str = "a drop while frozen";
pub const THROTTLED: &str = "a drop after a throttled fetch";

/// The contents of the offsets that a fetch has acquired.
pub type Contents = Vec<((PartitionId, i64), Content)>;

pub enum Answer {
    Leaders(BTreeMap<PartitionId, i32>),
    Fetched(i32, Result<ShareFetched, Error>, Contents),
    Acknowledged(i32, Result<Acknowledged, Error>),
    Surveyed(BTreeMap<TopicPartition, Sample>),
}

/// The brokers, as one session meets them during one request.
struct Brokers<'a> {
    cluster: &'a mut Cluster,
    group: &'a mut ShareGroup,
    member: usize,
}

/// The first poll takes the request to Kafka, and the second brings its answer back.
pub async fn send(
    cluster: Shared<Cluster>,
    group: Shared<ShareGroup>,
    member: usize,
    request: QueueRequest,
) -> Answer {
    let answer = Brokers {
        cluster: &mut cluster.borrow_mut(),
        group: &mut group.borrow_mut(),
        member,
    }
    .answer(request);
    yield_now().await;
    answer
}

impl Brokers<'_> {
    fn answer(mut self, request: QueueRequest) -> Answer {
        match request {
            QueueRequest::FindLeaders(mut partitions) => {
                partitions.retain(|_| !self.cluster.strikes("a partition without a leader", 10));
                let leader = |it: &TopicIdPartition| Some((it.id()?, self.group.leader(it.id()?)?));
                Answer::Leaders(partitions.iter().filter_map(leader).collect())
            }
            QueueRequest::Fetch(broker, plan) => {
                let mut contents = Contents::new();
                let fetched = self.fetch(broker, plan, &mut contents);
                Answer::Fetched(broker, fetched, contents)
            }
            QueueRequest::Acknowledge(broker, acks) => {
                Answer::Acknowledged(broker, self.acknowledge(broker, acks))
            }
            QueueRequest::Survey(partitions) => {
                let sample = |name: TopicPartition| {
                    let id = self.cluster.current(&name)?.id()?;
                    Some((name, self.group.sample(self.cluster, id)?))
                };
                Answer::Surveyed(partitions.into_iter().filter_map(sample).collect())
            }
        }
    }

    fn end_locks(&mut self, broker: i32, excuse: &'static str) {
        let is_ours = |lock: &Lock| (lock.member, lock.broker) == (self.member, broker);
        self.group.excuse(excuse, is_ours);
        self.group.release(self.cluster, is_ours);
    }

    /// Breaks the connection if the schedule says so. A broker that notices releases the member's locks.
    fn fail(&mut self, broker: i32, fault: &'static str, one_in: u32) -> Result<(), Error> {
        if !self.cluster.strikes(fault, one_in) {
            return Ok(());
        }
        if self.cluster.rng.bool() {
            self.end_locks(broker, CUT_OFF);
        }
        Err(Fault::Retriable.because(fault))
    }

    fn fetch(
        &mut self,
        broker: i32,
        plan: FetchPlan,
        contents: &mut Contents,
    ) -> Result<ShareFetched, Error> {
        let is_throttled = self.cluster.strikes("a throttled fetch", 300);
        let is_lost = self.cluster.strikes("a fetch whose answer was lost", 60);
        let excuse = (is_lost.then_some(CUT_OFF)).or(is_throttled.then_some(THROTTLED));
        self.fail(broker, "a fetch that never arrived", 100)?;
        // The session may then get a record back while its answer for that record is still unsent.
        if self
            .cluster
            .strikes("locks that expired during a fetch", 25)
        {
            self.end_locks(broker, FROZEN);
        }
        let mut fetched = ShareFetched {
            lock: Some(LOCK),
            ..ShareFetched::default()
        };
        // A broker acquires a whole batch where it cannot cut one.
        let is_oversized = plan.max_records > 0 && self.cluster.strikes("an uncut batch", 10);
        let most = plan.max_records + 3 * usize::from(is_oversized);
        for id in plan.partitions {
            match self.group.leader(id) {
                None => (fetched.errors).push((id, Fault::UnknownTopic.because("it is gone"))),
                Some(leader) if leader != broker => {
                    (fetched.errors).push((id, Fault::Retriable.because("the leader has moved")));
                }
                Some(_) => {
                    let room = most - fetched.acquired.len();
                    let acquired =
                        (self.group).acquire(self.cluster, (self.member, excuse), id, room);
                    let with_id = |(offset, count)| ((id, offset), count);
                    fetched.acquired.extend(acquired.into_iter().map(with_id));
                }
            }
        }
        if is_lost {
            return Err(Fault::Retriable.because("no answer came"));
        } else if is_throttled {
            // Kafka applies its quota after it has acquired the records, and then empties the answer.
            return Ok(ShareFetched {
                throttle: Duration::from_millis(500),
                ..ShareFetched::default()
            });
        }
        fetched.bytes = 100 * fetched.acquired.len();
        contents.extend((fetched.acquired.iter()).map(|&(key, _)| (key, self.content(key))));
        Ok(fetched)
    }

    fn content(&mut self, (id, offset): (PartitionId, i64)) -> Content {
        let log = &self.cluster.logs[self.group.partition(id).unwrap()];
        let Some(record) = log.at(offset).cloned() else {
            return Content::Gap;
        };
        if self.cluster.strikes("a locked record that is not sent", 60) {
            Content::NotSent
        } else if self.cluster.strikes("a corrupt batch", 60) {
            Content::Unreadable("its checksum is wrong".into())
        } else {
            Content::Record(record)
        }
    }

    fn acknowledge(&mut self, broker: i32, acks: ShareAcks) -> Result<Acknowledged, Error> {
        self.fail(broker, "acks that never arrived", 40)?;
        let mut outcomes = BTreeMap::new();
        for acks in Vec::from_iter(acks).chunk_by(|a, b| a.0.0 == b.0.0) {
            let id = acks[0].0.0;
            let acks = Vec::from_iter(acks.iter().map(|&((_, offset), kind)| (offset, kind)));
            let mut outcome =
                (self.group).acknowledge(self.cluster, (self.member, broker), id, &acks);
            if self.cluster.strikes("an error after stored acks", 30) {
                outcome = AckOutcome::Retriable;
            }
            outcomes.insert(id, outcome);
        }
        self.fail(broker, "acks whose answer was lost", 30)?;
        Ok(Acknowledged {
            outcomes,
            lock: Some(LOCK),
        })
    }
}
