//! A share group as its partitions' leaders keep it: locks, delivery counts and start offsets.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use crate::{
    kafka::{AckOutcome, AckType, Fault, ShareConfig, Watermarks},
    model::{PartitionId, ShareOffset, TopicIdPartition},
    session::{
        simulation::{
            cluster::{Cluster, INPUTS, job_of, partitions_of},
            history::{Fact, Job},
        },
        state::Sample,
    },
};

pub const BROKERS: i32 = 2;
/// By default, no broker allows a shorter lock.
pub const LOCK: Duration = Duration::from_secs(15);

pub struct Lock {
    pub member: usize,
    pub broker: i32,
    pub until: Instant,
    /// A fault has struck this lock, so its holder is not to blame if Kafka now drops the record.
    pub excuse: Option<&'static str>,
}

#[derive(Default)]
struct Slot {
    deliveries: u32,
    lock: Option<Lock>,
    /// The offset is accepted, acked as a gap, or dropped.
    is_done: bool,
}

struct SharePartition {
    id: TopicIdPartition,
    leader: i32,
    start: i64,
    /// The offsets from `start` on that have ever been acquired.
    slots: BTreeMap<i64, Slot>,
}

pub struct ShareGroup {
    pub config: ShareConfig,
    partitions: BTreeMap<PartitionId, SharePartition>,
    /// The jobs that Kafka will not hand out again.
    pub done: BTreeSet<Job>,
    /// The jobs that Kafka has dropped at the delivery limit, for a cause that the docs name.
    pub excused: BTreeSet<Job>,
}

fn job_at(cluster: &Cluster, partition: &TopicIdPartition, offset: i64) -> Option<Job> {
    cluster.logs.get(partition)?.at(offset).map(job_of)
}

impl SharePartition {
    fn advance_start(&mut self) {
        while self.slots.get(&self.start).is_some_and(|slot| slot.is_done) {
            self.slots.remove(&self.start);
            self.start += 1;
        }
    }
}

impl ShareGroup {
    pub fn new(config: ShareConfig) -> Self {
        Self {
            config,
            partitions: BTreeMap::new(),
            done: BTreeSet::new(),
            excused: BTreeSet::new(),
        }
    }

    /// Forgets the partitions of deleted topics, and adds those of new ones.
    pub fn follow_topics(&mut self, cluster: &Cluster) {
        (self.partitions).retain(|_, partition| cluster.logs.contains_key(&partition.id));
        for id in (partitions_of(&INPUTS).iter()).filter_map(|name| cluster.current(name)) {
            let key = id.id().unwrap();
            self.partitions.entry(key).or_insert(SharePartition {
                leader: id.name.index % BROKERS,
                id,
                start: 0,
                slots: BTreeMap::new(),
            });
        }
    }

    pub fn leader(&self, id: PartitionId) -> Option<i32> {
        Some(self.partitions.get(&id)?.leader)
    }

    pub fn partition(&self, id: PartitionId) -> Option<&TopicIdPartition> {
        Some(&self.partitions.get(&id)?.id)
    }

    /// Kafka does not store locks, so a new leader knows nothing of the deliveries that were under way.
    pub fn move_leader(&mut self, id: PartitionId) {
        let partition = self.partitions.get_mut(&id).unwrap();
        partition.leader = (partition.leader + 1) % BROKERS;
        for slot in partition.slots.values_mut() {
            slot.deliveries -= u32::from(slot.lock.take().is_some());
        }
    }

