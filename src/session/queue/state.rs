//! A queue session's state machine: what to send, and what to tell the broker of each record. It
//! does no I/O and reads no clock.
//!
//! Invariants:
//! - A record is accepted only when it is acked with its outputs stored, or is a dead letter.
//! - While the session runs, it never releases a record into its last delivery, or out of it. With
//!   a dead-letter topic, one that arrives on its last delivery goes there unsent.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
    time::{Duration, Instant},
};

use super::held::{Held, HeldRecords, Key, State};
use crate::{
    kafka::{AckType, Acquired, Fault},
    model::{Problem, Reason, Record, TopicIdPartition},
    session::{
        api::{Batch, Delivery, DeliveryConfig, Notice, RetrySchedule, Spec},
        fetch::{Selector, Verdict},
        state::{
            Action, Actions, BATCH_BYTES, Copies, Lineage, NoticeLimiter, OutputQueue,
            RECORD_OVERHEAD_BYTES, batch_framing, timed_out,
        },
    },
};

const DECODE_BYTES: usize = 256 * 1024;
/// After the last ack can come: for dead letters and outputs.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Closing {
    pub outcome: Result<(), Problem>,
    pub command_id: String,
    /// Until when acks are awaited.
    pub deadline: Instant,
}

pub struct QueueState {
    pub config: DeliveryConfig,
    pub(super) schedule: RetrySchedule,
    pub(super) delivery_limit: u32,
    pub held: HeldRecords,
    undecoded: VecDeque<Acquired>,
    pub outputs: OutputQueue<Key>,
    pub selector: Option<Selector>,
    pub copies: Copies,
    pub(super) last_id: u64,
    /// The dead letters of the write that is under way.
    pub(super) writing: Vec<Key>,
    pub(super) write_failures: u32,
    pub is_paused: bool,
    pub memory_limit: usize,
    pub closing: Option<Closing>,
    pub(super) notices: NoticeLimiter,
    /// What each broker has yet to be told.
    pub finished: Vec<(i32, Key, AckType)>,
    pub actions: Actions,
}

impl QueueState {
    pub fn new(spec: &Spec, delivery_limit: u32) -> Self {
        Self {
            config: spec.delivery,
            schedule: spec.retries.schedule.clone(),
            delivery_limit,
            held: HeldRecords::default(),
            undecoded: VecDeque::new(),
            outputs: OutputQueue::default(),
            selector: Selector::of(spec),
            copies: Copies::default(),
            last_id: 0,
            writing: Vec::new(),
            write_failures: 0,
            is_paused: spec.delivery.start_paused,
            memory_limit: usize::MAX,
            closing: None,
            notices: NoticeLimiter::default(),
            finished: Vec::new(),
            actions: Actions::default(),
        }
    }

    pub fn memory(&self) -> usize {
        let compressed: usize = self.undecoded.iter().map(|acquired| acquired.bytes).sum();
        compressed + self.window_bytes() + self.held.len() * RECORD_OVERHEAD_BYTES
    }

    fn window_bytes(&self) -> usize {
        self.held.bytes + self.outputs.bytes()
    }

    pub fn max_bytes(&self) -> usize {
        self.config.window.max_bytes.min(self.memory_limit)
    }

    /// How many more records it would take now.
    pub fn free_records(&self) -> usize {
        if self.closing.is_some()
            || self.is_paused
            || !self.undecoded.is_empty()
            || self.window_bytes() >= self.max_bytes()
        {
            return 0;
        }
        let to_limit = (self.config.limit).map_or(usize::MAX, |limit| {
            ((limit - self.last_id) as usize).saturating_sub(self.held.ready.len())
        });
        let affordable = self.memory_limit.saturating_sub(self.memory()) / RECORD_OVERHEAD_BYTES;
        (self
            .config
            .window
            .max_records
            .saturating_sub(self.held.len()))
        .min(to_limit)
        .min(affordable)
    }

    /// `is_finished` says whether a record's ack is on its way, from before its lock ran out.
    pub fn on_acquired(
        &mut self,
        now: Instant,
        broker: i32,
        partition: &TopicIdPartition,
        acquired: Acquired,
        is_finished: impl Fn(Key) -> bool,
    ) {
        for &(offset, deliveries) in &acquired.offsets {
            let key = (acquired.key, offset);
            match self.held.get_mut(key) {
                // Its lock ran out, and it has come back. The work on it goes on.
                Some(held) => (held.deliveries, held.broker) = (deliveries, broker),
                None if is_finished(key) => {}
                None => {
                    (self.held).insert(key, Held::new(now, partition.clone(), broker, deliveries))
                }
            }
        }
        self.undecoded.push_back(acquired);
    }

    /// The broker has given these to others, or will.
    pub fn on_locks_lost(
        &mut self,
        now: Instant,
        keys: impl IntoIterator<Item = Key>,
        cause: &str,
    ) {
        for key in keys {
            self.notify_about(now, key, Reason::LockLost, format_args!(
                "is no longer locked, so it comes again, and an answer for it is ignored; others get \
                 no notice for a minute: {cause}"
            ));
            self.held.remove(key);
        }
    }

