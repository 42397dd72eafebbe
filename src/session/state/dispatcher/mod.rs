//! Chooses the records to send, and forms them into batches.
//!
//! Invariants:
//! - The window is never exceeded, unless one record alone is larger than it, or is a probe. An
//!   automatic one may have shrunk below what is in flight.
//! - No record is sent before its due time.
//! - With a retry policy, records that were in flight at several disconnects are redelivered in
//!   isolation: nothing else is in flight meanwhile. If the client fails again, the cause is among
//!   them.

mod batch;
mod probes;
mod surplus;

use std::time::Instant;

use batch::Batch;

use super::{
    actions::Actions,
    admission::Admission,
    clock::WallClock,
    index::{AssignmentEpoch, RecordIndex},
    notices::NoticeLimiter,
    partition::{PartitionState, Status},
    partitions::{HoldLimits, Partitions},
    record::Transition,
    window::WindowSize,
};
use crate::{
    model::{Disconnects, Reason},
    session::api::{Deliveries, DeliveryConfig, Notice, Order},
};

pub struct Dispatcher {
    config: DeliveryConfig,
    pub admission: Admission,
    /// The last delivery id of the last exclusive batch.
    isolated_id: u64,
    /// The next record needs isolation, and waits until nothing is in flight.
    awaits_isolation: bool,
    /// The last record that passed a surplus was a retry.
    has_passed_retry: bool,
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

/// Why a run has no more records.
enum RunEnd {
    Batch(Stop),
    /// The next record needs a state of its own.
    NotPlain,
    TooFar(Status),
}

/// What one round of sending works with.
#[derive(Clone, Copy)]
struct Turn {
    now: Instant,
    clock: WallClock,
    hold_limits: HoldLimits,
    window_size: WindowSize,
    window_share: usize,
    /// One record may pass the client's surplus.
    is_pass: bool,
}

impl Turn {
    fn new(now: Instant, partitions: &Partitions, is_pass: bool) -> Self {
        Self {
            now,
            clock: partitions.clock,
            hold_limits: partitions.hold_limits(),
            window_size: partitions.window_size,
            window_share: if is_pass {
                1
            } else {
                partitions.window_share()
            },
            is_pass,
        }
    }

