//! One partition's pending records by state, as offsets and totals.

use std::{collections::BTreeSet, time::Instant};

use super::{
    index::{AssignmentEpoch, Change, RecordIndex},
    record::{PendingRecord, RecordState, WriteStep},
};

#[derive(Default)]
pub struct ByState {
    pub epoch: AssignmentEpoch,
    /// Whether `sent` and `blocking` are kept, which only partition order needs.
    pub is_ordered: bool,
    /// Outside the window, and waiting for their key or due.
    pub unsent: BTreeSet<i64>,
    pub waiting_for_key: usize,
    /// Due outside the window, by whether they have failed in this session.
    pub untried_due: BTreeSet<i64>,
    pub failed_due: BTreeSet<i64>,
    /// Due inside the window.
    pub retry_due: BTreeSet<i64>,
    pub sent: BTreeSet<i64>,
    /// The records that later ones may not pass.
    pub blocking: BTreeSet<i64>,
    /// The records that a drain waits for.
    pub awaited: usize,
    /// The memory of the records that are outside the window.
    pub held_bytes: usize,
    /// The records that have an entry in the progress map.
    pub with_retry_state: usize,
}

impl ByState {
    pub fn update(
        &mut self,
        now: Instant,
        index: &mut RecordIndex,
        pending: &PendingRecord,
        change: Change,
    ) {
        let offset = pending.offset();
        index.update(now, (self.epoch, offset), pending, change);
        match pending.state() {
            RecordState::WaitingForKey => {
                change.list(&mut self.unsent, offset);
                change.count(&mut self.waiting_for_key, 1);
            }
            RecordState::Due if pending.is_in_window => change.list(&mut self.retry_due, offset),
            RecordState::Due => {
                change.list(&mut self.unsent, offset);
                match pending.failure {
                    None => change.list(&mut self.untried_due, offset),
                    Some(_) => change.list(&mut self.failed_due, offset),
                }
            }
            RecordState::InFlight(_)
            | RecordState::Producing(_)
            | RecordState::Forwarding(_, 0, _)
            | RecordState::Forwarding(.., WriteStep::Writing) => {
                change.count(&mut self.awaited, 1);
            }
            RecordState::Acked | RecordState::Backoff(_) | RecordState::Forwarding(..) => {}
        }
        if self.is_ordered && pending.state().is_sent() {
            change.list(&mut self.sent, offset);
        }
        let is_waiting = matches!(pending.state(), RecordState::Backoff(_));
        if self.is_ordered && (is_waiting || pending.failure.is_some()) {
            change.list(&mut self.blocking, offset);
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
