//! Streams the decoded offsets log to one caller, from a task and a reader of its own.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use jiff::Timestamp;
use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, timeout},
};

use super::{
    decode::{Commit, Decoded, LogEntry, decode, head},
    reader::{self, LogReader},
    unreadable,
};
use crate::{
    groups::{ADMIN_TIMEOUT, CommitMetadata, Groups, retry::retry_until},
    kafka::{Fault, Readers, require_all},
    model::{
        AclFilter, FetchPosition, Filter, GroupMember, Isolation, NewRecord, OffsetSpec, Problem,
        Reason, Record, TopicId, TopicName, TopicPartition, limits, offsets_partition,
    },
    topics::Watcher,
};

/// A commit in a transaction counts only once that is committed.
const ISOLATION: Isolation = Isolation::ReadCommitted;
const WAITING_ENTRIES: usize = 16;

pub struct LogWatch {
    pub groups: Filter,
    pub topics: AclFilter,
    /// The topics whose records the caller may read.
    pub readable: AclFilter,
    /// Raw records may name any topic.
    pub shows_undecoded: bool,
    pub start: OffsetSpec,
    pub stop_at_end: bool,
}

pub struct LogRecord {
    pub group: String,
    pub partition: i32,
    pub offset: i64,
    pub time_ms: Option<i64>,
    pub entry: LogEntry,
}

/// `None` is a clean end.
type Next = Result<Option<LogRecord>, Problem>;

/// Opens watches, and bounds their number.
pub struct LogWatches {
    readers: Readers,
    permits: Arc<Semaphore>,
}

impl LogWatches {
    pub fn new(readers: Readers) -> Self {
        let permits = Arc::new(Semaphore::new(limits::LOG_WATCHES));
        Self { readers, permits }
    }

    /// Nothing that is written after it returns is missed. Dropping the receiver ends the watch.
    pub async fn open(
        &self,
        groups: &Groups,
        watch: LogWatch,
        deadline: Instant,
    ) -> Result<mpsc::Receiver<Next>, Problem> {
        let full = |_| {
            Reason::TooManyWatches.because(format!(
                "this instance has its limit of {} watches",
                limits::LOG_WATCHES
            ))
        };
        let permit = self.permits.clone().try_acquire_owned().map_err(full)?;
        let partitions = watch.partitions(groups.log_leaders(deadline).await?.len() as i32);
        let starts = find(groups, &partitions, watch.start, deadline).await?;
        let ends = match watch.stop_at_end {
            true => Some(find(groups, &partitions, OffsetSpec::Latest, deadline).await?),
            false => None,
        };
        let (sender, receiver) = mpsc::channel(WAITING_ENTRIES);
        let mut decoder = EntryDecoder {
            watch,
            watcher: groups.watcher.clone(),
            members: HashMap::new(),
            names: HashMap::new(),
            names_ms: None,
        };
        let readers = self.readers.clone();
        let work = async move {
            let end = tokio::select! {
                end = decoder.run(&readers, starts, ends, &sender) => end,
                () = sender.closed() => return,
            };
            drop(permit);
            sender.send(end.map(|()| None)).await.ok();
        };
        tokio::spawn(work);
        Ok(receiver)
    }
}

impl LogWatch {
    fn restrict(&self, mut entry: LogEntry) -> Option<LogEntry> {
        match &mut entry {
            LogEntry::Commit(Commit {
                partition,
                metadata,
                ..
            }) => {
                // A filter holds keys and values of records, which guesses can find from its hash.
                if !self.readable.admits(&partition.topic)
                    && let Some(hash) = CommitMetadata::read(metadata.as_bytes()).filter
                {
                    *metadata = metadata.replace(&hash.to_string(), "hidden");
                }
                return self.topics.admits(&partition.topic).then_some(entry);
            }
            LogEntry::OffsetDeleted(partition) => {
                return self.topics.admits(&partition.topic).then_some(entry);
            }
            LogEntry::Undecoded { .. } => return self.shows_undecoded.then_some(entry),
            LogEntry::Generation(generation) => generation
                .members
                .iter_mut()
                .for_each(|member| member.restrict(&self.topics)),
            LogEntry::MemberChanged(member) => member.restrict(&self.topics),
            LogEntry::GroupDeleted(_) | LogEntry::MemberLeft(_) => {}
        }
        Some(entry)
    }

    fn partitions(&self, count: i32) -> Vec<TopicPartition> {
        let indexes: BTreeSet<_> = match self.groups.has_pattern() {
            true => (0..count).collect(),
            false => self
                .groups
                .names()
                .iter()
                .map(|id| offsets_partition(id, count))
                .collect(),
        };
        indexes.into_iter().map(reader::partition).collect()
    }
}

