//! Chooses the pace of a session's own reader. Does no I/O.
//!
//! A brisk reader whose client is slow wakes 500 times a second for nothing, and a calm one cannot
//! feed a fast client. A change takes a new reader, so it is made seldom.

use std::time::{Duration, Instant};

use crate::{kafka::Pace, model::limits::MIB};

/// A client that takes less than this within the patience is slow.
const SLOW_BYTES: usize = 4 * MIB;
/// A client that takes this much within a second is fast. A calm reader can give it.
const FAST_BYTES: usize = 8 * MIB;
const SECOND: Duration = Duration::from_secs(1);
const LONGEST_PATIENCE: Duration = Duration::from_secs(64);

pub struct Pacer {
    pace: Pace,
    /// When the present count began, and the bytes taken since.
    count: Option<(Instant, usize)>,
    /// Doubles with each change, for a client that works in bursts.
    time_limit: Duration,
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            pace: Pace::Brisk,
            count: None,
            time_limit: 2 * SECOND,
        }
    }
}

impl Pacer {
    pub fn pace(&self) -> Pace {
        self.pace
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let (since, _) = self.count.filter(|_| self.pace == Pace::Brisk)?;
        Some(since + self.time_limit)
    }

    /// Hears of one poll, which left records behind if `is_held_up`. Returns whether the pace
    /// changed.
    pub fn took(&mut self, now: Instant, bytes: usize, is_held_up: bool) -> bool {
        let (since, before) = self.count.take().unwrap_or((now, 0));
        let on_own_events = now - since;
        let taken = before + bytes;
        match self.pace {
            Pace::Brisk if !is_held_up => {}
            Pace::Brisk if taken >= SLOW_BYTES => self.count = Some((now, 0)),
            Pace::Brisk if on_own_events >= self.time_limit => {
                self.pace = Pace::Calm;
                self.time_limit = LONGEST_PATIENCE.min(self.time_limit * 2);
                return true;
            }
            Pace::Calm if on_own_events >= SECOND => self.count = Some((now, bytes)),
            Pace::Calm if taken >= FAST_BYTES => {
                self.pace = Pace::Brisk;
                return true;
            }
            _ => self.count = Some((since, taken)),
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls every 10 ms, at the rate that `client` gives for each second. Returns the seconds in
    /// which the pace changed.
    fn changes(seconds: u32, client: impl Fn(u32) -> (usize, bool)) -> Vec<u32> {
        let mut pacer = Pacer::default();
        let began = Instant::now();
        let changes = (0..seconds * 100).filter(|tick| {
            let (rate, is_held_up) = client(tick / 100);
            pacer.took(began + SECOND / 100 * *tick, rate / 100, is_held_up)
        });
        changes.map(|tick| tick / 100).collect()
    }

    #[test]
    fn only_a_slow_client_with_a_backlog_gets_a_calm_reader_and_only_until_it_is_fast() {
        assert!(changes(60, |_| (100 * MIB, true)).is_empty());
        assert!(changes(60, |_| (1000, false)).is_empty());
        assert_eq!(changes(60, |_| (0, true)), [2]);
        assert_eq!(changes(60, |_| (MIB, true)), [2]);
        let wakes = |second| (if second < 30 { 0 } else { 12 * MIB }, true);
        assert_eq!(changes(60, wakes), [2, 30]);
    }

    #[test]
    fn a_client_that_works_in_bursts_soon_keeps_its_reader() {
        let bursts = |second| (if second % 10 == 0 { 50 * MIB } else { 0 }, true);
        assert!(changes(600, bursts).len() <= 6);
    }
}
