//! The circuit breaker tells an outage, in which most records fail, from records that are bad.
//! `docs/failures.md` has its rules.
//!
//! Invariants:
//! - Only a record's first failure is evidence of an outage, so bad records that are retried
//!   neither open the circuit nor keep it open.
//! - While the circuit is open, at most one record a minute becomes a dead letter for its failures.

use std::time::{Duration, Instant};

use super::{
    index::Sent,
    outage::{Outage, Suspects, Waiting},
    pace::{Lane, Pace},
};

/// How many of the latest outcomes are judged.
const SAMPLES: u32 = 6;
/// That many failures among them open the circuit. One partition in order has lost all but the
/// last of those records by then, so a higher number costs dead letters. A lower one would let a
/// few bad records stop a healthy worker.
const FAILURES_TO_OPEN: u32 = 5;
/// That many failures in a row are enough to stop a dead letter, unless bad records have been
/// common of late. A worker with three or four partitions in order has no more records to try.
const FAILURES_TO_DOUBT: u32 = 3;
const DEAD_LETTER_INTERVAL: Duration = Duration::from_secs(60);
/// Each record that has failed makes an outage more likely, and puts the first dead letter off by
/// one interval, up to this many.
const MOST_INTERVALS: usize = 5;

pub struct Breaker {
    is_enabled: bool,
    /// One bit for each outcome, set for a failure. The newest is the lowest.
    history: u64,
    successes_in_a_row: usize,
    /// Until then, records that failed in other sessions count as new ones too. They may be all
    /// that a worker gets when it restarts during an outage.
    has_been_healthy: bool,
    /// When the last two records ran out of attempts, the newest first.
    dead_letters: [Option<Instant>; 2],
    /// The last outcome was the failure of a record from the retry topic.
    has_retry_failed: bool,
    /// Such a record has failed since the group was last asked.
    has_question: bool,
    outage: Option<Box<Outage>>,
    suspects: Suspects,
}

/// One call of a handler that has failed.
#[derive(Clone, Copy)]
pub struct Failure {
    pub sent: Sent,
    /// Its record has not failed before in this session.
    pub is_first: bool,
    pub past: Past,
    /// Its record would have run out of attempts with this one, at an ordinary limit if it has none.
    pub is_last_attempt: bool,
    /// Its record has been failing for as long as the retry policy allows.
    pub is_overdue: bool,
    /// How many of the session's records have failed and are not settled.
    pub failed_records: usize,
    /// The last delivery id of the session.
    pub last_id: u64,
}

/// Where a record has failed before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Past {
    None,
    OtherSession,
    /// A member may have nothing but a retry partition, all of whose records fail if they are bad.
    /// So their failures prove nothing, and only the other members can show an outage.
    RetryTopic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Counts,
    Excused,
    /// No other record can be tried, and a run of bad records must not block for ever.
    DeadLetter,
}

/// Why the circuit closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    Recovered,
    /// New records succeed, so those that have failed seem to be bad.
    OthersSucceed,
    NoFailedRecord,
    GroupIsWell,
}

impl Breaker {
    pub fn new(is_enabled: bool) -> Self {
        Self {
            is_enabled,
            history: 0,
            successes_in_a_row: 0,
            has_been_healthy: false,
            dead_letters: [None; 2],
            has_retry_failed: false,
            has_question: false,
            outage: None,
            suspects: Suspects::default(),
        }
    }

    pub fn open_since(&self) -> Option<Instant> {
        self.outage.as_ref().map(|outage| outage.since)
    }

    /// Set while the circuit is open.
    pub fn pace(&mut self) -> Option<&mut Pace> {
        self.outage.as_mut().map(|outage| &mut outage.pace)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.outage.as_ref()?.pace.wake_at
    }

    pub fn has_last_failed(&self) -> bool {
        self.history & 1 == 1
    }

    /// A partition's last owner had its circuit open, so one more failure is enough here.
    pub fn inherit_outage(&mut self) {
        if !self.has_been_healthy {
            self.history = u64::MAX;
        }
    }

    /// For first attempts that were sent while the circuit was closed.
    pub fn on_successes(&mut self, count: usize) {
        self.has_retry_failed &= count == 0;
        self.history = self.history.unbounded_shl(count.min(64) as u32);
        self.successes_in_a_row = self.successes_in_a_row.saturating_add(count);
        self.has_been_healthy |= self.successes_in_a_row >= SAMPLES as usize;
    }

