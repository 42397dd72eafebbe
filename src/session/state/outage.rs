//! What a session learns while its circuit is open, and whether that shows its handler to be well.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    index::{AssignmentEpoch, RecordKey, Sent},
    pace::{Lane, Pace},
};

/// Records that have failed must succeed this often in a row to show that an outage is over.
const RECOVERIES: u32 = 3;
/// The fewest successes of other records that show the failed ones to be bad.
const SUCCESSES: usize = 6;
/// One more success must follow for this many failed records. A handler that ignores some records
/// has short runs of successes in any outage.
const FAILURES_PER_SUCCESS: usize = 20;
/// No partition has to show more.
const MOST_SUCCESSES: usize = 1000;
/// A small window has tried few records when the circuit opens. Untried ones are judged with the
/// failed ones up to this many in all, so that the verdict does not depend on the window.
const SUSPECTS: usize = 500;

pub struct Outage {
    pub since: Instant,
    pub last_first_failure: Instant,
    pub pace: Pace,
    /// Only other members have shown the outage, so it ends with theirs.
    pub follows_group: bool,
    pub is_group_well: bool,
    /// Deliveries with higher ids are probes.
    last_ordinary_id: u64,
    /// Outcomes count by their place in the log. Clients gather acks, so the order of arrival would
    /// make a few successes among many failures look like a recovery.
    tails: BTreeMap<AssignmentEpoch, Tail>,
    successes: usize,
    recoveries_in_a_row: u32,
    /// Nothing succeeded until a dead letter let other records through. So the handler ignores no
    /// records, and the successes since then are real.
    was_blocked: bool,
}

/// The newest outcomes in one partition.
#[derive(Default)]
struct Tail {
    last_failure: Option<i64>,
    /// The offsets after that which have succeeded.
    successes: BTreeSet<i64>,
}

/// The records that a session holds, by why they wait.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub failed: usize,
    pub untried: usize,
    /// The order keeps these behind others.
    pub held_back: usize,
    /// The lowest delivery id that is in flight.
    pub oldest_id: Option<u64>,
}

/// Untried records that lie before the successes which closed the circuit, and so may be of the same
/// run of bad ones. No healthy record may be left to close it again for them.
#[derive(Default)]
pub struct Suspects {
    count: usize,
    before: BTreeMap<AssignmentEpoch, i64>,
}

impl Suspects {
    /// Returns whether the record was one of them.
    pub fn take(&mut self, (epoch, offset): RecordKey) -> bool {
        let is_one = self.count > 0 && self.before.get(&epoch).is_some_and(|&end| offset < end);
        self.count -= usize::from(is_one);
        is_one
    }
}

impl Waiting {
    fn untried_suspects(self) -> usize {
        self.untried.min(SUSPECTS.saturating_sub(self.failed))
    }
}

impl Outage {
    pub fn new(now: Instant, last_ordinary_id: u64) -> Self {
        Self {
            since: now,
            last_first_failure: now,
            pace: Pace::new(now),
            follows_group: false,
            is_group_well: false,
            last_ordinary_id,
            tails: BTreeMap::new(),
            successes: 0,
            recoveries_in_a_row: 0,
            was_blocked: false,
        }
    }

    pub fn on_success(&mut self, (id, (epoch, offset)): Sent, has_failed: bool) {
        let tail = self.tails.entry(epoch).or_default();
        if Some(offset) > tail.last_failure && tail.successes.len() < MOST_SUCCESSES {
            tail.successes.insert(offset);
        }
        self.successes += 1;
        self.recoveries_in_a_row += u32::from(has_failed);
        if id > self.last_ordinary_id {
            self.pace.on_success(epoch, has_failed);
        }
    }

    /// The failure is evidence unless its record is known to fail.
    pub fn on_failure(&mut self, now: Instant, sent: Sent, lane: Lane, is_evidence: bool) {
        let (id, (epoch, offset)) = sent;
        self.recoveries_in_a_row = 0;
        if is_evidence {
            let tail = self.tails.entry(epoch).or_default();
            tail.last_failure = tail.last_failure.max(Some(offset));
            tail.successes = tail.successes.split_off(&offset);
            self.last_first_failure = now;
            self.follows_group = false;
        }
        if id > self.last_ordinary_id {
            self.pace.on_failure(now, epoch, lane);
        }
    }

    pub fn on_dead_letter(&mut self) {
        self.was_blocked |= self.successes == 0;
    }

    pub fn has_recovered(&self) -> bool {
        self.recoveries_in_a_row >= RECOVERIES
    }

    pub fn suspects(&self, waiting: Waiting) -> Suspects {
        let newest = |(&epoch, tail): (_, &Tail)| Some((epoch, *tail.successes.last()?));
        Suspects {
            count: waiting.untried_suspects(),
            before: self.tails.iter().filter_map(newest).collect(),
        }
    }

    /// Whether most records succeed, or else the newest ones of most partitions.
    pub fn do_others_succeed(&self, waiting: Waiting) -> bool {
        let lengths = self.tails.values().map(|tail| tail.successes.len());
        if self.was_blocked && lengths.clone().any(|length| length >= SUCCESSES) {
            return true;
        }
        let suspects = waiting.failed + waiting.untried_suspects();
        let needed = (suspects / FAILURES_PER_SUCCESS).clamp(SUCCESSES, MOST_SUCCESSES);
        // What was sent before the circuit opened may hold newer records, which have yet to fail.
        let is_complete = waiting
            .oldest_id
            .is_none_or(|id| id > self.last_ordinary_id);
        let do_newest_succeed = is_complete
            && lengths.clone().sum::<usize>() >= needed
            && 2 * lengths.filter(|&length| length > 0).count() >= self.tails.len();
        let do_most_succeed = self.successes >= SUCCESSES.max(waiting.failed + waiting.untried);
        // If a handler ignores some keys, theirs are soon the only records that can be sent. So
        // successes prove nothing while they are few beside the records that are held back.
        (do_newest_succeed || do_most_succeed) && 2 * self.successes >= waiting.held_back
    }
}
