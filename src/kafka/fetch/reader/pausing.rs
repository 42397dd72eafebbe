//! Keeps what was fetched for a partition that its consumer stops for a while.
//!
//! Invariant: a paused partition is in no new request, and gives no event.

use std::{collections::HashSet, time::Instant};

use super::Reader;
use crate::{
    kafka::fetch::{PositionChanges, queue::REVIEW_INTERVAL},
    model::TopicPartition,
};

impl Reader {
    /// Like [`Reader::set_positions`], but a partition that stops keeps its batches for a while, and
    /// uses them if it starts again among them. The caller vouches that it is still the same log.
    pub fn pause_or_move(&mut self, mut changes: PositionChanges) {
        if changes.is_empty() {
            return;
        }
        let now = Instant::now();
        let with_batches = self.queue.partitions();
        let is_worth_keeping = |name: &&TopicPartition| {
            (self.partitions.get(*name))
                .is_some_and(|it| it.in_flight.is_some() || with_batches.contains(*name))
        };
        let paused = HashSet::from_iter(changes.keys().filter(is_worth_keeping).cloned());
        self.queue.pause(now, &paused);
        self.large.forget(|name| paused.contains(name));
        changes.retain(|name, start| {
            let (Some((position, _)), Some(partition)) = (start, self.partitions.get_mut(name))
            else {
                return !self.queue.is_paused(name);
            };
            let consumed = std::mem::replace(&mut partition.consumed, *position);
            !self.queue.unpause(now, name, *position, consumed.offset)
        });
        self.set_positions(changes);
        self.may_have_work = true;
        self.notify.notify_one();
    }

    pub fn has_paused(&self) -> bool {
        self.queue.paused().next().is_some()
    }

    /// Drops the paused partitions that will not start here again.
    pub fn drop_paused(&mut self, is_dropped: impl Fn(&TopicPartition) -> bool) {
        let dropped = self.queue.paused().filter(|name| is_dropped(name));
        self.set_positions(dropped.map(|name| (name.clone(), None)).collect());
    }

    pub(super) fn review_paused(&mut self, now: Instant) {
        if self.has_paused() {
            let expired = self.queue.expired(now, self.memory.is_short());
            self.set_positions(expired.into_iter().map(|name| (name, None)).collect());
            self.wake_by(now + REVIEW_INTERVAL);
        }
    }
}
