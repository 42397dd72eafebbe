//! Converts between the monotonic clock, which timers use, and the time of day, which is stored.

use std::time::{Duration, Instant, SystemTime};

use crate::model::limits;

/// One moment on both clocks.
#[derive(Clone, Copy)]
pub struct WallClock {
    pub instant: Instant,
    pub since_1970: Duration,
}

impl WallClock {
    pub fn now() -> Self {
        Self {
            since_1970: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            instant: Instant::now(),
        }
    }

    /// Rounded up, so that no retry is early.
    pub fn millis_at(self, instant: Instant) -> i64 {
        let time =
            (self.since_1970 + (instant - self.instant)).saturating_sub(self.instant - instant);
        time.as_nanos().div_ceil(1_000_000) as i64
    }

    /// A time that no nack can have asked for counts as the latest that one can.
    pub fn instant_at(self, millis: i64) -> Instant {
        let time = Duration::from_millis(millis.try_into().unwrap_or(0));
        let longest = limits::NACK_DELAY + Duration::from_secs(1);
        self.instant + time.saturating_sub(self.since_1970).min(longest)
    }
}
