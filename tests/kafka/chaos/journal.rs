//! What was written, delivered, answered and committed in one run, to be judged afterwards.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, MutexGuard},
};

use super::{breaker::Attempt, cut_off::CutOff, faults::Fault, movers::Moves, unclean::Elections};

/// By the machine's clock, which the brokers share.
pub type Millis = i64;

pub fn now() -> Millis {
    jiff::Timestamp::now().as_millisecond()
}

/// One partition of one incarnation of a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
    /// Its worker holds it for a while, for an operator to skip.
    Stuck,
    Oversize,
    Aborted,
    /// Compaction may remove it.
    Superseded,
    /// Removed by retention before the group's commit had passed it.
    Expired,
    /// Deleted with its topic before the group's commit had passed it.
    Deleted,
    /// Removed in either way after the commit had passed it. A broadcast may still miss it.
    Consumed,
}

impl Kind {
    pub fn stays_readable(self) -> bool {
        use Kind::*;
        !matches!(self, Aborted | Superseded | Expired | Deleted | Consumed)
    }

    /// Whether it may be a dead letter.
    pub fn is_bad(self) -> bool {
        use Kind::*;
        matches!(self, Poison | Killer | Oversize | Stuck)
    }

    /// Whether the group must have settled it.
    pub fn is_owed_to_the_group(self) -> bool {
        self.stays_readable() || self == Self::Consumed
    }
}

#[derive(Clone, Debug)]
pub struct Written {
    pub kind: Kind,
    pub key: Option<String>,
    pub digest: u64,
    pub at: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Worker,
    KeyedWorker,
    OrderedWorker,
    /// The only member of a second group, with auto acks. It misbehaves in no way.
    AutoWorker,
    /// A broadcast or groupless session, which misbehaves in no way.
    Broadcast,
}

impl Role {
    /// Whether it is in the group that shares the work.
    pub fn is_worker(self) -> bool {
        matches!(self, Self::Worker | Self::KeyedWorker | Self::OrderedWorker)
    }
}

/// From a partition's Assigned to its Revoked, or to the end of the stream. A Seek ends one and
/// begins the next.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub role: Role,
    pub client: usize,
    pub session: Arc<str>,
    /// The port of the instance that served it.
    pub instance: u16,
    pub log: Log,
    pub start: i64,
    pub began: Millis,
    pub began_with_seek: bool,
    pub deliveries: Vec<Delivery>,
    /// The offsets of its Committed events.
    pub committed: Vec<(i64, Millis)>,
    /// When each Commit command was sent, and when it succeeded.
    pub commit_commands: Vec<(Millis, Millis)>,
    /// When the client heard Revoking.
    pub revoking: Option<Millis>,
    pub end: (Ending, Millis),
}

#[derive(Clone, Debug)]
pub struct Delivery {
    pub offset: i64,
    pub digest: u64,
    pub at: Millis,
    pub acked: Option<Millis>,
    /// The ack's Reply came before any Revoking, so the server is sure to have counted it.
    pub is_ack_confirmed: bool,
    pub is_nacked: bool,
    /// It was taken back before the client began it, and needs no answer.
    pub is_dropped: bool,
    pub attempt: Attempt,
}

/// As the client saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// Revoked, without `lost`.
    Clean,
    /// The same, after the client half-closed.
    HalfClosed,
    Sought,
    Cancelled,
    /// A record killed the worker.
    Killed,
    /// The stream ended with an error, and without Revoked.
    Broken,
    Lost,
}

/// A Seek that was sent, whatever came of it.
#[derive(Clone, Debug)]
pub struct Seek {
    pub log: Log,
    pub offset: i64,
    pub sent: Millis,
    /// When its Reply came, or its stream ended.
    pub ended: Millis,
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
pub struct DeadLetter {
    pub digest: u64,
    /// Of each copy, in order.
    pub times: Vec<Millis>,
}

/// A record of the group's retry topic. It is also in [`Journal::written`].
#[derive(Clone, Debug)]
pub struct Retry {
    /// Its place in the retry topic.
    pub log: Log,
    pub offset: i64,
    pub attempts: u32,
    pub at: Millis,
    pub due: Millis,
}

/// One that a worker heard, or that an instance logged for a session whose stream broke.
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
    pub target: Target,
    pub from: Millis,
    pub to: Millis,
    /// It was seen to have an effect.
    pub took_effect: bool,
}

/// Whose sessions a fault can disturb.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Nobody,
    Client(usize),
    /// By its port.
    Instance(u16),
    Brokers,
}

pub type Deliveries<'a> = BTreeMap<(&'a Log, i64), Vec<(&'a Assignment, &'a Delivery)>>;

