//! Chooses what a reader asks each broker for next.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use super::{Completion, LOOKUP_TIMEOUT, Reader};
use crate::{
    kafka::fetch::request::Fetch,
    model::{Broker, TopicPartition, limits::MIB},
};

/// The requests to all brokers share this.
const RESPONSE_BYTES: usize = 2 * MIB;
const MIN_RESPONSE_BYTES: usize = MIB / 4;
/// Brokers 3.6 and 3.7 cancel a read from tiered storage after the request's wait (KAFKA-15776).
const TIERED_STORAGE_WAIT: Duration = Duration::from_millis(500);

impl Reader {
    pub(super) fn send_requests(&mut self, now: Instant) {
        let mut unrouted = Vec::new();
        let mut ready = HashMap::<Broker, Vec<_>>::new();
        let mut used = HashSet::new();
        let mut next_due = None;
        for (name, partition) in self
            .partitions
            .iter_mut()
            .filter(|(_, partition)| !partition.is_stopped && !partition.awaits_room)
        {
            if let Some(broker) = partition.in_flight {
                used.insert(broker);
            } else if let Some(due) = partition.due.filter(|&due| now < due) {
                next_due = Some(next_due.map_or(due, |next: Instant| next.min(due)));
            } else if let Some(broker) = partition.broker(now) {
                used.insert(broker.id);
                if !self
                    .brokers
                    .get(&broker.id)
                    .is_some_and(|state| state.is_busy)
                {
                    ready
                        .entry(broker.clone())
                        .or_default()
                        .push((partition.served, name.clone()));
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
        for (broker, mut names) in ready {
            if !self.mode.waits_in_broker()
                || self
                    .brokers
                    .get(&broker.id)
                    .is_none_or(|state| !state.session.is_open())
            {
                names.sort_unstable();
            }
            let max_bytes = (RESPONSE_BYTES / used.len()).max(MIN_RESPONSE_BYTES);
            self.fetch(broker, names.into_iter().map(|(_, name)| name), max_bytes);
        }
    }

    fn fetch(
        &mut self,
        broker: Broker,
        names: impl Iterator<Item = TopicPartition>,
        max_bytes: usize,
    ) {
        let id = broker.id;
        let state = self.brokers.entry(id).or_default();
        // Metadata of different ages can give one broker two addresses.
        if std::mem::replace(&mut state.is_busy, true) {
            return;
        }
        let mut names_rack = true;
        let partitions = Vec::from_iter(names.filter_map(|name| {
            let partition = self.partitions.get_mut(&name)?;
            partition.in_flight = Some(id);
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
        self.spawn(async move { Completion::Fetch(id, fetch.run().await) });
    }
}
