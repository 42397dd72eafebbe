//! One partition's pending records, and the order of their keys.
//!
//! Invariants:
//! - Every record is in the lists of its state, here and in the session's [`RecordIndex`].
//! - With `one_per_key`, only the oldest pending record of a key may be sent.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::Instant,
};

use super::{
    ascending::Ascending,
    clock::WallClock,
    index::{AssignmentEpoch, Change, RecordIndex},
    record::{PendingRecord, RecordState, Transition, WriteStep},
};
use crate::model::{ProgressMap, Record, RetryBacklog};

#[derive(Default)]
pub struct PendingRecords {
    records: Ascending<PendingRecord>,
    pub by_state: ByState,
    next_sequence: u64,
    /// For `one_per_key`: the offsets of each key's pending records, in order.
    keys: HashMap<Box<[u8]>, VecDeque<i64>>,
    /// The offset after the highest that is settled.
    settled_end: i64,
    /// Counts the changes that need a commit even if the commit position stays.
    pub revision: u64,
}

/// The partition's records by state, as offsets and totals.
#[derive(Default)]
pub struct ByState {
    epoch: AssignmentEpoch,
    /// Waiting for their key, or due for the first time.
    pub unsent: BTreeSet<i64>,
    pub first_due: BTreeSet<i64>,
    pub retry_due: BTreeSet<i64>,
    /// The records that a drain waits for.
    pub awaited: usize,
    /// The memory of the records that are outside the window.
    pub held_bytes: usize,
    /// The records that have an entry in the progress map.
    with_retry_state: usize,
}

impl ByState {
    fn update(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        pending: &PendingRecord,
        change: Change,
    ) {
        let offset = pending.offset();
        index.update(now, (self.epoch, offset), pending, change);
        match pending.state() {
            RecordState::WaitingForKey => change.list(&mut self.unsent, offset),
            RecordState::Due if pending.is_in_window => change.list(&mut self.retry_due, offset),
            RecordState::Due => {
                change.list(&mut self.unsent, offset);
                change.list(&mut self.first_due, offset);
            }
            RecordState::InFlight(_)
            | RecordState::Producing
            | RecordState::Forwarding(_, 0, _)
            | RecordState::Forwarding(.., WriteStep::Writing) => {
                change.count(&mut self.awaited, 1);
            }
            RecordState::Backoff(_) | RecordState::Forwarding(..) => {}
        }
        change.count(
            &mut self.with_retry_state,
            pending.stored_state().is_some().into(),
        );
        if !pending.is_in_window {
            let bytes = pending.size() + size_of::<PendingRecord>();
            change.count(&mut self.held_bytes, bytes);
        }
    }
}

impl PendingRecords {
    pub fn new(epoch: AssignmentEpoch) -> Self {
        let mut pending = Self::default();
        pending.by_state.epoch = epoch;
        pending
    }

    pub fn oldest(&self) -> Option<&PendingRecord> {
        self.records.first().map(|(_, pending)| pending)
    }

    pub fn get(&self, offset: i64) -> Option<&PendingRecord> {
        self.records.get(offset)
    }

    pub fn iter(&self) -> impl Iterator<Item = &PendingRecord> {
        self.records.iter_from(0).map(|(_, pending)| pending)
    }

    pub fn count(&self) -> u64 {
        self.records.len() as u64
    }

    /// How many records have left the queue from the oldest pending one on.
    pub fn taken(&self) -> u64 {
        (self.oldest()).map_or(0, |oldest| self.next_sequence - oldest.sequence)
    }

    /// How many of those a consumer would repeat that knows only the committed offset.
    pub fn ahead(&self) -> u64 {
        self.taken() - self.by_state.unsent.len() as u64
    }

    pub fn is_key_taken(&self, record: &Record) -> bool {
        !self.keys.is_empty() && record.key().is_some_and(|key| self.keys.contains_key(key))
    }

    /// Adds a record that is due, and applies its `first` transition.
    pub fn insert(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        mut pending: PendingRecord,
        first: Transition,
        orders_key: bool,
    ) -> &PendingRecord {
        let offset = pending.offset();
        if let Some(key) = orders_key.then(|| pending.record.key()).flatten() {
            self.keys.entry(key.into()).or_default().push_back(offset);
        }
        pending.sequence = self.next_sequence;
        self.next_sequence += 1;
        self.revision += u64::from(pending.origin.is_some());
        pending.apply(now, first);
        self.by_state.update(now, index, &pending, Change::Add);
        self.records.push(offset, pending)
    }

    /// Counts a record as settled that never becomes pending.
    pub fn skip(&mut self, offset: i64) {
        self.next_sequence += 1;
        self.settled_end = offset + 1;
    }

    pub fn transition(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        offset: i64,
        transition: Transition,
    ) -> &PendingRecord {
        let pending = &mut self.records[offset];
        let stored_state = pending.stored_state();
        self.by_state.update(now, index, pending, Change::Remove);
        pending.apply(now, transition);
        self.by_state.update(now, index, pending, Change::Add);
        // The commit of a retry partition says how many of its records are due.
        self.revision +=
            u64::from(pending.stored_state() != stored_state || pending.origin.is_some());
        pending
    }

