//! Admin calls that are retried while Kafka is unavailable.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryFutureExt, stream};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use crate::{
    backoff::Backoff,
    kafka::{Admin, Watermarks, require_all},
    model::{FetchPosition, Isolation, OffsetSpec, Problem, Reason, TopicPartition},
    topics::{Catalog, Watcher},
};

/// How long a call waits for an answer from Kafka, unless its caller allows less.
pub const ADMIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Enough to fill a few batched requests to each broker.
pub(super) const MAX_CONCURRENT_GROUPS: usize = 1000;

/// Repeats `attempt` while Kafka is unavailable. Each attempt gets a deadline of its own, because a
/// request that hangs may succeed on a new connection. An attempt that runs out of time doubles the
/// time of the next.
pub async fn retry_until<T, E: Into<Problem>, F: Future<Output = Result<T, E>>>(
    deadline: Instant,
    mut attempt: impl FnMut(Instant) -> F,
) -> Result<T, Problem> {
    let (mut allowance, mut attempt_deadline) = (Duration::from_secs(3), deadline);
    let attempt = || {
        if Instant::now() >= attempt_deadline {
            allowance *= 2;
        }
        attempt_deadline = deadline.min(Instant::now() + allowance);
        attempt(attempt_deadline).map_err(Into::into)
    };
    let is_transient = |problem: &Problem| problem.reason == Reason::KafkaUnavailable;
    let backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
    backoff.retry(|| deadline, is_transient, attempt).await
}

/// The offset of every one of `partitions`.
pub async fn all_offsets_at(
    admin: &Admin,
    partitions: &[TopicPartition],
    offset_spec: OffsetSpec,
    isolation: Isolation,
    deadline: Instant,
) -> Result<BTreeMap<TopicPartition, FetchPosition>, Problem> {
    let attempt = |deadline| async move {
        let found = admin.offsets_at(partitions, offset_spec, isolation, deadline);
        require_all(partitions, found.await)
    };
    retry_until(deadline, attempt).await
}

/// The watermarks of every one of `partitions`.
pub async fn all_watermarks(
    admin: &Admin,
    partitions: &[TopicPartition],
    deadline: Instant,
) -> Result<BTreeMap<TopicPartition, Watermarks>, Problem> {
    let attempt = |deadline| async move {
        require_all(partitions, admin.watermarks(partitions, deadline).await)
    };
    retry_until(deadline, attempt).await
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
