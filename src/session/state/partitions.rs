//! Records in, and telling their source when to stop and go on.

use std::time::Instant;

use super::{
    Action, Machine, Tenure,
    lane::{Flow, Lane},
};
use crate::{
    model::{FetchPosition, Reason, Record, TopicPartition},
    session::Notice,
};

/// Fetched and unsent records are asked for only up to this size.
const QUEUE_BYTES: usize = 512 * 1024;
/// However many partitions share `max_bytes`, each may hold this much outside the window.
const LEAST_HELD_BYTES: usize = 256 * 1024;
/// The entries that track one record of the window, with their collections' spare capacity.
const RECORD_OVERHEAD_BYTES: usize = 400;

impl Machine {
    /// How many more bytes of records it would take now.
    pub fn appetite(&self) -> usize {
        (self.queue_room()).min(self.memory_limit.saturating_sub(self.memory()))
    }

    pub fn queue_room(&self) -> usize {
        QUEUE_BYTES.saturating_sub(self.queued_bytes)
    }

    /// What its records take, in whatever state they are.
    pub fn memory(&self) -> usize {
        let window = self.ledger.window_bytes + self.ledger.window_records * RECORD_OVERHEAD_BYTES;
        self.queued_bytes + window + self.held_bytes
    }

    /// It takes no new records while [`Machine::memory`] is at `limit`. Those that it has go on.
    pub fn limit_memory(&mut self, limit: usize) {
        self.memory_limit = limit;
    }

    /// Whether only the memory limit keeps it from taking records.
    pub fn is_throttled(&self) -> bool {
        self.queue_room() > 0 && self.memory() >= self.memory_limit
    }

    /// A client that waits to fill its window must learn that it will not fill.
    pub fn report_throttling(&mut self, now: Instant) {
        let is_holding = self.queued_bytes == 0 && !self.rules.auto_ack;
        if is_holding && self.complaints.allow(now, Reason::MemoryBudgetFull) {
            self.notify(Notice::general(Reason::MemoryBudgetFull.because(format!(
                "the session has its share of the instance's --memory-budget, with {} records in \
                 its window; more are sent as those are acked",
                self.ledger.window_records
            ))));
        }
    }

    pub fn fetched(&mut self, partition: &TopicPartition, mut records: Vec<Record>) {
        let Some((tenure, lane)) = self.fetching(partition) else {
            return;
        };
        let mut bytes = 0;
        records.retain(|record| {
            let is_new = record.position.offset >= lane.fetched.offset;
            if is_new {
                lane.fetched = record.next();
                bytes += record.size();
            }
            is_new
        });
        match lane.queue.is_empty() {
            true => lane.queue = records.into(),
            false => lane.queue.extend(records),
        }
        self.queued_bytes += bytes;
        self.moved(tenure);
    }

    /// No record is left to fetch before `offset`: the rest were markers, or were compacted away.
    pub fn reached(&mut self, partition: &TopicPartition, offset: i64) {
        if let Some((tenure, lane)) = self.fetching(partition)
            && offset > lane.fetched.offset
        {
            // The last record's epoch may have ended before here, which would look like truncation.
            lane.fetched = FetchPosition::at(offset);
            self.moved(tenure);
        }
    }

    /// The next record cannot be decoded. The partition stops rather than pass it.
    pub fn unreadable(&mut self, partition: &TopicPartition, cause: &str) {
        if let Some((tenure, lane)) = self.fetching(partition) {
            let offset = lane.fetched.offset;
            self.steer(tenure, |lane| lane.flow = Flow::Stuck);
            let message = format!("{partition} waits at offset {offset}: {cause}");
            let problem = Reason::RecordUnreadable.because(message);
            self.notify(Notice::on_partition(partition, Some(offset), problem));
        }
    }

    /// A fetch failed, and is being retried.
    pub fn fetch_failed(&mut self, now: Instant, partition: &TopicPartition, cause: &str) {
        let reason = Reason::FetchFailed;
        if (self.fetching(partition)).is_some_and(|(_, lane)| lane.complaints.allow(now, reason)) {
            let problem = reason.because(format!("{partition}: {cause}"));
            self.notify(Notice::on_partition(partition, None, problem));
        }
    }

    /// The lane, if what arrives for the partition now follows on from what it has.
    pub(super) fn fetching(&mut self, partition: &TopicPartition) -> Option<(Tenure, &mut Lane)> {
        let tenure = *self.owned.get(partition)?;
        let lane = self.lanes.get_mut(&tenure)?;
        // Until the step's actions are carried out, the source is still at its old place.
        (lane.is_fetching() && lane.steered_in < self.steps).then_some((tenure, lane))
    }

    /// Changes a lane, and starts or stops its source to match.
    pub(super) fn steer(&mut self, tenure: Tenure, change: impl FnOnce(&mut Lane)) {
        let Some(lane) = self.lanes.get_mut(&tenure) else {
            return;
        };
        let was_fetching = lane.is_fetching();
        change(lane);
        if lane.is_fetching() != was_fetching {
            lane.steered_in = self.steps;
            let from = lane.is_fetching().then_some(lane.fetched);
            (self.actions).push(Action::Fetch(lane.partition.clone(), from));
        }
    }

    /// Stops a lane and drops its queue, which would take the other lanes' room. The dropped
    /// records still hold the commit point.
    pub(super) fn halt(
        &mut self,
        tenure: Tenure,
        stop: impl FnOnce(&mut Lane),
    ) -> Option<&mut Lane> {
        self.steer(tenure, stop);
        let lane = self.lanes.get_mut(&tenure)?;
        self.queued_bytes -= lane.rewind();
        Some(lane)
    }

    /// How much one partition may hold outside the window.
    pub(super) fn held_bound(&self) -> usize {
        let all = self.rules.window.max_bytes;
        (all / self.lanes.len().max(1)).max(all.min(LEAST_HELD_BYTES))
    }

    /// Takes note of a change in a lane: it may have more to send, to fetch or to commit.
    pub(super) fn moved(&mut self, tenure: Tenure) {
        self.commits.may_be_dirty = true;
        let (max_ahead, held_bound) = (self.rules.window.max_ahead, self.held_bound());
        let Some(lane) = self.lanes.get_mut(&tenure) else {
            return;
        };
        self.held_bytes -=
            std::mem::replace(&mut lane.counted_held_bytes, lane.unsettled.held_bytes());
        self.held_bytes += lane.counted_held_bytes;
        if !self.behind.is_empty() && !lane.is_behind() {
            self.behind.remove(&tenure);
        }
        let has_records = !lane.queue.is_empty() || lane.unsettled.first_freed().is_some();
        if has_records && lane.may_send() && !std::mem::replace(&mut lane.has_turn, true) {
            self.turns.push_back(tenure);
        }
        // Each start is a new fetch, so a lane behind a hot key waits for room for many records.
        let (ahead, is_holding) = (
            lane.unsettled.ahead(),
            lane.unsettled.first_unsent().is_some(),
        );
        let has_room = match lane.flow {
            Flow::Ahead if is_holding => ahead <= max_ahead / 2,
            Flow::Ahead => ahead < max_ahead,
            Flow::Crowded => lane.unsettled.held_bytes() <= held_bound / 2,
            _ => false,
        };
        if has_room {
            self.steer(tenure, |lane| lane.flow = Flow::Open);
        }
    }
}
