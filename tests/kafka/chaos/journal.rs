//! What was written, delivered, answered and committed in one run, to be judged afterwards.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, MutexGuard},
};

use super::faults::Fault;

/// By the machine's clock, which the brokers share.
pub type Millis = i64;

pub fn now() -> Millis {
    jiff::Timestamp::now().as_millisecond()
}

/// One partition of one life of a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Log {
    pub topic: Arc<str>,
    pub topic_id: Arc<str>,
    pub partition: i32,
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Content {
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    pub timestamp: Millis,
}

impl Content {
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

/// Travels in a record's first header, so that a worker knows what to do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum Kind {
    Healthy,
    /// Nacked at its first attempt.
    Flaky,
    /// Always nacked.
    Poison,
    /// Its worker dies.
    Killer,
    Oversize,
    Aborted,
    /// Compaction may remove it.
    Superseded,
    /// Removed by retention while the workers are paused.
    Expired,
    /// Deleted with its topic while the workers are paused.
    Deleted,
}

impl Kind {
    pub fn stays_readable(self) -> bool {
        use Kind::*;
        !matches!(self, Aborted | Superseded | Expired | Deleted)
    }
}

#[derive(Clone, Debug)]
pub struct Written {
    pub kind: Kind,
    pub digest: u64,
    pub at: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Worker,
    KeyedWorker,
    /// A broadcast or groupless session, which misbehaves in no way.
    Listener,
}

/// From a partition's Assigned to its Revoked, or to the end of the stream.
#[derive(Clone, Debug)]
pub struct Spell {
    pub role: Role,
    pub log: Log,
    pub start: i64,
    pub began: Millis,
    pub deliveries: Vec<Delivery>,
    /// The offsets of its Committed events.
    pub committed: Vec<(i64, Millis)>,
    pub end: (Ending, Millis),
}

#[derive(Clone, Debug)]
pub struct Delivery {
    pub offset: i64,
    pub digest: u64,
    pub at: Millis,
    pub acked: Option<Millis>,
    pub is_nacked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Ending {
    Clean,
    #[strum(to_string = "the client's acks were late")]
    Late,
    #[strum(to_string = "the client cancelled or half-closed")]
    Abandoned,
    #[strum(to_string = "a record killed the worker")]
    Killed,
    #[strum(to_string = "the connection broke, or the replica died")]
    Broken,
    #[strum(to_string = "the partition was lost before its commit")]
    Lost,
}

/// A commit that Kafka's offsets log holds.
#[derive(Clone, Debug)]
pub struct Stored {
    pub topic_id: String,
    pub partition: i32,
    pub offset: i64,
    pub at: Millis,
}

#[derive(Clone, Debug)]
pub struct Letter {
    pub digest: u64,
    pub at: Millis,
}

/// One that a worker heard.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Notice {
    pub reason: String,
    pub topic: String,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub at: Millis,
}

#[derive(Clone, Debug)]
pub struct Fired {
    pub fault: Fault,
    pub from: Millis,
    pub to: Millis,
}

/// Partition counts, by topic id.
pub type Topics = BTreeMap<String, i32>;

#[derive(Clone, Debug, Default)]
pub struct Journal {
    pub written: BTreeMap<Log, BTreeMap<i64, Written>>,
    pub spells: Vec<Spell>,
    pub stored: Vec<Stored>,
    pub letters: BTreeMap<(Log, i64), Letter>,
    pub notices: Vec<Notice>,
    pub fired: Vec<Fired>,
    /// Until then there were only closes, restarts and rebalances of clients that ack in time.
    pub gentle_until: Millis,
    /// The most records that any session had out.
    pub most_out: usize,
    pub peak_mebibytes: u64,
    /// How often the listeners received nothing while a worker did not read.
    pub stalls_of_others: usize,
    /// What is still there after every session has ended.
    pub leftovers: Vec<String>,
    pub topics: Topics,
    /// The ids of deleted topics.
    pub deleted: BTreeMap<String, Millis>,
    /// What each watch of the topics believes.
    pub watches: BTreeMap<usize, Topics>,
    pub reported_deleted: BTreeSet<(String, Millis)>,
    pub crashes: Vec<String>,
    /// Partitions whose commits did not reach their ends once the faults were over.
    pub stuck: Vec<Log>,
}

impl Journal {
    pub fn records(&self) -> impl Iterator<Item = (&Log, i64, &Written)> {
        (self.written.iter())
            .flat_map(|(log, records)| records.iter().map(move |(&at, it)| (log, at, it)))
    }

    pub fn record(&self, log: &Log, offset: i64) -> Option<&Written> {
        self.written.get(log)?.get(&offset)
    }

    pub fn group_spells(&self) -> impl Iterator<Item = &Spell> {
        self.spells.iter().filter(|it| it.role != Role::Listener)
    }

    /// Each record's deliveries to the group, in the order of time.
    pub fn deliveries(&self) -> BTreeMap<(&Log, i64), Vec<(&Spell, &Delivery)>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for spell in self.group_spells() {
            for it in &spell.deliveries {
                let place = (&spell.log, it.offset);
                all.entry(place).or_default().push((spell, it));
            }
        }
        (all.values_mut()).for_each(|it| it.sort_by_key(|(_, delivery)| delivery.at));
        all
    }

    pub fn letter(&self, log: &Log, offset: i64) -> Option<&Letter> {
        self.letters.get(&(log.clone(), offset))
    }
}

#[derive(Clone, Default)]
pub struct SharedJournal(Arc<Mutex<Journal>>);

impl SharedJournal {
    pub fn lock(&self) -> MutexGuard<'_, Journal> {
        self.0.lock().unwrap()
    }
}
