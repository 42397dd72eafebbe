//! Nacks, and the wait before a record is tried again.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Machine, Tenure};
use crate::{
    model::{Problem, Reason},
    session::{Nack, Notice},
};

/// Keeps a client that nacks at once from spinning with the server.
const SHORTEST_DELAY: Duration = Duration::from_millis(10);
const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

/// A time, and a record of a lane.
type Dated = (Instant, Tenure, i64);

#[derive(Default)]
pub struct Retries {
    /// When each waiting record is tried again, with the client or with the dead-letter topic.
    pub timers: BTreeSet<Dated>,
    /// Lanes that have records due.
    pub turns: BTreeSet<Tenure>,
    /// Every unsettled record that has failed, by its age.
    pub failed: BTreeSet<Dated>,
}

impl Retries {
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, ..)| due)
    }

    pub fn forget(&mut self, gone: &BTreeSet<Tenure>) {
        self.timers.retain(|(_, tenure, _)| !gone.contains(tenure));
        self.failed.retain(|(_, tenure, _)| !gone.contains(tenure));
        self.turns.retain(|tenure| !gone.contains(tenure));
    }
}

/// The wait after this many failures.
pub fn backoff(failures: u32) -> Duration {
    let doubled = 2_u32.saturating_pow(failures.saturating_sub(1));
    FIRST_DELAY.saturating_mul(doubled).min(LONGEST_DELAY)
}

impl Machine {
    /// Returns how many of its ids counted.
    pub fn nack(&mut self, now: Instant, nack: &Nack) -> Result<u64, Problem> {
        if self.rules.auto_ack {
            let fault = "with ACK_MODE_AUTO a record is acked once it is sent";
            return Err(Problem::invalid("nack", fault));
        } else if nack.dead_letter && self.rules.max_attempts().is_none() {
            let fault = "the session has no `retry.dead_letter_topic`";
            return Err(Problem::invalid("nack.dead_letter", fault));
        }
        self.ledger.check_sent("Nack", nack.ids.iter().copied())?;
        let mut counted = 0;
        for &id in &nack.ids {
            if let Some(sent) = self.ledger.take(id) {
                self.nacked(now, sent.tenure, sent.offset, nack);
                counted += 1;
            }
        }
        Ok(counted)
    }

    fn nacked(&mut self, now: Instant, tenure: Tenure, offset: i64, nack: &Nack) -> Option<()> {
        let lane = self.lanes.get_mut(&tenure)?;
        lane.out -= 1;
        let pending = lane.unsettled.mark(offset)?;
        let attempts = pending.attempts.saturating_add(1);
        (pending.attempts, pending.is_suspect) = (attempts, false);
        self.commits.may_be_dirty = true;
        self.note_failure(tenure, offset, nack.reason.clone());
        if nack.dead_letter
            || self
                .rules
                .max_attempts()
                .is_some_and(|most| attempts >= most)
        {
            return self.bury(tenure, offset);
        }
        let delay = nack.delay.unwrap_or(backoff(attempts)).max(SHORTEST_DELAY);
        self.retries.timers.insert((now + delay, tenure, offset));
        Some(())
    }

    pub(super) fn note_failure(&mut self, tenure: Tenure, offset: i64, reason: Arc<str>) {
        let lane = self.lanes.get_mut(&tenure);
        if let Some(pending) = lane.and_then(|it| it.unsettled.get_mut(offset))
            && pending.reason.replace(reason).is_none()
        {
            pending.record = pending.record.detached();
            self.retries.failed.insert((pending.since, tenure, offset));
        }
    }

    pub(super) fn end_delays(&mut self, now: Instant) {
        while self.retries.deadline().is_some_and(|due| now >= due)
            && let Some((_, tenure, offset)) = self.retries.timers.pop_first()
        {
            let Some(lane) = self.lanes.get_mut(&tenure) else {
                continue;
            };
            match lane.unsettled.get(offset).and_then(|it| it.failed_burials) {
                Some(failures) => self.burials.enqueue(failures, tenure, offset),
                None => {
                    lane.due.insert(offset);
                    self.retries.turns.insert(tenure);
                }
            }
        }
    }

    /// Says so if failed records are all that fills the window.
    pub(super) fn report_clog(&mut self, now: Instant, is_blocked: bool) {
        let records = self.ledger.window_records;
        if !self.retries.timers.is_empty()
            && self.ledger.oldest().is_none()
            && (is_blocked || records >= self.rules.window.max_records)
            && self.complaints.allow(now, Reason::WindowFullOfNacks)
        {
            self.notify(Notice::general(Reason::WindowFullOfNacks.because(format!(
                "{records} nacked records fill the window, so no new record is sent until one is \
                 acked or dead-lettered"
            ))));
        }
    }
}
