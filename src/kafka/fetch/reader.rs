//! Fetches the partitions that it is told to, and belongs to no group.
//!
//! Its requests run as tasks, which end with it. It takes in their results, and sends the next
//! requests, only in [`Reader::poll`]. So back-pressure is simply polling with no budget.
//!
//! Invariant: it has one request to each broker at most, and a partition is in one request at most.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    task::{self, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use tokio::{task::JoinSet, time::sleep_until};

use super::{
    FetchMode, PositionChanges, ReaderEvent,
    memory::FetchMemory,
    partition::{Context, Output, PartitionFetch},
    queue::{FetchQueue, REVIEW_INTERVAL},
    request::{Fetch, FetchSession, Fetched},
};
use crate::{
    kafka::{Client, Error, Fault, MetadataByTopic, SharedNotify, codec::DecodeOptions},
    model::{Broker, Isolation, TopicPartition, limits::MIB},
};

/// No request is sent while this much waits to be decoded.
const PREFETCH_BYTES: usize = 2 * MIB;
/// The requests to all brokers share this.
const RESPONSE_BYTES: usize = 2 * MIB;
const MIN_RESPONSE_BYTES: usize = MIB / 4;
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);
/// Between requests that bring nothing, unless they wait in the broker.
const EMPTY_RESPONSE_DELAY: Duration = Duration::from_millis(100);
/// Brokers 3.6 and 3.7 cancel a read from tiered storage after the request's wait (KAFKA-15776).
const TIERED_STORAGE_WAIT: Duration = Duration::from_millis(500);

enum Completion {
    Metadata(Vec<TopicPartition>, MetadataByTopic),
    Fetch(i32, Result<Fetched, Error>),
    Timer,
}

#[derive(Default)]
struct BrokerState {
    is_busy: bool,
    /// Its last response brought nothing, though a partition was behind.
    needs_time: bool,
    session: FetchSession,
}

pub struct Reader {
    client: Client,
    memory: FetchMemory,
    isolation: Isolation,
    mode: FetchMode,
    notify: SharedNotify,
    waker: Waker,
    partitions: HashMap<TopicPartition, PartitionFetch>,
    brokers: HashMap<i32, BrokerState>,
    queue: FetchQueue,
    tasks: JoinSet<Completion>,
    /// The timers that have yet to fire.
    timers: BTreeSet<Instant>,
    awaits_metadata: bool,
    /// Something has changed that may allow a request.
    may_have_work: bool,
    is_suspended: bool,
    fetched_bytes: usize,
}

struct NotifyOnWake(SharedNotify);

impl Wake for NotifyOnWake {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Reader {
    pub(super) fn new(
        client: Client,
        memory: FetchMemory,
        isolation: Isolation,
        mode: FetchMode,
        notify: SharedNotify,
    ) -> Self {
        Self {
            client,
            memory,
            isolation,
            mode,
            waker: Arc::new(NotifyOnWake(notify.clone())).into(),
            notify,
            partitions: HashMap::new(),
            brokers: HashMap::new(),
            queue: FetchQueue::default(),
            tasks: JoinSet::new(),
            timers: BTreeSet::new(),
            awaits_metadata: false,
            may_have_work: false,
            is_suspended: mode == FetchMode::Backlog,
            fetched_bytes: 0,
        }
    }

    /// What was fetched for these partitions is dropped.
    pub fn set_positions(&mut self, changes: PositionChanges) {
        if changes.is_empty() {
            return;
        }
        self.queue
            .remove(|partition| changes.contains_key(partition));
        for (name, start) in changes {
            match start {
                Some((position, id)) => self
                    .partitions
                    .insert(name.clone(), PartitionFetch::new(name, position, id)),
                None => self.partitions.remove(&name),
            };
        }
        self.may_have_work = true;
        self.notify.notify_one();
    }

    /// Says that the consumer has room. Until then, a [`FetchMode::Backlog`] reader that is new or
    /// has dropped what it held fetches nothing.
    pub fn resume(&mut self) {
        if std::mem::take(&mut self.is_suspended) {
            self.may_have_work = true;
            self.notify.notify_one();
        }
    }

