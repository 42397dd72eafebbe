//! Partition order: a record that fails holds back the later records of its partition.
//!
//! Invariants:
//! - Records are sent in the order of their offsets, and none is sent past one that has failed.
//! - When a record leaves the client unsettled, so does every later one, and the round rises.
//! - A new round begins only when the client has answered what is left of the last one, since it
//!   drops the records of lower rounds.

use std::time::Instant;

use super::{Pending, PendingRecords};
use crate::session::{
    api::HeldRecords,
    state::{
        index::RecordIndex,
        record::{RecordState, Transition},
        run::Run,
    },
};

/// What the client of an ordered partition has been sent since the last take-back.
#[derive(Clone, Copy)]
pub struct Round {
    /// It is unique in the session, so that it also rises after a Seek or a new assignment.
    pub number: u64,
    /// Earlier records that are still in flight belong to an earlier round.
    first_offset: i64,
}

impl Round {
    pub fn next(index: &mut RecordIndex, first_offset: i64) -> Self {
        index.last_round += 1;
        Self {
            number: index.last_round,
            first_offset,
        }
    }
}

impl PendingRecords {
    /// Set while the order holds records back: no later offset may be sent.
    pub fn last_sendable(&self) -> Option<i64> {
        let round = self.round?;
        match self.by_state.sent.first() {
            Some(&oldest) if oldest < round.first_offset => Some(oldest),
            _ => self.by_state.blocking.first().copied(),
        }
    }

    /// The client got these in an earlier round, so nothing follows them until they are answered.
    pub fn expect_held(&mut self, held: HeldRecords) {
        if let Some((round, last)) = self.round.as_mut().zip(held.0.keys().next_back()) {
            round.first_offset = last + 1;
        }
        self.held = held;
    }

    /// The oldest record outside the window that may be sent now.
    pub fn next_due(&self) -> Option<i64> {
        let due = [&self.by_state.untried_due, &self.by_state.failed_due];
        let next = *due.into_iter().filter_map(|list| list.first()).min()?;
        (self.last_sendable().is_none_or(|last| next <= last)).then_some(next)
    }

    /// Whether an ack of this record has to wait until earlier records are settled.
    pub fn is_ack_early(&self, offset: i64) -> bool {
        let is_earlier = |oldest: Pending| oldest.position().offset < offset;
        self.round.is_some() && self.oldest().is_some_and(is_earlier)
    }

    /// Begins a new round at `offset`. The later records that were sent lose no attempt.
    pub fn take_back_after(&mut self, now: Instant, index: &mut RecordIndex, offset: i64) {
        if self.round.is_none() {
            return;
        }
        self.round = Some(Round::next(index, offset));
        self.held = HeldRecords::default();
        while let Some(&first) = self.runs.keys().next() {
            self.separate(index, first, Run::first);
        }
        while let Some(&later) = self.by_state.sent.last().filter(|&&last| last > offset) {
            self.apply(now, index, later, Transition::TakenBack);
        }
    }

    /// The oldest record, if its ack has only waited for earlier ones.
    pub(super) fn next_early_ack(&self) -> Option<i64> {
        self.round?;
        let oldest = self.oldest()?;
        (oldest.state() == RecordState::Acked).then(|| oldest.position().offset)
    }
}
