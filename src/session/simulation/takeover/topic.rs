//! The topic and the group's commits, with what operators and brokers may do to them.

use std::collections::{BTreeMap, BTreeSet};

use super::client::job_in;
use crate::{
    groups::{CommitMetadata, progress_map},
    model::{
        FetchPosition, ProgressMap, Record, StoredOffset, TopicId, TopicIdPartition, TopicPartition,
    },
    session::{
        Notice,
        offsets::Recalled,
        simulation::log::{PARTITIONS, partitions},
        state::{Commit, StartOffset},
    },
};

const KEYS: usize = 2 * PARTITIONS as usize;

/// Jobs are numbered in the order in which they are written.
pub struct Topic {
    id: u128,
    leader_epoch: i32,
    written: usize,
    pub logs: BTreeMap<TopicPartition, Vec<Record>>,
    pub commits: BTreeMap<TopicPartition, StoredOffset>,
}

pub fn key_of(job: usize) -> usize {
    job % KEYS
}

pub fn partition_of(job: usize) -> usize {
    job % PARTITIONS as usize
}

fn jobs(records: &[Record]) -> BTreeSet<usize> {
    records.iter().map(|it| job_in(it.value())).collect()
}

impl Topic {
    pub fn new() -> Self {
        Self {
            id: 1,
            leader_epoch: 0,
            written: 0,
            logs: partitions().map(|name| (name, Vec::new())).collect(),
            commits: BTreeMap::new(),
        }
    }

    pub fn partitions(&self) -> BTreeSet<TopicIdPartition> {
        (partitions().map(|name| name.with_id(TopicId::new(self.id)))).collect()
    }

    pub fn jobs(&self) -> BTreeSet<usize> {
        self.logs.values().flat_map(|log| jobs(log)).collect()
    }

    pub fn write(&mut self, count: usize) {
        for job in self.written..self.written + count {
            let log = self.logs.values_mut().nth(partition_of(job)).unwrap();
            let position = FetchPosition {
                offset: log.len() as i64,
                leader_epoch: Some(self.leader_epoch),
            };
            let (key, value) = ([key_of(job) as u8], job.to_be_bytes());
            log.push(Record::new(position, None, Some(&key), Some(&value), &[]));
        }
        self.written += count;
    }

    pub fn elect(&mut self) {
        self.leader_epoch += 1;
    }

    /// Other records take the lost offsets.
    pub fn truncate(&mut self, rng: &mut fastrand::Rng) {
        for log in self.logs.values_mut() {
            log.truncate(log.len().saturating_sub(rng.usize(..12)));
        }
        self.elect();
        self.write(rng.usize(..40));
    }

    /// The new topic has the same offsets and leader epochs, and the old commits outlast it.
    pub fn recreate(&mut self) {
        let count = self.jobs().len();
        self.logs.values_mut().for_each(Vec::clear);
        self.id += 1;
        self.write(count);
    }

    /// Takes one partition back, as an operator would. Returns the jobs that are owed again.
    pub fn reset(&mut self, rng: &mut fastrand::Rng) -> BTreeSet<usize> {
        let id = rng.choice(self.partitions()).unwrap();
        let offset = rng.i64(0..=self.start_offset(id.clone(), None).position.offset);
        let metadata = CommitMetadata::of_topic(id.topic_id);
        let stored = metadata.into_stored_offset(FetchPosition {
            offset,
            leader_epoch: Some(self.leader_epoch),
        });
        self.commits.insert(id.name.clone(), stored);
        jobs(&self.logs[&id.name][offset as usize..])
    }

    /// Returns the jobs that no later owner will get.
    pub fn store(&mut self, commit: Commit) -> BTreeSet<usize> {
        let metadata = CommitMetadata {
            tenure: commit.tenure,
            ..CommitMetadata::of_topic(commit.partition.topic_id)
        };
        let (stored, _) = metadata.with_map(commit.position, &commit.progress, 4096);
        self.commits.insert(commit.partition.name.clone(), stored);
        let start = self.start_offset(commit.partition, None);
        let passed = self.logs[&start.partition.name].iter().filter(|record| {
            record.position.offset < start.position.offset
                || start.progress.is_settled(record.position)
        });
        passed.map(|record| job_in(record.value())).collect()
    }

    pub fn is_committed(&self) -> bool {
        self.partitions().into_iter().all(|id| {
            let start = self.start_offset(id, None);
            start.position.offset == start.end_offset
        })
    }

    pub fn start_offset(&self, id: TopicIdPartition, recalled: Option<&Recalled>) -> StartOffset {
        let log = &self.logs[&id.name];
        let stored = (self.commits.get(&id.name))
            .filter(|stored| CommitMetadata::read(&stored.metadata).topic_id == id.topic_id);
        let claimed = recalled.zip(stored);
        let resumed = claimed.map(|(recalled, stored)| recalled.position(&id, stored));
        let at = (resumed.or(stored.map(|it| it.position))).unwrap_or(FetchPosition::at(0));
        let epoch_end = match at.leader_epoch {
            None => log.len(),
            epoch => log.partition_point(|record| record.position.leader_epoch <= epoch),
        };
        let offset = at.offset.min(epoch_end as i64);
        let notice =
            (offset < at.offset).then(|| Notice::truncated(&id.name, at.offset, offset, offset));
        let map = (stored.filter(|_| notice.is_none())).map(|it| progress_map(it, id.topic_id));
        let tenure = claimed.and_then(|(recalled, stored)| recalled.tenure(&id, stored));
        StartOffset {
            high_watermark: 0,
            position: FetchPosition {
                offset,
                leader_epoch: Some(self.leader_epoch),
            },
            end_offset: log.len() as i64,
            is_committed: stored.is_some_and(|stored| stored.position.offset == offset),
            progress: map.map_or_else(ProgressMap::default, |it| {
                it.within(offset..log.len() as i64)
            }),
            pauses: Default::default(),
            group_pause: None,
            was_in_outage: false,
            tenure: tenure.filter(|_| notice.is_none()),
            notice,
            partition: id,
        }
    }
}
