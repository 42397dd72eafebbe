//! When a session whose circuit is open sends its next probe, and of which kind.
//!
//! Timed probes take turns between the two lanes. Each success earns two more probes at once, so
//! the rate doubles with every round trip while they succeed.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::index::{AssignmentEpoch, RecordKey};
use crate::session::api::RetrySchedule;

pub const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBES_PER_SUCCESS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// A record that has not failed in this session. It shows whether only the others are bad.
    Untried,
    /// A record that has failed. It shows whether the outage is over.
    Failed,
}

pub struct Pace {
    due: Instant,
    /// Unset while a probe is due and there is none to send.
    pub wake_at: Option<Instant>,
    failures: u32,
    preferred: Lane,
    /// By lane: how many probes may be sent without waiting.
    credits: [usize; 2],
    /// By lane: the record that was sent last.
    pub last_sent: [RecordKey; 2],
    /// The partitions whose last untried record has failed.
    pub failing: BTreeSet<AssignmentEpoch>,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        let due = now + RetrySchedule::default_delay(1);
        Self {
            due,
            wake_at: Some(due),
            failures: 1,
            preferred: Lane::Untried,
            credits: [0; 2],
            last_sent: Default::default(),
            failing: BTreeSet::new(),
        }
    }

    pub fn credit(&self, lane: Lane) -> usize {
        self.credits[lane as usize]
    }

    /// The lanes that may send now, best first.
    pub fn lanes(&self, now: Instant) -> impl Iterator<Item = Lane> {
        let lanes = [self.preferred, self.preferred.other()];
        (lanes.into_iter()).filter(move |&lane| now >= self.due || self.credit(lane) > 0)
    }

    pub fn on_sent(&mut self, now: Instant, lane: Lane, key: RecordKey) {
        self.last_sent[lane as usize] = key;
        if self.credit(lane) > 0 {
            self.credits[lane as usize] -= 1;
        } else {
            // A probe that hangs does not keep the next one away.
            self.due = now + LONGEST_PROBE_INTERVAL;
            self.preferred = lane.other();
        }
    }

    pub fn sleep(&mut self, now: Instant) {
        self.wake_at = Some(self.due).filter(|&due| due > now);
    }

    pub fn on_success(&mut self, epoch: AssignmentEpoch, had_failed: bool) {
        // The first success after a failure may mean that the outage is over, which a retry shows soonest.
        let is_first = self.failing.remove(&epoch);
        self.credits[Lane::Untried as usize] += PROBES_PER_SUCCESS;
        if had_failed || is_first {
            self.credits[Lane::Failed as usize] += PROBES_PER_SUCCESS;
        }
    }

    pub fn on_failure(&mut self, now: Instant, epoch: AssignmentEpoch, lane: Lane) {
        self.failing
            .extend((lane == Lane::Untried).then_some(epoch));
        self.credits[lane as usize] = 0;
        self.failures = self.failures.saturating_add(1);
        self.due = (self.due).min(now + RetrySchedule::default_delay(self.failures));
    }
}

impl Lane {
    fn other(self) -> Self {
        match self {
            Self::Untried => Self::Failed,
            Self::Failed => Self::Untried,
        }
    }
}
