//! Kafka's group coordinator and transaction coordinator, for a group with several sessions.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    cluster::{Cluster, job_of},
    history::Fact,
};
use crate::{
    groups::{CommitMetadata, progress_map},
    kafka::{Error, Fault},
    model::{
        Generation, NewRecord, ProgressMap, Record, StoredOffset, TopicId, TopicIdPartition,
        TopicPartition,
    },
    session::state::StartOffset,
};

pub type Offsets = Vec<(TopicPartition, StoredOffset)>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Open,
    /// EndTxn is on its way, and may arrive even if its sender has given up or died.
    Ending,
    Committed,
    Aborted,
}

#[derive(Default)]
pub struct Transaction {
    pub stage: Stage,
    pub writes: Vec<(TopicPartition, NewRecord)>,
    pub offsets: Offsets,
}

#[derive(Default)]
pub struct ConsumerGroup {
    pub generation: i32,
    pub members: BTreeSet<String>,
    /// The member that holds each partition. It keeps the partition until it has drained it.
    pub owners: BTreeMap<TopicPartition, String>,
    /// The broker's `offset.metadata.max.bytes`.
    pub max_metadata_bytes: usize,
    /// The latest transaction of each session.
    pub transactions: BTreeMap<usize, Transaction>,
    /// Every offset that the group has ever stored.
    pub stored: BTreeSet<(TopicPartition, i64)>,
    offsets: BTreeMap<TopicPartition, StoredOffset>,
    /// The records that a commit has settled, by their partition, offset and leader epoch.
    settled: BTreeSet<(TopicIdPartition, i64, Option<i32>)>,
}

impl Transaction {
    pub fn is_unfinished(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Ending)
    }
}

impl ConsumerGroup {
    pub fn remove_member(&mut self, member: &str) {
        self.members.remove(member);
        self.owners.retain(|_, owner| owner != member);
        self.generation += 1;
    }

    /// A group's offsets are deleted with their topic.
    pub fn on_topic_deleted(&mut self, name: &str) {
        self.offsets
            .retain(|partition, _| *partition.topic != *name);
    }

    /// The coordinator's reasons to refuse an OffsetCommit or a TxnOffsetCommit.
    pub fn check_commit(
        &self,
        cluster: &mut Cluster,
        generation: &Generation,
        offsets: &Offsets,
    ) -> Result<(), Error> {
        let is_deleted = |(partition, _): &(_, _)| cluster.current(partition).is_none();
        let is_too_large =
            |(_, stored): &(_, StoredOffset)| stored.metadata.len() > self.max_metadata_bytes;
        let (fault, cause) = if !self.members.contains(&generation.member_id) {
            (Fault::NotMember, "a commit of an expelled member")
        } else if generation.id != self.generation {
            (Fault::StaleGeneration, "a commit of an old generation")
        } else if offsets.iter().any(is_deleted) {
            (Fault::UnknownTopic, "a commit for a deleted topic")
        } else if offsets.iter().any(is_too_large) {
            (Fault::MetadataTooLarge, "a commit that is too large")
        } else {
            return Ok(());
        };
        cluster.happened.insert(cause);
        Err(fault.because(cause))
    }

    /// Makes the writes and the offsets take effect in one step.
    pub fn commit(
        &mut self,
        cluster: &mut Cluster,
        writes: &[(TopicPartition, NewRecord)],
        offsets: Offsets,
    ) {
        let publish = |(partition, record): &(_, _)| cluster.publish(partition, record);
        let mut step = Vec::from_iter(writes.iter().map(publish));
        for (name, stored) in offsets {
            self.stored.insert((name.clone(), stored.position.offset));
            let Some(partition) = cluster.current(&name) else {
                continue;
            };
            self.offsets.insert(name, stored);
            let (offset, progress) = self.resume(cluster, &partition);
            for record in &cluster.logs[&partition].records {
                let at = record.position;
                if at.offset < offset || progress.is_settled(at) {
                    let is_new = self.settled.insert(identity(&partition, record));
                    step.extend(is_new.then(|| Fact::Settled(job_of(record))));
                }
            }
        }
        cluster.history.steps.push(step);
    }

    /// Commits a transaction whose EndTxn is on its way. Any other unfinished one times out.
    pub fn finish_transaction(&mut self, cluster: &mut Cluster, session: usize) {
        let Some(transaction) = self.transactions.get_mut(&session) else {
            return;
        };
        match transaction.stage {
            Stage::Open => transaction.stage = Stage::Aborted,
            Stage::Ending => {
                transaction.stage = Stage::Committed;
                let writes = std::mem::take(&mut transaction.writes);
                let offsets = std::mem::take(&mut transaction.offsets);
                self.commit(cluster, &writes, offsets);
            }
            Stage::Committed | Stage::Aborted => {}
        }
    }

    /// Whether commits have settled every record that the logs hold.
    pub fn has_settled_everything(&self, cluster: &Cluster) -> bool {
        cluster.logs.iter().all(|(partition, log)| {
            (log.records.iter()).all(|record| self.settled.contains(&identity(partition, record)))
        })
    }

    /// The offset at which a new owner begins, and the progress map that it inherits.
    fn resume(&self, cluster: &Cluster, partition: &TopicIdPartition) -> (i64, ProgressMap) {
        let is_of_this_topic = |stored: &&StoredOffset| {
            let read_from = CommitMetadata::read(&stored.metadata).topic_id;
            !TopicId::differ(read_from, partition.topic_id)
        };
        let Some(stored) = self.offsets.get(&partition.name).filter(is_of_this_topic) else {
            return Default::default();
        };
        let log = &cluster.logs[partition];
        if let Some(offset) = log.divergence(stored.position) {
            return (offset, ProgressMap::default());
        }
        let offset = stored.position.offset;
        let progress = progress_map(stored, partition.topic_id);
        (offset, progress.within(offset..log.end))
    }

    /// Kafka gives no answer for a deleted topic, or while a transaction holds the partition's offset.
    pub fn start_offset(
        &self,
        cluster: &mut Cluster,
        partition: TopicIdPartition,
    ) -> Option<StartOffset> {
        let end_offset = cluster.logs.get(&partition)?.end;
        let mut pending = (self.transactions.values())
            .filter(|transaction| transaction.is_unfinished())
            .flat_map(|transaction| &transaction.offsets);
        if pending.any(|(name, _)| *name == partition.name) {
            cluster.happened.insert("a wait for an open transaction");
            return None;
        }
        let (offset, progress) = self.resume(cluster, &partition);
        let stored = self.offsets.get(&partition.name);
        Some(StartOffset {
            high_watermark: 0,
            was_in_outage: false,
            tenure: None,
            position: cluster.position(&partition, offset),
            end_offset,
            is_committed: stored.is_some_and(|stored| stored.position.offset == offset),
            progress,
            pauses: Default::default(),
            group_pause: None,
            notice: None,
            partition,
        })
    }
}

fn identity(partition: &TopicIdPartition, record: &Record) -> (TopicIdPartition, i64, Option<i32>) {
    let at = record.position;
    (partition.clone(), at.offset, at.leader_epoch)
}
