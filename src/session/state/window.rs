//! How many records a session may have at its client.
//!
//! An automatic window is its least size, plus the records that the client has acked within about
//! two round trips and 50 ms. So it doubles with each round trip until the client is the limit, and it
//! shrinks as soon as the client slows down.
//!
//! A client that slows down suddenly is left with a surplus, which may take it minutes. Meanwhile one
//! record may pass it for every two acks: a retry, or one of a partition that has nothing at the client.

use std::time::{Duration, Instant};

use super::index::RecordIndex;
use crate::session::api::Window;

/// How much work the client has in hand, beside what covers the link. More would gain no speed, and
/// would leave a larger surplus.
const WORK_IN_HAND: Duration = Duration::from_millis(50);
/// An answer's delay includes a handler's time, which must not make a slow client look distant.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(500);
/// However small an automatic window is, this many records may wait beside it, such as for a retry.
const WAITING_RECORDS: usize = 500;
/// A window that is exceeded by less than this and its own size has no surplus, since it soon drains.
const SURPLUS_RECORDS: usize = 50;
/// More than one, so that a surplus always shrinks.
const ACKS_PER_PASS: usize = 2;

#[derive(Clone, Copy)]
pub struct WindowSize {
    least: usize,
    most: usize,
    /// Each ack adds one, which then decays.
    recent_acks: f64,
    acks_since_pass: usize,
    /// The shortest time from a delivery to an ack.
    round_trip: Duration,
    /// Unset while the window is empty, since idle time says nothing of the client's speed.
    busy_since: Option<Instant>,
}

impl WindowSize {
    pub fn new(window: Window) -> Self {
        Self {
            least: window.least_records(),
            most: window.max_records,
            recent_acks: 0.0,
            acks_since_pass: 0,
            round_trip: LONGEST_ROUND_TRIP,
            busy_since: None,
        }
    }

    /// How many records may be in flight.
    pub fn records(&self) -> usize {
        (self.least + self.recent_acks as usize).min(self.most)
    }

    /// How many more records may enter the window.
    pub fn room(&self, index: &RecordIndex) -> usize {
        let size = self.records();
        let with_waiting = (size + size.max(WAITING_RECORDS)).min(self.most);
        (size.saturating_sub(index.in_flight_count()))
            .min(with_waiting.saturating_sub(index.window_records))
    }

    pub fn has_surplus(&self, index: &RecordIndex) -> bool {
        self.least < self.most && index.in_flight_count() > 2 * self.records() + SURPLUS_RECORDS
    }

    /// Whether one record may pass the surplus now.
    pub fn has_pass(&self, index: &RecordIndex) -> bool {
        self.has_surplus(index)
            && self.acks_since_pass >= ACKS_PER_PASS
            && index.window_records < self.most
    }

    pub fn on_pass(&mut self) {
        self.acks_since_pass = 0;
    }

    /// `is_busy` says whether the window has records from now on.
    pub fn advance(&mut self, now: Instant, is_busy: bool) {
        if let Some(since) = self.busy_since {
            let horizon = 2 * self.round_trip + WORK_IN_HAND;
            self.recent_acks *= (-(now - since).div_duration_f64(horizon)).exp();
        }
        self.busy_since = is_busy.then_some(now);
    }

    /// `sent_at` is of the record that had been in flight for longest.
    pub fn on_acks(&mut self, now: Instant, sent_at: Instant, count: usize) {
        if count > 0 {
            self.round_trip = self.round_trip.min(now - sent_at);
            self.advance(now, true);
            self.acks_since_pass = self.acks_since_pass.saturating_add(count);
            // A larger figure would only delay the shrinking.
            self.recent_acks = (self.recent_acks + count as f64).min(self.most as f64);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// One handler behind a link.
    struct Client {
        size: WindowSize,
        now: Instant,
        handler_free: Instant,
        round_trip: Duration,
        /// When each record was sent, and when its ack arrives.
        in_flight: VecDeque<(Instant, Instant)>,
    }

    impl Client {
        fn new(round_trip: Duration) -> Self {
            let now = Instant::now();
            let window = Window {
                max_records: 8192,
                min_records: Some(2),
                ..Window::default()
            };
            Self {
                size: WindowSize::new(window),
                now,
                handler_free: now,
                round_trip,
                in_flight: VecDeque::new(),
            }
        }

        /// Returns the acks a second, and the most records that were in flight.
        fn run(&mut self, each: Duration, seconds: u32) -> (u32, usize) {
            let (end, mut acks, mut most) = (self.now + seconds * 1000 * MILLISECOND, 0, 0);
            while self.now < end {
                while self.in_flight.len() < self.size.records() {
                    self.handler_free = self.handler_free.max(self.now) + each;
                    (self.in_flight).push_back((self.now, self.handler_free + self.round_trip));
                }
                self.size.advance(self.now, true);
                most = most.max(self.in_flight.len());
                let (sent_at, acked_at) = self.in_flight.pop_front().unwrap();
                self.now = acked_at;
                self.size.on_acks(acked_at, sent_at, 1);
                acks += 1;
            }
            (acks / seconds, most)
        }
    }

    #[test]
    fn a_slow_client_holds_a_few_records() {
        for each in [1000, 60_000] {
            let (_, most) = Client::new(MILLISECOND).run(each * MILLISECOND, 600);
            assert!(most <= 3, "{most}");
        }
    }

    #[test]
    fn a_fast_client_is_kept_busy_across_a_slow_link_with_a_fraction_of_a_second_in_hand() {
        for (round_trip, most_in_hand) in [(1, 600), (30, 1200), (200, 4600)] {
            let mut client = Client::new(round_trip * MILLISECOND);
            client.run(MILLISECOND / 10, 5);
            let (rate, most) = client.run(MILLISECOND / 10, 5);
            assert!(rate >= 9990 && most < most_in_hand, "{rate}, {most}");
        }
    }

    #[test]
    fn the_window_shrinks_when_the_client_slows_down_and_not_when_it_is_idle() {
        let mut client = Client::new(MILLISECOND);
        client.run(MILLISECOND / 500, 1);
        let later = client.now + Duration::from_secs(3);
        let mut idle = client.size;
        idle.advance(client.now, false);
        idle.advance(later, true);
        assert_eq!(idle.records(), 8192);
        client.size.advance(later, true);
        assert_eq!(client.size.records(), 2);
    }
}