    pub fn on_success(&mut self, sent: Sent, has_failed: bool) {
        // A record that succeeds at last also withdraws the evidence of its failure.
        self.on_successes(1 + usize::from(has_failed));
        if let Some(outage) = &mut self.outage {
            outage.on_success(sent, has_failed);
        }
    }

    pub fn on_failure(&mut self, now: Instant, failure: Failure) -> Verdict {
        if !self.is_enabled {
            return Verdict::Counts;
        }
        let is_evidence = failure.is_first
            && (self.outage.is_some() || !self.suspects.take(failure.sent.1))
            && match failure.past {
                Past::None => true,
                Past::OtherSession => !self.has_been_healthy,
                Past::RetryTopic => false,
            };
        if failure.past == Past::RetryTopic {
            (self.has_retry_failed, self.has_question) = (true, true);
        }
        if is_evidence {
            self.history = self.history << 1 | 1;
            self.successes_in_a_row = 0;
        }
        let [has_one, has_two] =
            (self.dead_letters).map(|at| at.is_some_and(|at| now - at < DEAD_LETTER_INTERVAL));
        let Some(outage) = &mut self.outage else {
            let failures = (self.history & ((1 << SAMPLES) - 1)).count_ones();
            let is_doubtful = failure.is_last_attempt
                && !has_two
                && self.history.trailing_ones() >= FAILURES_TO_DOUBT;
            if is_evidence && failures >= FAILURES_TO_OPEN || is_doubtful {
                self.outage = Some(Outage::new(now, failure.last_id).into());
                return Verdict::Excused;
            }
            return Verdict::Counts;
        };
        let lane = if failure.is_first {
            Lane::Untried
        } else {
            Lane::Failed
        };
        outage.on_failure(now, failure.sent, lane, is_evidence);
        let intervals = failure.failed_records.min(MOST_INTERVALS) as u32;
        if failure.is_overdue
            && !has_one
            && now - outage.since >= DEAD_LETTER_INTERVAL * intervals
            && now - outage.last_first_failure >= DEAD_LETTER_INTERVAL
        {
            outage.on_dead_letter();
            Verdict::DeadLetter
        } else {
            Verdict::Excused
        }
    }

    /// Whether to find out now if another member's circuit is open.
    pub fn take_question(&mut self) -> bool {
        let is_new = std::mem::take(&mut self.has_question) && self.has_retry_failed;
        (self.outage.as_ref()).map_or(is_new, |outage| outage.follows_group)
    }

    pub fn follows_group(&self) -> bool {
        (self.outage.as_ref()).is_some_and(|outage| outage.follows_group)
    }

    /// The answer to that. `last_id` is the session's last delivery id.
    pub fn on_group_outage(&mut self, now: Instant, is_open: bool, last_id: u64) {
        match &mut self.outage {
            Some(outage) => outage.is_group_well = !is_open,
            None if is_open && self.has_retry_failed => {
                let outage = self.outage.insert(Outage::new(now, last_id).into());
                outage.follows_group = true;
            }
            None => {}
        }
    }

    /// A record has run out of attempts.
    pub fn on_dead_letter(&mut self, now: Instant) {
        self.dead_letters = [Some(now), self.dead_letters[0]];
    }

    /// Closes the circuit if the outcomes so far allow it.
    pub fn close_if_well(&mut self, waiting: Waiting, is_idle: bool) -> Option<Closing> {
        let outage = self.outage.as_ref()?;
        let has_last_failed = self.has_last_failed() || self.has_retry_failed;
        // Retries that are on their way through their topic leave a session idle for a moment.
        let is_idle = is_idle && !outage.follows_group;
        let closing = if outage.has_recovered() {
            Closing::Recovered
        } else if outage.do_others_succeed(waiting) {
            Closing::OthersSucceed
        } else if outage.follows_group && outage.is_group_well {
            Closing::GroupIsWell
        } else if waiting.failed == 0 && (is_idle || !has_last_failed) {
            Closing::NoFailedRecord
        } else {
            return None;
        };
        // The lack of failed records proves nothing, so the next failure may open the circuit again.
        if matches!(closing, Closing::Recovered | Closing::OthersSucceed) {
            (self.history, self.has_been_healthy) = (0, true);
        }
        self.suspects = match closing {
            Closing::OthersSucceed => outage.suspects(waiting),
            _ => Suspects::default(),
        };
        self.outage = None;
        Some(closing)
    }
}
