//! The one retry loop, and its delays. The delays double, and have jitter so that many callers do
//! not retry at the same moment.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder, RetryableWithContext};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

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

    /// Repeats `attempt` while it fails with a transient error, and returns its last outcome.
    ///
    /// A retry needs at least as much time before the deadline as its delay takes, so that a hopeless
    /// last attempt does not replace the real error with a timeout. `deadline` is a function because
    /// a broker's throttle can move it. A running attempt is never cancelled.
    pub async fn retry<T, E, F: Future<Output = Result<T, E>>>(
        self,
        deadline: impl Fn() -> Instant + Send + Sync + Unpin,
        is_transient: impl Fn(&E) -> bool,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T, E> {
        let attempt = |()| attempt().map(|outcome| ((), outcome));
        self.retry_with((), deadline, is_transient, attempt).await
    }

    /// Like [`Backoff::retry`], for attempts that change some state. A closure cannot lend `&mut` to
    /// its future, so each attempt takes the state and hands it back with its outcome.
    pub async fn retry_with<S, T, E, F: Future<Output = (S, Result<T, E>)>>(
        self,
        state: S,
        deadline: impl Fn() -> Instant + Send + Sync + Unpin,
        is_transient: impl Fn(&E) -> bool,
        attempt: impl FnMut(S) -> F,
    ) -> Result<T, E> {
        let delays = (self.delays).take_while(|&delay| Instant::now() + delay * 2 < deadline());
        let attempts = attempt.retry(delays).sleep(sleep).when(is_transient);
        attempts.context(state).await.1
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

    #[tokio::test]
    async fn retries_end_at_a_success_at_a_permanent_error_or_at_the_deadline() {
        let run = async |time_limit, script: [Result<(), &'static str>; 3]| {
            let (deadline, mut script) = (Instant::now() + time_limit, script.into_iter());
            let attempt = || std::future::ready(script.next().unwrap());
            let backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(2));
            let outcome = backoff.retry(|| deadline, |&error| error == "busy", attempt);
            (outcome.await, script.len())
        };
        let (busy, denied, minute) = (Err("busy"), Err("denied"), Duration::from_secs(60));
        assert_eq!(run(minute, [busy, busy, Ok(())]).await, (Ok(()), 0));
        assert_eq!(run(minute, [busy, denied, Ok(())]).await, (denied, 1));
        assert_eq!(run(Duration::ZERO, [busy, busy, Ok(())]).await, (busy, 2));
    }
}
