//! Chooses the records to send, and forms them into batches.
//!
//! Invariants:
//! - The window is never exceeded, unless one record alone is larger than it.
//! - With a retry policy, a record that was in flight at a disconnect is redelivered in isolation:
//!   nothing else is in flight meanwhile. If the client fails again, that record is the cause.

use std::time::Instant;

use super::{
    actions::{Action, Actions},
    index::{AssignmentEpoch, RecordIndex},
    partition::{NoticeLimiter, PartitionState, Status},
    partitions::Partitions,
    record::{PendingRecord, Transition},
};
use crate::{
    model::{Reason, Record},
    session::api::{Delivery, DeliveryConfig, Notice},
};

const BATCH_BYTES: usize = 256 * 1024;
/// A batch's encoding, apart from its records and its topic's name.
const BATCH_FRAMING: usize = 24;

pub struct Dispatcher {
    config: DeliveryConfig,
    /// The delivery id of the last isolated redelivery.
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
}

impl Batch {
    fn new(state: &PartitionState, config: &DeliveryConfig) -> Self {
        Self {
            deliveries: Vec::new(),
            bytes: 0,
            max_bytes: (config.window.max_message_bytes).saturating_sub(framing(state)),
            available: state.queued_count().min(config.window.max_records),
        }
    }

    fn has_room_for(&self, size: usize) -> bool {
        self.bytes == 0 || self.bytes + size <= self.max_bytes.min(BATCH_BYTES)
    }

    fn add(&mut self, id: u64, pending: &PendingRecord) {
        if self.deliveries.is_empty() {
            self.deliveries
                .reserve((BATCH_BYTES / pending.record.size()).min(self.available));
        }
        self.bytes += pending.record.size();
        self.deliveries.push(Delivery {
            id,
            retries: pending.attempts,
            record: pending.record.clone(),
        });
    }

    fn send(self, state: &PartitionState, room: &mut usize, actions: &mut Actions) {
        if !self.deliveries.is_empty() {
            *room = room.saturating_sub(self.bytes);
            actions.push(Action::Deliver(state.id.name.clone(), self.deliveries));
        }
    }
}

fn framing(state: &PartitionState) -> usize {
    BATCH_FRAMING + state.id.name.topic.len()
}

