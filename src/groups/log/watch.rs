//! Streams the decoded offsets log to one caller, from a thread and a reader of its own.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use bytes::Bytes;
use jiff::Timestamp;
use tokio::{
    runtime,
    sync::{Semaphore, mpsc},
    time::{Instant, timeout},
};

use super::{
    Commit, Generation,
    decode::{Decoded, decode, head},
    tail::{self, Tail},
    unreadable,
};
use crate::{
    groups::{Groups, PATIENCE, offsets_at, patience::patiently},
    kafka::{Fault, Settings},
    model::{
        Cursor, Fence, Filter, GroupMember, Isolation, Partition, Position, Problem, Protocol,
        Reason, Record, TopicId, TopicName, limits, offsets_partition,
    },
    topics::Watcher,
};

/// A commit in a transaction counts only once that is committed.
const ISOLATION: Isolation = Isolation::ReadCommitted;
const WAITING_ENTRIES: usize = 16;

pub struct Watch {
    pub groups: Filter,
    pub topics: Fence,
    /// Raw records may name any topic.
    pub shows_undecoded: bool,
    pub start: Position,
    pub stop_at_end: bool,
}

pub struct Logged {
    pub group: String,
    pub partition: i32,
    pub offset: i64,
    pub time_ms: Option<i64>,
    pub entry: Entry,
}

pub enum Entry {
    Commit(Commit),
    OffsetDeleted(Partition),
    Generation(Generation),
    GroupDeleted(Protocol),
    /// All that this watch has seen of a KIP-848 member.
    MemberChanged(GroupMember),
    MemberLeft(String),
    Undecoded {
        kind: Option<i16>,
        key: Bytes,
        value: Option<Bytes>,
    },
}

/// `None` is a clean end.
type Next = Result<Option<Logged>, Problem>;

/// Opens watches, and bounds their number.
pub struct Watches {
    settings: Settings,
    slots: Arc<Semaphore>,
}

impl Watches {
    pub fn new(settings: Settings) -> Self {
        let slots = Arc::new(Semaphore::new(limits::LOG_WATCHES));
        Self { settings, slots }
    }

    /// Nothing that is written after it returns is missed. Dropping the receiver ends the watch.
    pub async fn open(
        &self,
        groups: &Groups,
        watch: Watch,
        deadline: Instant,
    ) -> Result<mpsc::Receiver<Next>, Problem> {
        let full = |cause| Reason::TooManyWatches.because(format!("this replica {cause}"));
        let slot = (self.slots.clone().try_acquire_owned())
            .map_err(|_| full(format!("has its limit of {} watches", limits::LOG_WATCHES)))?;
        let partitions = watch.partitions(groups.log_leaders(deadline).await?.len() as i32);
        let starts = find(groups, &partitions, watch.start, deadline).await?;
        let ends = match watch.stop_at_end {
            true => Some(find(groups, &partitions, Position::Latest, deadline).await?),
            false => None,
        };
        let (sender, receiver) = mpsc::channel(WAITING_ENTRIES);
        let mut narrator = Narrator {
            watch,
            watcher: groups.watcher.clone(),
            members: HashMap::new(),
            names: HashMap::new(),
            names_ms: None,
        };
        let (settings, runtime) = (self.settings.clone(), runtime::Handle::current());
        let work = async move {
            let end = tokio::select! {
                end = narrator.run(&settings, starts, ends, &sender) => end,
                () = sender.closed() => return,
            };
            drop(slot);
            sender.send(end.map(|()| None)).await.ok();
        };
        (std::thread::Builder::new().name("log-watch".into()))
            .spawn(move || runtime.block_on(work))
            .map_err(|error| full(format!("cannot start another thread: {error}")))?;
        Ok(receiver)
    }
}

impl Watch {
    fn confine(&self, mut entry: Entry) -> Option<Entry> {
        match &mut entry {
            Entry::Commit(Commit { partition, .. }) | Entry::OffsetDeleted(partition) => {
                return self.topics.admits(&partition.topic).then_some(entry);
            }
            Entry::Undecoded { .. } => return self.shows_undecoded.then_some(entry),
            Entry::Generation(it) => it
                .members
                .iter_mut()
                .for_each(|it| it.confine(&self.topics)),
            Entry::MemberChanged(it) => it.confine(&self.topics),
            Entry::GroupDeleted(_) | Entry::MemberLeft(_) => {}
        }
        Some(entry)
    }

    fn partitions(&self, count: i32) -> Vec<Partition> {
        let indexes: BTreeSet<_> = match Some(&self.groups).filter(|it| !it.has_pattern()) {
            Some(ids) => ids
                .names()
                .iter()
                .map(|id| offsets_partition(id, count))
                .collect(),
            None => (0..count).collect(),
        };
        indexes.into_iter().map(tail::partition).collect()
    }
}

