//! Takes in what a reader's requests have come to.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Completion, LOOKUP_TIMEOUT, Reader};
use crate::{
    kafka::{
        Fault, FetchMode, ReaderEvent,
        codec::DecodeOptions,
        fetch::{
            broker::Lane,
            partition::{Context, Output, PartitionFetch},
            probes,
            queue::Item,
            request::Fetched,
        },
    },
    model::{Broker, TopicPartition},
};

/// Between requests that bring nothing, unless they wait in the broker.
const EMPTY_RESPONSE_DELAY: Duration = Duration::from_millis(100);
const STARVED: &str = "the broker's fetch quota has let nothing through for a minute; it must allow \
                       the next batch within one of its windows";

impl Reader {
    pub(super) fn on_completion(&mut self, now: Instant, completion: Completion) {
        self.may_have_work = true;
        let client = self.client.clone();
        let config = client.settings().kafka_config();
        let context = Context {
            now,
            isolation: self.isolation,
            error_backoff: config.transport.fetch.error_backoff,
            broker: &|id| client.broker(id),
        };
        match completion {
            Completion::Timer => _ = self.timers.pop_first(),
            Completion::Metadata(names, metadata) => {
                self.awaits_metadata = false;
                for name in names {
                    if let Some(partition) = self.partitions.get_mut(&name)
                        && let Some(Output::Event(event)) =
                            partition.on_metadata(&context, metadata[&name.topic].as_deref())
                    {
                        self.queue.push_event(event);
                    }
                }
            }
            Completion::MissingBatches(offsets) => {
                let event = |(name, offset)| self.partitions.get(&name)?.on_missing_batch(offset);
                for event in offsets.into_iter().filter_map(event) {
                    self.queue.push_event(event);
                }
            }
            Completion::Fetch(lane, Ok(fetched)) => {
                let options = DecodeOptions {
                    checks_crcs: config.transport.fetch.checks_crcs,
                    max_record_bytes: self.memory.budget.total() / 2,
                };
                if (fetched.partitions.values()).all(|answer| answer.records.is_empty()) {
                    self.on_empty_response(now, lane, fetched.is_throttled);
                } else {
                    let state = self.brokers.entry(lane).or_default();
                    state.quota.on_response(now, false);
                }
                self.on_response(&context, lane, fetched, options);
            }
            Completion::Fetch(lane, Err(error)) => {
                tracing::debug!(
                    broker = lane.broker,
                    cause = error.message,
                    "a fetch failed"
                );
                self.brokers.remove(&lane);
                for (name, partition) in asked(&mut self.partitions, lane) {
                    partition.on_failure(&context);
                    // The topic watcher reports brokers that cannot be reached.
                    if error.fault == Fault::Malformed || error.is_permanent() {
                        partition.is_stopped = error.is_permanent();
                        self.queue
                            .push_event(ReaderEvent::Failed(name.clone(), error.clone()));
                    }
                }
            }
        }
    }

    /// The cause may be a fetch quota, a quota on tiered storage, or damage.
    fn on_empty_response(&mut self, now: Instant, lane: Lane, is_throttled: bool) {
        let state = self.brokers.entry(lane).or_default();
        let is_starved = state.quota.on_response(now, is_throttled);
        let mut suspects = HashMap::<Broker, HashMap<_, _>>::new();
        let asked =
            (self.partitions.iter_mut()).filter(|(_, partition)| partition.in_flight == Some(lane));
        for (name, partition) in asked {
            if is_starved {
                let error = Fault::Retriable.because(STARVED);
                self.queue
                    .push_event(ReaderEvent::Failed(name.clone(), error));
            } else if !is_throttled && let Some((leader, offset)) = partition.on_empty_response(now)
            {
                suspects
                    .entry(leader)
                    .or_default()
                    .insert(name.clone(), offset);
            }
        }
        for (leader, offsets) in suspects {
            let (client, deadline) = (self.client.clone(), (now + LOOKUP_TIMEOUT).into());
            self.spawn(async move {
                let local = probes::keep_local(&client, &leader, offsets, deadline).await;
                Completion::MissingBatches(local.unwrap_or_default())
            });
        }
    }

    fn on_response(
        &mut self,
        context: &Context,
        lane: Lane,
        mut fetched: Fetched,
        options: DecodeOptions,
    ) {
        let memory = Arc::new(fetched.memory);
        let (was_awaited, fetched_before) = (self.queue.bytes() == 0, self.fetched_bytes);
        let mut has_moved = false;
        let mut has_error = false;
        let mut behind = Vec::new();
        let mut outputs = Vec::new();
        for (name, partition) in asked(&mut self.partitions, lane) {
            let Some(answer) = fetched.partitions.remove(name) else {
                continue;
            };
            has_error |= answer.error_code != 0 || answer.diverging_epoch.is_some();
            has_moved |= partition.on_answer(context, answer, &mut outputs);
            if !matches!(
                outputs.last(),
                Some(Output::Event(ReaderEvent::Reached(..)))
            ) {
                behind.push(name.clone());
            } else if !self.mode.waits_in_broker() {
                partition.due = Some(context.now + EMPTY_RESPONSE_DELAY);
            }
            for output in outputs.drain(..) {
                let item = Item::new(context.now, partition.id(), output, &memory, options);
                self.fetched_bytes += item.bytes();
                self.queue.push(context.now, item);
            }
        }
        let needs_time = !has_moved && !behind.is_empty();
        for name in behind.iter().filter(|_| needs_time) {
            self.partitions
                .entry(name.clone())
                .and_modify(|partition| partition.due = Some(context.now + EMPTY_RESPONSE_DELAY));
        }
        let state = self.brokers.entry(lane).or_default();
        if let Some(asked_at) = state.asked_at.take()
            && self.mode == FetchMode::Backlog
        {
            let bytes = self.fetched_bytes - fetched_before;
            (self.prefetch).on_response(bytes, context.now - asked_at, was_awaited);
        }
        state.needs_time = needs_time;
        // After an error, what the broker remembers of a partition is in doubt.
        state.session = if has_error {
            fetched.session.to_restart()
        } else {
            fetched.session
        };
    }
}

/// The partitions whose request in this lane has just ended. One that was moved since is not.
fn asked(
    partitions: &mut HashMap<TopicPartition, PartitionFetch>,
    lane: Lane,
) -> impl Iterator<Item = (&TopicPartition, &mut PartitionFetch)> {
    partitions.iter_mut().filter_map(move |(name, partition)| {
        partition.in_flight.take_if(|it| *it == lane)?;
        Some((name, partition))
    })
}
