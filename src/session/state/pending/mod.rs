//! One partition's pending records, and the order in which they may be sent.
//!
//! Invariants:
//! - A pending record is either in a [`Run`] or has a state of its own, never both.
//! - A record with a state of its own is in the lists of that state, here and in the session's
//!   [`RecordIndex`].
//! - With key order, only the oldest pending record of a key may be sent.

mod order;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use itertools::Itertools;
use order::Round;

use super::{
    by_state::ByState,
    clock::WallClock,
    index::{AssignmentEpoch, Change, RecordIndex},
    keys::Keys,
    record::{PendingRecord, RecordState, Transition},
    run::Run,
};
use crate::{
    model::{FetchPosition, ProgressMap, Record, RetryBacklog},
    session::api::HeldRecords,
};

#[derive(Default)]
pub struct PendingRecords {
    /// By the offset of each run's first record.
    runs: BTreeMap<i64, Run>,
    /// The records that have a state of their own, by offset.
    records: BTreeMap<i64, Box<PendingRecord>>,
    count: u64,
    pub by_state: ByState,
    next_sequence: u64,
    pub keys: Keys,
    /// These become pending once they are fetched.
    pub held: HeldRecords,
    /// Set under partition order.
    pub round: Option<Round>,
    /// The offset after the highest that is settled.
    settled_end: i64,
    /// Counts the changes that need a commit even if the commit position stays.
    pub revision: u64,
}

/// A pending record of either kind.
#[derive(Clone, Copy)]
pub enum Pending<'a> {
    /// With its place in the run.
    InRun(&'a Run, usize),
    Own(&'a PendingRecord),
}

impl Pending<'_> {
    pub fn position(self) -> FetchPosition {
        match self {
            Self::InRun(run, place) => run.records[place].position,
            Self::Own(pending) => pending.record.position,
        }
    }

    pub fn state(self) -> RecordState {
        match self {
            Self::InRun(run, place) => RecordState::InFlight(run.id(place)),
            Self::Own(pending) => pending.state(),
        }
    }

    pub fn is_in_window(self) -> bool {
        !matches!(self, Self::Own(pending) if !pending.is_in_window)
    }

    fn sequence(self) -> u64 {
        match self {
            Self::InRun(run, place) => run.first_sequence + place as u64,
            Self::Own(pending) => pending.sequence,
        }
    }
}

impl PendingRecords {
    pub fn new(epoch: AssignmentEpoch, is_ordered: bool, index: &mut RecordIndex) -> Self {
        let mut pending = Self {
            round: is_ordered.then(|| Round::next(index, i64::MIN)),
            ..Self::default()
        };
        (pending.by_state.epoch, pending.by_state.is_ordered) = (epoch, is_ordered);
        pending
    }