    /// Removes a record in whatever state it is, so that the commit may pass it. Does nothing for
    /// an offset that is not pending.
    pub fn settle(&mut self, now: Instant, index: &mut RecordIndex, offset: i64) {
        let Some(pending) = self.records.remove(offset) else {
            return;
        };
        self.by_state.update(now, index, &pending, Change::Remove);
        self.revision += 1;
        self.settled_end = self.settled_end.max(offset + 1);
        if !self.keys.is_empty()
            && let Some(key) = pending.record.key()
            && let Some(offsets) = self.keys.get_mut(key)
            && let Ok(rank) = offsets.binary_search(&offset)
        {
            offsets.remove(rank);
            match offsets.front() {
                None => drop(self.keys.remove(key)),
                Some(&next) if self.records[next].state() == RecordState::WaitingForKey => {
                    self.transition(now, index, next, Transition::KeyFreed);
                }
                Some(_) => {}
            }
        }
    }

    /// Drops every record unsettled. Returns the delivery ids of those that were in flight.
    pub fn abandon(&mut self, now: Instant, index: &mut RecordIndex) -> Vec<u64> {
        self.keys = HashMap::new();
        let mut ids = Vec::new();
        for (_, pending) in std::mem::take(&mut self.records).iter_from(0) {
            self.by_state.update(now, index, pending, Change::Remove);
            if let RecordState::InFlight(id) = pending.state() {
                ids.push(id);
            }
        }
        ids
    }

    pub fn capacity(&self) -> usize {
        self.records.capacity()
    }

    /// Gives back room that a burst took.
    pub fn shrink(&mut self) {
        self.records.shrink();
    }

    /// Copies the record out of the buffer that it shares with its neighbours.
    pub fn detach(&mut self, offset: i64) {
        let pending = &mut self.records[offset];
        pending.record = pending.record.detached();
    }

    /// What is known from the oldest pending record on, without leader epochs.
    pub fn progress(&self) -> ProgressMap {
        let mut map = ProgressMap::default();
        let Some(mut next) = self.oldest().map(PendingRecord::offset) else {
            return map;
        };
        let has_retry_states = self.by_state.with_retry_state > 0;
        let is_relevant =
            |pending: &&PendingRecord| has_retry_states || pending.offset() < self.settled_end;
        for pending in self.iter().take_while(is_relevant) {
            let offset = pending.offset();
            map.settle(next..offset.min(self.settled_end));
            next = offset + 1;
            if let Some(state) = pending.stored_state() {
                map.retries.insert(offset..next, state);
            }
        }
        map.settle(next..self.settled_end);
        map
    }

    pub fn retry_backlog(&self, clock: WallClock) -> RetryBacklog {
        let due_times = self.iter().filter_map(|pending| match pending.state() {
            RecordState::Backoff(due) => Some(due),
            _ => None,
        });
        let due_times = Vec::from_iter(due_times);
        RetryBacklog {
            due: (self.records.len() - due_times.len()) as i64,
            next_due_ms: due_times.into_iter().min().map(|due| clock.millis_at(due)),
        }
    }
}

impl std::ops::Index<i64> for PendingRecords {
    type Output = PendingRecord;

    fn index(&self, offset: i64) -> &PendingRecord {
        &self.records[offset]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::FetchPosition, session::state::Destination};

    fn keyed(offset: i64) -> PendingRecord {
        let record = Record::new(FetchPosition::at(offset), None, Some(b"key"), None, &[]);
        PendingRecord::new(Instant::now(), record)
    }

    #[test]
    fn a_record_can_be_settled_in_any_state_and_its_key_moves_on() {
        use Transition::*;
        let nacked = || Nacked {
            reason: "no".into(),
            due: Instant::now(),
            due_ms: 0,
        };
        let dead_letter = || DeadLetter("no".into());
        let paths = [
            vec![],
            vec![dead_letter()],
            vec![KeyFreed],
            vec![KeyFreed, Sent(2)],
            vec![KeyFreed, Sent(2), nacked()],
            vec![KeyFreed, Sent(2), nacked(), BackoffEnded],
            vec![KeyFreed, Sent(2), dead_letter(), WriteStarted],
            vec![KeyFreed, dead_letter(), WriteStarted, WriteFailed],
            vec![KeyFreed, NotDue(Instant::now())],
            vec![KeyFreed, Sent(2), nacked(), ToRetryTopic],
        ];
        for path in paths {
            let now = Instant::now();
            let index = &mut RecordIndex::default();
            let mut pending = PendingRecords::default();
            for (offset, first) in (0..).zip([Sent(1), KeyTaken, KeyTaken]) {
                pending.insert(now, index, keyed(offset), first, true);
            }
            for transition in path {
                match transition {
                    KeyFreed => pending.settle(now, index, 0),
                    other => drop(pending.transition(now, index, 1, other)),
                }
            }
            pending.settle(now, index, 1);
            let is_free = pending[2].state() == RecordState::Due;
            assert_eq!(is_free, pending.get(0).is_none());

            pending.settle(now, index, 0);
            assert_eq!(pending[2].state(), RecordState::Due);
            pending.settle(now, index, 2);
            let by_state = &pending.by_state;
            let totals = [by_state.awaited, by_state.held_bytes, index.window_bytes];
            assert_eq!(totals, [0; 3]);
            assert!(by_state.unsent.is_empty() && by_state.retry_due.is_empty());
            assert_eq!((index.next_timer(), index.waiting_in_window), (None, 0));
            for to in [Destination::DeadLetters, Destination::Retries] {
                assert_eq!(index.next_to_forward(to), None);
            }
            assert!(index.failed.is_empty() && index.oldest_in_flight().is_none());
            assert!(pending.keys.is_empty());
        }
    }
}
