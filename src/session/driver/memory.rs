//! Counts a session's memory against the instance's budget, and slows the session when it is short.

use std::time::{Duration, Instant};

use super::Driver;
use crate::{
    memory::{MemoryBudget, RecordReservation, Reservation},
    model::limits::MIB,
    session::outbox,
};

/// No event tells a session that others have freed memory.
pub const THROTTLED_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The limit on unread replies and other events while the budget is short.
const UNREAD_BYTES_WHEN_SHORT: usize = 2 * MIB;

pub struct SessionMemory {
    records: RecordReservation,
    /// The reader's prefetch, and events that the client has not read.
    buffers: Reservation,
}

impl SessionMemory {
    pub fn new(budget: &MemoryBudget) -> Self {
        Self {
            records: budget.record_reservation(),
            buffers: budget.empty_reservation(),
        }
    }
}

impl Driver<'_> {
    pub(super) fn account_for_memory(&mut self, now: Instant, unread_bytes: usize) {
        self.memory
            .buffers
            .set(self.feed.prefetch_bytes() + unread_bytes);
        let allowed = self.memory.records.update(self.machine.memory());
        self.machine.limit_memory(allowed);
        if self.machine.is_throttled() && self.feed.has_more() {
            self.machine.report_throttling(now);
        }
        if unread_bytes > UNREAD_BYTES_WHEN_SHORT && self.seat.services.budget.is_short() {
            self.machine
                .broke(now, Err(outbox::unread(UNREAD_BYTES_WHEN_SHORT)));
        }
    }
}
