//! Reads groups' offsets from Kafka: commits first and then ends, so that lag is never negative.

mod groups;
mod logs;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use jiff::Timestamp;
pub use logs::LogState;
use tokio::time::Instant;

use crate::{
    groups::{CommitMetadata, Groups, Listing, Progress, is_by_topicwire},
    model::{
        GroupMember, GroupState, PauseChange, Problem, Reason, StoredOffset, TopicId, TopicName,
        TopicPartition,
    },
};

pub struct Reading {
    pub id: String,
    pub outcome: Result<GroupReading, Problem>,
}

pub struct GroupReading {
    pub state: GroupState,
    pub member_count: usize,
    /// Of their ids.
    pub members_hash: u64,
    /// Its members' assignments are known and stable, so a topic outside them is not read.
    pub is_stable: bool,
    /// The highest counter in its commits, if a topicwire session makes them without joining.
    pub liveness_sequence: Option<u64>,
    pub rows: Vec<RowReading>,
}

#[derive(Clone)]
pub struct RowReading {
    pub partition: TopicPartition,
    pub committed: Option<i64>,
    /// Where a new owner would begin, if the group has an offset from this topic, and not an
    /// earlier one.
    pub resumes_at: Option<i64>,
    pub is_by_topicwire: bool,
    /// Set if its commit says anything of the records above it.
    pub progress: Option<Box<Progress>>,
    /// An operator's, while it is in force.
    pub pause: Option<Arc<PauseChange>>,
    /// Set for a share group, with the lag if its broker gives one.
    pub share_lag: Option<Option<i64>>,
    pub owner: Option<Arc<GroupMember>>,
    pub log: Result<Arc<LogState>, Box<Problem>>,
}

impl RowReading {
    pub fn progress(&self) -> Progress {
        self.progress.as_deref().copied().unwrap_or_default()
    }

    /// Whether it is a partition of the group's retry topic.
    pub fn is_retry(&self) -> bool {
        self.progress().notes.retry_backlog.is_some()
    }

    pub fn unread(&self) -> Option<i64> {
        let log = self.log.as_ref().ok()?;
        let progress = self.progress();
        // Retention may have passed some of what is settled.
        let settled = progress.settled - self.expired().unwrap_or(0).min(progress.settled);
        let unread = log.high_watermark.saturating_sub(self.next(log));
        let unread = unread
            .saturating_sub(settled.saturating_add(progress.not_due()))
            .max(0);
        Some(
            self.share_lag
                .flatten()
                .map_or(unread, |lag| lag.min(unread)),
        )
    }

    pub fn expired(&self) -> Option<i64> {
        Some(
            (self
                .log
                .as_ref()
                .ok()?
                .log_start_offset
                .saturating_sub(self.resumes_at?))
            .max(0),
        )
    }

    /// The first offset that is still there to be read.
    pub fn next(&self, log: &LogState) -> i64 {
        self.resumes_at.unwrap_or(0).max(log.log_start_offset)
    }
}

/// A group before the ends are known.
struct Commits {
    state: GroupState,
    members: Vec<GroupMember>,
    is_stable: bool,
    /// A map would take a kilobyte for a group with one offset.
    offsets: Vec<(TopicPartition, StoredOffset)>,
    share_lags: Option<BTreeMap<TopicPartition, i64>>,
    /// The first partition of each topic that has rows even without a commit or an owner.
    expected: Vec<TopicPartition>,
}

/// The topics that a group should read, by its id.
pub type ExpectedTopics<'a> = &'a (dyn Fn(&str) -> Vec<TopicName> + Sync);

/// One reading for each of `ids`, in their order.
pub async fn collect(
    groups: &Groups,
    listing: &Listing,
    ids: Vec<String>,
    expected: ExpectedTopics<'_>,
    deadline: Instant,
) -> Vec<Reading> {
    let mut readings = collect_once(groups, listing, ids, expected, deadline).await;
    // An application that deletes what it has read, as Kafka Streams does, can move its log's start
    // past a commit that we read a moment before.
    let may_have_moved = |reading: &&mut Reading| {
        let is_behind = |row: &RowReading| {
            (row.log.as_ref().ok().zip(row.resumes_at))
                .is_some_and(|(log, at)| at < log.log_start_offset)
        };
        (reading.outcome.as_ref()).is_ok_and(|outcome| {
            !outcome.state.has_no_members() && outcome.rows.iter().any(is_behind)
        })
    };
    let doubted: Vec<_> = readings.iter_mut().filter(may_have_moved).collect();
    if !doubted.is_empty() {
        let ids = doubted.iter().map(|reading| reading.id.clone()).collect();
        let again = collect_once(groups, listing, ids, expected, deadline).await;
        doubted
            .into_iter()
            .zip(again)
            .for_each(|(old, new)| *old = new);
    }
    readings
}

