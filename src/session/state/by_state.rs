//! One partition's pending records by state, as offsets and totals.

use std::{collections::BTreeSet, time::Instant};

use super::{
    index::{AssignmentEpoch, Change, RecordIndex},
    record::{PendingRecord, RecordState, WriteStep},
};

#[derive(Default)]
pub struct ByState {
    pub epoch: AssignmentEpoch,
    /// Waiting for their key, or due for the first time.
    pub unsent: BTreeSet<i64>,
    pub first_due: BTreeSet<i64>,
    pub retry_due: BTreeSet<i64>,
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