    fn room(&self, index: &RecordIndex) -> usize {
        self.window_size.room(index).max(self.is_pass.into())
    }
}

impl Dispatcher {
    pub fn new(config: DeliveryConfig, admission: Admission) -> Self {
        Self {
            config,
            admission,
            isolated_id: 0,
            awaits_isolation: false,
            has_passed_retry: false,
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
        self.pass_surplus(now, &mut room, partitions, actions);

        let index = &partitions.index;
        let records = index.window_records;
        if index.waiting_in_window > 0
            && index.in_flight_count() == 0
            && (is_window_full || partitions.is_window_full())
            && self.notices.allow(now, Reason::WindowFullOfNacks)
        {
            actions.notify(Notice::general(Reason::WindowFullOfNacks.because(format!(
                "{records} nacked records fill the window, so no new record is sent until one is \
                 acked or dead-lettered"
            ))));
        }
    }

    /// For a session whose delivery ids follow `last_id`.
    pub fn count_limit_from(&mut self, last_id: u64) {
        self.config.limit = self.config.limit.map(|limit| limit.saturating_add(last_id));
    }

    pub fn is_at_limit(&self, index: &RecordIndex) -> bool {
        self.config.limit == Some(index.last_id)
    }

    fn may_send(&self, room: usize, index: &RecordIndex) -> bool {
        let is_isolating = index
            .in_flight()
            .range(..=self.isolated_id)
            .next()
            .is_some();
        room > 0 && !is_isolating && !self.is_at_limit(index)
    }

    fn new_batch(&self, state: &PartitionState, is_pass: bool) -> Batch {
        Batch {
            max_bytes: self.admission.max_batch_bytes(state),
            is_pass,
            ..Batch::default()
        }
    }

    /// Retries are in the window already. They wait only so as not to starve an isolated record, and
    /// to pass a surplus.
    fn send_retries(
        &self,
        now: Instant,
        room: &mut usize,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        while !self.awaits_isolation
            && self.may_send(*room, &partitions.index)
            && !partitions.window_size.has_surplus(&partitions.index)
            && let Some(&epoch) = partitions.with_retries.first()
        {
            self.send_retry_batch(now, (epoch, false), room, partitions, actions);
        }
    }

    fn send_retry_batch(
        &self,
        now: Instant,
        (epoch, is_pass): (AssignmentEpoch, bool),
        room: &mut usize,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) {
        partitions.update(epoch, |state, index| {
            let mut batch = self.new_batch(state, is_pass);
            while let Some(&offset) = state.pending.by_state.retry_due.first()
                && (!is_pass || batch.parts.is_empty())
                && batch.has_room_for(state.pending[offset].size())
                && !self.is_at_limit(index)
                && batch.admits(state.pending[offset].batch_limit)
            {
                batch.add(now, state, index, offset);
            }
            batch.send(state, room, actions);
        });
    }

    /// Returns whether a record waits for room in the window.
    fn send_new(
        &mut self,
        now: Instant,
        room: &mut usize,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) -> bool {
        let turn = Turn::new(now, partitions, false);
        while self.may_send(*room, &partitions.index) {
            self.awaits_isolation = false;
            let Some(epoch) = partitions.send_order.front() else {
                break;
            };
            let (stop, is_empty) = self.send_batch(turn, epoch, room, partitions, actions);
            // It stays first, so that other records cannot starve a large or an isolated one.
            if is_empty && stop != Stop::Done {
                self.awaits_isolation = stop == Stop::NeedsIsolation;
                return stop == Stop::WindowFull;
            }
            // The update puts the partition at the back of the order, if it has more to send.
            partitions.send_order.pop_front();
            partitions.update(epoch, |_, _| {});
        }
        false
    }

    /// Returns why the batch has ended, and whether it is empty.
    fn send_batch(
        &mut self,
        turn: Turn,
        epoch: AssignmentEpoch,
        room: &mut usize,
        partitions: &mut Partitions,
        actions: &mut Actions,
    ) -> (Stop, bool) {
        partitions.update(epoch, |state, index| {
            let mut batch = self.new_batch(state, turn.is_pass);
            // A notice of a stop follows the records that came before it.
            let mut notices = Actions::default();
            let stop = self.fill(turn, &mut batch, state, index, &mut notices);
            let is_empty = batch.parts.is_empty();
            batch.fills_window = stop == Stop::WindowFull && turn.room(index) > 0;
            if batch.is_exclusive {
                self.isolated_id = index.last_id;
            }
            batch.send(state, room, actions);
            actions.append(notices);
            (stop, is_empty)
        })
    }

    fn fill(
        &mut self,
        turn: Turn,
        batch: &mut Batch,
        state: &mut PartitionState,
        index: &mut RecordIndex,
        notices: &mut Actions,
    ) -> Stop {
        let now = turn.now;
        while state.may_send() && state.pending.by_state.awaited < turn.window_share {
            let due = state.pending.next_due();
            if due.is_none() && !state.may_send_queued() {
                break;
            } else if turn.room(index) == 0 || self.is_at_limit(index) {
                return Stop::WindowFull;
            } else if let Some(offset) = due {
                match self.add_due(turn, batch, state, index, offset) {
                    Some(stop) => return stop,
                    None => continue,
                }
            }
            match self.add_run(turn, batch, state, index) {
                RunEnd::Batch(stop) => return stop,
                RunEnd::NotPlain => {
                    (self.admission).admit(now, (state, index), turn.hold_limits, false, notices)
                }
                RunEnd::TooFar(status) => {
                    (self.admission).stop_with_notice(now, state, status, notices);
                    break;
                }
            }
        }
        Stop::Done
    }

    /// Adds as many of the queue's first records as can be sent without a state of their own.
    fn add_run(
        &self,
        turn: Turn,
        batch: &mut Batch,
        state: &mut PartitionState,
        index: &mut RecordIndex,
    ) -> RunEnd {
        if state.is_retry || !state.inherited.is_empty() {
            return RunEnd::NotPlain;
        }
        let to_limit = (self.config.limit).map_or(u64::MAX, |limit| limit - index.last_id);
        let most = turn.room(index).min(to_limit as usize);
        let rest_of_share = turn.window_share - state.pending.by_state.awaited;
        let (mut count, mut bytes) = (0, 0);
        let mut lead = state.lead();
        let (queue, keys) = state.queue_and_keys();
        let mut records = queue.iter();
        let end = loop {
            let Some(record) = records.next() else {
                break RunEnd::Batch(Stop::Done);
            };
            let size = record.size();
            lead.next_offset = record.position.offset;
            if count == rest_of_share {
                break RunEnd::Batch(Stop::Done);
            } else if count == most {
                break RunEnd::Batch(Stop::WindowFull);
            } else if !self.admission.is_plain(record, batch.max_bytes) || keys.is_taken(record) {
                break RunEnd::NotPlain;
            } else if !self.fits_window(index, bytes, size) {
                break RunEnd::Batch(Stop::WindowFull);
            } else if let Some(status) = self.admission.limit_reached(lead) {
                break RunEnd::TooFar(status);
            } else if !batch.has_room_for(size) || batch.limit.is_some() {
                break RunEnd::Batch(Stop::Done);
            }
            if self.config.order == Order::Key {
                keys.add(record);
            }
            count += 1;
            bytes += size;
            batch.bytes += size;
            lead.taken += 1;
            lead.pending += 1;
        };
        if count > 0 {
            let records = state.take_queued(count, bytes);
            batch.parts.push(Deliveries {
                first_id: index.last_id + 1,
                records: records.clone(),
                retries: 0,
                origin: None,
            });
            state.pending.insert_run(turn.now, index, records, bytes);
        }
        end
    }

    /// For a pending record that is outside the window. Returns why the batch ends, if it does.
    fn add_due(
        &self,
        turn: Turn,
        batch: &mut Batch,
        state: &mut PartitionState,
        index: &mut RecordIndex,
        offset: i64,
    ) -> Option<Stop> {
        let now = turn.now;
        let pending = &state.pending[offset];
        let size = pending.size();
        let later = pending.later_due_time(now, turn.clock);
        let needs_window = later.is_none() || pending.origin.is_none();
        if needs_window && !self.fits_window(index, 0, size) {
            return Some(Stop::WindowFull);
        } else if let Some(due) = later {
            (state.pending).transition(now, index, offset, Transition::NotDue(due));
            return None;
        }
        let exclusive_limit = match pending.retry.disconnects {
            Disconnects::Several(limit) if self.config.has_retry_policy => Some(limit.max(1)),
            _ => None,
        };
        match (exclusive_limit, batch.is_exclusive) {
            (Some(_), false) if index.in_flight_count() > 0 => return Some(Stop::NeedsIsolation),
            (None, true) => return Some(Stop::Done),
            _ => {}
        }
        let limit = exclusive_limit.into_iter().chain(pending.batch_limit).min();
        if !batch.has_room_for(size) || !batch.admits(limit) {
            return Some(Stop::Done);
        }
        batch.is_exclusive = exclusive_limit.is_some();
        batch.add(now, state, index, offset);
        None
    }

    /// `added` is the size of the records that are about to enter the window before this one.
    #[inline]
    fn fits_window(&self, index: &RecordIndex, added: usize, size: usize) -> bool {
        index.window_records == 0 && added == 0
            || index.window_bytes + index.output_bytes + added + size
                <= self.config.window.max_bytes
    }
}
