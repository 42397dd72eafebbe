//! Fetches the partitions that it is told to, and belongs to no group.
//!
//! Its requests run as tasks, which end with it. It takes in their results, and sends the next
//! requests, only in [`Reader::poll`]. So back-pressure is simply polling with no budget.
//!
//! Invariant: it has one request in each lane at most, and a partition is in one request at most.

mod completions;
mod pausing;
mod sending;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    task::{self, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use tokio::{task::JoinSet, time::sleep_until};

use super::{
    FetchMode, PositionChanges, ReaderEvent,
    broker::{BrokerState, Lane},
    large::{LargeKey, LargeReads},
    memory::FetchMemory,
    partition::PartitionFetch,
    prefetch::Prefetch,
    queue::{FetchQueue, REVIEW_INTERVAL},
    request::Fetched,
};
use crate::{
    kafka::{Client, Error, Fault, MetadataByTopic, SharedNotify, wire::Deadline},
    model::{Isolation, TopicPartition},
};

/// For Metadata and ListOffsets.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// A shorter wait for room is not worth a notice.
const LONG_WAIT_FOR_ROOM: Duration = Duration::from_secs(2);

enum Completion {
    Metadata(Vec<TopicPartition>, MetadataByTopic),
    Fetch(Lane, Result<Fetched, Error>),
    /// Offsets at which a leader returns nothing, though they are on its own disk.
    MissingBatches(HashMap<TopicPartition, i64>),
    Timer,
}

pub struct Reader {
    client: Client,
    memory: FetchMemory,
    isolation: Isolation,
    mode: FetchMode,
    notify: SharedNotify,
    waker: Waker,
    partitions: HashMap<TopicPartition, PartitionFetch>,
    brokers: HashMap<Lane, BrokerState>,
    queue: FetchQueue,
    prefetch: Prefetch,
    large: LargeReads,
    tasks: JoinSet<Completion>,
    /// The timers that have yet to fire.
    timers: BTreeSet<Instant>,
    awaits_metadata: bool,
    /// Something has changed that may allow a request.
    may_have_work: bool,
    is_suspended: bool,
    /// Set while the queue is full: when the partitions that have no part in it are next fetched.
    next_top_up: Option<Instant>,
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
            large: LargeReads::new(memory.large_records.clone(), mode),
            prefetch: Prefetch::new(memory.room()),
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
            next_top_up: None,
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
        self.large
            .forget(|partition| changes.contains_key(partition));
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

    /// It moves back by what throttles and slow links cost the reader.
    pub fn deadline(&self, at: tokio::time::Instant) -> Deadline {
        self.client.deadline(at)
    }

    /// Whether a partition waits at a large record.
    pub fn awaits_room(&self) -> bool {
        self.large.first_parked().is_some()
    }

    /// A partition that has waited at a large record for long.
    pub fn long_wait_for_room(&self, now: Instant) -> Option<&TopicPartition> {
        let (partition, since) = self.large.first_parked()?;
        (now >= since + LONG_WAIT_FOR_ROOM).then_some(partition)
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
        self.review_paused(now);
        let (has_room, bytes_before) = (budget > 0, self.queue.bytes());
        let (mut events, without_room) =
            self.queue
                .take(now, &mut budget, &mut self.large, |name, position| {
                    self.partitions
                        .get_mut(name)
                        .into_iter()
                        .for_each(|partition| partition.consumed = position);
                });
        self.may_have_work |= self.has_paused() && self.queue.bytes() < bytes_before;
        for key in without_room {
            events.extend(self.park(now, key));
        }
        self.take_turn(now);
        for event in events.iter().filter(|event| event.is_final()) {
            self.partitions.remove(event.partition());
        }
        if self.mode == FetchMode::Backlog && self.queue.bytes() > 0 {
            if budget == 0 && self.queue.should_be_dropped(now, self.memory.is_short()) {
                tracing::debug!("dropped what a slow consumer had not taken");
                self.drop_paused(|_| true);
                self.queue = FetchQueue::default();
                self.partitions
                    .values_mut()
                    .for_each(PartitionFetch::rewind);
                self.is_suspended = true;
            } else {
                self.wake_by(now + REVIEW_INTERVAL);
            }
        }
        // A peeker is moved on after each event, so a fetch from where it is would be wasted.
        let awaits_move = self.mode == FetchMode::Peek && !events.is_empty();
        if !self.is_suspended && !awaits_move {
            self.send_if_due(now, has_room);
        }
        events
    }

    /// Stops a partition at a large record that found no room.
    fn park(&mut self, now: Instant, key: LargeKey) -> Option<ReaderEvent> {
        if self.mode == FetchMode::Shared {
            let error = Fault::Retriable.because("there is no room for a large record");
            return Some(ReaderEvent::Unreadable(key.0.name, error));
        }
        let partition = self.partitions.get_mut(&key.0.name)?;
        partition.rewind();
        partition.awaits_room = true;
        self.large.park(now, key);
        self.may_have_work = true;
        None
    }

    /// Lets a parked partition go on, once its record has room.
    fn take_turn(&mut self, now: Instant) {
        let name = self.large.poll_turn(now, &self.waker);
        if let Some(partition) = name.and_then(|name| self.partitions.get_mut(&name)) {
            partition.awaits_room = false;
            self.may_have_work = true;
        }
        let notice_due = (self.large.first_parked()).map(|(_, since)| since + LONG_WAIT_FOR_ROOM);
        let times = [self.large.turn_end(), notice_due].into_iter().flatten();
        if let Some(time) = times.filter(|&time| now < time).min() {
            self.wake_by(time);
        }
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
}