    /// If not, no notification comes for what is left.
    pub fn is_drained(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn is_throttled(&self) -> bool {
        self.client.is_throttled()
    }

    /// In all, before decompression.
    pub fn fetched_bytes(&self) -> usize {
        self.fetched_bytes
    }

    /// Waits for at least one event. Safe to cancel.
    pub async fn next(&mut self, budget: usize) -> Vec<ReaderEvent> {
        loop {
            // Decoding a long log must not keep other tasks from running.
            tokio::task::yield_now().await;
            match self.poll(budget) {
                events if !events.is_empty() => return events,
                _ if self.is_drained() => self.notify.notified().await,
                _ => {}
            }
        }
    }

    /// Takes what has been fetched, stopping soon after `budget` bytes of records.
    pub fn poll(&mut self, mut budget: usize) -> Vec<ReaderEvent> {
        let now = Instant::now();
        self.take_completions(now);
        let events = self.queue.take(now, &mut budget, |name, position| {
            self.partitions
                .get_mut(name)
                .into_iter()
                .for_each(|partition| partition.consumed = position);
        });
        for event in events.iter().filter(|event| event.is_final()) {
            self.partitions.remove(event.partition());
        }
        if self.mode == FetchMode::Backlog && self.queue.bytes() > 0 {
            if budget == 0 && self.queue.should_be_dropped(now, self.memory.is_short()) {
                tracing::debug!("dropped what a slow consumer had not taken");
                self.queue = FetchQueue::default();
                self.partitions
                    .values_mut()
                    .for_each(PartitionFetch::rewind);
                self.is_suspended = true;
            } else {
                self.wake_by(now + REVIEW_INTERVAL);
            }
        }
        let limit = if self.mode == FetchMode::Peek {
            1
        } else {
            PREFETCH_BYTES
        };
        // A peeker is moved on after each event, so a fetch from where it is would be wasted.
        let awaits_move = self.mode == FetchMode::Peek && !events.is_empty();
        if self.may_have_work && !self.is_suspended && !awaits_move && self.queue.bytes() < limit {
            self.may_have_work = false;
            self.send_requests(now);
        }
        events
    }

    fn take_completions(&mut self, now: Instant) {
        while let Poll::Ready(Some(joined)) = self
            .tasks
            .poll_join_next(&mut task::Context::from_waker(&self.waker))
        {
            match joined.map_err(|error| error.try_into_panic()) {
                Ok(completion) => self.on_completion(now, completion),
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                // The runtime is shutting down.
                Err(Err(_)) => {}
            }
        }
    }

    fn spawn(&mut self, task: impl Future<Output = Completion> + Send + 'static) {
        // An empty set has no waker, which the next poll gives it.
        if self.tasks.is_empty() {
            self.notify.notify_one();
        }
        self.tasks.spawn(task);
    }

    fn wake_by(&mut self, time: Instant) {
        if self.timers.first().is_none_or(|&first| time < first) {
            self.timers.insert(time);
            self.spawn(async move {
                sleep_until(time.into()).await;
                Completion::Timer
            });
        }
    }

    fn send_requests(&mut self, now: Instant) {
        let mut unrouted = Vec::new();
        let mut ready = HashMap::<Broker, Vec<_>>::new();
        let mut used = HashSet::new();
        let mut next_due = None;
        for (name, partition) in self
            .partitions
            .iter_mut()
            .filter(|(_, partition)| !partition.is_stopped)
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
                    .metadata(
                        topics,
                        since.map(Into::into),
                        (now + METADATA_TIMEOUT).into(),
                    )
                    .await;
                Completion::Metadata(unrouted, metadata)
            });
        }
        for (broker, mut names) in ready {
            if self.mode != FetchMode::LongPoll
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
                FetchMode::LongPoll => {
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
            max_bytes,
            names_rack,
            partitions,
            session: std::mem::take(&mut state.session),
        };
        self.spawn(async move { Completion::Fetch(id, fetch.run().await) });
    }

    fn on_completion(&mut self, now: Instant, completion: Completion) {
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
            Completion::Fetch(broker, Ok(fetched)) => {
                let options = DecodeOptions {
                    checks_crcs: config.transport.fetch.checks_crcs,
                    max_record_bytes: self.memory.budget.total() / 2,
                };
                self.on_response(&context, broker, fetched, options);
            }
            Completion::Fetch(broker, Err(error)) => {
                tracing::debug!(broker, cause = error.message, "a fetch failed");
                self.brokers.remove(&broker);
                for (name, partition) in asked(&mut self.partitions, broker) {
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

    fn on_response(
        &mut self,
        context: &Context,
        broker: i32,
        mut fetched: Fetched,
        options: DecodeOptions,
    ) {
        let memory = Arc::new(fetched.memory);
        let queued_before = self.queue.bytes();
        let mut has_moved = false;
        let mut has_error = false;
        let mut behind = Vec::new();
        let mut outputs = Vec::new();
        let is_empty = !self.client.is_throttled()
            && (fetched.partitions.values()).all(|answer| answer.records.is_empty());
        for (name, partition) in asked(&mut self.partitions, broker) {
            if is_empty && let Some(event) = partition.on_empty_response(context.now) {
                self.queue.push_event(event);
            }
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
            } else if self.mode != FetchMode::LongPoll {
                partition.due = Some(context.now + EMPTY_RESPONSE_DELAY);
            }
            for output in outputs.drain(..) {
                self.queue.push(context.now, name, output, &memory, options);
            }
        }
        self.fetched_bytes += self.queue.bytes() - queued_before;
        let needs_time = !has_moved && !behind.is_empty();
        for name in behind.iter().filter(|_| needs_time) {
            self.partitions
                .entry(name.clone())
                .and_modify(|partition| partition.due = Some(context.now + EMPTY_RESPONSE_DELAY));
        }
        // After an error, what the broker remembers of a partition is in doubt.
        let session = if has_error {
            fetched.session.to_restart()
        } else {
            fetched.session
        };
        self.brokers.insert(
            broker,
            BrokerState {
                is_busy: false,
                needs_time,
                session,
            },
        );
    }
}

/// The partitions whose request to this broker has just ended. One that was moved since is not.
fn asked(
    partitions: &mut HashMap<TopicPartition, PartitionFetch>,
    broker: i32,
) -> impl Iterator<Item = (&TopicPartition, &mut PartitionFetch)> {
    partitions.iter_mut().filter_map(move |(name, partition)| {
        partition.in_flight.take_if(|id| *id == broker)?;
        Some((name, partition))
    })
}
