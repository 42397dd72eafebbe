//! Brings large records into memory: once for all sessions, and only when there is room.
//!
//! Invariant: a reader holds nothing of a record that it waits for. Only that record's partition
//! waits, and is fetched again when its turn has come.

use std::{
    collections::{HashMap, VecDeque},
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::FetchMode;
use crate::{
    kafka::codec::{LargeRecord, Malformed, ReadRecord},
    memory::{MemoryBudget, Place},
    model::{Record, TopicIdPartition, TopicPartition},
};

/// A reader that has not used its turn by then gives it up, since its consumer or its broker may
/// have stalled.
const TURN_TIMEOUT: Duration = Duration::from_secs(10);

pub type LargeKey = (TopicIdPartition, LargeRecord);

/// The large records that an instance's sessions hold.
pub struct LargeRecords {
    budget: MemoryBudget,
    all: Mutex<HashMap<LargeKey, Weak<Stored>>>,
    added: Notify,
}

struct Stored {
    record: Record,
    key: LargeKey,
    records: Arc<LargeRecords>,
    _place: Place,
}

enum Grant {
    Place(Place),
    /// Another reader has brought the record in.
    Stored(Arc<Stored>),
}

/// One reader's way to large records.
pub struct LargeReads {
    records: Arc<LargeRecords>,
    mode: FetchMode,
    /// The records that found no room, each with the time. They ask for it one after another.
    parked: VecDeque<(LargeKey, Instant)>,
    /// For the first of `parked`.
    wait: Option<Pin<Box<dyn Future<Output = Grant> + Send + Sync>>>,
    /// With the time at which it ends.
    turn: Option<(LargeKey, Grant, Instant)>,
}

impl LargeRecords {
    pub fn new(budget: &MemoryBudget) -> Arc<Self> {
        Arc::new(Self {
            budget: budget.clone(),
            all: Mutex::default(),
            added: Notify::new(),
        })
    }

    fn find(&self, key: &LargeKey) -> Option<Arc<Stored>> {
        self.all.lock().get(key)?.upgrade()
    }

    fn store(self: &Arc<Self>, key: &LargeKey, record: Record, place: Place) -> Arc<Stored> {
        let stored = Arc::new(Stored {
            record,
            key: key.clone(),
            records: self.clone(),
            _place: place,
        });
        self.all.lock().insert(key.clone(), Arc::downgrade(&stored));
        self.added.notify_waiters();
        stored
    }

    async fn grant(self: Arc<Self>, key: LargeKey) -> Grant {
        let stored = async {
            loop {
                let added = self.added.notified();
                match self.find(&key) {
                    Some(stored) => return stored,
                    None => added.await,
                }
            }
        };
        tokio::select! {
            biased;
            stored = stored => Grant::Stored(stored),
            place = self.budget.place(key.1.bytes) => Grant::Place(place),
        }
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        // Two readers can bring one record in at once, and then the entry is the later one's.
        let mut all = self.records.all.lock();
        if (all.get(&self.key)).is_some_and(|stored| stored.strong_count() == 0) {
            all.remove(&self.key);
        }
    }
}

impl LargeReads {
    pub fn new(records: Arc<LargeRecords>, mode: FetchMode) -> Self {
        Self {
            records,
            mode,
            parked: VecDeque::new(),
            wait: None,
            turn: None,
        }
    }

    /// Unset if there is no room. It calls `read` only if the record is not in memory yet.
    pub fn get(&mut self, key: &LargeKey, read: ReadRecord) -> Result<Option<Record>, Malformed> {
        let (records, bytes) = (&self.records, key.1.bytes);
        if matches!(self.mode, FetchMode::LongPoll | FetchMode::Peek) {
            let place = records.budget.place_outside_room(bytes);
            return Ok(Some(read()?.holding(place)));
        }
        let turn = self.turn.take_if(|turn| turn.0 == *key);
        let grant = (records.find(key).map(Grant::Stored))
            .or(turn.map(|(_, grant, _)| grant))
            .or_else(|| records.budget.try_place(bytes).map(Grant::Place));
        let stored = match grant {
            None => return Ok(None),
            Some(Grant::Stored(stored)) => stored,
            Some(Grant::Place(place)) => records.store(key, read()?, place),
        };
        Ok(Some(stored.record.clone().holding(stored)))
    }

    pub fn park(&mut self, now: Instant, key: LargeKey) {
        self.parked.push_back((key, now));
    }

    /// For partitions that stop, or go on elsewhere.
    pub fn forget(&mut self, is_gone: impl Fn(&TopicPartition) -> bool) {
        let is_gone = |key: &LargeKey| is_gone(&key.0.name);
        if self.parked.front().is_some_and(|(key, _)| is_gone(key)) {
            self.wait = None;
        }
        self.parked.retain(|(key, _)| !is_gone(key));
        self.turn.take_if(|(key, ..)| is_gone(key));
    }

    /// The partition that has waited longest, and since when.
    pub fn first_parked(&self) -> Option<(&TopicPartition, Instant)> {
        (self.parked.front()).map(|(key, since)| (&key.0.name, *since))
    }

    /// Returns a partition whose turn has just begun.
    pub fn poll_turn(&mut self, now: Instant, waker: &Waker) -> Option<TopicPartition> {
        self.turn.take_if(|(.., end)| now >= *end);
        let (key, _) = self.parked.front().filter(|_| self.turn.is_none())?;
        let wait =
            (self.wait).get_or_insert_with(|| Box::pin(self.records.clone().grant(key.clone())));
        let Poll::Ready(grant) = wait.as_mut().poll(&mut Context::from_waker(waker)) else {
            return None;
        };
        self.wait = None;
        let (key, _) = self.parked.pop_front()?;
        let (key, ..) = self.turn.insert((key, grant, now + TURN_TIMEOUT));
        Some(key.0.name.clone())
    }

    /// When to call [`LargeReads::poll_turn`] again.
    pub fn turn_end(&self) -> Option<Instant> {
        self.turn.as_ref().map(|(.., end)| *end)
    }
}
