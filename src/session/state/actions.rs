//! Acks, and what follows when no answer comes.

use std::time::Instant;

use super::{Machine, Tenure, ledger::Sent};
use crate::model::{Problem, Reason};

impl Machine {
    /// The stream has taken every record up to this id.
    pub fn taken(&mut self, id: u64) {
        self.taken_id = id;
        if self.rules.auto_ack {
            self.ack(&[], id).ok();
        }
    }

    /// Settles `ids`, and all up to `through`.
    pub fn ack(&mut self, ids: &[u64], through: u64) -> Result<(), Problem> {
        let named = ids.iter().copied().chain((through > 0).then_some(through));
        self.ledger.check_sent("Ack", named)?;
        for &id in ids {
            if let Some(sent) = self.ledger.take(id) {
                self.acked(sent);
            }
        }
        while let Some(sent) = self.ledger.take_through(through) {
            self.acked(sent);
        }
        Ok(())
    }

    fn acked(&mut self, sent: Sent) {
        self.lanes
            .entry(sent.tenure)
            .and_modify(|lane| lane.out -= 1);
        self.settle(sent.tenure, sent.offset);
    }

    /// The commit may pass this record now.
    pub(super) fn settle(&mut self, tenure: Tenure, offset: i64) {
        let lane = self.lanes.get_mut(&tenure);
        let Some(pending) = lane.and_then(|it| it.unsettled.settle(offset)) else {
            return;
        };
        if pending.is_in_window() {
            self.ledger.vacate(pending.record.size());
        }
        if pending.reason.is_some() {
            self.retries.failed.remove(&(pending.since, tenure, offset));
        }
        self.moved(tenure);
    }

    /// No answer can come any more. Any record that the client had may be the cause, so the last
    /// commit names them all. Only one that it had alone is charged with an attempt.
    pub fn broke(&mut self, now: Instant, outcome: Result<(), Problem>) {
        let seen = || self.ledger.out_through(self.taken_id);
        let is_alone = seen().count() == 1 && !self.ledger.has_strays();
        let is_charged = is_alone && self.rules.retry.is_some();
        for sent in seen().filter(|_| !self.rules.auto_ack) {
            let lane = self.lanes.get_mut(&sent.tenure);
            if let Some(pending) = lane.and_then(|it| it.unsettled.mark(sent.offset)) {
                pending.is_suspect = true;
                pending.attempts = pending.attempts.saturating_add(is_charged.into());
            }
        }
        self.abort(now, outcome);
    }

    pub(super) fn ack_deadline(&self) -> Option<Instant> {
        let watched = !self.rules.auto_ack && self.closing.is_none();
        let oldest = self.ledger.oldest().filter(|_| watched)?;
        Some(oldest.at + self.rules.window.ack_timeout)
    }

    pub(super) fn check_ack_timeout(&mut self, now: Instant) {
        if self.ack_deadline().is_some_and(|deadline| now >= deadline)
            && let Some(&Sent { tenure, offset, .. }) = self.ledger.oldest()
            && let Some(lane) = self.lanes.get(&tenure)
        {
            let (partition, time_limit) = (&lane.partition, self.rules.window.ack_timeout);
            let message = format!("offset {offset} of {partition} was not acked in {time_limit:?}");
            self.broke(now, Err(Reason::AckTimeout.because(message)));
        }
    }
}
