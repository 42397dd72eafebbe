//! Records on their way to the dead-letter topic. Each is settled only once Kafka has stored it.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Action, Machine, Tenure, retries::backoff};
use crate::{
    model::{Reason, Record, TopicId, TopicPartition},
    session::Notice,
};

const ROUND_BYTES: usize = 1024 * 1024;
/// After a failure, so that a window full of letters that fail at once is no busy loop.
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct DeadLetter {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub record: Record,
    pub attempts: u32,
    pub reason: Arc<str>,
}

#[derive(Clone, Debug)]
pub enum DeadLetterOutcome {
    Stored,
    /// The record is a dead letter, and was read from its own dead-letter topic.
    AlreadyStored,
    /// With the cause. It may be stored all the same.
    Failed(String),
}

#[derive(Default)]
pub struct Burials {
    /// By how often each has failed, so that letters that never go cannot hold up new ones.
    queue: BTreeSet<(u32, Tenure, i64)>,
    /// The one round under way. A letter is unset once its answer no longer counts.
    in_flight: Option<Vec<Option<(Tenure, i64)>>>,
    not_before: Option<Instant>,
}

impl Burials {
    pub fn enqueue(&mut self, failures: u32, tenure: Tenure, offset: i64) {
        self.queue.insert((failures, tenure, offset));
    }

    pub fn deadline(&self) -> Option<Instant> {
        (self.not_before).filter(|_| self.in_flight.is_none() && !self.queue.is_empty())
    }

    pub fn forget(&mut self, gone: &BTreeSet<Tenure>) {
        self.queue.retain(|(_, tenure, _)| !gone.contains(tenure));
        for letter in self.in_flight.iter_mut().flatten() {
            letter.take_if(|(tenure, _)| gone.contains(tenure));
        }
    }
}

impl Machine {
    pub(super) fn bury(&mut self, tenure: Tenure, offset: i64) -> Option<()> {
        let lane = self.lanes.get_mut(&tenure)?;
        lane.unsettled.get_mut(offset)?.failed_burials = Some(0);
        lane.burying += 1;
        self.burials.enqueue(0, tenure, offset);
        Some(())
    }

    /// Dead-letters the next record of the lane's queue unsent: for `cause`, or else because
    /// earlier sessions have used up its attempts.
    pub(super) fn give_up_on_next(&mut self, now: Instant, tenure: Tenure, cause: Option<String>) {
        let Some(lane) = self.lanes.get_mut(&tenure) else {
            return;
        };
        let Some(record) = lane.queue.pop_front() else {
            return;
        };
        let offset = record.position.offset;
        let reason = match cause.as_deref() {
            Some(cause) => cause,
            None if lane
                .unsettled
                .inherited()
                .was_in_flight_at_disconnect(offset) =>
            {
                "its worker's stream broke or timed out while it had this record"
            }
            None => "it was nacked in an earlier session",
        };
        self.queued_bytes -= record.size();
        lane.unsettled.set_aside(now, record);
        self.note_failure(tenure, offset, reason.into());
        self.bury(tenure, offset);
    }

    pub(super) fn advance_burials(&mut self, now: Instant) {
        let burials = &mut self.burials;
        if burials.in_flight.is_some() || burials.not_before.is_some_and(|it| now < it) {
            return;
        }
        let (mut letters, mut places, mut bytes) = (Vec::new(), Vec::new(), 0);
        // Kafka refuses a whole batch for one bad record, so a letter that has failed goes alone.
        while let Some(&(failures, tenure, offset)) = burials.queue.first()
            && (letters.is_empty() || failures == 0 && bytes < ROUND_BYTES)
        {
            burials.queue.pop_first();
            if let Some(lane) = self.lanes.get_mut(&tenure)
                && let Some(pending) = lane.unsettled.get(offset)
            {
                lane.burying += usize::from(failures > 0);
                let reason = pending.reason.clone().unwrap_or_default();
                bytes += pending.record.size() + reason.len();
                places.push(Some((tenure, offset)));
                letters.push(DeadLetter {
                    partition: lane.partition.clone(),
                    topic_id: lane.topic_id,
                    record: pending.record.clone(),
                    attempts: pending.attempts,
                    reason,
                });
            }
        }
        if !letters.is_empty() {
            (burials.in_flight, burials.not_before) = (Some(places), None);
            self.actions.push(Action::Bury(letters));
        }
    }

    /// Answers [`Action::Bury`], with each letter's outcome in order.
    pub fn buried(&mut self, now: Instant, outcomes: Vec<DeadLetterOutcome>) {
        let places = self.burials.in_flight.take().unwrap_or_default();
        for (place, outcome) in places.into_iter().zip(outcomes) {
            if let Some((tenure, offset)) = place {
                self.buried_one(now, tenure, offset, outcome);
            }
        }
    }

    fn buried_one(
        &mut self,
        now: Instant,
        tenure: Tenure,
        offset: i64,
        outcome: DeadLetterOutcome,
    ) -> Option<()> {
        let lane = self.lanes.get_mut(&tenure)?;
        let failures = lane.unsettled.get_mut(offset)?.failed_burials.as_mut()?;
        lane.burying -= 1;
        let DeadLetterOutcome::Failed(cause) = outcome else {
            if matches!(outcome, DeadLetterOutcome::AlreadyStored) {
                let partition = &lane.partition;
                let problem = Reason::AlreadyDeadLettered.because(format!(
                    "offset {offset} of {partition} has failed, and is not copied again, since it \
                     is in its dead-letter topic already; `exclude_pattern` keeps that topic out"
                ));
                let notice = Notice::on_partition(partition, Some(offset), problem);
                self.notify(notice);
            }
            self.settle(tenure, offset);
            return Some(());
        };
        *failures = failures.saturating_add(1);
        (self.retries.timers).insert((now + backoff(*failures), tenure, offset));
        self.burials.not_before = Some(now + PAUSE);
        if lane.complaints.allow(now, Reason::DeadLetterFailed) {
            let partition = &lane.partition;
            let problem = Reason::DeadLetterFailed.because(format!(
                "offset {offset} of {partition} is not in the dead-letter topic yet, so the commit \
                 waits for it: {cause}"
            ));
            let notice = Notice::on_partition(partition, Some(offset), problem);
            self.notify(notice);
        }
        Some(())
    }
}