async fn find(
    groups: &Groups,
    partitions: &[Partition],
    position: Position,
    deadline: Instant,
) -> Result<BTreeMap<i32, i64>, Problem> {
    let attempt = |deadline| async move {
        let found = offsets_at(&groups.admin, partitions, position, ISOLATION, deadline).await;
        let found = found.map_err(unreadable)?;
        if let Some(it) = partitions.iter().find(|it| !found.contains_key(it)) {
            let leaderless = format!("partition {} has no leader", it.index);
            return Err(unreadable(Fault::Passing.because(leaderless)));
        }
        Ok(found.into_iter().map(|(it, at)| (it.index, at)).collect())
    };
    patiently(deadline, attempt).await
}

/// Turns records into entries.
struct Narrator {
    watch: Watch,
    watcher: Watcher,
    /// KIP-848 members, by group and id. Who each is and what it holds come in separate records.
    members: HashMap<(String, String), GroupMember>,
    names: HashMap<TopicId, TopicName>,
    /// When `names` was last brought up to date.
    names_ms: Option<i64>,
}

impl Narrator {
    async fn run(
        &mut self,
        settings: &Settings,
        starts: BTreeMap<i32, i64>,
        mut ends: Option<BTreeMap<i32, i64>>,
        sender: &mpsc::Sender<Next>,
    ) -> Result<(), Problem> {
        if let Some(ends) = &mut ends {
            ends.retain(|index, end| starts.get(index) < Some(end));
        }
        let starts = starts
            .into_iter()
            .map(|(index, at)| (index, Cursor::at(at)));
        let mut tail = Tail::open(settings, ISOLATION, &starts.collect())?;
        while ends.as_ref().is_none_or(|ends| !ends.is_empty()) {
            let stretches = match timeout(PATIENCE, tail.next()).await {
                Ok(stretches) => stretches?,
                Err(_) if ends.is_none() => continue,
                Err(_) => return Err(unreadable(Fault::Passing.because("Kafka has gone silent"))),
            };
            for stretch in stretches {
                let end = (ends.as_ref())
                    .map_or(Some(i64::MAX), |it| it.get(&stretch.partition).copied());
                for record in stretch
                    .records
                    .into_iter()
                    .filter(|it| Some(it.cursor.offset) < end)
                {
                    if let Some(logged) = self.tell(stretch.partition, record).await {
                        sender.send(Ok(Some(logged))).await.ok();
                    }
                }
                if let Some(ends) = ends.as_mut().filter(|_| Some(stretch.next) >= end) {
                    ends.remove(&stretch.partition);
                }
            }
            // So that a caller who has gone is noticed in the midst of a long log.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn tell(&mut self, partition: i32, record: Record) -> Option<Logged> {
        let (key, value) = (record.key.unwrap_or_default(), record.value);
        let (kind, group) = head(&key);
        let group = group.unwrap_or_default();
        if !self.watch.groups.matches(&group) {
            return None;
        }
        let entry = match decode(&key, value.as_deref()) {
            None => Entry::Undecoded { kind, key, value },
            Some(Decoded::Commit(it)) => Entry::Commit(it),
            Some(Decoded::OffsetDeleted(it)) => Entry::OffsetDeleted(it),
            Some(Decoded::Generation(it)) => Entry::Generation(it),
            Some(Decoded::GroupDeleted(it)) => Entry::GroupDeleted(it),
            Some(Decoded::Member(mut member)) => {
                let known = self.member(&group, &member.id);
                member.partitions = std::mem::take(&mut known.partitions);
                known.clone_from(&member);
                Entry::MemberChanged(member)
            }
            Some(Decoded::Holdings(id, held)) => {
                let partitions = self.name(held, record.timestamp_ms).await;
                let known = self.member(&group, &id);
                known.partitions = partitions;
                Entry::MemberChanged(known.clone())
            }
            Some(Decoded::MemberLeft(id)) => {
                self.members.remove(&(group.clone(), id.clone()));
                Entry::MemberLeft(id)
            }
        };
        let (offset, time_ms) = (record.cursor.offset, record.timestamp_ms);
        Some(Logged {
            group,
            partition,
            offset,
            time_ms,
            entry: self.watch.confine(entry)?,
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
    ) -> BTreeSet<Partition> {
        const CLOCK_SLACK_MS: i64 = 60_000;
        let may_be_new = self
            .names_ms
            .is_none_or(|it| time_ms >= Some(it - CLOCK_SLACK_MS));
        if may_be_new
            && held.iter().any(|(id, _)| !self.names.contains_key(id))
            && let Ok(catalog) = self.watcher.fresh().await
        {
            self.names = (catalog
                .topics()
                .filter_map(|it| Some((it.id?, it.name.clone()))))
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
            .map(|(id, index)| Partition::new(name(id), index))
            .collect()
    }
}
