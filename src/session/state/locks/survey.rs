//! Compares a share group's offsets with its logs every few seconds.
//!
//! Other workers take most of a partition's records, so only the broker can tell whether retention
//! has deleted records that nobody has read, or whether one record holds the partition up.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use super::{Context, LockKey, Locks, QueueRequest};
use crate::{
    kafka::Watermarks,
    model::{PartitionId, Reason, ShareOffset, TopicIdPartition, TopicPartition},
    session::{
        api::Notice,
        state::record::{PendingRecord, RecordState, Transition},
    },
};

const INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_PER_PARTITION: Duration = Duration::from_millis(10);
/// A record that is held for this long may be what keeps its partition from going on.
const HOLD_UP_AGE: Duration = Duration::from_secs(5);

pub type Sample = (ShareOffset, Watermarks);

pub struct Survey {
    /// Unset while a survey is under way.
    pub due: Option<Instant>,
    pub has_ended_once: bool,
    seen: BTreeMap<PartitionId, Seen>,
}

struct Seen {
    /// Every record before this offset is known to have been acquired, or was reported as deleted.
    end: i64,
    /// The longest step over offsets that this session's records have made since the last survey.
    jump: Range<i64>,
    /// How many records the group had settled at the last survey, with this session's since then.
    settled: Option<i64>,
}

impl Survey {
    pub fn new(now: Instant) -> Self {
        Self {
            due: Some(now),
            has_ended_once: false,
            seen: BTreeMap::new(),
        }
    }

    pub fn begin_if_due(
        &mut self,
        wanted: &BTreeMap<PartitionId, TopicIdPartition>,
        context: &mut Context,
    ) {
        if !wanted.is_empty() && self.due.take_if(|due| context.now >= *due).is_some() {
            let names = wanted.values().map(|partition| partition.name.clone());
            context.request(QueueRequest::Survey(names.collect()));
        }
    }

    fn seen_from(&mut self, id: PartitionId, end: i64) -> &mut Seen {
        self.seen.entry(id).or_insert(Seen {
            end,
            jump: 0..0,
            settled: None,
        })
    }

    pub fn on_acquired(&mut self, (id, offset): LockKey) {
        let seen = self.seen_from(id, offset);
        if offset - seen.end > seen.jump.end - seen.jump.start {
            seen.jump = seen.end..offset;
        }
        seen.end = seen.end.max(offset + 1);
    }

    /// The record is unread again, and retention may delete it before it comes back.
    pub fn on_released(&mut self, (id, offset): LockKey) {
        (self.seen.entry(id)).and_modify(|seen| seen.end = seen.end.min(offset));
    }

    pub fn on_accepted(&mut self, (id, _): LockKey) {
        (self.seen.entry(id)).and_modify(|seen| seen.settled = seen.settled.map(|count| count + 1));
    }

    /// Whether other workers have settled records since the last survey.
    fn have_others_settled(&mut self, id: PartitionId, (group, log): &Sample) -> bool {
        let now = group.lag.map(|lag| log.high_watermark - lag);
        let before =
            (self.seen.get_mut(&id)).and_then(|seen| std::mem::replace(&mut seen.settled, now));
        before.is_some() && now > before
    }

    pub fn forget(&mut self, id: PartitionId) {
        self.seen.remove(&id);
    }

    /// The offsets that were deleted before the group is known to have read them. A fetch moves the
    /// group's start offset past those, so a jump to the log's start counts too.
    fn expired(&mut self, id: PartitionId, (group, log): &Sample) -> Range<i64> {
        // Kafka's stored start offset can stay behind records that are settled, which its lag leaves out.
        let by_lag = group.lag.map_or(0, |lag| log.high_watermark - lag);
        let (start, log_start) = (group.start_offset.max(by_lag), log.log_start_offset);
        let seen = self.seen_from(id, start);
        let jump = std::mem::take(&mut seen.jump);
        let first = if jump.contains(&(log_start - 1)) {
            jump.start
        } else {
            seen.end.max(start)
        };
        seen.end = seen.end.max(start).max(log_start);
        first..log_start
    }
}

impl Locks {
    pub(super) fn on_surveyed(
        &mut self,
        samples: &BTreeMap<TopicPartition, Sample>,
        context: &mut Context,
    ) {
        let interval = INTERVAL + INTERVAL_PER_PARTITION * self.wanted.len() as u32;
        self.survey.due = Some(context.now + interval);
        self.survey.has_ended_once = true;
        for (id, partition) in self.wanted.clone() {
            let Some(sample) = samples.get(&partition.name) else {
                continue;
            };
            let expired = self.survey.expired(id, sample);
            if !expired.is_empty() {
                let notice = Notice::offset_reset(&partition.name, expired.start, expired.end);
                context.actions.notify(notice);
            }
            if self.survey.have_others_settled(id, sample) {
                // Others may only be ignoring some records, so deliveries must be left for a restart.
                self.give_back_excused(id, |lock| lock.deliveries <= 2, context);
            }
            if self.holds_up(id, sample, context.now) {
                self.give_back_excused(id, |_| true, context);
            }
            if self.holds_up(id, sample, context.now) {
                self.on_held_up((id, sample.0.start_offset), context);
            }
        }
    }

    /// Whether the session has the partition's oldest record, nearly all that the broker would lock
    /// after that one is settled, and more records follow.
    fn holds_up(&self, id: PartitionId, (group, log): &Sample, now: Instant) -> bool {
        let (first, max_locks) = (group.start_offset, self.group.max_locks);
        let span = log.high_watermark - first;
        (self.held.get(&(id, first))).is_some_and(|lock| now - lock.since >= HOLD_UP_AGE)
            && group.lag.is_some_and(|lag| {
                span > max_locks
                    && span - lag >= max_locks * 9 / 10
                    && lag > self.of_partition(id).count() as i64
            })
    }

    fn on_held_up(&mut self, key @ (id, offset): LockKey, context: &mut Context) {
        let (epoch, max_locks) = (self.epochs[&id], self.group.max_locks);
        let state = context.partitions[epoch].pending.get(offset);
        let retry = state.filter(|pending| {
            matches!(pending.state(), RecordState::Backoff(_) | RecordState::Due)
        });
        // The records after it have succeeded, so its failures are not those of an outage.
        let has_no_end = |pending: &&PendingRecord| {
            self.config.attempt_limit().is_none() || pending.excused_failures > 0
        };
        let failure = (retry.filter(has_no_end)).and_then(|pending| pending.failure.clone());
        let fault = format!(
            "holds up every worker, since a partition goes only about {max_locks} offsets past its oldest unsettled record"
        );
        if let Some(failure) = failure {
            (context.partitions).transition(
                context.now,
                (epoch, offset),
                Transition::DeadLetter(failure),
            );
            let fault = format!("{fault}; it has failed, so it goes to the dead-letter topic");
            self.notify(key, Reason::QueueHeldUp, &fault, context);
        } else if self.notices.allow(context.now, Reason::QueueHeldUp) {
            self.notify(key, Reason::QueueHeldUp, &fault, context);
        }
    }
}
