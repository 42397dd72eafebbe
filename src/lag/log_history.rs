//! What the samples show of one partition's log, for all groups that read it. No I/O.

use std::sync::Arc;

use super::collect::LogState;
use crate::{groups::log::CommitHistory, kafka::OpenTransaction, model::TopicId};

const KEPT_ENDS: usize = 24;
/// A transaction hangs once it has been open for this many samples, and twice as long as usual.
const HANGING_SAMPLES: i64 = 50;
/// Most transactions end sooner, and are not looked up.
const LOOKUP_SAMPLES: i64 = 3;

/// The log had this end at every sample from one time to the other.
#[derive(Clone, Copy)]
struct End {
    offset: i64,
    first_ms: i64,
    last_ms: i64,
}

pub struct LogHistory {
    topic_id: Option<TopicId>,
    /// Older ones are further apart.
    ends: Vec<End>,
    /// Set once it has had an open transaction.
    transactions: Option<Box<Transactions>>,
}

struct Transactions {
    last_stable_offset: i64,
    /// For how many samples that has been below the high watermark.
    blocked: i64,
    /// It may have been blocked before we looked.
    is_from_the_start: bool,
    /// Of the last stable offset, on a clock that counts samples.
    moves: CommitHistory,
    clock_ms: i64,
    open: Option<Arc<OpenTransaction>>,
}

/// An open transaction that holds read-committed consumers back.
#[derive(Clone, Debug)]
pub struct Blockage {
    /// At the least.
    pub age_ms: i64,
    /// Whether it may be much older.
    pub is_age_unknown: bool,
    /// It hangs from this age on.
    pub limit_ms: i64,
    pub transaction: Option<Arc<OpenTransaction>>,
}

impl LogHistory {
    pub fn new(log: &LogState) -> Self {
        Self {
            topic_id: log.topic_id,
            ends: Vec::new(),
            transactions: None,
        }
    }

    pub fn is_of(&self, log: &LogState) -> bool {
        let is_truncated = self
            .ends
            .last()
            .is_some_and(|end| end.offset > log.high_watermark);
        !TopicId::differ(self.topic_id, log.topic_id) && !is_truncated
    }

    pub fn add(&mut self, wall_ms: i64, interval_ms: i64, log: &LogState) {
        if !self.is_of(log) {
            *self = Self::new(log);
        }
        let is_blocked = log.last_stable_offset < log.high_watermark;
        if is_blocked && self.transactions.is_none() {
            self.transactions = Some(Box::new(Transactions {
                last_stable_offset: log.last_stable_offset,
                blocked: 0,
                is_from_the_start: self.ends.is_empty(),
                moves: CommitHistory::new(0, log.last_stable_offset),
                clock_ms: 0,
                open: None,
            }));
        }
        if let Some(transactions) = &mut self.transactions {
            transactions.add(interval_ms, log.last_stable_offset, is_blocked);
        }
        match self.ends.last_mut() {
            Some(end) if end.offset == log.high_watermark => end.last_ms = wall_ms,
            _ => self.add_end(log.high_watermark, wall_ms),
        }
    }

    fn add_end(&mut self, offset: i64, wall_ms: i64) {
        if self.ends.len() == KEPT_ENDS {
            // The one goes whose loss makes the least difference, for its age.
            let loss = |at: &usize| {
                let [before, after] = [self.ends[at - 1].last_ms, self.ends[at + 1].first_ms];
                (after - before).saturating_mul(1024) / (wall_ms - after).max(1)
            };
            self.ends
                .remove((1..KEPT_ENDS - 1).min_by_key(loss).unwrap_or(1));
        }
        self.ends.push(End {
            offset,
            first_ms: wall_ms,
            last_ms: wall_ms,
        });
    }

    /// The least and the most time for which the record at `offset` has been in the log.
    pub fn age_ms(&self, offset: i64, wall_ms: i64) -> (i64, Option<i64>) {
        let (without, with) = self
            .ends
            .split_at(self.ends.partition_point(|end| end.offset <= offset));
        let least = with.first().map_or(0, |end| wall_ms - end.first_ms);
        (least, without.last().map(|end| wall_ms - end.last_ms))
    }

    /// Whether Kafka should be asked for the open transaction. A refusal is not repeated soon.
    pub fn wants_transaction(&self) -> bool {
        self.transactions.as_ref().is_some_and(|known| {
            let waited = known.blocked
                - if known.is_from_the_start {
                    1
                } else {
                    LOOKUP_SAMPLES
                };
            known.open.is_none() && waited >= 0 && waited % 10 == 0
        })
    }

    pub fn set_transaction(&mut self, open: OpenTransaction) {
        if let Some(transactions) = &mut self.transactions {
            transactions.open = Some(open.into());
        }
    }

    pub fn blockage(&self, wall_ms: i64, interval_ms: i64, log: &LogState) -> Option<Blockage> {
        let known = self.transactions.as_ref()?;
        if known.blocked == 0 || known.last_stable_offset != log.last_stable_offset {
            return None;
        }
        let started_ms = known.open.as_ref().and_then(|open| open.started_ms);
        let earlier = started_ms
            .filter(|_| known.is_from_the_start)
            .map(|started| wall_ms - started);
        let usual = known.moves.interval_ms().unwrap_or(0);
        Some(Blockage {
            age_ms: ((known.blocked - 1) * interval_ms).max(earlier.unwrap_or(0)),
            is_age_unknown: known.is_from_the_start && earlier.is_none(),
            limit_ms: (HANGING_SAMPLES * interval_ms).max(2 * usual),
            transaction: known.open.clone(),
        })
    }
}

impl Transactions {
    fn add(&mut self, interval_ms: i64, last_stable_offset: i64, is_blocked: bool) {
        self.clock_ms += interval_ms;
        let has_moved = std::mem::replace(&mut self.last_stable_offset, last_stable_offset)
            != last_stable_offset;
        if has_moved {
            self.moves.add(self.clock_ms, last_stable_offset, None);
        }
        if has_moved || !is_blocked {
            self.moves.restart_gap(self.clock_ms);
            self.blocked = 0;
            self.is_from_the_start = false;
            self.open = None;
        }
        self.blocked += i64::from(is_blocked);
    }
}
