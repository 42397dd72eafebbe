//! When and how often each group committed or changed its members, from one reader of the offsets log.
//!
//! Fetching a group's offsets cannot show a commit of the same offset, nor a member that came
//! and went. The log is read only once somebody asks, since it can be long.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
use jiff::Timestamp;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout_at},
};

use super::{
    CommitHistory, LogEntry, Rebalances,
    decode::{self, Decoded},
    partitions,
    reader::{self, LogBatch, LogReader},
    unreadable,
};
use crate::{
    groups::ADMIN_TIMEOUT,
    kafka::{Admin, Readers},
    model::{
        FetchPosition, Isolation, OffsetSpec, Problem, Reason, TopicName, TopicPartition,
        offsets_partition,
    },
    single_flight::SingleFlight,
};

/// A commit in an open transaction is a sign of life, and must not hold the reader back.
const ISOLATION: Isolation = Isolation::ReadUncommitted;
const LIST_STARTS_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const REFUSED_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct LastActive {
    /// By the broker's clock.
    pub time_ms: i64,
    pub idle: Duration,
}

/// What the offsets log still has of one group. Compaction leaves only the last of each kind.
#[derive(Clone, Debug, Default)]
pub struct GroupLog {
    /// For each partition that was asked for.
    pub commits: Vec<Option<CommitHistory>>,
    pub rebalances: Rebalances,
    pub assigned: Option<Assigned>,
}

/// The last time that a classic group's members were given partitions, and of which topics.
pub type Assigned = Arc<(i64, Vec<TopicName>)>;

pub struct Activity {
    admin: Admin,
    wanted: Notify,
    table: watch::Sender<Table>,
    ends: SingleFlight<Result<EndOffsets, Problem>>,
}

/// One item for each partition, unset if its leader did not answer.
type EndOffsets = Vec<Option<i64>>;

#[derive(Default)]
struct Table {
    groups: HashMap<String, GroupActivity>,
    partitions: BTreeMap<i32, ReadProgress>,
    partition_count: usize,
    /// Why the reader has stopped.
    problem: Option<Problem>,
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
struct ReadProgress {
    next: i64,
    /// It has been read to its end, so later records arrive as they are written.
    is_live: bool,
}

#[derive(Default)]
struct GroupActivity {
    time_ms: i64,
    /// When its last record arrived, if that was live. It guards against a slow broker clock.
    last_seen_live: Option<Instant>,
    /// Each of its keys that has no tombstone, by hash. Not every deleted group gets a tombstone of
    /// its own. Only those of commits have a history.
    keys: HashMap<u64, CommitHistory>,
    rebalances: Rebalances,
    assigned: Option<Assigned>,
}

impl Activity {
    pub fn new(admin: Admin) -> Self {
        Self {
            admin,
            wanted: Notify::new(),
            table: watch::Sender::default(),
            ends: SingleFlight::default(),
        }
    }

    /// Waits until all that was written before this call has been read, for one group or for all.
    pub async fn catch_up(&self, group: Option<&str>, deadline: Instant) -> Result<(), Problem> {
        let behind =
            || Reason::KafkaUnavailable.because("the offsets log is not yet read to its end");
        self.wanted.notify_one();
        let caught_up = async {
            let ends = self
                .ends
                .run(Duration::ZERO, self.fetch_end_offsets(deadline))
                .await?;
            let only = group.map(|id| offsets_partition(id, ends.len() as i32));
            let needed = (0..)
                .zip(ends.iter())
                .filter(|(at, _)| only.is_none_or(|only| only == *at));
            let (known, unknown): (Vec<_>, Vec<_>) = needed.partition(|(_, end)| end.is_some());
            let mut table = self.table.subscribe();
            let is_read = |table: &Table, (index, end): &(i32, &Option<i64>)| {
                (table.partitions.get(index))
                    .is_some_and(|partition| partition.is_live && Some(partition.next) >= **end)
            };
            let is_over = |table: &Table| {
                table.problem.is_some() || known.iter().all(|end| is_read(table, end))
            };
            let table = table.wait_for(is_over).await.map_err(|_| behind())?;
            table.problem.clone().map_or(Ok(()), Err)?;
            let is_whole = unknown.is_empty() && table.partition_count == ends.len();
            is_whole.then_some(()).ok_or_else(behind)
        };
        timeout_at(deadline, caught_up)
            .await
            .map_err(|_| behind())?
    }

    /// `None` until the group's part of the log has been read to its end.
    pub fn group_log<'a>(
        &self,
        group: &str,
        partitions: impl Iterator<Item = &'a TopicPartition>,
    ) -> Result<Option<GroupLog>, Problem> {
        let table = self.table.borrow();
        table.problem.clone().map_or(Ok(()), Err)?;
        let Some(activity) = table.activity(group) else {
            return Ok(table.is_live(group).then(GroupLog::default));
        };
        let history = |partition| {
            let hash = table
                .hasher
                .hash_one(&decode::commit_key(group, partition)[..]);
            activity.keys.get(&hash).cloned()
        };
        Ok(Some(GroupLog {
            commits: partitions.map(history).collect(),
            rebalances: activity.rebalances,
            assigned: activity.assigned.clone(),
        }))
    }

    /// Why the log cannot be read, if no retry can help.
    pub fn problem(&self) -> Option<Problem> {
        self.table.borrow().problem.clone()
    }

