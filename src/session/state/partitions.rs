//! A session's assigned partitions, and everything that follows from their state.
//!
//! Invariant: a partition's queue, records and status change only in [`Partitions::update`], which
//! then corrects the totals, the send order and what is fetched.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::RangeBounds,
    time::Instant,
};

use super::{
    actions::{Action, Actions, FetchStart},
    clock::WallClock,
    index::{AssignmentEpoch, RecordIndex, RecordKey, SentRun},
    partition::{PartitionState, Status},
    pending::PendingRecords,
    record::Transition,
    run::Run,
    window::WindowSize,
};
use crate::{
    model::{TopicPartition, limits},
    session::api::{Order, Window},
};

/// However many partitions share `max_bytes`, each may hold this much outside the window.
const MIN_HELD_BYTES: usize = 256 * 1024;

/// A partition stops at this many bits of progress map. That is 0.4 of a commit's
/// metadata, which leaves the rest for attempts and due times.
pub const MAX_PROGRESS_BITS: u64 = 9_560;

pub type Epochs = BTreeSet<AssignmentEpoch>;

pub struct Partitions {
    window: Window,
    pub window_size: WindowSize,
    order: Order,
    pub clock: WallClock,
    /// No records are taken in while the session's take this much memory.
    pub memory_limit: usize,
    /// Boxed, since the map has room for 11 from the first one on.
    states: BTreeMap<AssignmentEpoch, Box<PartitionState>>,
    epochs: BTreeMap<TopicPartition, AssignmentEpoch>,
    last_epoch: AssignmentEpoch,
    pub index: RecordIndex,
    pub queued_bytes: usize,
    /// How many partitions have a part in those.
    queue_count: usize,
    /// The memory of the pending records that are outside the window.
    pub held_bytes: usize,
    /// Partitions that have records to send for the first time.
    pub send_order: RoundRobin,
    /// Partitions that have retries to send.
    pub with_retries: Epochs,
    /// Partitions not yet sent up to the end offset that they had when assigned.
    pub behind: Epochs,
    /// Partitions that the fetcher must start or stop, each with its end offset if it is new.
    fetch_changes: BTreeMap<TopicPartition, Option<i64>>,
    /// A commit position may have moved. Saves a pass over all partitions in every step.
    pub has_changed: bool,
    /// A record was dropped while in flight, and the client may still be working on it.
    pub has_abandoned_deliveries: bool,
    /// The newest ids of such records that the client has not answered since.
    pub abandoned_ids: BTreeSet<u64>,
}

