//! Keeps a queue's fetches from one broker under its quota, once that broker has throttled one.
//!
//! A throttled fetch costs its records a delivery, and Kafka does not say what the quota is. So
//! the session halves what it had fetched, and raises that again only after those records are back.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::ShareFetched;

/// By default, a broker adds up what a client has fetched in this long.
const QUOTA_WINDOW: Duration = Duration::from_secs(11);
const BUCKET: Duration = Duration::from_secs(1);
const RESPONSE_BYTES: usize = 2 << 20;
/// A first fetch that is throttled says nothing of the quota, so the budget begins no lower.
const MIN_BUDGET_BYTES: usize = 256 * 1024;
const FETCHES_PER_BUDGET: usize = 8;
const DOUBLING_TIME: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct FetchPace {
    /// The bytes that were fetched in each recent second.
    recent: VecDeque<(Instant, usize)>,
    last_response_bytes: usize,
    limit: Option<Limit>,
    /// No fetch is sent before this. The owner clears it when the time has come.
    pub wait_until: Option<Instant>,
    pub throttles_in_a_row: u32,
}

struct Limit {
    /// For one window of the quota.
    budget_bytes: usize,
    grows_from: Instant,
    /// It begins at one, and doubles with each fetch that gets through.
    max_records: usize,
}

impl FetchPace {
    /// The most records and bytes that a fetch may ask for. Unset if it must wait.
    pub fn allowance(&mut self, now: Instant) -> Option<(usize, usize)> {
        let used = self.recent_bytes(now);
        let Some(limit) = &self.limit else {
            return Some((usize::MAX, RESPONSE_BYTES));
        };
        let doublings = (now - limit.grows_from).div_duration_f64(DOUBLING_TIME);
        let budget = (limit.budget_bytes as f64 * doublings.exp2()) as usize;
        if self.wait_until.is_none() && used > 0 && used + self.last_response_bytes > budget {
            self.wait_until = Some(now + BUCKET);
        }
        let max_bytes = (budget / FETCHES_PER_BUDGET).min(RESPONSE_BYTES);
        (self.wait_until.is_none()).then_some((limit.max_records, max_bytes))
    }

    /// `lock` is how long the records of a throttled fetch stay locked.
    pub fn on_fetched(&mut self, now: Instant, fetched: &ShareFetched, lock: Duration) {
        if !fetched.throttle.is_zero() {
            self.throttles_in_a_row += 1;
            self.wait_until = Some(now + fetched.throttle.max(QUOTA_WINDOW));
            self.limit = Some(Limit {
                budget_bytes: (self.recent_bytes(now) / 2).max(MIN_BUDGET_BYTES),
                grows_from: now + lock,
                max_records: 1,
            });
            return;
        }
        // While a throttled record is locked, a fetch finds nothing, and so proves nothing.
        if fetched.bytes == 0 {
            return;
        }
        self.throttles_in_a_row = 0;
        self.last_response_bytes = fetched.bytes;
        match self.recent.back_mut() {
            Some((began, bytes)) if now - *began < BUCKET => *bytes += fetched.bytes,
            _ => self.recent.push_back((now, fetched.bytes)),
        }
        if let Some(limit) = &mut self.limit {
            limit.max_records = limit.max_records.saturating_mul(2);
        }
    }

    fn recent_bytes(&mut self, now: Instant) -> usize {
        while (self
            .recent
            .pop_front_if(|(began, _)| now - *began > QUOTA_WINDOW))
        .is_some()
        {}
        self.recent.iter().map(|(_, bytes)| bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fetch_that_brings_records_ends_a_series_of_throttles() {
        let (now, mut pace) = (Instant::now(), FetchPace::default());
        for (throttle, bytes, in_a_row) in [(1, 0, 1), (0, 0, 1), (1, 0, 2), (0, 100, 0)] {
            let throttle = Duration::from_secs(throttle);
            let fetched = ShareFetched {
                throttle,
                bytes,
                ..ShareFetched::default()
            };
            pace.on_fetched(now, &fetched, Duration::ZERO);
            assert_eq!(pace.throttles_in_a_row, in_a_row);
        }
    }
}
