//! Applies Kafka's answers to a queue's requests.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Context, Lock, LockKey, Locks, Sample};
use crate::{
    kafka::{self, AckType, Acknowledged, ShareConfig, ShareFetched},
    model::{FetchPosition, PartitionId, Reason, Record, TopicPartition},
    session::{
        api::Notice,
        state::{SessionState, record::PendingRecord},
    },
};

/// A record on this delivery or a later one may be what has ended its earlier sessions.
const SUSPECT_DELIVERIES: u32 = 3;
/// A client may be waiting to fill its window before it answers.
const ALONE_TIME: Duration = Duration::from_secs(5);

/// What an offset that was acquired turns out to hold.
#[derive(Debug)]
pub enum Content {
    Record(Record),
    /// Nothing: a transaction's marker, or a record that was aborted or compacted away.
    Gap,
    /// The broker has locked the offset, but has not sent its batch.
    NotSent,
    /// With the cause.
    Unreadable(String),
}

impl SessionState {
    /// Makes the session a queue's, before it has any partition.
    pub fn use_locks(&mut self, now: Instant, group: ShareConfig) {
        self.locks = Some(Locks::new(now, self.config, group).into());
        self.partitions.index.settled = Some(Vec::new());
        // A queue is paused as a whole, so one Resume covers its later partitions too.
        self.assignment.starts_paused = std::mem::take(&mut self.config.start_paused);
    }

    /// Does nothing unless the session is a queue's.
    pub(in crate::session::state) fn with_locks<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce(&mut Locks, &mut Context) -> T,
    ) -> Option<T> {
        let locks = self.locks.as_deref_mut()?;
        let context = &mut Context {
            now,
            partitions: &mut self.partitions,
            admission: &mut self.dispatcher.admission,
            actions: &mut self.actions,
        };
        locks.accept_settled(context);
        Some(work(locks, context))
    }

    /// The coordinator has given the member its first partitions.
    pub fn on_queue_joined(&mut self, now: Instant) {
        self.with_locks(now, |locks, _| locks.is_joined = true);
    }

    /// A partition whose leader is unknown is left out.
    pub fn on_leaders(&mut self, now: Instant, leaders: BTreeMap<PartitionId, i32>) {
        self.with_locks(now, |locks, context| {
            locks.links.on_lookup_ended(now);
            for (id, leader) in leaders {
                if locks.wanted.contains_key(&id) {
                    // Locks do not outlast their leader.
                    let cause = "the partition has a new leader";
                    locks.lose_partition(id, |broker| broker != leader, cause, context);
                    locks.links.leaders.insert(id, leader);
                }
            }
        });
    }

    /// Fails if the session cannot go on.
    pub fn on_share_fetched(
        &mut self,
        now: Instant,
        broker: i32,
        fetched: Result<ShareFetched, kafka::Error>,
    ) -> Result<(), kafka::Error> {
        let apply =
            |locks: &mut Locks, context: &mut Context| locks.on_fetched(broker, fetched, context);
        self.with_locks(now, apply).unwrap_or(Ok(()))
    }

    /// Whether the record is locked, and has yet to be given to [`SessionState::on_locked`]. If so,
    /// the result says whether it is on its last delivery, and so must not wait for a schema.
    pub fn awaits_content(&self, key: LockKey) -> Option<bool> {
        let locks = self.locks.as_ref()?;
        let lock = locks.held.get(&key).filter(|lock| lock.is_unread)?;
        Some(locks.is_last(lock))
    }

    /// Unset unless the queue has the partition.
    pub fn locked_partition(&self, id: PartitionId) -> Option<&TopicPartition> {
        let epoch = self.locks.as_ref()?.epochs.get(&id)?;
        Some(&self.partitions[*epoch].id.name)
    }

    /// For records that have come through the session's decoder.
    pub(in crate::session::state) fn on_locked_records(
        &mut self,
        now: Instant,
        partition: &TopicPartition,
        records: Vec<Record>,
    ) {
        let epoch = self.partitions.epoch_of(partition);
        if let Some(id) = epoch.and_then(|epoch| self.partitions[epoch].id.id()) {
            for record in records {
                self.on_locked(now, (id, record.position.offset), Content::Record(record));
            }
        }
    }

    pub fn on_locked(&mut self, now: Instant, key: LockKey, content: Content) {
        self.with_locks(now, |locks, context| {
            locks.on_content(key, content, context)
        });
    }

    /// Fails if the session cannot go on.
    pub fn on_acknowledged(
        &mut self,
        now: Instant,
        broker: i32,
        answer: Result<Acknowledged, kafka::Error>,
    ) -> Result<(), kafka::Error> {
        let apply = |locks: &mut Locks, context: &mut Context| {
            let losses = locks
                .links
                .on_acknowledged(now, broker, answer.as_ref().ok());
            for key in losses.locks {
                locks.lose(key, "its lock ran out, or its connection broke", context);
            }
            for (id, cause) in losses.partitions {
                locks.lose_partition(id, |at| at == broker, &cause, context);
            }
            answer
                .map(drop)
                .or_else(|error| locks.on_failure(now, broker, error))
        };
        self.with_locks(now, apply).unwrap_or(Ok(()))
    }

    /// A partition of which Kafka has said nothing is left out.
    pub fn on_surveyed(&mut self, now: Instant, samples: BTreeMap<TopicPartition, Sample>) {
        self.with_locks(now, |locks, context| locks.on_surveyed(&samples, context));
    }
}

