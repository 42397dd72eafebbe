//! How much a reader asks for at once, and holds before it asks again. Does no I/O.
//!
//! A link carries one response for each round trip. So the size doubles whenever the consumer has had
//! to wait for a slow one, and goes back once the consumer is the slower of the two.

use std::time::Duration;

use crate::model::limits::MIB;

const USUAL_BYTES: usize = 2 * MIB;
pub const MOST_BYTES: usize = 8 * MIB;
/// A broker nearby sends a usual response in a fraction of this.
const SLOW_RESPONSE: Duration = Duration::from_millis(10);

pub struct Prefetch {
    bytes: usize,
    most: usize,
    /// Since the size last changed.
    received: usize,
}

impl Prefetch {
    /// `room` is what the responses of all readers may take, of which one gets a small part.
    pub fn new(room: usize) -> Self {
        Self {
            bytes: USUAL_BYTES,
            most: (room / 8).clamp(USUAL_BYTES, MOST_BYTES),
            received: 0,
        }
    }

    /// The requests to all brokers share this, and none is sent while this much waits to be decoded.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `was_awaited` says that the consumer had taken all that came before.
    pub fn on_response(&mut self, bytes: usize, took: Duration, was_awaited: bool) {
        if was_awaited && took >= SLOW_RESPONSE && self.received >= self.bytes / 2 {
            self.bytes = (2 * self.bytes).min(self.most);
            self.received = 0;
        }
        self.received += bytes;
    }

    pub fn shrink(&mut self) {
        (self.bytes, self.received) = (USUAL_BYTES, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_five_responses(room: usize, millis: u64, was_awaited: bool) -> Prefetch {
        let mut prefetch = Prefetch::new(room);
        for _ in 0..5 {
            prefetch.on_response(prefetch.bytes(), Duration::from_millis(millis), was_awaited);
        }
        prefetch
    }

    #[test]
    fn it_grows_only_for_a_fast_consumer_on_a_slow_link_and_within_the_memory() {
        let mebibytes = |room, millis, was_awaited| {
            after_five_responses(room * MIB, millis, was_awaited).bytes() / MIB
        };
        assert_eq!(mebibytes(1024, 30, true), 8);
        assert_eq!(mebibytes(32, 30, true), 4);
        assert_eq!(mebibytes(1024, 2, true), 2);
        assert_eq!(mebibytes(1024, 30, false), 2);
    }

    #[test]
    fn a_first_response_proves_nothing_since_every_consumer_waits_for_it() {
        let mut prefetch = after_five_responses(1024 * MIB, 30, true);
        prefetch.shrink();
        prefetch.on_response(USUAL_BYTES, SLOW_RESPONSE, true);
        assert_eq!(prefetch.bytes(), USUAL_BYTES);
    }
}
