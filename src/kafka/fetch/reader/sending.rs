//! Chooses what a reader asks each broker for next.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use super::{Completion, LOOKUP_TIMEOUT, Reader};
use crate::{
    kafka::fetch::{FetchMode, broker::Lane, prefetch, queue::REVIEW_INTERVAL, request::Fetch},
    model::{Broker, TopicPartition, limits::MIB},
};

/// Up to this size, a full queue is topped up with partitions that have no part in it.
const TOP_UP_BYTES: usize = 5 * MIB;
/// The same for partitions that are not known to be behind, which backlogs must not keep waiting.
const QUIET_TOP_UP_BYTES: usize = 2 * prefetch::MOST_BYTES + 4 * MIB;
/// With more partitions than this, the shared reader has a lane for the idle ones.
const FEW_PARTITIONS: usize = 100;
const MIN_RESPONSE_BYTES: usize = MIB / 4;
/// Brokers 3.6 and 3.7 cancel a read from tiered storage after the request's wait (KAFKA-15776).
const TIERED_STORAGE_WAIT: Duration = Duration::from_millis(500);

impl Reader {
    /// `has_room` says whether the consumer is taking records. One that has stalled gets no top-up.
    pub(super) fn send_if_due(&mut self, now: Instant, has_room: bool) {
        let limit = match self.mode {
            FetchMode::Peek => 1,
            _ => self.prefetch.bytes(),
        };
        if self.queue.bytes() < limit {
            self.next_top_up = None;
            if std::mem::take(&mut self.may_have_work) {
                self.send_requests(now, false);
            }
        } else if self.mode == FetchMode::Backlog
            && now >= *self.next_top_up.get_or_insert(now + REVIEW_INTERVAL)
            && has_room
            && self.queue.bytes() < QUIET_TOP_UP_BYTES
            && !self.memory.is_short()
        {
            self.next_top_up = Some(now + REVIEW_INTERVAL);
            self.may_have_work = true;
            self.prefetch.shrink();
            self.send_requests(now, true);
        }
    }

    fn send_requests(&mut self, now: Instant, is_top_up: bool) {
        // Partitions that are paused by turns would each gather a whole queue of batches.
        let supplied = match is_top_up || self.has_paused() {
            true => self.queue.partitions(),
            false => HashSet::new(),
        };
        let takes_backlogs = !is_top_up || self.queue.bytes() < TOP_UP_BYTES;
        let has_idle_lane =
            self.mode == FetchMode::Shared && self.partitions.len() > FEW_PARTITIONS;
        let mut unrouted = Vec::new();
        let mut ready = HashMap::<(Broker, Lane), Vec<_>>::new();
        let mut used = HashSet::new();
        let mut next_due = None;
        let wanted = self.partitions.iter_mut().filter(|(name, partition)| {
            !partition.is_stopped
                && !partition.awaits_room
                && (takes_backlogs || partition.backlog == 0)
                && !supplied.contains(name)
                && !self.queue.is_paused(name)
        });
        for (name, partition) in wanted {
            let is_for_idle = partition.is_idle(now) && has_idle_lane;
            if let Some(lane) = partition.in_flight {
                used.insert(lane.broker);
            } else if let Some(due) = partition.due.filter(|&due| now < due) {
                next_due = Some(next_due.map_or(due, |next: Instant| next.min(due)));
            } else if let Some(broker) = partition.broker(now) {
                used.insert(broker.id);
                let lane = Lane {
                    broker: broker.id,
                    is_for_idle,
                };
                if (self.brokers.get(&lane)).is_none_or(|state| state.asked_at.is_none()) {
                    let names = ready.entry((broker.clone(), lane)).or_default();
                    // A short backlog goes first, since it leaves room in the response for others.
                    names.push(((partition.served, partition.backlog), name.clone()));
                }
            } else {
                unrouted.push(name.clone());
            }
        }
        if let Some(due) = next_due {
            self.wake_by(due);
        }
        if !unrouted.is_empty() && !std::mem::replace(&mut self.awaits_metadata, true) {
            let since = unrouted
                .iter()
                .filter_map(|name| self.partitions[name].failed_at())
                .max();
            let topics = unrouted.iter().map(|name| name.topic.clone()).collect();
            let client = self.client.clone();
            self.spawn(async move {
                let metadata = client
                    .metadata(topics, since.map(Into::into), (now + LOOKUP_TIMEOUT).into())
                    .await;
                Completion::Metadata(unrouted, metadata)
            });
        }
        for ((broker, lane), mut names) in ready {
            if !self.mode.waits_in_broker()
                || self
                    .brokers
                    .get(&lane)
                    .is_none_or(|state| !state.session.is_open())
            {
                names.sort_unstable();
            }
            let max_bytes = match is_top_up {
                true => MIN_RESPONSE_BYTES,
                false => (self.prefetch.bytes() / used.len()).max(MIN_RESPONSE_BYTES),
            };
            let names = names.into_iter().map(|(_, name)| name);
            self.fetch((broker, lane), names, max_bytes);
        }
    }

    fn fetch(
        &mut self,
        (broker, lane): (Broker, Lane),
        names: impl Iterator<Item = TopicPartition>,
        max_bytes: usize,
    ) {
        let state = self.brokers.entry(lane).or_default();
        // Metadata of different ages can give one broker two addresses.
        if state.asked_at.is_some() {
            return;
        }
        state.asked_at = Some(Instant::now());
        let mut names_rack = true;
        let partitions = Vec::from_iter(names.filter_map(|name| {
            let partition = self.partitions.get_mut(&name)?;
            partition.in_flight = Some(lane);
            names_rack &= partition.may_use_follower();
            Some((name, partition.wanted()?))
        }));
        let fetch = Fetch {
            client: self.client.clone(),
            memory: self.memory.clone(),
            broker,
            isolation: self.isolation,
            mode: self.mode,
            max_wait: match self.mode {
                mode if mode.waits_in_broker() => {
                    self.client
                        .settings()
                        .kafka_config()
                        .transport
                        .fetch
                        .max_wait
                }
                _ if state.needs_time => TIERED_STORAGE_WAIT,
                _ => Duration::ZERO,
            },
            max_bytes: state.quota.ask(max_bytes),
            names_rack,
            partitions,
            session: std::mem::take(&mut state.session),
        };
        self.spawn(async move { Completion::Fetch(lane, fetch.run().await) });
    }
}