    /// Locks up to `count` offsets, and returns each with its delivery count.
    pub fn acquire(
        &mut self,
        cluster: &mut Cluster,
        (member, excuse): (usize, Option<&'static str>),
        id: PartitionId,
        count: usize,
    ) -> Vec<(i64, u32)> {
        let partition = self.partitions.get_mut(&id).unwrap();
        let log = &cluster.logs[&partition.id];
        partition.start = partition.start.max(log.start);
        partition.slots = partition.slots.split_off(&partition.start);
        partition.advance_start();
        let end = log.end.min(partition.start + self.config.max_locks);
        let mut acquired = Vec::new();
        for offset in partition.start..end {
            if acquired.len() == count {
                return acquired;
            }
            let slot = partition.slots.entry(offset).or_default();
            if !slot.is_done && slot.lock.is_none() {
                slot.deliveries += 1;
                slot.lock = Some(Lock {
                    member,
                    broker: partition.leader,
                    until: cluster.now() + LOCK,
                    excuse,
                });
                acquired.push((offset, slot.deliveries));
            }
        }
        let is_at_limit = end < log.end;
        (cluster.happened).extend(is_at_limit.then_some("the limit on locks"));
        acquired
    }

    /// Applies all of one partition's acks, or none of them.
    pub fn acknowledge(
        &mut self,
        cluster: &mut Cluster,
        (member, broker): (usize, i32),
        id: PartitionId,
        acks: &[(i64, AckType)],
    ) -> AckOutcome {
        let Some(partition) = self.partitions.get_mut(&id) else {
            cluster.happened.insert("an ack for a deleted topic");
            return AckOutcome::Lost(Fault::UnknownTopic.because("the topic is gone"));
        };
        if partition.leader != broker {
            cluster.happened.insert("an ack to a former leader");
            return AckOutcome::Lost(Fault::Retriable.because("the leader has moved"));
        }
        // Kafka passes over acks that are below the start offset.
        let acks = Vec::from_iter(acks.iter().filter(|(offset, _)| *offset >= partition.start));
        let is_locked = |offset| {
            let slot = partition.slots.get(offset);
            (slot.and_then(|slot| slot.lock.as_ref())).is_some_and(|lock| lock.member == member)
        };
        if !acks.iter().all(|(offset, _)| is_locked(offset)) {
            if acks.iter().any(|(offset, _)| is_locked(offset)) {
                cluster.happened.insert("good acks refused with a bad one");
            }
            return AckOutcome::NotLocked;
        }
        for &(offset, kind) in acks {
            if kind == AckType::Renew {
                cluster.happened.insert("a renewal");
                let slot = self.slot(id, offset);
                slot.lock.as_mut().unwrap().until = cluster.now() + LOCK;
            } else {
                self.unlock(cluster, id, offset, kind);
            }
        }
        AckOutcome::Stored
    }

    fn slot(&mut self, id: PartitionId, offset: i64) -> &mut Slot {
        let partition = self.partitions.get_mut(&id).unwrap();
        partition.slots.get_mut(&offset).unwrap()
    }

    fn unlock(&mut self, cluster: &mut Cluster, id: PartitionId, offset: i64, kind: AckType) {
        let job = job_at(cluster, &self.partitions[&id].id, offset);
        let limit = self.config.delivery_limit;
        let slot = self.slot(id, offset);
        let lock = slot.lock.take().unwrap();
        if kind == AckType::Release && slot.deliveries < limit {
            return;
        }
        slot.is_done = true;
        self.partitions.get_mut(&id).unwrap().advance_start();
        let Some(job) = job else {
            return;
        };
        self.done.insert(job);
        if kind != AckType::Release {
            cluster.history.steps.push(vec![Fact::Settled(job)]);
        } else if let Some(excuse) = lock.excuse {
            cluster.happened.insert(excuse);
            self.excused.insert(job);
        }
    }

    pub fn locks(&mut self) -> impl Iterator<Item = ((PartitionId, i64), &mut Lock)> {
        self.partitions.iter_mut().flat_map(|(&id, partition)| {
            let slots = partition.slots.iter_mut();
            slots.filter_map(move |(&offset, slot)| Some(((id, offset), slot.lock.as_mut()?)))
        })
    }

    pub fn excuse(&mut self, excuse: &'static str, is_struck: impl Fn(&Lock) -> bool) {
        for (_, lock) in self.locks().filter(|(_, lock)| is_struck(lock)) {
            lock.excuse.get_or_insert(excuse);
        }
    }

    /// Ends locks as their timeout does. A record that is on its last delivery is dropped.
    pub fn release(&mut self, cluster: &mut Cluster, is_over: impl Fn(&Lock) -> bool) {
        let over = self.locks().filter(|(_, lock)| is_over(lock));
        for (id, offset) in Vec::from_iter(over.map(|(key, _)| key)) {
            self.unlock(cluster, id, offset, AckType::Release);
        }
    }

    /// A share consumer that is not one of our sessions finishes its jobs, or gives them back.
    pub fn answer_as(&mut self, cluster: &mut Cluster, member: usize) {
        let held = self.locks().filter(|(_, lock)| lock.member == member);
        for (id, offset) in Vec::from_iter(held.map(|(key, _)| key)) {
            if cluster.rng.bool() {
                self.unlock(cluster, id, offset, AckType::Release);
                continue;
            }
            let job = job_at(cluster, &self.partitions[&id].id, offset);
            cluster
                .history
                .steps
                .extend(job.map(|job| vec![Fact::Acked(job)]));
            self.unlock(cluster, id, offset, AckType::Accept);
        }
    }

    pub fn sample(&self, cluster: &Cluster, id: PartitionId) -> Option<Sample> {
        let partition = self.partitions.get(&id)?;
        let log = &cluster.logs[&partition.id];
        let done = partition.slots.values().filter(|slot| slot.is_done).count();
        let offset = ShareOffset {
            start_offset: partition.start,
            lag: Some(log.end - partition.start - done as i64),
        };
        let watermarks = Watermarks {
            log_start_offset: log.start,
            last_stable_offset: log.end,
            high_watermark: log.end,
            leader_epoch: None,
        };
        Some((offset, watermarks))
    }

    pub fn has_finished_everything(&self, cluster: &Cluster) -> bool {
        let mut records = cluster.logs.values().flat_map(|log| &log.records);
        records.all(|record| self.done.contains(&job_of(record)))
    }
}