    /// Tells the client what is wrong with a held record, at most once a minute for each reason.
    pub(super) fn notify_about(
        &mut self,
        now: Instant,
        key: Key,
        reason: Reason,
        fault: fmt::Arguments,
    ) {
        if let Some(held) = self
            .held
            .get(key)
            .filter(|_| self.notices.allow(now, reason))
        {
            let (partition, offset) = (&held.partition.name, key.1);
            let problem = reason.because(format!("offset {offset} of {partition} {fault}"));
            (self.actions).notify(Notice::on_partition(partition, Some(offset), problem));
        }
    }

    pub fn close(&mut self, now: Instant, grace: Duration, outcome: Result<(), Problem>) {
        let closing = self.closing.get_or_insert(Closing {
            outcome,
            command_id: String::new(),
            deadline: now + grace,
        });
        closing.deadline = closing.deadline.min(now + grace);
    }

    /// Does all that is due. It starts no batch once `room` bytes of them are made.
    pub fn step(&mut self, now: Instant, room: usize) {
        if let Some(&(_, key)) =
            (self.held.ack_deadlines.first()).filter(|(due, _)| now >= *due && self.times_acks())
            && let Some(held) = self.held.get(key)
        {
            let problem = timed_out(&held.partition.name, key.1, self.config.window.ack_timeout);
            self.close(now, Duration::ZERO, Err(problem));
        }
        self.decode(now);
        while let Some(&(_, key)) = self.held.backoffs.first().filter(|(due, _)| now >= *due) {
            // A release lets another worker try, but costs one of the record's deliveries.
            match (self.held.get(key)).is_some_and(|held| held.deliveries + 1 < self.delivery_limit)
            {
                true => self.finish(key, AckType::Release),
                false => self.held.set(key, State::Ready),
            }
        }
        if self.closing.is_none() && !self.is_paused {
            self.dispatch(now, room);
        }
        if self.config.limit == Some(self.last_id) {
            self.close(now, self.config.drain_timeout, Ok(()));
        }
        self.advance_close(now);
        self.advance_writes(now);
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let first = |list: &BTreeSet<(Instant, Key)>| list.first().map(|(due, _)| *due);
        let close = (self.closing.as_ref().filter(|_| self.held.len() > 0))
            .map(|closing| closing.deadline + WRITE_TIMEOUT * u32::from(now >= closing.deadline));
        let deadlines = [
            first(&self.held.ack_deadlines).filter(|_| self.times_acks()),
            first(&self.held.backoffs),
            first(&self.held.dead_letters).filter(|_| self.writing.is_empty()),
            self.outputs.deadline(),
            self.may_decode().then_some(now),
            close,
        ];
        deadlines.into_iter().flatten().min()
    }

    fn times_acks(&self) -> bool {
        self.closing.is_none() && !self.config.auto_ack
    }

    pub(super) fn finish(&mut self, key: Key, kind: AckType) {
        let Some(held) = self.held.remove(key) else {
            return;
        };
        if kind == AckType::Release && held.deliveries >= self.delivery_limit {
            let (topic, partition) = (&*held.partition.name.topic, held.partition.name.index);
            tracing::warn!(
                topic,
                partition,
                offset = key.1,
                "the queue drops a record at its delivery limit"
            );
        }
        self.finished.push((held.broker, key, kind));
    }

    fn needs_dead_letter(&self, held: &Held) -> bool {
        self.config.max_attempts.is_some() && held.deliveries >= self.delivery_limit
    }

    fn may_decode(&self) -> bool {
        !self.undecoded.is_empty() && self.window_bytes() < self.max_bytes()
    }

    fn decode(&mut self, now: Instant) {
        let budget = self
            .max_bytes()
            .saturating_sub(self.window_bytes())
            .min(DECODE_BYTES);
        let Some(mut acquired) = self.undecoded.pop_front_if(|_| budget > 0) else {
            return;
        };
        let mut decoded = Vec::new();
        let outcome = acquired.decode(budget, &mut decoded);
        for (offset, record) in decoded {
            let key = (acquired.key, offset);
            match record {
                _ if !self.held.is(key, State::Acquired) => {}
                None => self.finish(key, AckType::Gap),
                Some(record) => self.admit(now, key, record),
            }
        }
        let left = (acquired.offsets.iter()).map(|&(offset, _)| (acquired.key, offset));
        match outcome {
            Ok(()) if acquired.offsets.is_empty() => {}
            Ok(()) => self.undecoded.push_front(acquired),
            Err(error) => {
                for key in Vec::from_iter(left.filter(|&key| self.held.is(key, State::Acquired))) {
                    match error.fault {
                        Fault::Corrupt => {
                            self.block(now, key, Reason::RecordUnreadable, &error.message)
                        }
                        _ => self.finish(key, AckType::Release),
                    }
                }
            }
        }
    }