/// Partition counts, by topic id.
pub type Topics = BTreeMap<String, i32>;

#[derive(Clone, Debug, Default)]
pub struct Journal {
    pub written: BTreeMap<Log, BTreeMap<i64, Written>>,
    pub assignments: Vec<Assignment>,
    /// In the order of the offsets log.
    pub stored: Vec<Stored>,
    pub dead_letters: BTreeMap<(Log, i64), DeadLetter>,
    pub retry_topic: Option<Arc<str>>,
    /// By where each was first read.
    pub retries: BTreeMap<(Log, i64), Vec<Retry>>,
    pub has_breaker: bool,
    /// When workers heard CIRCUIT_OPENED.
    pub openings: Vec<Millis>,
    pub notices: Vec<Notice>,
    pub fired: Vec<Fired>,
    pub seeks: Vec<Seek>,
    /// Each record that an operator skipped, and when the call succeeded.
    pub skips: Vec<(Log, i64, Millis)>,
    /// From when the group's pause was confirmed, until its resume was sent.
    pub pauses: Vec<(Millis, Millis)>,
    /// The ids of sessions whose clients heard every event.
    pub sessions_heard_out: BTreeSet<String>,
    /// The most records that any session had out.
    pub max_in_flight: usize,
    /// When a draining assignment's room in the window was given to others, before its Revoked.
    pub window_reuses: Vec<(usize, Millis)>,
    pub peak_mebibytes: u64,
    /// How often the broadcasts received nothing while a worker did not read.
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
    pub elections: Elections,
    pub cut_offs: Vec<CutOff>,
    pub moves: Moves,
}

impl Journal {
    pub fn records(&self) -> impl Iterator<Item = (&Log, i64, &Written)> {
        (self.written.iter())
            .flat_map(|(log, records)| records.iter().map(move |(&at, record)| (log, at, record)))
    }

    pub fn record(&self, log: &Log, offset: i64) -> Option<&Written> {
        self.written.get(log)?.get(&offset)
    }

    pub fn group_assignments(&self) -> impl Iterator<Item = &Assignment> {
        self.assignments
            .iter()
            .filter(|assignment| assignment.role.is_worker())
    }

    /// Each record's deliveries to the group, in the order of time.
    pub fn deliveries(&self) -> Deliveries<'_> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for assignment in self.group_assignments() {
            for delivery in &assignment.deliveries {
                let place = (&assignment.log, delivery.offset);
                all.entry(place).or_default().push((assignment, delivery));
            }
        }
        (all.values_mut())
            .for_each(|deliveries| deliveries.sort_by_key(|(_, delivery)| delivery.at));
        all
    }

    pub fn commits_of<'a>(&'a self, log: &'a Log) -> impl Iterator<Item = &'a Stored> {
        let is_its = |commit: &&Stored| {
            *commit.topic_id == *log.topic_id && commit.partition == log.partition
        };
        self.stored.iter().filter(is_its)
    }

    pub fn dead_letter(&self, log: &Log, offset: i64) -> Option<&DeadLetter> {
        self.dead_letters.get(&(log.clone(), offset))
    }

    pub fn is_retry_topic(&self, log: &Log) -> bool {
        self.retry_topic.as_ref() == Some(&log.topic)
    }

    pub fn was_sent_to_retry_topic(&self, log: &Log, offset: i64) -> bool {
        self.retries.contains_key(&(log.clone(), offset))
    }

    /// When each record was first stored in the dead-letter topic, or for a later attempt.
    pub fn forwarding_times(&self) -> BTreeMap<(&Log, i64), Millis> {
        let mut times = BTreeMap::new();
        for ((log, offset), dead_letter) in &self.dead_letters {
            times.insert((log, *offset), dead_letter.times[0]);
        }
        for ((log, offset), retries) in &self.retries {
            let dead_letter = times.get(&(log, *offset)).copied();
            let first_after = |attempts| {
                let later = retries.iter().filter(|retry| retry.attempts > attempts);
                later.map(|retry| retry.at).chain(dead_letter).min()
            };
            let copies = retries
                .iter()
                .map(|retry| ((&retry.log, retry.offset), retry.attempts));
            for (place, attempts) in copies.chain([((log, *offset), 0)]) {
                times.extend(first_after(attempts).map(|at| (place, at)));
            }
        }
        times
    }
}

pub fn name(log: &Log, offset: i64) -> String {
    format!("offset {offset} of {}-{}", log.topic, log.partition)
}

#[derive(Clone, Default)]
pub struct SharedJournal(Arc<Mutex<Journal>>);

impl SharedJournal {
    pub fn lock(&self) -> MutexGuard<'_, Journal> {
        self.0.lock().unwrap()
    }
}
