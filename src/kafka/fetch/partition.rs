//! One partition of a reader: its fetch position, its broker, and what each answer does to them.
//! Does no I/O.
//!
//! Invariant: the leader checks the position's epoch before anything is read under a new leader
//! epoch, or after a failure. So no truncation goes unnoticed.

use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::{ReaderEvent, broker::Lane, request::Wanted};
use crate::{
    backoff::Backoff,
    kafka::{
        Error, Fault,
        codec::{AbortedTransaction, BatchHeader, FetchedPartition, Malformed},
        wire::{Leader, TopicMetadata, Validity},
    },
    model::{Broker, FetchPosition, Isolation, TopicId, TopicIdPartition, TopicPartition},
};

const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A follower may have dropped out of sync, which only the leader knows.
const FOLLOWER_LEASE: Duration = Duration::from_secs(30);
/// A position's epoch that is still ahead of the metadata after this long is from another log.
const METADATA_LAG_TIMEOUT: Duration = Duration::from_secs(15);
const REMEMBERED_EPOCHS: usize = 16;
/// A broker that cannot find a batch in a damaged log answers with no records and no error. So does
/// one whose quota on tiered storage is used up.
const EMPTY_ANSWERS_TIMEOUT: Duration = Duration::from_secs(5);
/// A new partition counts as active for this long, so that a new topic's first records come promptly.
const NEW_FOR: Duration = Duration::from_secs(5);
/// So does one that has had records twice within this.
const ACTIVE_FOR: Duration = Duration::from_secs(30);

pub struct PartitionFetch {
    name: TopicPartition,
    /// Unset if any topic of that name will do.
    topic_id: Option<TopicId>,
    /// What to ask for next.
    next: FetchPosition,
    /// How far the consumer has taken what was fetched.
    pub consumed: FetchPosition,
    /// The epochs of the last batches, each with its first offset.
    epoch_starts: Vec<(i32, i64)>,
    route: Option<Route>,
    failure: Option<Box<Failure>>,
    /// Since when every leader's epoch has been behind the position's.
    stale_since: Option<Instant>,
    /// The offsets that remain, by its last answer. A fetch session does not repeat an answer that is
    /// the same.
    pub backlog: i64,
    /// Unset until its first request.
    active_until: Option<Instant>,
    /// Since when responses have had no records, though it is behind.
    empty_since: Option<Instant>,
    /// The offset of a compressed legacy message that lay beyond its answer's high watermark.
    early_wrapper: Option<i64>,
    /// It is not fetched before this.
    pub due: Option<Instant>,
    /// The lane that has its request.
    pub in_flight: Option<Lane>,
    /// Its last event waits for the consumer.
    pub is_stopped: bool,
    /// Its next record is large, and waits for room.
    pub awaits_room: bool,
    /// When it last had records. Those that waited longest go first in a request.
    pub served: Option<Instant>,
}

struct Route {
    leader: Leader,
    validity: Validity,
    topic_id: Option<TopicId>,
    /// The leader has accepted the position.
    is_validated: bool,
    follower: Option<(Broker, Instant)>,
}

/// A run of failures.
struct Failure {
    last: Instant,
    backoff: Backoff,
}

/// What an answer adds to the reader's queue.
pub enum Output {
    /// Whole batches, to be read from this position.
    Batches(Bytes, FetchPosition, Vec<AbortedTransaction>),
    Event(ReaderEvent),
}

/// What all partitions of a reader have in common.
pub struct Context<'a> {
    pub now: Instant,
    pub isolation: Isolation,
    pub error_backoff: Duration,
    pub broker: &'a dyn Fn(i32) -> Option<Broker>,
}

impl PartitionFetch {
    pub fn new(name: TopicPartition, position: FetchPosition, topic_id: Option<TopicId>) -> Self {
        Self {
            name,
            topic_id,
            next: position,
            consumed: position,
            epoch_starts: Vec::new(),
            route: None,
            failure: None,
            stale_since: None,
            backlog: 0,
            active_until: None,
            empty_since: None,
            due: None,
            in_flight: None,
            is_stopped: false,
            awaits_room: false,
            early_wrapper: None,
            served: None,
        }
    }

    /// What was fetched and not consumed has been dropped.
    pub fn rewind(&mut self) {
        self.next = self.consumed;
        self.in_flight = None;
        self.is_stopped = false;
        self.route = None;
        self.empty_since = None;
    }

    /// With the id that its leader's metadata has.
    pub fn id(&self) -> TopicIdPartition {
        let topic_id = self.route.as_ref().and_then(|route| route.topic_id);
        self.name.clone().with_id(topic_id)
    }

    /// Metadata from before this is of no use to it.
    pub fn failed_at(&self) -> Option<Instant> {
        self.failure.as_ref().map(|failure| failure.last)
    }

    pub fn is_idle(&mut self, now: Instant) -> bool {
        now >= *self.active_until.get_or_insert(now + NEW_FOR)
    }

