//! What a reader remembers of one broker between its requests. Does no I/O.

use std::time::{Duration, Instant};

use super::request::FetchSession;

/// Under a quota, requests shrink down to this.
const MIN_RESPONSE_BYTES: usize = 16 * 1024;
/// Several of a quota's windows, which are 11 seconds by default.
const STARVATION_TIMEOUT: Duration = Duration::from_secs(60);

/// A reader has one request under way in each lane at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub broker: i32,
    /// A broker looks at every partition of a long poll before it answers. So where there are many,
    /// the idle ones have a long poll to themselves.
    pub is_for_idle: bool,
}

/// Each lane has its own.
#[derive(Default)]
pub struct BrokerState {
    /// Set while a request is under way.
    pub asked_at: Option<Instant>,
    /// Its last response brought nothing, though a partition was behind.
    pub needs_time: bool,
    pub session: FetchSession,
    pub quota: QuotaState,
}

/// A broker empties a response that would pass the client's quota. Where other clients use some of
/// that quota, a large response never fits, so requests shrink until one does.
#[derive(Default)]
pub struct QuotaState {
    /// What the last request asked for.
    asked_bytes: usize,
    /// Unset until a response is emptied.
    max_bytes: Option<usize>,
    /// Since when every response has been emptied.
    emptied_since: Option<Instant>,
}

impl QuotaState {
    /// How much of `wanted` the next request should ask for.
    pub fn ask(&mut self, wanted: usize) -> usize {
        self.asked_bytes = self.max_bytes.map_or(wanted, |most| most.min(wanted));
        self.asked_bytes
    }

    /// Returns whether the quota has let nothing through for so long that the user should know.
    pub fn on_response(&mut self, now: Instant, was_emptied: bool) -> bool {
        if !was_emptied {
            self.emptied_since = None;
            self.max_bytes = (self.max_bytes).map(|_| self.asked_bytes + self.asked_bytes / 4);
            return false;
        }
        self.max_bytes = Some((self.asked_bytes / 2).max(MIN_RESPONSE_BYTES));
        self.emptied_since.get_or_insert(now);
        (self.emptied_since)
            .take_if(|since| now >= *since + STARVATION_TIMEOUT)
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_shrink_until_one_fits_and_grow_back_and_only_a_long_starvation_is_reported() {
        const WANTED: usize = 2 << 20;
        let start = Instant::now();
        let mut quota = QuotaState::default();
        let mut exchange = |seconds, allowed| {
            let asked = quota.ask(WANTED);
            let now = start + Duration::from_secs(seconds);
            (asked, quota.on_response(now, asked > allowed))
        };
        let emptied = (0..20).take_while(|&second| exchange(second, 100_000).0 > 100_000);
        assert_eq!(emptied.count(), 5);
        assert!((20..60).any(|second| exchange(second, WANTED) == (WANTED, false)));
        let reports = Vec::from_iter((100..200).filter(|&second| exchange(second, 0).1));
        assert_eq!(reports, [160]);
    }
}
