//! One assignment of a partition, as its client sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::log::Log;
use crate::{
    model::{Record, RetryState},
    session::{Delivery, DeliveryConfig},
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
    pub sent_at: Instant,
    pub size: usize,
    pub attempts: u32,
    /// It was out when the stream broke.
    pub was_in_flight_at_disconnect: bool,
}

#[derive(Default)]
pub struct ModelAssignment {
    pub start: i64,
    /// The end of the log when it was looked up.
    pub end: i64,
    pub inherited: RetryState,
    pub seen: BTreeMap<i64, Seen>,
    /// Offsets that need not come: retention passed them, or they were dead-lettered unsent.
    pub skipped: BTreeSet<i64>,
    /// Set once it is being revoked. Later answers do not count.
    pub answers_until: Option<Instant>,
    pub is_paused: bool,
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
        let attempts = self.inherited.attempts_of(record.position.offset);
        (config.max_attempts).is_some_and(|most| attempts >= most || record.size() > MESSAGE_BYTES)
    }

    /// Returns whether the record is redelivered in isolation.
    pub fn receive(
        &mut self,
        now: Instant,
        config: &DeliveryConfig,
        log: &Log,
        delivery: &Delivery,
    ) -> bool {
        let Delivery {
            id,
            retries,
            record,
        } = delivery;
        let offset = record.position.offset;
        assert!(self.answers_until.is_none() && !self.is_paused && !self.is_seeking);
        assert!(offset >= self.start && !self.is_dead_lettered_unsent(config, record));
        assert_eq!(log.between(offset, log.end).next(), Some(record));
        assert!(*retries <= log.failures.get(&offset).map_or(0, |failures| *failures));
        if let Some(seen) = self.seen.get_mut(&offset) {
            assert!(matches!(seen.stage, Stage::Nacked(due) if now >= due));
            assert_eq!(*retries, seen.attempts);
            seen.stage = Stage::InFlight(*id);
            seen.sent_at = now;
            return false;
        }
        assert_eq!(*retries, self.inherited.attempts_of(offset));
        for earlier in (log.between(self.start, offset))
            .filter(|record| !self.is_dead_lettered_unsent(config, record))
        {
            let at = earlier.position.offset;
            if config.one_per_key && earlier.key().is_some() {
                assert!(
                    earlier.key() != record.key() || self.is_settled(at),
                    "{offset} passed {at}"
                );
            } else {
                assert!(self.seen.contains_key(&at) || self.skipped.contains(&at));
            }
        }
        let seen = Seen {
            stage: Stage::InFlight(*id),
            sent_at: now,
            size: record.size(),
            attempts: *retries,
            was_in_flight_at_disconnect: false,
        };
        self.seen.insert(offset, seen);
        // A record that was held for its key is sent however far ahead the others are.
        let ahead = self
            .seen
            .values()
            .skip_while(|seen| seen.stage == Stage::Settled);
        assert!(config.one_per_key || ahead.count() as u64 <= config.window.max_ahead);
        config.has_retry_policy && self.inherited.was_in_flight_at_disconnect(offset)
    }

    /// The last commit tells the next owner all that this one knew.
    pub fn check_final_commit(&self, log: &Log) {
        for offset in log.offsets(log.stored, log.end) {
            let (attempts, was_in_flight_at_disconnect) = match self.seen.get(&offset) {
                Some(seen) if seen.stage == Stage::Settled => continue,
                Some(seen) => (seen.attempts, seen.was_in_flight_at_disconnect),
                None if self.skipped.contains(&offset) => continue,
                None => (
                    self.inherited.attempts_of(offset),
                    self.inherited.was_in_flight_at_disconnect(offset),
                ),
            };
            assert_eq!(log.retry_state.attempts_of(offset), attempts, "at {offset}");
            assert!(
                !was_in_flight_at_disconnect || log.retry_state.was_in_flight_at_disconnect(offset),
                "at {offset}"
            );
        }
    }
}
