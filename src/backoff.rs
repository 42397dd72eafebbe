//! The delays between attempts at anything that can fail: they double, and have jitter so that
//! many callers do not retry together.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub struct Backoff {
    schedule: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    /// Each delay is between half and all of its nominal value.
    pub fn new(first: Duration, max: Duration) -> Self {
        let schedule = ExponentialBuilder::new().with_jitter().without_max_times();
        let schedule = schedule.with_min_delay(first / 2).with_max_delay(max / 2);
        Self {
            schedule,
            delays: schedule.build(),
        }
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().unwrap_or_default()
    }

    pub fn reset(&mut self) {
        self.delays = self.schedule.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_maximum_with_jitter_and_can_be_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(8));
        let delays = [(); 50].map(|()| backoff.next_delay());
        for (delay, nominal) in delays.iter().zip([2.0, 4.0, 8.0, 8.0, 8.0]) {
            assert!(
                (nominal / 2.0..=nominal).contains(&delay.as_secs_f64()),
                "{delay:?}"
            );
        }
        assert!(delays[2..].iter().any(|&delay| delay != delays[2]));
        backoff.reset();
        assert!(backoff.next_delay() <= Duration::from_secs(2));
    }
}