async fn collect_once(
    groups: &Groups,
    listing: &Listing,
    ids: Vec<String>,
    expected: ExpectedTopics<'_>,
    deadline: Instant,
) -> Vec<Reading> {
    let before = groups.watcher.current();
    let mut commits = groups::read(&groups.admin, listing, ids, deadline).await;
    for (id, group) in &mut commits {
        if let Ok(group) = group {
            group.expected = expected(id).into_iter().map(first_partition).collect();
        }
    }
    let known = commits.iter().filter_map(|(_, group)| group.as_ref().ok());
    let topics = known
        .flat_map(Commits::partitions)
        .map(|partition| &partition.topic);
    let topics: BTreeSet<_> = topics.cloned().collect();
    let logs = logs::read(&groups.admin, topics, deadline).await;
    let reading = |(id, commits): (_, Result<Commits, _>)| Reading {
        id,
        outcome: commits.map(|commits| commits.against(&logs)),
    };
    let mut readings: Vec<_> = commits.into_iter().map(reading).collect();
    let groups = readings
        .iter_mut()
        .filter_map(|reading| reading.outcome.as_mut().ok());
    for row in groups.flat_map(|group| &mut group.rows) {
        let old_id = before.get(&row.partition.topic).and_then(|topic| topic.id);
        let is_beyond = |log: &Arc<LogState>| {
            TopicId::differ(old_id, log.topic_id) && row.committed > Some(log.high_watermark)
        };
        if row.log.as_ref().is_ok_and(is_beyond) {
            row.log = Err(Reason::TopicRecreated
                .because("the topic was created again just now")
                .into());
        }
    }
    readings
}

/// For a group that Kafka does not know.
pub async fn without_commits(
    groups: &Groups,
    id: String,
    topics: Vec<TopicName>,
    deadline: Instant,
) -> Reading {
    let logs = logs::read(&groups.admin, topics.iter().cloned().collect(), deadline).await;
    let commits = Commits {
        state: GroupState::Dead,
        members: Vec::new(),
        is_stable: false,
        offsets: Vec::new(),
        share_lags: None,
        expected: topics.into_iter().map(first_partition).collect(),
    };
    Reading {
        id,
        outcome: Ok(commits.against(&logs)),
    }
}

fn first_partition(topic: TopicName) -> TopicPartition {
    TopicPartition::new(topic, 0)
}

impl Commits {
    fn partitions(&self) -> impl Iterator<Item = &TopicPartition> {
        let assigned = self.members.iter().flat_map(|member| &member.partitions);
        self.offsets
            .iter()
            .map(|(partition, _)| partition)
            .chain(assigned)
            .chain(&self.expected)
    }

    /// A row for every partition of each topic that it has a part of.
    fn against(self, logs: &logs::Logs) -> GroupReading {
        let mut partitions: BTreeSet<_> = self.partitions().cloned().collect();
        let topics: BTreeSet<_> = partitions
            .iter()
            .map(|partition| partition.topic.clone())
            .collect();
        partitions.extend(topics.iter().flat_map(|topic| logs.partitions(topic)));
        let member_count = self.members.len();
        let hash =
            |member: &GroupMember| BuildHasherDefault::<DefaultHasher>::new().hash_one(&member.id);
        let members_hash = self.members.iter().map(hash).fold(0, u64::wrapping_add);
        let mut owners = HashMap::new();
        for mut member in self.members {
            let held = std::mem::take(&mut member.partitions);
            let member = Arc::new(member);
            owners.extend(
                held.into_iter()
                    .map(|partition| (partition, member.clone())),
            );
        }
        let decode = |(partition, stored): (_, StoredOffset)| {
            let metadata = CommitMetadata::read(&stored.metadata);
            (partition, (stored, metadata))
        };
        let stored: BTreeMap<_, _> = self.offsets.into_iter().map(decode).collect();
        let now_ms = Timestamp::now().as_millisecond();
        let group_pause = stored
            .values()
            .filter_map(|commit| commit.1.pauses.group.as_ref())
            .max();
        let row = |partition: TopicPartition| {
            let log = logs.log(&partition);
            let commit = stored.get(&partition);
            let topic_id = log.as_ref().ok().and_then(|log| log.topic_id);
            let of_this_topic =
                commit.filter(|(_, metadata)| !TopicId::differ(metadata.topic_id, topic_id));
            let high_watermark = log.as_ref().ok().map(|log| log.high_watermark);
            let progress =
                of_this_topic.map(|commit| Progress::of(&commit.0, high_watermark, now_ms));
            // A native consumer ignores pauses, and its commits show that it is there.
            let is_ours = commit.is_none_or(|commit| is_by_topicwire(&commit.0));
            let pauses = commit
                .map(|commit| commit.1.pauses.clone())
                .unwrap_or_default();
            RowReading {
                pause: pauses
                    .with(group_pause.filter(|_| is_ours))
                    .in_force(now_ms)
                    .cloned(),
                committed: commit.map(|commit| commit.0.position.offset),
                is_by_topicwire: commit.is_some_and(|(_, metadata)| metadata.topic_id.is_some()),
                resumes_at: of_this_topic.map(|commit| commit.0.position.offset),
                progress: progress
                    .filter(|progress| *progress != Progress::default())
                    .map(Box::new),
                share_lag: self
                    .share_lags
                    .as_ref()
                    .map(|lags| lags.get(&partition).copied()),
                owner: owners.remove(&partition),
                partition,
                log,
            }
        };
        // A member may hold a partition of a deleted topic, and a Streams task one of a short topic.
        let exists = |row: &RowReading| match row.log.as_ref().map_err(|problem| problem.reason) {
            Err(Reason::TopicNotFound | Reason::PartitionNotFound) => {
                row.committed.is_some() || self.expected.contains(&row.partition)
            }
            _ => true,
        };
        let mut rows = Vec::with_capacity(partitions.len());
        rows.extend(partitions.into_iter().map(row).filter(exists));
        GroupReading {
            state: self.state,
            member_count,
            members_hash,
            is_stable: self.is_stable,
            liveness_sequence: stored
                .values()
                .filter_map(|(_, metadata)| metadata.liveness_sequence)
                .max(),
            rows,
        }
    }
}
