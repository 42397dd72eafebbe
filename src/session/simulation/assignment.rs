//! One assignment of a partition, as its client sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::log::Log;
use crate::{
    model::{Disconnects, Pauses, ProgressMap, Record},
    session::{Delivery, DeliveryConfig, Order, state::WallClock},
};

/// A record above this cannot be sent. None is near it.
pub const MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    InFlight(u64),
    /// It may come again from this time on.
    Nacked(Instant),
    /// Bound for the dead-letter topic.
    DeadLettering,
    Settled,
}

pub struct Seen {
    pub stage: Stage,
    /// When it was last sent or extended.
    pub sent_at: Instant,
    pub size: usize,
    pub attempts: u32,
    /// At how many disconnects in a row it was in flight, up to two.
    pub disconnects: u8,
}

#[derive(Default)]
pub struct ModelAssignment {
    pub start: i64,
    /// The end of the log when it was looked up.
    pub end: i64,
    pub inherited: ProgressMap,
    pub seen: BTreeMap<i64, Seen>,
    /// Offsets that need not come: an earlier owner settled them, retention passed them, or they were
    /// dead-lettered unsent.
    pub skipped: BTreeSet<i64>,
    /// Set once it is being revoked. Later answers do not count.
    pub answers_until: Option<Instant>,
    pub is_paused: bool,
    pub pauses: Pauses,
    pub is_seeking: bool,
}

impl ModelAssignment {
    pub fn is_open(&self, now: Instant) -> bool {
        self.answers_until.is_none_or(|until| now < until)
    }

    pub fn is_settled(&self, offset: i64) -> bool {
        match self.seen.get(&offset) {
            Some(seen) => seen.stage == Stage::Settled,
            None => self.skipped.contains(&offset),
        }
    }

    /// The least that a commit of all its acks must store.
    pub fn owed(&self, log: &Log) -> i64 {
        let is_acked = |offset: &i64| self.seen.contains_key(offset) && self.is_settled(*offset);
        let acked = log.offsets(self.start, log.end).take_while(is_acked);
        acked.last().map_or(0, |offset| offset + 1)
    }

    /// Whether the record goes to the dead-letter topic without being sent.
    pub fn is_dead_lettered_unsent(&self, config: &DeliveryConfig, record: &Record) -> bool {
        let attempts = self.inherited.retry_state(record.position.offset).attempts;
        (config.max_attempts).is_some_and(|most| attempts >= most || record.size() > MESSAGE_BYTES)
    }

    /// Whether an earlier owner gave the record a due time, so that later ones may pass it.
    pub fn waits(&self, offset: i64) -> bool {
        self.inherited.retry_state(offset).due_ms.is_some()
    }

    /// Returns whether the record must come in isolation.
    pub fn receive(
        &mut self,
        now: Instant,
        clock: WallClock,
        config: &DeliveryConfig,
        log: &Log,
        delivery: Delivery,
    ) -> bool {
        let Delivery {
            id,
            retries,
            record,
            ..
        } = delivery;
        let offset = record.position.offset;
        assert!(self.answers_until.is_none() && !self.is_paused && !self.is_seeking);
        assert_eq!(self.pauses.in_force(clock.millis_at(now)), None);
        assert!(offset >= self.start && !self.is_dead_lettered_unsent(config, record));
        assert_eq!(log.between(offset, log.end).next(), Some(record));
        assert!(retries <= log.failures.get(&offset).map_or(0, |failures| *failures));
        if let Some(seen) = self.seen.get_mut(&offset) {
            assert!(matches!(seen.stage, Stage::Nacked(due) if now >= due));
            assert_eq!(retries, seen.attempts);
            seen.stage = Stage::InFlight(id);
            seen.sent_at = now;
            return false;
        }
        let inherited = self.inherited.retry_state(offset);
        assert_eq!(retries, inherited.attempts);
        assert!(
            !self.inherited.settled.contains(&offset),
            "{offset} came again"
        );
        assert!(
            inherited
                .due_ms
                .is_none_or(|due| now >= clock.instant_at(due)),
            "{offset} is early"
        );
        for earlier in (log.between(self.start, offset))
            .filter(|record| !self.is_dead_lettered_unsent(config, record))
        {
            let at = earlier.position.offset;
            if config.order == Order::Key && earlier.key().is_some() {
                assert!(
                    earlier.key() != record.key() || self.is_settled(at),
                    "{offset} passed {at}"
                );
            } else {
                assert!(
                    self.seen.contains_key(&at) || self.skipped.contains(&at) || self.waits(at)
                );
            }
        }
        let seen = Seen {
            stage: Stage::InFlight(id),
            sent_at: now,
            size: record.size(),
            attempts: retries,
            disconnects: count(inherited.disconnects),
        };
        self.seen.insert(offset, seen);
        // A record that was held for its key is sent however far ahead the others are.
        let ahead = self
            .seen
            .values()
            .skip_while(|seen| seen.stage == Stage::Settled);
        assert!(
            config.order == Order::Key
                || offset < self.inherited.end()
                || ahead.count() as u64 <= config.window.max_ahead
        );
        config.has_retry_policy && count(inherited.disconnects) == 2
    }

    /// The last commit tells the next owner all that this one knew.
    pub fn check_final_commit(&self, now: Instant, clock: WallClock, log: &Log) {
        assert!(
            log.pauses.group >= self.pauses.group && log.pauses.partition >= self.pauses.partition
        );
        for record in log.between(log.stored, log.end) {
            let offset = record.position.offset;
            let stored = log.progress.retry_state(offset);
            let is_settled = log.progress.is_settled(record.position);
            let due = stored
                .due_ms
                .map_or(now, |due| clock.instant_at(due).max(now));
            match self.seen.get(&offset) {
                Some(seen) if seen.stage == Stage::Settled => assert!(is_settled, "at {offset}"),
                Some(seen) => {
                    let known = (seen.attempts, seen.disconnects);
                    assert_eq!(
                        (stored.attempts, count(stored.disconnects)),
                        known,
                        "at {offset}"
                    );
                    assert!(!matches!(seen.stage, Stage::Nacked(asked) if due < asked));
                }
                None if self.inherited.settled.contains(&offset) => {
                    assert!(is_settled, "at {offset}")
                }
                None if self.skipped.contains(&offset) => {}
                None => {
                    let known = self.inherited.retry_state(offset);
                    assert_eq!(
                        (stored.attempts, stored.disconnects),
                        (known.attempts, known.disconnects)
                    );
                    assert!(
                        known
                            .due_ms
                            .is_none_or(|asked| due >= clock.instant_at(asked))
                    );
                }
            }
        }
    }
}

fn count(disconnects: Disconnects) -> u8 {
    match disconnects {
        Disconnects::None => 0,
        Disconnects::One => 1,
        Disconnects::Several(_) => 2,
    }
}
