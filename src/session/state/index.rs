//! Finds a session's pending records by state, across its partitions, and measures its window.
//!
//! Invariant: it follows from the records' states. Only [`RecordIndex::update`] changes the lists.

use std::{collections::BTreeSet, time::Instant};

use super::{
    ascending::Ascending,
    record::{Destination, PendingRecord, RecordState, WriteStep},
};
use crate::model::{Problem, Reason};

/// Identifies one assignment of a partition. Incremented on each assign or seek, so that results
/// for an earlier one are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AssignmentEpoch(pub(super) u64);

/// A pending record's partition and offset.
pub type RecordKey = (AssignmentEpoch, i64);

#[derive(Clone, Copy)]
pub struct InFlight {
    pub key: RecordKey,
    pub sent_at: Instant,
    /// When it was sent, or last extended.
    pub timer_start: Instant,
    /// How many bytes the session had sent before this record.
    bytes_before: u64,
}

/// By failed writes, so that records that Kafka keeps refusing cannot hold up new ones.
type ForwardQueue = BTreeSet<(u32, RecordKey)>;

#[derive(Default)]
pub struct RecordIndex {
    /// By delivery id.
    in_flight: Ascending<InFlight>,
    /// Records that wait for their due time, by that time.
    pub backoffs: BTreeSet<(Instant, RecordKey)>,
    /// Records that wait after a failed write, by the time of the next.
    write_timers: BTreeSet<(Instant, RecordKey)>,
    /// How many records of either kind are in the window.
    pub waiting_in_window: usize,
    forward_queues: [ForwardQueue; 2],
    /// Records that have failed, oldest first.
    pub failed: BTreeSet<(Instant, RecordKey)>,
    pub window_records: usize,
    pub window_bytes: usize,
    /// Of acks' outputs that are not yet written. They count against the window too.
    pub output_bytes: usize,
    /// The last delivery id.
    pub last_id: u64,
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
            RecordState::WaitingForKey | RecordState::Due | RecordState::Producing => {}
            RecordState::InFlight(id) if change == Change::Remove => {
                self.in_flight.remove(id as i64);
            }
            RecordState::InFlight(id) => {
                let in_flight = InFlight {
                    key,
                    sent_at: now,
                    timer_start: now,
                    bytes_before: self.sent_bytes,
                };
                self.in_flight.push(id as i64, in_flight);
                self.sent_bytes += pending.record.size() as u64;
                self.last_id = id;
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
        }
        if pending.is_in_window {
            change.count(&mut self.window_records, 1);
            change.count(&mut self.window_bytes, pending.size());
        }
    }

    pub fn next_timer(&self) -> Option<(Instant, RecordKey)> {
        let timers = [self.backoffs.first(), self.write_timers.first()];
        timers.into_iter().flatten().min().copied()
    }

    /// With the number of its writes that have failed.
    pub fn next_to_forward(&self, to: Destination) -> Option<(u32, RecordKey)> {
        self.forward_queues[to as usize].first().copied()
    }

    /// Panics unless the delivery is in flight.
    pub fn restart_timer(&mut self, now: Instant, id: u64) {
        self.in_flight[id as i64].timer_start = now;
    }

    pub fn in_flight(&self, id: u64) -> Option<RecordKey> {
        Some(self.in_flight.get(id as i64)?.key)
    }

    /// The records in flight whose delivery id is at least `id`, in order.
    pub fn in_flight_from(&self, id: u64) -> impl Iterator<Item = (u64, &InFlight)> {
        (self.in_flight.iter_from(id as i64)).map(|(id, in_flight)| (id as u64, in_flight))
    }

    pub fn in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    pub fn oldest_in_flight(&self) -> Option<(u64, &InFlight)> {
        let (id, in_flight) = self.in_flight.first()?;
        Some((id as u64, in_flight))
    }

    pub fn bytes_sent_since(&self, in_flight: &InFlight) -> u64 {
        self.sent_bytes - in_flight.bytes_before
    }

    pub fn check_sent(&self, command: &str, ids: impl Iterator<Item = u64>) -> Result<(), Problem> {
        check_sent(command, ids, self.last_id)
    }
}

/// One id that was never sent refuses its whole `command`.
pub fn check_sent(
    command: &str,
    mut ids: impl Iterator<Item = u64>,
    last: u64,
) -> Result<(), Problem> {
    ids.find(|&id| id == 0 || id > last).map_or(Ok(()), |id| {
        Err(Reason::UnknownId.because(format!(
            "id {id} was never sent, so nothing in this {command} counts; ids count up from 1, are \
             not offsets, and have reached {last}"
        )))
    })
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