impl Dispatcher {
    pub fn new(config: DeliveryConfig) -> Self {
        Self {
            config,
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
        if !index.timers.is_empty()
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
        room > 0 && index.in_flight(self.isolated_id).is_none() && !self.is_at_limit(index)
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
                let mut batch = Batch::new(state, &self.config);
                while let Some(&offset) = state.pending.by_state.retry_due.first()
                    && batch.has_room_for(state.pending[offset].record.size())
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
        let max_held_bytes = partitions.max_held_bytes();
        while self.may_send(*room, &partitions.index) {
            self.awaits_isolation = false;
            let Some(epoch) = partitions.send_order.front() else {
                break;
            };
            let (stop, is_empty) = partitions.update(epoch, |state, index| {
                let mut batch = Batch::new(state, &self.config);
                let (stop, notice) = self.fill(now, &mut batch, state, index, max_held_bytes);
                let is_empty = batch.deliveries.is_empty();
                batch.send(state, room, actions);
                actions.notify_all(notice);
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
        now: Instant,
        batch: &mut Batch,
        state: &mut PartitionState,
        index: &mut RecordIndex,
        max_held_bytes: usize,
    ) -> (Stop, Option<Notice>) {
        let config = self.config;
        while state.may_send() {
            let due = state.pending.by_state.first_due.first().copied();
            let due_record = due.map(|offset| &state.pending[offset].record);
            let Some(record) = due_record.or(state.peek()) else {
                break;
            };
            let size = record.size();
            let offset = record.position.offset;
            if index.window_records >= config.window.max_records || self.is_at_limit(index) {
                return (Stop::WindowFull, None);
            }
            let obstacle = (due.is_none()).then(|| self.obstacle(state, record, batch));
            match obstacle.flatten() {
                None => {}
                Some(_) if state.pending.by_state.held_bytes >= max_held_bytes => {
                    state.stop(Status::KeyBufferFull);
                    break;
                }
                Some(Obstacle::TooLarge) => {
                    return (
                        Stop::Done,
                        Some(self.refuse(now, state, index, offset, size)),
                    );
                }
                Some(Obstacle::NoAttemptsLeft) => {
                    let reason = match state.pending.inherited.was_in_flight_at_disconnect(offset) {
                        true => "its worker's stream broke or timed out while it had this record",
                        false => "it was nacked in an earlier session",
                    };
                    dead_letter_next(now, state, index, reason);
                    break;
                }
                Some(Obstacle::KeyTaken) => {
                    let record = state.dequeue();
                    (state.pending).insert(now, index, record, Transition::KeyTaken, true);
                    continue;
                }
            }
            let needs_isolation = config.has_retry_policy
                && state.pending.inherited.was_in_flight_at_disconnect(offset);
            if index.window_records > 0 && index.window_bytes + size > config.window.max_bytes {
                return (Stop::WindowFull, None);
            } else if due.is_none() && state.pending.ahead() >= config.window.max_ahead {
                return (Stop::Done, stop_at_max_ahead(now, state));
            } else if needs_isolation && index.in_flight_count() > 0 {
                return (Stop::NeedsIsolation, None);
            } else if !batch.has_room_for(size) {
                break;
            }
            let id = index.last_id + 1;
            let sent = Transition::Sent(id);
            let pending = if due.is_some() {
                state.pending.transition(now, index, offset, sent)
            } else {
                let record = state.dequeue();
                (state.pending).insert(now, index, record, sent, config.one_per_key)
            };
            batch.add(id, pending);
            if needs_isolation {
                self.isolated_id = id;
                break;
            }
        }
        (Stop::Done, None)
    }

    fn obstacle(&self, state: &PartitionState, record: &Record, batch: &Batch) -> Option<Obstacle> {
        let attempts = state.pending.inherited.attempts_of(record.position.offset);
        if record.size() > batch.max_bytes {
            Some(Obstacle::TooLarge)
        } else if self.config.is_out_of_attempts(attempts) {
            Some(Obstacle::NoAttemptsLeft)
        } else {
            (state.pending.is_key_taken(record)).then_some(Obstacle::KeyTaken)
        }
    }

    /// Dead-letters the next record, which is too large to send, or else stops at it.
    fn refuse(
        &self,
        now: Instant,
        state: &mut PartitionState,
        index: &mut RecordIndex,
        offset: i64,
        size: usize,
    ) -> Notice {
        let partition = state.id.name.clone();
        let cause = format!(
            "needs {} bytes where window.max_message_bytes is {}",
            size + framing(state),
            self.config.window.max_message_bytes
        );
        let message = if self.config.max_attempts.is_some() {
            dead_letter_next(now, state, index, &format!("the record {cause}"));
            format!(
                "offset {offset} of {partition} goes to the dead-letter topic, since it {cause}"
            )
        } else {
            state.stop(Status::Blocked);
            format!(
                "{partition} waits at offset {offset}, whose record {cause}; raise that and the \
                 client's receive limit, or Seek past it"
            )
        };
        let problem = Reason::RecordTooLarge.because(message);
        Notice::on_partition(&partition, Some(offset), problem)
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

/// What keeps the next record of a queue from being sent, however much room there is.
enum Obstacle {
    TooLarge,
    NoAttemptsLeft,
    KeyTaken,
}

/// Moves the first partition to the back of the send order, if it has more to send.
fn requeue(partitions: &mut Partitions, epoch: AssignmentEpoch) {
    partitions.send_order.pop_front();
    partitions.update(epoch, |_, _| {});
}

fn dead_letter_next(now: Instant, state: &mut PartitionState, index: &mut RecordIndex, why: &str) {
    let record = state.dequeue();
    (state.pending).insert(
        now,
        index,
        record,
        Transition::DeadLetter(why.into()),
        false,
    );
}

fn stop_at_max_ahead(now: Instant, state: &mut PartitionState) -> Option<Notice> {
    state.stop(Status::MaxAhead);
    let partition = &state.id.name;
    let oldest = state.commit_position().offset;
    state.notices.allow(now, Reason::MaxAheadReached).then(|| {
        let problem = Reason::MaxAheadReached.because(format!(
            "{partition} is {} records past offset {oldest}, and waits for its ack",
            state.pending.ahead()
        ));
        Notice::on_partition(partition, Some(oldest), problem)
    })
}
