//! Kafka's topics, which every session of a schedule shares, and the source of that schedule's faults.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::history::{AckId, Fact, History, Job};
use crate::{
    model::{
        FetchPosition, NewRecord, Output, Record, Topic, TopicId, TopicIdPartition, TopicName,
        TopicPartition, dead_letter,
    },
    session::state::WallClock,
};

/// The topics that hold jobs.
pub const INPUTS: [&str; 2] = ["orders", "refunds"];
pub const OUTPUTS: &str = "outputs";
pub const DEAD_LETTERS: &str = "dead-letters";
pub const RETRIES: &str = "retries";
const PARTITION_COUNTS: [(&str, i32); 5] = [
    (INPUTS[0], 2),
    (INPUTS[1], 1),
    (OUTPUTS, 2),
    (DEAD_LETTERS, 1),
    (RETRIES, 1),
];
/// A topic refuses any record whose value is longer.
const MAX_VALUE_BYTES: usize = 16;

pub type Shared<T> = Rc<RefCell<T>>;

#[derive(Default)]
pub struct Log {
    /// Offsets have gaps, as transaction markers and compaction leave them.
    pub records: Vec<Record>,
    pub start: i64,
    pub end: i64,
    /// The offsets at which leader epoch 1 and each later one begin.
    epoch_starts: Vec<i64>,
}

pub struct Cluster {
    pub rng: fastrand::Rng,
    pub clock: WallClock,
    /// While this is unset, no fault strikes.
    pub is_faulty: bool,
    /// The faults that have struck, and the rare paths that the schedule has taken.
    pub happened: BTreeSet<&'static str>,
    pub history: History,
    /// Records in an old message format have no leader epoch.
    pub has_leader_epochs: bool,
    pub topics: BTreeMap<TopicName, Topic>,
    pub logs: BTreeMap<TopicIdPartition, Log>,
    /// Each job by its partition and offset.
    jobs: BTreeMap<(TopicIdPartition, i64), Job>,
    last_topic_id: u128,
}

fn encode(numbers: &[usize]) -> Vec<u8> {
    numbers.iter().flat_map(|n| n.to_be_bytes()).collect()
}

fn decode(value: Option<&[u8]>, at: usize) -> usize {
    usize::from_be_bytes(value.unwrap().as_chunks().0[at])
}

pub fn job_of(record: &Record) -> Job {
    decode(record.value(), 0)
}

pub fn ack_of(output: &NewRecord) -> AckId {
    decode(output.value.as_deref(), 0)
}

/// An output whose value says which it is.
pub fn output(ack: AckId, index: usize, key: u8, is_too_large: bool) -> Output {
    let mut value = encode(&[ack, index]);
    value.resize(MAX_VALUE_BYTES + usize::from(is_too_large), 0);
    Output {
        encode: None,
        topic: OUTPUTS.into(),
        record: NewRecord {
            key: Some(Bytes::from(vec![key])),
            value: Some(value.into()),
            headers: Vec::new(),
            partition: None,
            timestamp_ms: None,
        },
    }
}

pub fn is_too_large(record: &NewRecord) -> bool {
    (record.value.as_ref()).is_some_and(|value| value.len() > MAX_VALUE_BYTES)
}

pub fn partitions_of(topics: &[&str]) -> Vec<TopicPartition> {
    let listed = (PARTITION_COUNTS.into_iter()).filter(|(name, _)| topics.contains(name));
    let partitions = |(name, count)| (0..count).map(move |index| TopicPartition::new(name, index));
    listed.flat_map(partitions).collect()
}

impl Log {
    pub fn from(&self, offset: i64) -> &[Record] {
        let is_earlier = |record: &Record| record.position.offset < offset;
        &self.records[self.records.partition_point(is_earlier)..]
    }

    pub fn at(&self, offset: i64) -> Option<&Record> {
        (self.from(offset).first()).filter(|record| record.position.offset == offset)
    }