impl Partitions {
    pub fn new(window: Window, order: Order, clock: WallClock) -> Self {
        Self {
            window,
            window_size: WindowSize::new(window),
            order,
            clock,
            memory_limit: usize::MAX,
            states: BTreeMap::new(),
            epochs: BTreeMap::new(),
            last_epoch: AssignmentEpoch::default(),
            index: RecordIndex::default(),
            queued_bytes: 0,
            queue_count: 0,
            held_bytes: 0,
            send_order: RoundRobin::default(),
            with_retries: Epochs::new(),
            behind: Epochs::new(),
            fetch_changes: BTreeMap::new(),
            has_changed: false,
            has_abandoned_deliveries: false,
            abandoned_ids: BTreeSet::new(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (AssignmentEpoch, &PartitionState)> {
        self.range(..)
    }

    pub fn range(
        &self,
        epochs: impl RangeBounds<AssignmentEpoch>,
    ) -> impl Iterator<Item = (AssignmentEpoch, &PartitionState)> {
        (self.states.range(epochs)).map(|(&epoch, state)| (epoch, &**state))
    }

    pub fn select(&self, is_wanted: impl Fn(&PartitionState) -> bool) -> Epochs {
        let wanted = self.iter().filter(|(_, state)| is_wanted(state));
        wanted.map(|(epoch, _)| epoch).collect()
    }

    /// Sorted.
    pub fn names(&self) -> impl Iterator<Item = &TopicPartition> {
        self.epochs.keys()
    }

    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    pub fn epoch_of(&self, name: &TopicPartition) -> Option<AssignmentEpoch> {
        self.epochs.get(name).copied()
    }

    /// Unset if that assignment has ended.
    pub fn get(&self, epoch: AssignmentEpoch) -> Option<&PartitionState> {
        self.states.get(&epoch).map(Box::as_ref)
    }

    /// Set if what the fetcher gives for the partition now follows on from what it has.
    pub fn fetching(&self, name: &TopicPartition) -> Option<AssignmentEpoch> {
        let epoch = self.epoch_of(name)?;
        (self[epoch].is_fetching() && !self.fetch_changes.contains_key(name)).then_some(epoch)
    }

    pub fn hold_limits(&self) -> HoldLimits {
        HoldLimits {
            max_bytes: self.window.max_bytes,
            memory_limit: self.memory_limit,
            partitions: self.states.len().max(1),
        }
    }

    /// How many partitions the client can work on at once, if their order limits its handlers.
    fn parallel_partitions(&self) -> usize {
        match self.order {
            Order::Partition => self.window.concurrency.min(self.states.len()).max(1),
            Order::None | Order::Key => 1,
        }
    }

    /// The most records that one partition may have at the client. Under partition order, one that
    /// filled the window would leave all handlers but one idle.
    pub fn window_share(&self) -> usize {
        match self.parallel_partitions() {
            1 => usize::MAX,
            count => self.window_size.records().div_ceil(count),
        }
    }

    pub fn is_window_full(&self) -> bool {
        self.window_size.room(&self.index) == 0
    }

    pub fn advance_window(&mut self, now: Instant) {
        (self.window_size).advance(now, self.index.window_records > 0);
    }

    /// Runs `apply`, and takes the records that then are no longer in flight for the client's work.
    pub fn counting_acks<T>(&mut self, now: Instant, apply: impl FnOnce(&mut Self) -> T) -> T {
        let (oldest, before) = (self.oldest_in_flight(), self.index.in_flight_count());
        let result = apply(self);
        if let Some((sent_at, _)) = oldest {
            let count = before.saturating_sub(self.index.in_flight_count());
            self.window_size.on_acks(now, sent_at, count);
        }
        result
    }

    /// How many more bytes may be queued in search of records for idle handlers. Kafka sends one
    /// partition's records after another's.
    pub fn room_for_more_partitions(&self) -> usize {
        if (1..self.parallel_partitions()).contains(&self.queue_count) {
            self.window.max_bytes.saturating_sub(self.queued_bytes)
        } else {
            0
        }
    }

    pub fn insert(&mut self, mut state: PartitionState) -> AssignmentEpoch {
        self.last_epoch.0 += 1;
        let epoch = self.last_epoch;
        state.pending = PendingRecords::new(epoch, self.order == Order::Partition, &mut self.index);
        if state.is_behind() {
            self.behind.insert(epoch);
        }
        if state.is_fetching() {
            (self.fetch_changes).insert(state.id.name.clone(), Some(state.end_offset));
        }
        self.epochs.insert(state.id.name.clone(), epoch);
        self.states.insert(epoch, state.into());
        epoch
    }

    pub fn set_end_offset(&mut self, epoch: AssignmentEpoch, end_offset: i64) {
        self.behind.insert(epoch);
        self.update(epoch, |state, _| {
            state.end_offset = end_offset;
            state.high_watermark = 0;
            state.was_truncated = false;
        });
    }

    /// Stops the partition for good, and drops its records without changing what it commits.
    pub fn freeze(&mut self, now: Instant, epoch: AssignmentEpoch) {
        let clock = self.clock;
        let abandoned = self.update(epoch, |state, index| {
            state.stop(Status::Revoking);
            state.inherited = state.progress();
            state.fetch_position = state.commit_position();
            state.is_final = true;
            state.final_backlog = state.is_retry.then(|| state.retry_backlog(clock));
            state.pending.abandon(now, index)
        });
        self.has_abandoned_deliveries |= !abandoned.is_empty();
        self.abandoned_ids.extend(abandoned);
        while self.abandoned_ids.len() > limits::IGNORED_IDS {
            self.abandoned_ids.pop_first();
        }
    }

    pub fn remove(&mut self, now: Instant, epochs: &Epochs) -> Vec<TopicPartition> {
        let mut names = Vec::new();
        for epoch in epochs {
            self.freeze(now, *epoch);
            self.behind.remove(epoch);
            names.extend(self.states.remove(epoch).map(|state| state.id.name));
        }
        self.epochs.retain(|_, epoch| !epochs.contains(epoch));
        self.send_order.remove_all(epochs);
        names
    }

    /// Panics if that assignment has ended.
    pub fn update<T>(
        &mut self,
        epoch: AssignmentEpoch,
        change: impl FnOnce(&mut PartitionState, &mut RecordIndex) -> T,
    ) -> T {
        let (hold_limits, window_share) = (self.hold_limits(), self.window_share());
        let Some(state) = self.states.get_mut(&epoch) else {
            unreachable!("{epoch:?} has ended");
        };
        let was_fetching = state.is_fetching();
        let (was_queued, was_held) = state.queued_and_held_bytes();
        let result = change(state, &mut self.index);
        let is_held_back = state.pending.held.is_empty()
            && (state.pending.last_sendable().is_some()
                || state.pending.by_state.awaited > 0 && self.window_size.has_surplus(&self.index));
        state.is_parked = is_held_back || state.is_parked && state.peek().is_some();
        if state.status.waits_for_acks() {
            if state.queued_bytes > hold_limits.within_memory() {
                state.rewind();
                state.is_parked = is_held_back;
            }
        } else if state.is_parked && state.queued_bytes > hold_limits.of(state) {
            state.stop(Status::Fetching);
        }
        let (queued, held) = state.queued_and_held_bytes();
        self.queued_bytes = self.queued_bytes + queued - was_queued;
        self.queue_count = self.queue_count + usize::from(queued > 0) - usize::from(was_queued > 0);
        self.held_bytes = self.held_bytes + held - was_held;
        self.has_changed = true;
        let by_state = &state.pending.by_state;

        // Each start decompresses a batch again, so a partition with a hot key waits for room for many records.
        let has_room = match state.status {
            Status::MaxAhead if by_state.unsent.is_empty() => {
                state.lead().ahead() < self.window.max_ahead
            }
            Status::MaxAhead => state.lead().ahead() <= self.window.max_ahead / 2,
            Status::HoldBufferFull => by_state.held_bytes <= hold_limits.of(state) / 2,
            Status::ProgressMapFull => {
                let (taken, window) = (state.pending.taken(), self.window.least_records() as u64);
                let has_no_gaps = taken == state.pending.count();
                state.lead().progress_bits() <= MAX_PROGRESS_BITS * 3 / 4
                    || taken < window && (has_no_gaps || taken <= window * 3 / 4)
            }
            _ => false,
        };
        if has_room {
            state.status = Status::Fetching;
        }
        if state.is_fetching() != was_fetching {
            self.fetch_changes.entry(state.id.name.clone()).or_default();
        }
        let has_due = state.may_send() && state.pending.next_due().is_some();
        if (has_due || state.may_send_queued()) && by_state.awaited < window_share {
            self.send_order.push(epoch);
        }
        match state.may_send() && !state.pending.by_state.retry_due.is_empty() {
            true => self.with_retries.insert(epoch),
            false => self.with_retries.remove(&epoch),
        };
        if !self.behind.is_empty() && !state.is_behind() {
            self.behind.remove(&epoch);
        }
        result
    }

    /// For what was last committed and reported of each partition, on which nothing else depends.
    pub fn commit_states(&mut self) -> &mut BTreeMap<AssignmentEpoch, Box<PartitionState>> {
        &mut self.states
    }

    pub fn transition(&mut self, now: Instant, (epoch, offset): RecordKey, transition: Transition) {
        self.update(epoch, |state, index| {
            state.pending.transition(now, index, offset, transition);
        });
    }

    /// Whether the record has a state of its own, in which it has not been taken back.
    pub fn is_sent(&self, (epoch, offset): RecordKey) -> bool {
        (self[epoch].pending.get(offset)).is_some_and(|pending| pending.state().is_sent())
    }

    /// Settles a record that has a state of its own, as soon as its partition's order allows that.
    pub fn acknowledge(&mut self, now: Instant, key @ (epoch, offset): RecordKey) {
        if self[epoch].pending.is_ack_early(offset) {
            self.transition(now, key, Transition::AckedEarly);
        } else {
            self.settle(now, key);
        }
    }

    /// Lets the commit pass a pending record, whatever its state.
    pub fn settle(&mut self, now: Instant, (epoch, offset): RecordKey) {
        self.update(epoch, |state, index| {
            state.pending.settle(now, index, offset)
        });
    }

    /// Gives a state of its own to each record of the run that `next` gives the place of.
    pub fn separate(&mut self, run: SentRun, next: impl FnMut(&Run) -> Option<usize>) {
        let (epoch, first) = run.key;
        self.update(epoch, |state, index| {
            state.pending.separate(index, first, next)
        });
    }

    /// Settles each record of the run that `next` gives the place of.
    pub fn settle_in_run(
        &mut self,
        now: Instant,
        run: SentRun,
        next: impl FnMut(&Run) -> Option<usize>,
    ) {
        let (epoch, first) = run.key;
        self.update(epoch, |state, index| {
            state.pending.settle_in_run(now, index, first, next)
        });
    }

    pub fn run(&self, run: SentRun) -> &Run {
        self[run.key.0].pending.run(run.key.1)
    }

    /// Unset unless the delivery is in flight as part of a run.
    pub fn run_of(&self, id: u64) -> Option<SentRun> {
        let run = self.index.runs_through(id).next_back()?;
        self.run(run).place_of_id(id).and(Some(run))
    }

    /// When the record that has been in flight for longest was sent, and its key.
    pub fn oldest_in_flight(&self) -> Option<(Instant, RecordKey)> {
        let own = (self.index.in_flight().values().next()).map(|sent| (sent.sent_at, sent.key));
        own.into_iter().chain(self.oldest_in_run()).min()
    }

    /// The same among the records of runs.
    pub fn oldest_in_run(&self) -> Option<(Instant, RecordKey)> {
        let sent = self.index.oldest_run()?;
        let run = self.run(sent);
        Some((sent.sent_at, (sent.key.0, run.offset(run.first()?))))
    }

    /// A run keeps all its records in memory until the last is answered. So once more than `bytes`
    /// have been sent after it, its slow records are copied out.
    pub fn end_old_runs(&mut self, bytes: usize) {
        while let Some(run) = self.index.oldest_run()
            && self.index.bytes_sent_since(run) > bytes as u64
        {
            self.separate(run, Run::first);
        }
    }

    /// For a fetch position that has jumped. What the fetcher says of the old one no longer counts.
    pub fn restart_fetch(&mut self, epoch: AssignmentEpoch) {
        self.fetch_changes
            .entry(self[epoch].id.name.clone())
            .or_default();
    }

    pub fn update_fetcher(&mut self, actions: &mut Actions) {
        for (name, end_offset) in std::mem::take(&mut self.fetch_changes) {
            let state = (self.fetching(&name)).and_then(|epoch| self.states.get_mut(&epoch));
            let start = state.map(|state| FetchStart {
                topic_id: state.id.topic_id,
                position: state.fetch_position,
                end_offset,
                is_first: !std::mem::replace(&mut state.was_started, true),
            });
            actions.push(Action::Fetch(name, start));
        }
    }
}

impl std::ops::Index<AssignmentEpoch> for Partitions {
    type Output = PartitionState;

    fn index(&self, epoch: AssignmentEpoch) -> &PartitionState {
        &self.states[&epoch]
    }
}

/// How much one partition may hold outside the window.
#[derive(Clone, Copy)]
pub struct HoldLimits {
    max_bytes: usize,
    memory_limit: usize,
    partitions: usize,
}

impl HoldLimits {
    pub fn of(self, state: &PartitionState) -> usize {
        match state.is_retry {
            true => self.within_memory(),
            false => self.share(),
        }
    }

    fn share(self) -> usize {
        (self.max_bytes / self.partitions).max(self.max_bytes.min(MIN_HELD_BYTES))
    }

    /// For records that may wait for long, which must leave memory for those that can be sent.
    fn within_memory(self) -> usize {
        (self.share().min(self.memory_limit / 2 / self.partitions)).max(1)
    }
}

/// A queue in which each partition appears at most once.
#[derive(Default)]
pub struct RoundRobin {
    order: VecDeque<AssignmentEpoch>,
    members: Epochs,
}

impl RoundRobin {
    pub fn front(&self) -> Option<AssignmentEpoch> {
        self.order.front().copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = AssignmentEpoch> {
        self.order.iter().copied()
    }

    pub fn pop_front(&mut self) {
        self.order
            .pop_front()
            .map(|epoch| self.members.remove(&epoch));
    }

    fn push(&mut self, epoch: AssignmentEpoch) {
        if self.members.insert(epoch) {
            self.order.push_back(epoch);
        }
    }

    pub fn remove_all(&mut self, epochs: &Epochs) {
        self.order.retain(|epoch| !epochs.contains(epoch));
        self.members.retain(|epoch| !epochs.contains(epoch));
    }
}