    pub fn oldest(&self) -> Option<Pending<'_>> {
        let in_run =
            (self.runs.values().next()).and_then(|run| Some(Pending::InRun(run, run.first()?)));
        let own = self.own_records().next().map(Pending::Own);
        (in_run.into_iter().chain(own)).min_by_key(|pending| pending.position().offset)
    }

    pub fn find(&self, offset: i64) -> Option<Pending<'_>> {
        self.get(offset).map(Pending::Own).or_else(|| {
            let (_, run) = self.runs.range(..=offset).next_back()?;
            Some(Pending::InRun(run, run.place_of_offset(offset)?))
        })
    }

    /// Unset unless the record has a state of its own.
    pub fn get(&self, offset: i64) -> Option<&PendingRecord> {
        self.records.get(&offset).map(Box::as_ref)
    }

    pub fn own_records(&self) -> impl Iterator<Item = &PendingRecord> {
        self.records.values().map(Box::as_ref)
    }

    /// The records that are sent and not settled, each with its delivery id if an ack could still count.
    pub fn deliveries(&self) -> impl Iterator<Item = (FetchPosition, Option<u64>)> {
        let in_runs = (self.runs.values()).flat_map(|run| {
            run.places()
                .map(|at| (run.records[at].position, Some(run.id(at))))
        });
        let sent = self.own_records().filter(|it| it.state().is_sent());
        in_runs.chain(sent.map(|pending| match pending.state() {
            RecordState::InFlight(id) => (pending.record.position, Some(id)),
            _ => (pending.record.position, None),
        }))
    }

    /// `first` is the offset at which the run begins.
    pub fn run(&self, first: i64) -> &Run {
        &self.runs[&first]
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// How many records have left the queue from the oldest pending one on.
    pub fn taken(&self) -> u64 {
        (self.oldest()).map_or(0, |oldest| self.next_sequence - oldest.sequence())
    }

    /// Adds records that are being sent, with the next delivery ids.
    pub fn insert_run(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        records: Arc<[Record]>,
        bytes: usize,
    ) {
        let count = records.len();
        let run = Run::new(now, records, index.last_id + 1, self.next_sequence);
        index.add_run((self.by_state.epoch, run.offset(0)), &run, bytes);
        self.next_sequence += count as u64;
        self.count += count as u64;
        self.by_state.awaited += count;
        self.runs.insert(run.offset(0), run);
    }

    /// Adds a record that is due, and applies its `first` transition.
    pub fn insert(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        mut pending: PendingRecord,
        first: Transition,
    ) {
        pending.sequence = self.next_sequence;
        self.next_sequence += 1;
        self.revision += u64::from(pending.origin.is_some());
        pending.apply(now, first);
        self.add(now, index, pending);
    }

    fn add(&mut self, now: Instant, index: &mut RecordIndex, pending: PendingRecord) {
        self.by_state.update(now, index, &pending, Change::Add);
        self.count += 1;
        self.records.insert(pending.offset(), pending.into());
    }

    /// Removes records from the run that begins at offset `first`, for as long as `next` gives the
    /// place of one. Each is shown to `on_removed`.
    #[inline]
    fn remove_from_run(
        &mut self,
        index: &mut RecordIndex,
        first: i64,
        mut next: impl FnMut(&Run) -> Option<usize>,
        mut on_removed: impl FnMut(&mut Keys, &Run, usize),
    ) {
        let Some(run) = self.runs.get_mut(&first) else {
            unreachable!("no run begins at offset {first}");
        };
        let (mut count, mut bytes) = (0, 0);
        while let Some(place) = next(run) {
            count += 1;
            bytes += run.remove(place).size();
            on_removed(&mut self.keys, run, place);
        }
        self.count -= count as u64;
        self.by_state.awaited -= count;
        index.shrink_run(run, count, bytes);
        if run.first().is_none() {
            self.runs.remove(&first);
        }
    }

    /// Settles the records of a run that `next` gives the places of.
    pub fn settle_in_run(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        first: i64,
        next: impl FnMut(&Run) -> Option<usize>,
    ) {
        let mut end = None;
        let mut freed = Vec::new();
        self.remove_from_run(index, first, next, |keys, run, place| {
            end = end.max(Some(run.offset(place) + 1));
            freed.extend(keys.remove(&run.records[place]));
        });
        if let Some(end) = end {
            self.on_settled(now, index, end, freed);
            self.settle_early_acks(now, index);
        }
    }

    /// Gives a state of its own to each record of a run that `next` gives the place of. They stay
    /// in flight.
    pub fn separate(
        &mut self,
        index: &mut RecordIndex,
        first: i64,
        next: impl FnMut(&Run) -> Option<usize>,
    ) {
        let mut separated = Vec::new();
        self.remove_from_run(index, first, next, |_, run, place| {
            let mut pending = PendingRecord::new(run.sent_at, &run.records[place]);
            pending.sequence = Pending::InRun(run, place).sequence();
            pending.apply(run.sent_at, Transition::Sent(run.id(place)));
            separated.push(pending);
        });
        for pending in separated {
            self.add(pending.since, index, pending);
        }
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
        // A disconnect marks every record in flight, so none is taken back unmarked.
        let may_take_back = self.by_state.sent.contains(&offset)
            && !matches!(transition, Transition::Disconnected { .. });
        let state = self.apply(now, index, offset, transition);
        if may_take_back && !state.is_sent() {
            self.take_back_after(now, index, offset);
        }
        &self[offset]
    }

    fn apply(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        offset: i64,
        transition: Transition,
    ) -> RecordState {
        let Some(pending) = self.records.get_mut(&offset) else {
            unreachable!("offset {offset} has no state of its own");
        };
        let stored_state = pending.stored_state();
        self.by_state.update(now, index, pending, Change::Remove);
        pending.apply(now, transition);
        // A partition that is held back leaves the window to the others.
        if self.round.is_some() && !pending.state().is_sent() {
            pending.apply(now, Transition::LeftWindow);
        }
        self.by_state.update(now, index, pending, Change::Add);
        // The commit of a retry partition says how many of its records are due.
        self.revision +=
            u64::from(pending.stored_state() != stored_state || pending.origin.is_some());
        pending.state()
    }

    /// Removes a record in whatever state it is, so that the commit may pass it. Does nothing for
    /// an offset that is not pending.
    pub fn settle(&mut self, now: Instant, index: &mut RecordIndex, offset: i64) {
        if let Some(Pending::InRun(run, _)) = self.find(offset) {
            let first = run.offset(0);
            self.settle_in_run(now, index, first, |run| run.place_of_offset(offset));
        } else {
            self.settle_own(now, index, offset);
            self.settle_early_acks(now, index);
        }
    }

    fn settle_early_acks(&mut self, now: Instant, index: &mut RecordIndex) {
        while let Some(offset) = self.next_early_ack() {
            self.settle_own(now, index, offset);
        }
    }

    fn settle_own(&mut self, now: Instant, index: &mut RecordIndex, offset: i64) {
        if let Some(pending) = self.records.remove(&offset) {
            self.by_state.update(now, index, &pending, Change::Remove);
            self.count -= 1;
            if let Some(settled) = &mut index.settled {
                settled.push((self.by_state.epoch, offset));
            }
            let freed = self.keys.remove(&pending.record);
            self.on_settled(now, index, offset + 1, freed);
        }
    }

    /// `freed` has the records that are now the oldest of their keys.
    fn on_settled(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        end: i64,
        freed: impl IntoIterator<Item = i64>,
    ) {
        self.revision += 1;
        self.settled_end = self.settled_end.max(end);
        for offset in freed {
            if self.get(offset).map(PendingRecord::state) == Some(RecordState::WaitingForKey) {
                self.transition(now, index, offset, Transition::KeyFreed);
            }
        }
    }

    /// Drops every record unsettled. Returns the delivery ids of those that were in flight.
    pub fn abandon(&mut self, now: Instant, index: &mut RecordIndex) -> Vec<u64> {
        (self.keys, self.held) = Default::default();
        let mut ids = Vec::new();
        while let Some(&first) = self.runs.keys().next() {
            self.remove_from_run(index, first, Run::first, |_, run, place| {
                ids.push(run.id(place))
            });
        }
        for pending in std::mem::take(&mut self.records).values() {
            self.by_state.update(now, index, pending, Change::Remove);
            if let RecordState::InFlight(id) = pending.state() {
                ids.push(id);
            }
        }
        self.count = 0;
        ids
    }

    /// What is known from the oldest pending record on, without leader epochs.
    pub fn progress(&self) -> ProgressMap {
        let mut map = ProgressMap::default();
        let Some(mut next) = self.oldest().map(|oldest| oldest.position().offset) else {
            return map;
        };
        let has_retry_states = self.by_state.with_retry_state > 0;
        let own = (self.own_records())
            .take_while(|pending| has_retry_states || pending.offset() < self.settled_end)
            .map(|pending| (pending.offset(), pending.stored_state()));
        let in_runs = (self.runs.values())
            .flat_map(|run| run.places().map(|place| (run.offset(place), None)))
            .take_while(|&(offset, _)| offset < self.settled_end);
        for (offset, state) in own.merge_by(in_runs, |a, b| a.0 < b.0) {
            map.settle(next..offset.min(self.settled_end));
            next = offset + 1;
            if let Some(state) = state {
                map.retries.insert(offset..next, state);
            }
        }
        map.settle(next..self.settled_end);
        map
    }

    pub fn retry_backlog(&self, clock: WallClock) -> RetryBacklog {
        let due_times = self
            .own_records()
            .filter_map(|pending| match pending.state() {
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
        &self.records[&offset]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::FetchPosition, session::state::Destination};

    fn keyed(offset: i64) -> PendingRecord {
        let record = Record::new(FetchPosition::at(offset), None, Some(b"key"), None, &[]);
        PendingRecord::new(Instant::now(), &record)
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
                let record = keyed(offset);
                pending.keys.add(&record.record);
                pending.insert(now, index, record, first);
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
            assert!(index.failed.is_empty() && index.in_flight_count() == 0);
            assert!(!pending.keys.is_taken(&keyed(0).record));
        }
    }
}
