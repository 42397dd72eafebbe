//! Tries again while Kafka is unavailable.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    backoff::Backoff,
    model::{Problem, Reason},
    topics::{Catalog, Watcher},
};

/// How long a call waits for an answer from Kafka, unless its caller allows less.
pub const ADMIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Enough to fill a few batched requests to each broker.
pub(super) const MAX_CONCURRENT_GROUPS: usize = 1000;

/// Gives each attempt a deadline of its own, since one that hangs may do well on a new connection.
pub async fn retry_until<T, E: Into<Problem>, F: Future<Output = Result<T, E>>>(
    deadline: Instant,
    mut attempt: impl FnMut(Instant) -> F,
) -> Result<T, Problem> {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
    let mut allowance = Duration::from_secs(3);
    loop {
        let attempt_deadline = deadline.min(Instant::now() + allowance);
        let pause = backoff.next_delay();
        match attempt(attempt_deadline).await.map_err(Into::into) {
            Err(problem)
                if problem.reason == Reason::KafkaUnavailable
                    && Instant::now() + pause * 2 < deadline => {}
            outcome => return outcome,
        }
        sleep(pause).await;
        if Instant::now() >= attempt_deadline {
            allowance *= 2;
        }
    }
}

/// Works on many groups at once, and gives their outcomes in order. It gives up on the rest once
/// Kafka has answered for none of them in `time_limit`.
pub async fn for_many<I, T, F: Future<Output = Result<T, Problem>>>(
    groups: impl IntoIterator<Item = I>,
    (time_limit, deadline): (Duration, Instant),
    mut work: impl FnMut(I, Instant) -> F,
) -> Vec<Result<T, Problem>> {
    let last_answer = &watch::Sender::new(Instant::now());
    let begin = |(at, group)| {
        let outcome = work(group, deadline.min(*last_answer.borrow() + time_limit));
        async move {
            let outcome = outcome.await;
            if !(outcome.as_ref()).is_err_and(|error| error.reason == Reason::KafkaUnavailable) {
                last_answer.send_replace(Instant::now());
            }
            (at, outcome)
        }
    };
    let all = stream::iter(groups.into_iter().enumerate()).map(begin);
    let mut all: Vec<(usize, _)> = all.buffer_unordered(MAX_CONCURRENT_GROUPS).collect().await;
    all.sort_unstable_by_key(|(at, _)| *at);
    all.into_iter().map(|(_, outcome)| outcome).collect()
}

pub async fn topics(watcher: &Watcher, deadline: Instant) -> Result<Arc<Catalog>, Problem> {
    let silence = |_| Reason::KafkaUnavailable.because("Kafka did not list its topics in time");
    timeout_at(deadline, watcher.fresh())
        .await
        .map_err(silence)?
}
