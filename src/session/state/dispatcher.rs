//! Chooses the records to send, and forms them into batches.
//!
//! Invariants:
//! - The window is never exceeded, unless one record alone is larger than it.
//! - No record is sent before its due time.
//! - With a retry policy, records that were in flight at several disconnects are redelivered in
//!   isolation: nothing else is in flight meanwhile. If the client fails again, the cause is among
//!   them.

use std::time::Instant;

use super::{
    actions::{Action, Actions},
    admission::Admission,
    clock::WallClock,
    index::{AssignmentEpoch, RecordIndex},
    notices::NoticeLimiter,
    partition::PartitionState,
    partitions::{HoldLimits, Partitions},
    record::{PendingRecord, Transition},
};
use crate::{
    model::{Disconnects, Reason},
    session::api::{self, Delivery, DeliveryConfig, Notice},
};

pub const BATCH_BYTES: usize = 256 * 1024;

pub struct Dispatcher {
    config: DeliveryConfig,
    pub admission: Admission,
    /// The last delivery id of the last isolated batch.
    isolated_id: u64,
    /// The next record needs isolation, and waits until nothing is in flight.
    awaits_isolation: bool,
    /// Records in flight with lower delivery ids have been detached from their shared buffers.
    next_to_detach: u64,
    notices: NoticeLimiter,
}

/// Why a batch has no more records.
#[derive(PartialEq, Eq)]
enum Stop {
    /// The batch is full, or the partition has nothing more to send.
    Done,
    WindowFull,
    NeedsIsolation,
}

struct Batch {
    deliveries: Vec<Delivery>,
    bytes: usize,
    /// The most that the client can take in one message.
    max_bytes: usize,
    /// The most new records that it can get.
    available: usize,
    /// Set if it is isolated: the most records that it may have.
    isolation: Option<usize>,
}

/// What one call of [`Dispatcher::send_new`] works with.
#[derive(Clone, Copy)]
struct Round {
    now: Instant,
    clock: WallClock,
    hold_limits: HoldLimits,
}

impl Batch {
    fn has_room_for(&self, size: usize) -> bool {
        self.bytes == 0 || self.bytes + size <= self.max_bytes.min(BATCH_BYTES)
    }

    fn add(&mut self, id: u64, pending: &PendingRecord) {
        if self.deliveries.is_empty() {
            self.deliveries
                .reserve((BATCH_BYTES / pending.size()).min(self.available));
        }
        self.bytes += pending.size();
        self.deliveries.push(Delivery {
            id,
            retries: pending.retry.attempts,
            record: pending.record.clone(),
            origin: pending.origin.clone(),
        });
    }

    fn send(self, state: &PartitionState, room: &mut usize, actions: &mut Actions) {
        if !self.deliveries.is_empty() {
            *room = room.saturating_sub(self.bytes);
            actions.push(Action::Deliver(api::Batch {
                partition: state.id.name.clone(),
                deliveries: self.deliveries,
                is_isolated: self.isolation.is_some(),
            }));
        }
    }
}

impl Dispatcher {
    pub fn new(config: DeliveryConfig, admission: Admission) -> Self {
        Self {
            config,
            admission,
            isolated_id: 0,
            awaits_isolation: false,
            next_to_detach: 0,
            notices: NoticeLimiter::default(),
        }
    }

    /// Starts no batch once `room` bytes of them are made.
    pub fn dispatch(
        &mut self,
        now: Instant,
        mut room: usize,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        self.send_retries(now, &mut room, partitions, actions);
        let is_window_full = self.send_new(now, &mut room, partitions, actions);
        self.send_retries(now, &mut room, partitions, actions);

        let index = &partitions.index;
        let records = index.window_records;
        if index.waiting_in_window > 0
            && index.in_flight_count() == 0
            && (is_window_full || records >= self.config.window.max_records)
            && self.notices.allow(now, Reason::WindowFullOfNacks)
        {
            actions.notify(Notice::general(Reason::WindowFullOfNacks.because(format!(
                "{records} nacked records fill the window, so no new record is sent until one is \
                 acked or dead-lettered"
            ))));
        }
    }

    pub fn is_at_limit(&self, index: &RecordIndex) -> bool {
        self.config.limit == Some(index.last_id)
    }

    fn may_send(&self, room: usize, index: &RecordIndex) -> bool {
        let is_isolating = (index.oldest_in_flight()).is_some_and(|(id, _)| id <= self.isolated_id);
        room > 0 && !is_isolating && !self.is_at_limit(index)
    }

    fn new_batch(&self, state: &PartitionState) -> Batch {
        Batch {
            deliveries: Vec::new(),
            bytes: 0,
            max_bytes: self.admission.max_batch_bytes(state),
            available: state.queued_count().min(self.config.window.max_records),
            isolation: None,
        }
    }

    /// Retries are in the window already. They wait only so as not to starve an isolated record.
    fn send_retries(
        &self,
        now: Instant,
        room: &mut usize,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        while !self.awaits_isolation
            && self.may_send(*room, &partitions.index)
            && let Some(&epoch) = partitions.with_retries.first()
        {
            partitions.update(epoch, |state, index| {
                let mut batch = self.new_batch(state);
                while let Some(&offset) = state.pending.by_state.retry_due.first()
                    && batch.has_room_for(state.pending[offset].size())
                    && !self.is_at_limit(index)
                {
                    let id = index.last_id + 1;
                    let sent = Transition::Sent(id);
                    batch.add(id, state.pending.transition(now, index, offset, sent));
                }
                batch.send(state, room, actions);
            });
        }
    }

