//! Finds a session's pending records by state, across its partitions, and measures its window.
//!
//! Invariant: it follows from the records' states. Only a partition's pending records change the lists.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    record::{Destination, PendingRecord, RecordState, WriteStep},
    run::Run,
};
use crate::model::{Problem, Reason};

/// Identifies one assignment of a partition. Incremented on each assign or seek, so that results
/// for an earlier one are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AssignmentEpoch(pub(super) u64);

/// A pending record's partition and offset.
pub type RecordKey = (AssignmentEpoch, i64);

/// A delivery's id, and its record.
pub type Sent = (u64, RecordKey);

#[derive(Clone, Copy)]
pub struct InFlight {
    pub key: RecordKey,
    pub sent_at: Instant,
    /// When it was sent, or last extended.
    pub timer_start: Instant,
}

#[derive(Clone, Copy)]
pub struct SentRun {
    /// The key of the record with which the run began.
    pub key: RecordKey,
    pub sent_at: Instant,
    /// How many bytes the session had sent in earlier runs.
    bytes_before: u64,
}

/// By failed writes, so that records that Kafka keeps refusing cannot hold up new ones.
type ForwardQueue = BTreeSet<(u32, RecordKey)>;

#[derive(Default)]
pub struct RecordIndex {
    /// By each run's first delivery id.
    runs: BTreeMap<u64, SentRun>,
    records_in_runs: usize,
    /// The records in flight that have a state of their own, by delivery id.
    in_flight: BTreeMap<u64, InFlight>,
    /// The records with a state of their own that were settled since a queue's locks, or a receipt, last
    /// took this list. Unset if there are neither.
    pub settled: Option<Vec<RecordKey>>,
    /// How many records wait for room in the window.
    pub due_outside_window: usize,
    /// How many of those have not failed in this session.
    pub untried_due: usize,
    /// Records that wait for their due time, by that time.
    pub backoffs: BTreeSet<(Instant, RecordKey)>,
    /// Records that wait after a failed write, by the time of the next.
    write_timers: BTreeSet<(Instant, RecordKey)>,
    /// How many records of either kind are in the window.
    pub waiting_in_window: usize,
    forward_queues: [ForwardQueue; 2],
    /// Records that have failed, oldest first.
    pub failed: BTreeSet<(Instant, RecordKey)>,
    pub failed_outside_window: usize,
    pub window_records: usize,
    pub window_bytes: usize,
    /// Of acks' outputs that are not yet written. They count against the window too.
    pub output_bytes: usize,
    /// The last delivery id.
    pub last_id: u64,
    pub last_round: u64,
    sent_bytes: u64,
}

impl RecordIndex {
    /// Adds the record to the lists of its state, or removes it from them.
    pub fn update(
        &mut self,
        now: Instant,
        key: RecordKey,
        pending: &PendingRecord,
        change: Change,
    ) {
        match pending.state() {
            RecordState::WaitingForKey | RecordState::Producing(_) | RecordState::Acked => {}
            RecordState::Due if pending.is_in_window => {}
            RecordState::Due => {
                change.count(&mut self.due_outside_window, 1);
                change.count(&mut self.untried_due, pending.failure.is_none().into());
            }
            RecordState::InFlight(id) if change == Change::Remove => {
                self.in_flight.remove(&id);
            }
            RecordState::InFlight(id) => {
                let in_flight = InFlight {
                    key,
                    sent_at: now,
                    timer_start: now,
                };
                self.in_flight.insert(id, in_flight);
                self.last_id = self.last_id.max(id);
            }
            RecordState::Backoff(end) => {
                change.list(&mut self.backoffs, (end, key));
                change.count(&mut self.waiting_in_window, pending.is_in_window.into());
            }
            RecordState::Forwarding(.., WriteStep::Backoff(end)) => {
                change.list(&mut self.write_timers, (end, key));
                change.count(&mut self.waiting_in_window, pending.is_in_window.into());
            }
            RecordState::Forwarding(to, failures, WriteStep::Queued) => {
                change.list(&mut self.forward_queues[to as usize], (failures, key));
            }
            RecordState::Forwarding(.., WriteStep::Writing) => {}
        }
        if pending.failure.is_some() {
            change.list(&mut self.failed, (pending.since, key));
            change.count(
                &mut self.failed_outside_window,
                (!pending.is_in_window).into(),
            );
        }
        if pending.is_in_window {
            change.count(&mut self.window_records, 1);
            change.count(&mut self.window_bytes, pending.size());
        }
    }

    pub fn add_run(&mut self, key: RecordKey, run: &Run, bytes: usize) {
        let sent = SentRun {
            key,
            sent_at: run.sent_at,
            bytes_before: self.sent_bytes,
        };
        self.runs.insert(run.first_id, sent);
        self.sent_bytes += bytes as u64;
        self.last_id += run.records.len() as u64;
        self.records_in_runs += run.records.len();
        self.window_records += run.records.len();
        self.window_bytes += bytes;
    }

    /// For `count` records that have left the run.
    pub fn shrink_run(&mut self, run: &Run, count: usize, bytes: usize) {
        self.records_in_runs -= count;
        self.window_records -= count;
        self.window_bytes -= bytes;
        if run.first().is_none() {
            self.runs.remove(&run.first_id);
        }
    }

    /// The runs that begin at this delivery id or before it, in order.
    pub fn runs_through(&self, id: u64) -> impl DoubleEndedIterator<Item = SentRun> {
        self.runs.range(..=id).map(|(_, &run)| run)
    }

    pub fn oldest_run(&self) -> Option<SentRun> {
        self.runs.values().next().copied()
    }

    pub fn bytes_sent_since(&self, run: SentRun) -> u64 {
        self.sent_bytes - run.bytes_before
    }

    pub fn next_timer(&self) -> Option<(Instant, RecordKey)> {
        let timers = [self.backoffs.first(), self.write_timers.first()];
        timers.into_iter().flatten().min().copied()
    }

    /// With the number of its writes that have failed.
    pub fn next_to_forward(&self, to: Destination) -> Option<(u32, RecordKey)> {
        self.forward_queues[to as usize].first().copied()
    }

    pub fn restart_timer(&mut self, now: Instant, id: u64) {
        (self.in_flight.entry(id)).and_modify(|in_flight| in_flight.timer_start = now);
    }

    /// The records in flight that have a state of their own, by delivery id.
    pub fn in_flight(&self) -> &BTreeMap<u64, InFlight> {
        &self.in_flight
    }

    /// In runs, and on their own.
    pub fn in_flight_count(&self) -> usize {
        self.records_in_runs + self.in_flight.len()
    }

    /// One id that was never sent refuses its whole `command`.
    pub fn check_sent(
        &self,
        command: &str,
        mut ids: impl Iterator<Item = u64>,
    ) -> Result<(), Problem> {
        let last = self.last_id;
        ids.find(|&id| id == 0 || id > last).map_or(Ok(()), |id| {
            Err(Reason::UnknownId.because(format!(
                "id {id} was never sent, so nothing in this {command} counts; ids count up from 1, are \
                 not offsets, and have reached {last}"
            )))
        })
    }
}

/// Whether a record enters or leaves a state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Add,
    Remove,
}

impl Change {
    pub fn list<T: Ord>(self, list: &mut BTreeSet<T>, item: T) {
        match self {
            Self::Add => list.insert(item),
            Self::Remove => list.remove(&item),
        };
    }

    pub fn count(self, counter: &mut usize, amount: usize) {
        match self {
            Self::Add => *counter += amount,
            Self::Remove => *counter -= amount,
        }
    }
}
