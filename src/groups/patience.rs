//! Tries again while Kafka is away.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    model::{Problem, Reason},
    topics::{Catalog, Watcher},
};

/// How long a call waits for an answer from Kafka, unless its caller allows less.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// Gives each attempt a deadline of its own, since one that hangs may do well on a new handle.
pub async fn patiently<T, E: Into<Problem>, F: Future<Output = Result<T, E>>>(
    deadline: Instant,
    mut attempt: impl FnMut(Instant) -> F,
) -> Result<T, Problem> {
    let (mut pause, mut allowance) = (Duration::from_millis(50), Duration::from_secs(3));
    loop {
        let attempt_deadline = deadline.min(Instant::now() + allowance);
        match attempt(attempt_deadline).await.map_err(Into::into) {
            Err(problem)
                if problem.reason == Reason::KafkaUnavailable
                    && Instant::now() + pause * 2 < deadline => {}
            outcome => return outcome,
        }
        sleep(pause).await;
        pause = Duration::from_millis(500).min(pause * 2);
        if Instant::now() >= attempt_deadline {
            allowance *= 2;
        }
    }
}

pub async fn topics(watcher: &Watcher, deadline: Instant) -> Result<Arc<Catalog>, Problem> {
    let silence = |_| Reason::KafkaUnavailable.because("Kafka did not list its topics in time");
    timeout_at(deadline, watcher.fresh())
        .await
        .map_err(silence)?
}