    /// The offset at which the log was truncated, if that has removed records before `position`.
    pub fn divergence(&self, position: FetchPosition) -> Option<i64> {
        let epoch_end = self.epoch_starts.get(position.leader_epoch? as usize)?;
        (*epoch_end < position.offset).then_some(*epoch_end)
    }
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        // The code under test draws from the thread's generator.
        fastrand::seed(seed);
        let mut cluster = Self {
            rng: fastrand::Rng::with_seed(seed),
            clock: WallClock {
                instant: Instant::now(),
                since_1970: Duration::from_secs(1_800_000_000),
            },
            is_faulty: true,
            happened: BTreeSet::new(),
            history: History::default(),
            has_leader_epochs: true,
            topics: BTreeMap::new(),
            logs: BTreeMap::new(),
            jobs: BTreeMap::new(),
            last_topic_id: 0,
        };
        cluster.create_missing_topics();
        cluster
    }

    pub fn now(&self) -> Instant {
        self.clock.instant
    }

    pub fn wait(&mut self, duration: Duration) {
        self.clock.instant += duration;
        self.clock.since_1970 += duration;
    }

    /// Decides whether a fault strikes now, and notes that it did.
    pub fn strikes(&mut self, fault: &'static str, one_in: u32) -> bool {
        let strikes = self.is_faulty && self.rng.u32(..one_in) == 0;
        self.happened.extend(strikes.then_some(fault));
        strikes
    }

    pub fn create_missing_topics(&mut self) {
        for (name, partition_count) in PARTITION_COUNTS {
            if self.topics.contains_key(name) {
                continue;
            }
            self.last_topic_id += 1;
            let topic = Topic {
                name: name.into(),
                id: TopicId::new(self.last_topic_id),
                partition_count,
                replication_factor: 1,
            };
            let empty = |partition: TopicPartition| (partition.with_id(topic.id), Log::default());
            self.logs.extend(topic.partitions().map(empty));
            self.topics.insert(name.into(), topic);
        }
    }

    /// What was written to the topic stays in the history, as its readers have seen it.
    pub fn delete_topic(&mut self, name: &str) {
        self.topics.remove(name);
        for (_, log) in (self.logs).extract_if(.., |id, _| *id.name.topic == *name) {
            self.history.removed.extend(log.records.iter().map(job_of));
        }
    }

    /// The partition with the id that its topic has now, unless that topic is deleted.
    pub fn current(&self, partition: &TopicPartition) -> Option<TopicIdPartition> {
        Some(partition.with_id(self.topics.get(&partition.topic)?.id))
    }

    pub fn any_input(&mut self) -> Option<TopicIdPartition> {
        let partition = self.rng.choice(partitions_of(&INPUTS))?;
        self.current(&partition)
    }

    /// An offset with the partition's current leader epoch.
    pub fn position(&self, partition: &TopicIdPartition, offset: i64) -> FetchPosition {
        let epoch = self.logs[partition].epoch_starts.len() as i32;
        FetchPosition {
            offset,
            leader_epoch: self.has_leader_epochs.then_some(epoch),
        }
    }

    fn append(&mut self, partition: &TopicIdPartition, new: impl FnOnce(FetchPosition) -> Record) {
        let offset = self.logs[partition].end + [0, 0, 0, 2][self.rng.usize(..4)];
        let record = new(self.position(partition, offset));
        let log = self.logs.get_mut(partition).unwrap();
        log.records.push(record);
        log.end = offset + 1;
    }

    pub fn add_jobs(&mut self) {
        let Some(partition) = self.any_input() else {
            return;
        };
        for _ in 0..self.rng.usize(1..5) {
            let key = Some(self.rng.u8(..5)).filter(|&key| key > 0);
            let job = self.history.keys.len();
            let value = encode(&[job]);
            let topic_id = partition.topic_id.unwrap().bits();
            (self.history.keys).push(key.map(|key| (topic_id, partition.name.index, key)));
            let key = key.as_ref().map(std::slice::from_ref);
            self.append(&partition, |at| {
                Record::new(at, None, key, Some(&value), &[])
            });
            let offset = self.logs[&partition].end - 1;
            self.jobs.insert((partition.clone(), offset), job);
        }
    }

    /// Retention deletes a random part of the log, from its start.
    pub fn expire(&mut self, partition: &TopicIdPartition) {
        let log = self.logs.get_mut(partition).unwrap();
        log.start = self.rng.i64(log.start..=log.end);
        let count = log.records.len() - log.from(log.start).len();
        (self.history.removed).extend(log.records.drain(..count).map(|record| job_of(&record)));
    }

    /// An unclean election: the new leader lacks the last few records of an input.
    pub fn truncate(&mut self) {
        let Some(log) = (self.any_input()).and_then(|partition| self.logs.get_mut(&partition))
        else {
            return;
        };
        let kept = log.records.len().saturating_sub(self.rng.usize(1..5));
        let removed = log.records.split_off(kept);
        self.history.removed.extend(removed.iter().map(job_of));
        log.end = log.records.last().map_or(0, |last| last.next().offset);
        for start in &mut log.epoch_starts {
            *start = log.end.min(*start);
        }
        log.epoch_starts.push(log.end);
    }

    /// Shows a record that a session has written to read-committed readers.
    pub fn publish(&mut self, partition: &TopicPartition, record: &NewRecord) -> Fact {
        let value = record.value.as_deref();
        let headers = record.headers.iter();
        let headers = Vec::from_iter(headers.map(|it| (&*it.key, it.value.as_deref())));
        let copy = |at| Record::new(at, None, record.key.as_deref(), value, &headers);
        match &*partition.topic {
            OUTPUTS => Fact::Output {
                ack: ack_of(record),
                index: decode(value, 1),
                partition: partition.index,
            },
            // The dead letter of a record that could not be read only names its place in the log.
            DEAD_LETTERS if value.is_none() => {
                let origin = dead_letter::read(&copy(FetchPosition::at(0)))
                    .unwrap()
                    .failed;
                Fact::DeadLetter(self.jobs[&(origin.partition, origin.offset)])
            }
            DEAD_LETTERS => Fact::DeadLetter(decode(value, 0)),
            _ => {
                self.append(&self.current(partition).unwrap(), copy);
                Fact::Retry(decode(value, 0))
            }
        }
    }
}
