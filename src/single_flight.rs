//! Lets callers with the same question share one call, as when thousands of sessions open at once.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

/// Holds the last result, and when its call began.
pub struct SingleFlight<V>(Mutex<Option<(Instant, V)>>);

impl<V> Default for SingleFlight<V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V: Clone> SingleFlight<V> {
    /// The result is from a call that began at most `max_age` before this one.
    pub async fn run(&self, max_age: Duration, call: impl Future<Output = V>) -> V {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(began, _)| *began + max_age > asked) {
            return result.clone();
        }
        last.insert((Instant::now(), call.await)).1.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn those_who_ask_during_a_call_share_the_next_one() {
        let flight = SingleFlight::default();
        let calls = Cell::new(0);
        let call = async || {
            let number = calls.replace(calls.get() + 1);
            tokio::task::yield_now().await;
            number
        };
        let results = join_all([(); 4].map(|()| flight.run(Duration::ZERO, call()))).await;
        assert_eq!(results, [0, 1, 1, 1]);
        assert_eq!(flight.run(Duration::from_secs(3600), call()).await, 1);
    }
}