impl Locks {
    fn on_fetched(
        &mut self,
        broker: i32,
        fetched: Result<ShareFetched, kafka::Error>,
        context: &mut Context,
    ) -> Result<(), kafka::Error> {
        let now = context.now;
        self.links.on_fetched(now, broker, fetched.as_ref().ok());
        let fetched = match fetched {
            Ok(fetched) => fetched,
            Err(error) => return self.on_failure(now, broker, error),
        };
        if !fetched.throttle.is_zero() {
            return self.on_throttled(broker, context);
        }
        for (id, error) in fetched.errors {
            // Any other error may only mean that the coordinator has yet to prepare the partition.
            if error.fault == kafka::Fault::Denied {
                return Err(error);
            }
            self.links.leaders.remove(&id);
            self.last_failure = Some(error.message);
        }
        if self.links.leaders.len() == self.wanted.len() && self.links.all_work() {
            self.last_failure = None;
        }
        for (key, deliveries) in fetched.acquired {
            self.on_acquired(now, broker, key, deliveries);
        }
        Ok(())
    }

    fn on_acquired(&mut self, now: Instant, broker: i32, key: LockKey, deliveries: u32) {
        self.survey.on_acquired(key);
        self.is_cautious &= deliveries >= SUSPECT_DELIVERIES;
        self.alone_until = self.is_cautious.then(|| now + ALONE_TIME);
        if let Some(lock) = self.held.get_mut(&key) {
            // Its lock ran out, and it has come back. The work on it goes on.
            (lock.deliveries, lock.broker) = (deliveries, broker);
        } else if self.links.unsent(broker).get(&key) == Some(&AckType::Accept) {
            // The ack from before its lock ran out applies to this lock.
        } else if self.epochs.contains_key(&key.0) {
            // An earlier release would apply to this lock, which may be its last.
            self.links.unsent(broker).remove(&key);
            self.unread_count += 1;
            let lock = Lock {
                broker,
                deliveries,
                since: now,
                is_unread: true,
            };
            self.held.insert(key, lock);
        } else {
            self.links.add_ack(broker, key, AckType::Release);
        }
    }

    fn on_content(&mut self, key: LockKey, content: Content, context: &mut Context) {
        let Some(lock) = self.held.get(&key).filter(|lock| lock.is_unread) else {
            return;
        };
        let (is_last, attempts) = (self.is_last(lock), lock.deliveries.saturating_sub(1));
        let epoch = self.epochs[&key.0];
        let (record, failure) = match content {
            _ if context.partitions[epoch].is_final => return,
            Content::Gap => return self.finish(key, AckType::Gap, context),
            Content::Record(record) => {
                let limit = self.group.delivery_limit;
                let failure = || {
                    format!(
                        "it was not acked in {attempts} deliveries, and the queue allows {limit}"
                    )
                };
                (record, is_last.then(failure))
            }
            Content::NotSent if !is_last => return self.finish(key, AckType::Release, context),
            Content::Unreadable(cause) if !is_last => {
                if self.notices.allow(context.now, Reason::RecordUnreadable) {
                    let fault = format!("cannot be read, and is given back: {cause}");
                    self.notify(key, Reason::RecordUnreadable, &fault, context);
                }
                return self.finish(key, AckType::Release, context);
            }
            Content::NotSent | Content::Unreadable(_) => {
                let failure =
                    "it could not be read, so this dead letter only names its place in the log";
                (
                    Record::new(FetchPosition::at(key.1), None, None, None, &[]),
                    Some(failure.into()),
                )
            }
        };
        let mut pending = PendingRecord::new(context.now, &record);
        pending.retry.attempts = attempts;
        let is_admitted = context.partitions.update(epoch, |state, index| {
            context.admission.admit_locked(
                context.now,
                (state, index),
                pending,
                failure,
                context.actions,
            )
        });
        if !is_admitted {
            self.finish(key, AckType::Accept, context);
        } else if let Some(lock) = self.held.get_mut(&key) {
            lock.is_unread = false;
            self.unread_count -= 1;
        }
    }

    /// Kafka locks a fetch's records before it applies a quota, and then sends an empty response.
    /// Those records come again when their locks run out, with one delivery fewer left.
    fn on_throttled(&mut self, broker: i32, context: &mut Context) -> Result<(), kafka::Error> {
        if self.links.throttles_in_a_row(broker) >= (self.group.delivery_limit - 1).clamp(2, 3) {
            return Err(kafka::Fault::Refused.because(
                "a quota lets no fetch of the queue through, and Kafka drops a record after a few \
                 such fetches; raise consumer_byte_rate to a tenth of the largest batch or more",
            ));
        }
        if self.notices.allow(context.now, Reason::QueueMayDrop) {
            context
                .actions
                .notify(Notice::general(Reason::QueueMayDrop.because(
                "a quota has throttled a fetch, which costs its records one of their deliveries; \
                 the session now fetches more slowly",
            )));
        }
        Ok(())
    }

    fn on_failure(
        &mut self,
        now: Instant,
        broker: i32,
        error: kafka::Error,
    ) -> Result<(), kafka::Error> {
        self.links.on_failure(now, broker);
        if error.is_permanent() {
            return Err(error);
        }
        self.last_failure = Some(error.message);
        Ok(())
    }
}