async fn find(
    groups: &Groups,
    partitions: &[TopicPartition],
    offset_spec: OffsetSpec,
    deadline: Instant,
) -> Result<BTreeMap<i32, FetchPosition>, Problem> {
    let attempt = |deadline| async move {
        let found = (groups.admin).offsets_at(partitions, offset_spec, ISOLATION, deadline);
        require_all(partitions, found.await).map_err(unreadable)
    };
    let found = retry_until(deadline, attempt).await?;
    Ok(found
        .into_iter()
        .map(|(partition, at)| (partition.index, at))
        .collect())
}

/// Turns records into entries.
struct EntryDecoder {
    watch: LogWatch,
    watcher: Watcher,
    /// KIP-848 members, by group and id. Who each is and what it holds come in separate records.
    members: HashMap<(String, String), GroupMember>,
    names: HashMap<TopicId, TopicName>,
    /// When `names` was last brought up to date.
    names_ms: Option<i64>,
}

impl EntryDecoder {
    async fn run(
        &mut self,
        readers: &Readers,
        starts: BTreeMap<i32, FetchPosition>,
        mut ends: Option<BTreeMap<i32, FetchPosition>>,
        sender: &mpsc::Sender<Next>,
    ) -> Result<(), Problem> {
        if let Some(ends) = &mut ends {
            ends.retain(|index, end| {
                starts.get(index).map(|start| start.offset) < Some(end.offset)
            });
        }
        let mut log = LogReader::open(readers, ISOLATION, starts);
        while ends.as_ref().is_none_or(|ends| !ends.is_empty()) {
            let batches = match timeout(ADMIN_TIMEOUT, log.next()).await {
                Ok(batches) => batches?,
                Err(_) if ends.is_none() => continue,
                Err(_) => {
                    return Err(unreadable(
                        Fault::Retriable.because("Kafka has gone silent"),
                    ));
                }
            };
            for batch in batches {
                let end = (ends.as_ref()).map_or(Some(i64::MAX), |ends| {
                    Some(ends.get(&batch.partition)?.offset)
                });
                for record in batch
                    .records
                    .into_iter()
                    .filter(|record| Some(record.position.offset) < end)
                {
                    if let Some(logged) = self.decode_record(batch.partition, record).await {
                        sender.send(Ok(Some(logged))).await.ok();
                    }
                }
                if let Some(ends) = ends.as_mut().filter(|_| Some(batch.next) >= end) {
                    ends.remove(&batch.partition);
                }
            }
        }
        Ok(())
    }

    async fn decode_record(&mut self, partition: i32, record: Record) -> Option<LogRecord> {
        let NewRecord { key, value, .. } = record.to_new();
        let key = key.unwrap_or_default();
        let (kind, group) = head(&key);
        let group = group.unwrap_or_default();
        if !self.watch.groups.matches(&group) {
            return None;
        }
        let entry = match decode(&key, value.as_deref()) {
            None => LogEntry::Undecoded { kind, key, value },
            Some(Decoded::Entry(LogEntry::MemberChanged(mut member))) => {
                let known = self.member(&group, &member.id);
                member.partitions = std::mem::take(&mut known.partitions);
                known.clone_from(&member);
                LogEntry::MemberChanged(member)
            }
            Some(Decoded::MemberAssignment(id, held)) => {
                let partitions = self.name(held, record.timestamp_ms).await;
                let known = self.member(&group, &id);
                known.partitions = partitions;
                LogEntry::MemberChanged(known.clone())
            }
            Some(Decoded::Entry(entry)) => entry,
        };
        if let LogEntry::MemberLeft(id) = &entry {
            self.members.remove(&(group.clone(), id.clone()));
        }
        Some(LogRecord {
            group,
            partition,
            offset: record.position.offset,
            time_ms: record.timestamp_ms,
            entry: self.watch.restrict(entry)?,
        })
    }

    fn member(&mut self, group: &str, id: &str) -> &mut GroupMember {
        let unknown = || GroupMember {
            id: id.into(),
            ..GroupMember::default()
        };
        self.members
            .entry((group.into(), id.into()))
            .or_insert_with(unknown)
    }

    /// A topic that has been deleted since goes by its id.
    async fn name(
        &mut self,
        held: Vec<(TopicId, i32)>,
        time_ms: Option<i64>,
    ) -> BTreeSet<TopicPartition> {
        const CLOCK_SLACK_MS: i64 = 60_000;
        let may_be_new = self
            .names_ms
            .is_none_or(|listed_ms| time_ms >= Some(listed_ms - CLOCK_SLACK_MS));
        if may_be_new
            && held.iter().any(|(id, _)| !self.names.contains_key(id))
            && let Ok(catalog) = self.watcher.fresh().await
        {
            self.names = (catalog
                .topics()
                .filter_map(|topic| Some((topic.id?, topic.name.clone()))))
            .collect();
            self.names_ms = Some(Timestamp::now().as_millisecond());
        }
        let name = |id: TopicId| {
            self.names
                .get(&id)
                .cloned()
                .unwrap_or_else(|| id.to_string().into())
        };
        held.into_iter()
            .map(|(id, index)| TopicPartition::new(name(id), index))
            .collect()
    }
}
