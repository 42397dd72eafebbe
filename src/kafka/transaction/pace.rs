//! Sizes requests and time limits by what the link to Kafka has recently carried. Does no I/O.

use std::time::Duration;

use super::REQUEST_TIMEOUT;
use crate::model::limits::MIB;

/// What one round of Produce requests should cost, with the throttle that it earns. It is well
/// above any usable link's latency, which smaller requests would not mend.
const ROUND_TIME: Duration = Duration::from_secs(2);
const MIN_ROUND_BYTES: usize = 16 * 1024;
const FIRST_ROUND_BYTES: usize = 256 * 1024;
const MAX_ROUND_BYTES: usize = 8 * MIB;
const GROWTH: usize = 4;
/// The default of a broker's `transaction.max.timeout.ms`.
const MAX_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Pace {
    round_bytes: usize,
    /// How long the open transaction has spent writing.
    writing: Duration,
    /// The same for the last one that wrote, however it ended.
    last_writing: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            round_bytes: FIRST_ROUND_BYTES,
            writing: Duration::ZERO,
            last_writing: Duration::ZERO,
        }
    }
}

impl Pace {
    pub fn round_bytes(&self) -> usize {
        self.round_bytes
    }

    /// How long a round may go unanswered. Only a record that is larger than a round gets longer.
    pub fn time_limit(&self, bytes: usize) -> Duration {
        let expected = ROUND_TIME.mul_f64(bytes as f64 / self.round_bytes as f64);
        REQUEST_TIMEOUT.max(2 * expected)
    }

    /// `cost` includes the throttle that followed.
    pub fn on_carried(&mut self, bytes: usize, cost: Duration) {
        let fitting = (bytes as f64 * ROUND_TIME.div_duration_f64(cost)) as usize;
        let next = if cost > ROUND_TIME {
            fitting
        } else {
            self.round_bytes.max(fitting.min(GROWTH * bytes))
        };
        self.round_bytes = next.clamp(MIN_ROUND_BYTES, MAX_ROUND_BYTES);
    }

    /// A proxy that buffers a request hides that it is still on its way.
    pub fn on_silence(&mut self, bytes: usize, waited: Duration) {
        self.on_carried(bytes / 2, waited);
    }

    pub fn add_writing(&mut self, time: Duration) {
        self.writing += time;
    }

    pub fn on_transaction_ended(&mut self) {
        if !self.writing.is_zero() {
            self.last_writing = std::mem::take(&mut self.writing);
        }
    }

    /// Kafka's timer does not stop for a throttle, and one ack's outputs cannot be split. So the
    /// timeout is doubled until the last transaction's writes would leave time for a commit.
    pub fn transaction_timeout(&self, configured: Duration) -> Duration {
        let needed = (self.last_writing * 4 / 3).div_duration_f64(configured);
        let factor = (needed.ceil() as u16).max(1);
        (configured * u32::from(factor).next_power_of_two()).min(MAX_TRANSACTION_TIMEOUT)
    }

    /// For a broker that allows no longer timeout.
    pub fn reset_transaction_timeout(&mut self) {
        self.last_writing = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn seconds(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn a_round_shrinks_to_what_the_link_carried_and_grows_back() {
        let mut pace = Pace::default();
        pace.on_carried(100, Duration::from_millis(1500));
        assert_eq!(pace.round_bytes(), FIRST_ROUND_BYTES, "latency alone");
        pace.on_carried(1_000_000, seconds(10));
        assert_eq!(pace.round_bytes(), 200_000);
        for _ in 0..3 {
            pace.on_carried(pace.round_bytes(), Duration::from_millis(5));
        }
        assert_eq!(pace.round_bytes(), MAX_ROUND_BYTES);
    }

    #[test]
    fn silence_gives_more_time_only_to_a_record_that_is_larger_than_a_round() {
        let mut pace = Pace::default();
        pace.on_silence(250_000, REQUEST_TIMEOUT);
        assert_eq!(pace.time_limit(pace.round_bytes()), REQUEST_TIMEOUT);
        assert_eq!(pace.time_limit(250_000), seconds(20));
    }

    #[test]
    fn the_timeout_is_longer_only_after_a_transaction_that_needed_it() {
        let mut pace = Pace::default();
        for (writing, timeout) in [(5, 10), (11, 20), (0, 20), (25, 40), (5000, 900), (1, 10)] {
            pace.add_writing(seconds(writing));
            pace.on_transaction_ended();
            assert_eq!(pace.transaction_timeout(seconds(10)), seconds(timeout));
        }
    }
}