    /// Unset while it needs metadata.
    pub fn broker(&mut self, now: Instant) -> Option<&Broker> {
        self.route.take_if(|route| route.validity.has_ended());
        let route = self.route.as_mut()?;
        route.follower.take_if(|(_, until)| now >= *until);
        Some(
            route
                .follower
                .as_ref()
                .map_or(&route.leader.broker, |(follower, _)| follower),
        )
    }

    /// A leader that names a follower does not look at the position.
    pub fn may_use_follower(&self) -> bool {
        self.route.as_ref().is_some_and(|route| route.is_validated)
    }

    pub fn wanted(&self) -> Option<Wanted> {
        let route = self.route.as_ref()?;
        // A follower that lags would take the epoch for a divergence.
        let leader_epoch = self.next.leader_epoch.filter(|_| route.follower.is_none());
        Some(Wanted {
            topic_id: route.topic_id,
            position: FetchPosition {
                leader_epoch,
                ..self.next
            },
            current_leader_epoch: route.leader.epoch,
            is_validated: route.is_validated || leader_epoch.is_none(),
        })
    }

    pub fn on_metadata(
        &mut self,
        context: &Context,
        metadata: Result<&TopicMetadata, &Error>,
    ) -> Option<Output> {
        let topic = match metadata {
            Err(error) if error.is_permanent() => {
                return self.stop(ReaderEvent::Failed(self.name.clone(), error.clone()));
            }
            // Another id is another topic. The topic watcher reports that, once it is sure.
            metadata => metadata
                .ok()
                .filter(|topic| !TopicId::differ(topic.id, self.topic_id)),
        };
        let leader = topic.and_then(|topic| topic.leader(self.name.index));
        let is_stale = leader
            .is_some_and(|leader| leader.epoch.is_some() && leader.epoch < self.next.leader_epoch);
        self.stale_since = is_stale.then(|| self.stale_since.unwrap_or(context.now));
        let is_foreign = self
            .stale_since
            .is_some_and(|since| context.now > since + METADATA_LAG_TIMEOUT);
        let Some(leader) = leader.filter(|_| !is_stale || is_foreign) else {
            self.on_failure(context);
            return None;
        };
        if is_stale {
            self.next.leader_epoch = None;
        }
        self.route = Some(Route {
            leader: leader.clone(),
            validity: topic?.validity.clone(),
            topic_id: topic?.id,
            is_validated: false,
            follower: None,
        });
        None
    }

    /// The first failure is followed up at once, since it usually means that the leader has moved.
    pub fn on_failure(&mut self, context: &Context) {
        let now = context.now;
        self.route = None;
        self.empty_since = None;
        match &mut self.failure {
            Some(failure) => {
                failure.last = now;
                self.due = Some(now + failure.backoff.next_delay());
            }
            None => {
                let backoff = Backoff::new(
                    context.error_backoff,
                    MAX_BACKOFF.max(context.error_backoff),
                );
                self.failure = Some(Box::new(Failure { last: now, backoff }));
            }
        }
    }

    /// Returns whether the partition has moved on in any way.
    pub fn on_answer(
        &mut self,
        context: &Context,
        answer: FetchedPartition,
        outputs: &mut Vec<Output>,
    ) -> bool {
        if let Err(error) = Error::check(answer.error_code) {
            outputs.extend(self.on_error(context, answer.error_code, error));
            return true;
        }
        let Some(route) = &mut self.route else {
            return false;
        };
        if let Some(follower) = answer
            .preferred_replica
            .filter(|&id| id != route.leader.broker.id)
        {
            route.follower =
                (context.broker)(follower).map(|broker| (broker, context.now + FOLLOWER_LEASE));
            return route.follower.is_some();
        }
        self.failure = None;
        if let Some(leaders_end) = answer.diverging_epoch {
            let before = self.next;
            outputs.extend(self.on_divergence(leaders_end));
            return self.is_stopped || self.next != before;
        }
        route.is_validated = true;
        let current_epoch = route.leader.epoch;
        let start = self.next;
        let (size, damage) = self.pass_batches(&answer.records, answer.high_watermark);
        if self.next.offset > start.offset {
            let before = self.served.replace(context.now);
            if before.is_some_and(|before| context.now < before + ACTIVE_FOR) {
                self.active_until = Some(context.now + ACTIVE_FOR);
            }
            let aborted = if context.isolation == Isolation::ReadCommitted {
                answer.aborted
            } else {
                Vec::new()
            };
            outputs.push(Output::Batches(
                answer.records.slice(..size),
                start,
                aborted,
            ));
        }
        let end = match context.isolation {
            Isolation::ReadCommitted => answer.last_stable_offset,
            Isolation::ReadUncommitted => answer.high_watermark,
        };
        if let Some(cause) = damage {
            outputs.extend(self.stop(ReaderEvent::Unreadable(
                self.name.clone(),
                Fault::Corrupt.because(cause.0),
            )));
        } else if self.next.offset >= end && end >= 0 {
            self.next.leader_epoch = current_epoch;
            outputs.push(Output::Event(ReaderEvent::Reached(
                self.name.clone(),
                self.next,
            )));
        }
        let has_moved = self.next.offset > start.offset;
        self.backlog = end.saturating_sub(self.next.offset).max(0);
        self.empty_since.take_if(|_| has_moved);
        has_moved
    }

