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
    index::{AssignmentEpoch, Change, RecordIndex},
    record::{PendingRecord, RecordState, Transition, WriteStep},
};
use crate::model::{Record, RetryState};

#[derive(Default)]
pub struct PendingRecords {
    records: Ascending<PendingRecord>,
    pub by_state: ByState,
    next_sequence: u64,
    /// For `one_per_key`: the offsets of each key's pending records, in order.
    keys: HashMap<Box<[u8]>, VecDeque<i64>>,
    /// From the last owner's commit.
    pub inherited: RetryState,
    /// Counts changes to [`PendingRecords::retry_state`], each of which needs a commit.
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
            RecordState::Due if pending.was_sent => change.list(&mut self.retry_due, offset),
            RecordState::Due => {
                change.list(&mut self.unsent, offset);
                change.list(&mut self.first_due, offset);
            }
            RecordState::InFlight(_)
            | RecordState::DeadLettering(0, _)
            | RecordState::DeadLettering(_, WriteStep::Writing) => {
                change.count(&mut self.awaited, 1);
            }
            RecordState::Backoff(_) | RecordState::DeadLettering(..) => {}
        }
        if !pending.was_sent {
            let bytes = pending.record.size() + size_of::<PendingRecord>();
            change.count(&mut self.held_bytes, bytes);
        }
    }
}

impl PendingRecords {
    pub fn new(epoch: AssignmentEpoch, inherited: RetryState) -> Self {
        let mut pending = Self {
            inherited,
            ..Self::default()
        };
        pending.by_state.epoch = epoch;
        pending
    }

    pub fn oldest(&self) -> Option<&PendingRecord> {
        self.records.first().map(|(_, pending)| pending)
    }

    pub fn get(&self, offset: i64) -> Option<&PendingRecord> {
        self.records.get(offset)
    }

    /// How many records a restart would repeat.
    pub fn ahead(&self) -> u64 {
        let unsent = self.by_state.unsent.len() as u64;
        (self.oldest()).map_or(0, |oldest| self.next_sequence - oldest.sequence - unsent)
    }

    pub fn is_key_taken(&self, record: &Record) -> bool {
        !self.keys.is_empty() && record.key().is_some_and(|key| self.keys.contains_key(key))
    }

    /// Adds a record that is due, and applies its `first` transition.
    pub fn insert(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        record: Record,
        first: Transition,
        orders_key: bool,
    ) -> &PendingRecord {
        let offset = record.position.offset;
        if let Some(key) = orders_key.then(|| record.key()).flatten() {
            self.keys.entry(key.into()).or_default().push_back(offset);
        }
        let mut pending = PendingRecord::new(now, record, self.next_sequence, &self.inherited);
        self.next_sequence += 1;
        pending.apply(now, first);
        self.by_state.update(now, index, &pending, Change::Add);
        self.records.push(offset, pending)
    }

    pub fn transition(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        offset: i64,
        transition: Transition,
    ) -> &PendingRecord {
        let pending = &mut self.records[offset];
        let retry_state = pending.retry_state();
        self.by_state.update(now, index, pending, Change::Remove);
        pending.apply(now, transition);
        self.by_state.update(now, index, pending, Change::Add);
        self.revision += u64::from(pending.retry_state() != retry_state);
        pending
    }

    /// Removes a record in whatever state it is, so that the commit may pass it. Does nothing for
    /// an offset that is not pending.
    pub fn settle(&mut self, now: Instant, index: &mut RecordIndex, offset: i64) {
        let Some(pending) = self.records.remove(offset) else {
            return;
        };
        self.by_state.update(now, index, &pending, Change::Remove);
        self.revision += u64::from(pending.retry_state() != Default::default());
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

    /// Drops every record unsettled. What was known of their retries stays as `inherited`.
    pub fn abandon(&mut self, now: Instant, index: &mut RecordIndex, next_offset: i64) {
        self.inherited = self.retry_state(next_offset);
        self.keys = HashMap::new();
        for (_, pending) in std::mem::take(&mut self.records).iter_from(0) {
            self.by_state.update(now, index, pending, Change::Remove);
        }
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

    /// For the commit's metadata. `next_offset` is the first that has not become pending.
    pub fn retry_state(&self, next_offset: i64) -> RetryState {
        let mut state = RetryState::default();
        if self.revision == 0 && self.inherited.is_empty() {
            return state;
        }
        let mut last: Option<&PendingRecord> = None;
        for (offset, pending) in self.records.iter_from(0) {
            let previous = (last.replace(pending))
                .filter(|previous| previous.sequence + 1 == pending.sequence)
                .map_or((0, false), PendingRecord::retry_state);
            match state.in_flight_at_disconnect.last_mut() {
                _ if !pending.was_in_flight_at_disconnect => {}
                Some(range) if previous.1 => *range = *range.start()..=offset,
                _ => state.in_flight_at_disconnect.push(offset..=offset),
            }
            match state.attempts.last_mut() {
                _ if pending.attempts == 0 => {}
                Some((range, _)) if previous.0 == pending.attempts => {
                    *range = *range.start()..=offset;
                }
                _ => state.attempts.push((offset..=offset, pending.attempts)),
            }
        }
        state.extend_from(&self.inherited, next_offset);
        state.bounded()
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
    use std::time::Duration;

    use super::*;
    use crate::model::FetchPosition;

    fn keyed(offset: i64) -> Record {
        Record::new(FetchPosition::at(offset), None, Some(b"key"), None, &[])
    }

    #[test]
    fn a_record_can_be_settled_in_any_state_and_its_key_moves_on() {
        use Transition::*;
        let nacked = || Nacked("no".into(), Some(Duration::ZERO));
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
            assert!(index.timers.is_empty() && index.dead_letter_queue.is_empty());
            assert!(index.failed.is_empty() && index.oldest_in_flight().is_none());
            assert!(pending.keys.is_empty());
        }
    }
}
