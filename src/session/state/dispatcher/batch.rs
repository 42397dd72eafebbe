//! A batch of one partition while it is being filled.

use std::time::Instant;

use bytes::Bytes;

use crate::session::{
    api::{self, Deliveries},
    state::{
        actions::{Action, Actions},
        index::RecordIndex,
        partition::PartitionState,
        record::Transition,
    },
};

const BATCH_BYTES: usize = 256 * 1024;
/// What `urgent` and `overtakes` take in a message.
const HINT_FRAMING: usize = 4;

#[derive(Default)]
pub struct Batch {
    pub parts: Vec<Deliveries>,
    pub bytes: usize,
    /// The most that the client can take in one message.
    pub max_bytes: usize,
    /// Set if it is isolated: the most records that it may have.
    pub limit: Option<usize>,
    /// Nothing else may be in flight beside it.
    pub is_exclusive: bool,
    /// The window has no room for the next record, though it has fewer records than it allows.
    pub fills_window: bool,
    /// It passes the client's surplus.
    pub is_pass: bool,
}

impl Batch {
    pub fn has_room_for(&self, size: usize) -> bool {
        self.bytes == 0 || self.bytes + size <= self.max_bytes.min(BATCH_BYTES)
    }

    /// Whether a record that may be in a batch of at most `limit` can join. If so, the batch keeps
    /// that limit. Records with a limit and those without never mix.
    pub fn admits(&mut self, limit: Option<u32>) -> bool {
        let limit = limit.map(|limit| limit as usize);
        if !self.parts.is_empty() && limit.is_some() != self.limit.is_some() {
            return false;
        }
        let limit = limit.into_iter().chain(self.limit).min();
        let has_room = limit.is_none_or(|limit| self.parts.len() < limit);
        if has_room {
            self.limit = limit;
        }
        has_room
    }

    /// Adds a record that is due, under the next delivery id.
    pub fn add(
        &mut self,
        now: Instant,
        state: &mut PartitionState,
        index: &mut RecordIndex,
        offset: i64,
    ) {
        let id = index.last_id + 1;
        let pending = (state.pending).transition(now, index, offset, Transition::Sent(id));
        self.bytes += pending.size();
        self.parts.push(Deliveries {
            first_id: id,
            records: [pending.record.clone()].into(),
            retries: pending.retry.attempts,
            origin: pending.origin.clone(),
        });
    }

    pub fn send(self, state: &PartitionState, room: &mut usize, actions: &mut Actions) {
        if self.parts.is_empty() {
            return;
        }
        *room = room.saturating_sub(self.bytes);
        let holds_others_up = self.fills_window
            || state.pending.by_state.waiting_for_key > 0
            || state.pending.last_sendable().is_some();
        // A hint must not cost a record its place in the client's largest message.
        let has_room = self.bytes + HINT_FRAMING <= self.max_bytes;
        actions.push(Action::Deliver(api::Batch {
            partition: state.id.name.clone(),
            parts: self.parts,
            bytes: self.bytes,
            receipt: Bytes::new(),
            is_isolated: self.limit.is_some(),
            round: state.pending.round.map(|round| round.number),
            is_urgent: holds_others_up && has_room,
            overtakes: self.is_pass && state.pending.round.is_none() && has_room,
        }));
    }
}