    fn admit(&mut self, now: Instant, key: Key, record: Record) {
        if let Some(partition) = self.held.get(key).map(|held| &held.partition.name)
            && self.copies.lineage(&partition.topic, &record) == Lineage::Copy
        {
            (self.actions).notify_all(self.copies.notice(partition, key.1));
            return self.finish(key, AckType::Accept);
        }
        self.held.set_record(key, record);
        match self
            .held
            .get(key)
            .filter(|held| self.needs_dead_letter(held))
        {
            None => self.held.set(key, State::Ready),
            Some(held) => {
                let reason = format!(
                    "it was not acked in {} deliveries, and the queue allows {}",
                    held.attempts, self.delivery_limit
                );
                self.dead_letter(now, key, reason.into());
            }
        }
    }

    fn block(&mut self, now: Instant, key: Key, reason: Reason, cause: &str) {
        self.held.set(key, State::Blocked);
        let fault = format_args!("cannot be sent, and stays in the window: {cause}");
        self.notify_about(now, key, reason, fault);
    }

    fn dispatch(&mut self, now: Instant, mut room: usize) {
        let mut open: Option<(Batch, usize)> = None;
        while room > 0
            && self.config.limit != Some(self.last_id)
            && !self.awaits_schema()
            && let Some(&key) = self.held.ready.first()
        {
            self.apply_schema(now, key);
            let Some((held, record)) =
                (self.held.get(key)).and_then(|held| Some((held, held.record()?.clone())))
            else {
                unreachable!("a record that is ready is decoded");
            };
            let (partition, retries) = (held.partition.name.clone(), held.attempts);
            let max_bytes =
                (self.config.window.max_message_bytes).saturating_sub(batch_framing(&partition));
            if self.awaits_schema() {
                break;
            } else if record.size() > max_bytes {
                let cause = format!(
                    "the record needs {} bytes, which is above window.max_message_bytes",
                    record.size()
                );
                match self.config.max_attempts {
                    Some(_) => self.dead_letter(now, key, cause.into()),
                    None => self.block(now, key, Reason::RecordTooLarge, &cause),
                }
                continue;
            }
            let is_full = |(batch, bytes): &mut (Batch, usize)| {
                batch.partition != partition || *bytes + record.size() > max_bytes.min(BATCH_BYTES)
            };
            if let Some((batch, _)) = open.take_if(is_full) {
                self.actions.push(Action::Deliver(batch));
            }
            let (deliveries, is_isolated) = (Vec::new(), false);
            let (batch, bytes) = open.get_or_insert((
                Batch {
                    partition,
                    deliveries,
                    is_isolated,
                },
                0,
            ));
            self.last_id += 1;
            *bytes += record.size();
            room = room.saturating_sub(record.size());
            batch.deliveries.push(Delivery {
                id: self.last_id,
                retries,
                record,
                origin: None,
            });
            (self.held).set(
                key,
                State::InFlight(self.last_id, now + self.config.window.ack_timeout),
            );
        }
        if let Some((batch, _)) = open {
            self.actions.push(Action::Deliver(batch));
        }
    }

    fn awaits_schema(&self) -> bool {
        self.selector.as_ref().is_some_and(Selector::awaits_schema)
    }

    fn apply_schema(&mut self, now: Instant, key: Key) {
        let (Some(selector), Some(held)) = (&mut self.selector, self.held.get_mut(key)) else {
            return;
        };
        let Some(record) = held.record().filter(|_| !held.is_decoded).cloned() else {
            return;
        };
        let verdict = selector.judge(now, &record, false);
        held.is_decoded = verdict.is_some();
        if let Some(Verdict::Send(Some(decoded))) = verdict {
            self.held.set_record(key, record.with_decoded(decoded));
        }
    }

    /// Gives back at once what no worker has begun, and the rest when its time is over.
    fn advance_close(&mut self, now: Instant) {
        let Some(deadline) = self.closing.as_ref().map(|closing| closing.deadline) else {
            return;
        };
        let is_given_up = |held: &Held| match held.state() {
            _ if now >= deadline + WRITE_TIMEOUT => true,
            State::Acquired => !self.needs_dead_letter(held),
            State::Ready | State::Blocked | State::Backoff(_) => true,
            State::InFlight(..) => now >= deadline,
            State::Producing | State::DeadLetter(_) | State::WritingDeadLetter => false,
        };
        for key in self.held.select(is_given_up) {
            let is_last = |held: &Held| {
                self.needs_dead_letter(held)
                    && held.record().is_some()
                    && now < deadline + WRITE_TIMEOUT
            };
            match self.held.get(key).is_some_and(is_last) {
                true => self.dead_letter(
                    now,
                    key,
                    "its session ended during its last delivery".into(),
                ),
                false => self.finish(key, AckType::Release),
            }
        }
    }
}