    /// Returns whether a record waits for room in the window.
    fn send_new(
        &mut self,
        now: Instant,
        room: &mut usize,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) -> bool {
        let round = Round {
            now,
            clock: partitions.clock,
            hold_limits: partitions.hold_limits(),
        };
        while self.may_send(*room, &partitions.index) {
            self.awaits_isolation = false;
            let Some(epoch) = partitions.send_order.front() else {
                break;
            };
            let (stop, is_empty) = partitions.update(epoch, |state, index| {
                let mut batch = self.new_batch(state);
                // A notice of a stop follows the records that came before it.
                let mut notices = Actions::default();
                let stop = self.fill(round, &mut batch, state, index, &mut notices);
                let is_empty = batch.deliveries.is_empty();
                if batch.isolation.is_some() {
                    self.isolated_id = index.last_id;
                }
                batch.send(state, room, actions);
                actions.append(notices);
                (stop, is_empty)
            });
            // It stays first, so that other records cannot starve a large or an isolated one.
            if is_empty && stop != Stop::Done {
                self.awaits_isolation = stop == Stop::NeedsIsolation;
                return stop == Stop::WindowFull;
            }
            requeue(partitions, epoch);
        }
        false
    }

    fn fill(
        &mut self,
        round: Round,
        batch: &mut Batch,
        state: &mut PartitionState,
        index: &mut RecordIndex,
        notices: &mut Actions,
    ) -> Stop {
        let now = round.now;
        while state.may_send() {
            let due = state.pending.by_state.first_due.first().copied();
            if due.is_none() && state.peek().is_none() {
                break;
            } else if index.window_records >= self.config.window.max_records
                || self.is_at_limit(index)
            {
                return Stop::WindowFull;
            } else if let Some(offset) = due {
                match self.add_due(round, batch, state, index, offset) {
                    Some(stop) => return stop,
                    None => continue,
                }
            }
            let plain = (state.peek()).filter(|record| self.admission.is_plain(state, record));
            let Some(size) = plain.map(|record| record.size()) else {
                (self.admission).admit(now, state, index, round.hold_limits, notices);
                continue;
            };
            if !self.fits_window(index, size) {
                return Stop::WindowFull;
            } else if self.admission.stop_if_too_far(now, state, notices)
                || !batch.has_room_for(size)
                || batch.isolation.is_some()
            {
                break;
            }
            let id = index.last_id + 1;
            let pending = PendingRecord::new(now, state.dequeue());
            let orders_key = self.config.one_per_key;
            batch.add(
                id,
                (state.pending).insert(now, index, pending, Transition::Sent(id), orders_key),
            );
        }
        Stop::Done
    }

    /// For a pending record that has not been in the window. Returns why the batch ends, if it does.
    fn add_due(
        &self,
        round: Round,
        batch: &mut Batch,
        state: &mut PartitionState,
        index: &mut RecordIndex,
        offset: i64,
    ) -> Option<Stop> {
        let now = round.now;
        let pending = &state.pending[offset];
        let size = pending.size();
        let due = (pending.retry.due_ms).map(|millis| round.clock.instant_at(millis));
        let later = due.filter(|&due| now < due);
        let needs_window = later.is_none() || pending.origin.is_none();
        if needs_window && !self.fits_window(index, size) {
            return Some(Stop::WindowFull);
        } else if let Some(due) = later {
            (state.pending).transition(now, index, offset, Transition::NotDue(due));
            return None;
        }
        let own_limit = match pending.retry.disconnects {
            Disconnects::Several(limit) if self.config.has_retry_policy => {
                Some(limit.max(1) as usize)
            }
            _ => None,
        };
        let limit = match (own_limit, batch.isolation) {
            (Some(_), None) if index.in_flight_count() > 0 => return Some(Stop::NeedsIsolation),
            (None, Some(_)) => return Some(Stop::Done),
            (Some(own), Some(limit)) => Some(own.min(limit)),
            (own, None) => own,
        };
        if !batch.has_room_for(size) || limit.is_some_and(|limit| batch.deliveries.len() >= limit) {
            return Some(Stop::Done);
        }
        batch.isolation = limit;
        let id = index.last_id + 1;
        batch.add(
            id,
            (state.pending).transition(now, index, offset, Transition::Sent(id)),
        );
        None
    }

    fn fits_window(&self, index: &RecordIndex, size: usize) -> bool {
        index.window_records == 0
            || index.window_bytes + index.output_bytes + size <= self.config.window.max_bytes
    }

    /// Small records share buffers, so one that stays in flight would keep its neighbours in
    /// memory. This copies each one that is still in flight `bytes` after it was sent.
    pub fn detach_old_records(&mut self, partitions: &mut Partitions, bytes: usize) {
        loop {
            let index = &partitions.index;
            let next = index.in_flight_from(self.next_to_detach).next();
            let old = next.filter(|(_, record)| index.bytes_sent_since(record) > bytes as u64);
            let Some((id, (epoch, offset))) = old.map(|(id, record)| (id, record.key)) else {
                return;
            };
            self.next_to_detach = id + 1;
            partitions.update(epoch, |state, _| state.pending.detach(offset));
        }
    }
}

/// Moves the first partition to the back of the send order, if it has more to send.
fn requeue(partitions: &mut Partitions, epoch: AssignmentEpoch) {
    partitions.send_order.pop_front();
    partitions.update(epoch, |_, _| {});
}