    /// As far as the log has been read. `None` before its end was first reached, too.
    pub fn last_known(&self, group: &str) -> Result<Option<LastActive>, Problem> {
        let table = self.table.borrow();
        table.problem.clone().map_or(Ok(()), Err)?;
        Ok(table.activity(group).map(|activity| {
            let millis = Timestamp::now()
                .as_millisecond()
                .saturating_sub(activity.time_ms);
            let idle = Duration::from_millis(millis.try_into().unwrap_or(0));
            LastActive {
                time_ms: activity.time_ms,
                idle: activity.last_seen_live.map_or(idle, |seen| seen.elapsed()),
            }
        }))
    }

    async fn fetch_end_offsets(&self, deadline: Instant) -> Result<EndOffsets, Problem> {
        let partitions = partitions(&self.admin, deadline).await?;
        // Half the time, so that a leader that is unavailable leaves some for the other partitions.
        let deadline = deadline - deadline.duration_since(Instant::now()) / 2;
        let found = self
            .admin
            .offsets_at(&partitions, OffsetSpec::Latest, ISOLATION, deadline);
        let found = found.await.map_err(unreadable)?;
        Ok(partitions
            .iter()
            .map(|partition| Some(found.get(partition)?.offset))
            .collect())
    }

    /// Runs until it is dropped.
    pub async fn run(self: Arc<Self>, readers: Readers) {
        self.wanted.notified().await;
        loop {
            let Err(problem) = self.read(&readers).await;
            tracing::debug!(
                cause = problem.message,
                "the offsets log's reader starts over"
            );
            let is_retriable = matches!(
                problem.reason,
                Reason::KafkaUnavailable | Reason::TopicNotFound
            );
            // Callers learn of a retriable failure from their own ListOffsets.
            let problem = (!is_retriable).then_some(problem);
            self.table.send_replace(Table {
                problem,
                ..Table::default()
            });
            sleep(if is_retriable {
                RETRY_PAUSE
            } else {
                REFUSED_PAUSE
            })
            .await;
        }
    }

    async fn read(&self, readers: &Readers) -> Result<Infallible, Problem> {
        let ends = self
            .fetch_end_offsets(Instant::now() + ADMIN_TIMEOUT)
            .await?;
        let count = ends.len();
        let partitions = Vec::from_iter((0..count as i32).map(reader::partition));
        let deadline = Instant::now() + LIST_STARTS_TIMEOUT;
        let starts = self
            .admin
            .offsets_at(&partitions, OffsetSpec::Earliest, ISOLATION, deadline);
        let starts = starts.await.map_err(unreadable)?;
        // A compacted log nearly always begins at zero. If not, its reader fails and starts over.
        let start = |partition: &TopicPartition| {
            let start = starts.get(partition).copied();
            (partition.index, start.unwrap_or(FetchPosition::at(0)))
        };
        let mut log = LogReader::open(readers, ISOLATION, partitions.iter().map(start));
        loop {
            let batches = log.next().await?;
            self.table.send_modify(|table| {
                table.partition_count = count;
                table.problem = None;
                batches
                    .into_iter()
                    .for_each(|batch| table.take(batch, &ends));
            });
        }
    }
}

impl Table {
    fn activity(&self, group: &str) -> Option<&GroupActivity> {
        self.groups.get(group).filter(|_| self.is_live(group))
    }

    fn is_live(&self, group: &str) -> bool {
        let count = self.partition_count as i32;
        count > 0
            && (self.partitions.get(&offsets_partition(group, count)))
                .is_some_and(|progress| progress.is_live)
    }

    /// A busy partition never reports its end, so the one that it had at first counts too.
    fn take(&mut self, batch: LogBatch, first_ends: &EndOffsets) {
        let progress = self.partitions.entry(batch.partition).or_default();
        let last_seen_live = progress.is_live.then(Instant::now);
        progress.next = batch.next;
        let end = first_ends.get(batch.partition as usize).copied().flatten();
        progress.is_live |= batch.records.is_empty() || end.is_some_and(|end| batch.next >= end);
        for record in batch.records {
            let key = record.key().unwrap_or_default();
            let ((kind, Some(group)), hash) = (decode::head(key), self.hasher.hash_one(key)) else {
                continue;
            };
            if let Some(value) = record.value() {
                let activity = self.groups.entry(group).or_default();
                let time_ms = record
                    .timestamp_ms
                    .unwrap_or_else(|| Timestamp::now().as_millisecond());
                activity.time_ms = time_ms.max(activity.time_ms);
                activity.last_seen_live = last_seen_live;
                let offset = decode::committed_offset(kind, value);
                let history = (activity.keys.entry(hash))
                    .or_insert_with(|| CommitHistory::new(time_ms, offset.unwrap_or(0)));
                if let Some(offset) = offset {
                    history.add(time_ms, offset, activity.rebalances.last_ms());
                } else if decode::is_generation(kind) {
                    activity.rebalances.add(time_ms);
                    let assigned =
                        assigned_topics(key, value).map(|topics| Arc::new((time_ms, topics)));
                    activity.assigned = assigned.or(activity.assigned.take());
                }
            } else if let Some(activity) = self.groups.get_mut(&group) {
                activity.keys.remove(&hash);
                if activity.keys.is_empty() {
                    self.groups.remove(&group);
                }
            }
        }
    }
}

fn assigned_topics(key: &[u8], value: &[u8]) -> Option<Vec<TopicName>> {
    let Decoded::Entry(LogEntry::Generation(generation)) = decode::decode(key, Some(value))? else {
        return None;
    };
    let partitions = generation
        .members
        .into_iter()
        .flat_map(|member| member.partitions);
    let topics = Vec::from_iter(partitions.map(|partition| partition.topic).unique());
    (!topics.is_empty()).then_some(topics)
}