    /// For a response in which no partition had records, so that none can have taken its room. If
    /// that has gone on for long, it returns the leader and the offset, to be looked into.
    pub fn on_empty_response(&mut self, now: Instant) -> Option<(Broker, i64)> {
        self.empty_since = (self.backlog > 0).then(|| self.empty_since.unwrap_or(now));
        self.empty_since
            .take_if(|since| now > *since + EMPTY_ANSWERS_TIMEOUT)?;
        Some((self.route.as_ref()?.leader.broker.clone(), self.next.offset))
    }

    /// For an offset that brought empty responses, though it is on the leader's own disk.
    pub fn on_missing_batch(&self, offset: i64) -> Option<ReaderEvent> {
        let error = Fault::Retriable.because(format!(
            "the broker returns no records at offset {offset}, though the log goes on; it may be damaged there"
        ));
        (offset == self.next.offset).then(|| ReaderEvent::Failed(self.name.clone(), error))
    }

    /// Moves past the whole batches at the start of `records`. Returns their size, and what is wrong
    /// with the next one.
    fn pass_batches(&mut self, records: &[u8], high_watermark: i64) -> (usize, Option<Malformed>) {
        let mut size = 0;
        loop {
            let batch = match BatchHeader::read(&records[size..]) {
                Ok(None) => return (size, None),
                // No CRC covers a batch's offset, and a wrong one would skip the records after it.
                // A broker notes the high watermark before it reads, so newer batches may follow on.
                Ok(Some(batch)) if batch.base_offset > high_watermark.max(self.next.offset) => {
                    // A wrapper's header does not show whether it follows on. If it is sound, the
                    // next answer's high watermark has passed it.
                    let offset = batch.base_offset;
                    let may_be_new =
                        batch.is_wrapper() && self.early_wrapper.replace(offset) != Some(offset);
                    let damage = "a batch claims an offset beyond the end of the log";
                    return (size, (!may_be_new).then(|| damage.into()));
                }
                Ok(Some(batch)) => batch,
                Err(cause) => return (size, Some(cause)),
            };
            size += batch.size;
            if batch.last_offset >= self.next.offset {
                self.next = batch.next();
            }
            if let Some(epoch) = batch.leader_epoch
                && self
                    .epoch_starts
                    .last()
                    .is_none_or(|&(last, _)| epoch > last)
            {
                self.epoch_starts
                    .drain(..self.epoch_starts.len().saturating_sub(REMEMBERED_EPOCHS));
                self.epoch_starts.push((epoch, batch.base_offset));
            }
        }
    }

    /// The logs agree up to where the leader's epoch ends in either of them. If that is not before
    /// the position, nothing that was read is gone: the position's epoch only had no records.
    fn on_divergence(&mut self, leaders_end: FetchPosition) -> Option<Output> {
        let kept = self
            .epoch_starts
            .partition_point(|&(epoch, _)| Some(epoch) <= leaders_end.leader_epoch);
        let own_end = self
            .epoch_starts
            .drain(kept..)
            .next()
            .map_or(i64::MAX, |(_, start)| start);
        let agreed = FetchPosition {
            offset: leaders_end.offset.min(own_end),
            ..leaders_end
        };
        if agreed.offset < self.next.offset {
            return self.stop(ReaderEvent::Diverged(self.name.clone(), agreed));
        }
        self.next.leader_epoch = agreed.leader_epoch;
        None
    }

    fn on_error(&mut self, context: &Context, code: i16, error: Error) -> Option<Output> {
        let name = self.name.clone();
        let is_from_follower = self
            .route
            .as_ref()
            .is_some_and(|route| route.follower.is_some());
        match error.fault {
            _ if is_from_follower => {}
            // A log in an old message format has no epochs, and says so with this error.
            Fault::OutOfRange if self.next.leader_epoch.take().is_some() => return None,
            Fault::OutOfRange => return self.stop(ReaderEvent::OutOfRange(name)),
            Fault::Corrupt => return self.stop(ReaderEvent::Unreadable(name, error)),
            _ if error.is_permanent() => return self.stop(ReaderEvent::Failed(name, error)),
            _ => {}
        }
        self.on_failure(context);
        let is_routine = is_from_follower
            || ResponseError::try_from_code(code).is_some_and(|error| error.is_retriable());
        (!is_routine).then_some(Output::Event(ReaderEvent::Failed(name, error)))
    }

    fn stop(&mut self, event: ReaderEvent) -> Option<Output> {
        self.is_stopped = true;
        Some(Output::Event(event))
    }
}

#[cfg(test)]
mod tests;
