//! Work that runs beside the calls, on threads and tasks of its own.
//!
//! The server cannot do its job without its long-running workers. If one panics, [`failure`]
//! completes, and the process drains and exits with an error.

use std::{io, panic::AssertUnwindSafe, sync::LazyLock, thread};

use futures_util::FutureExt;
use tokio::{
    runtime,
    sync::{oneshot, watch},
};

/// The name of the first worker that panicked.
static FAILED: LazyLock<watch::Sender<Option<&str>>> = LazyLock::new(Default::default);

/// Runs a worker that may block. Its future is made on the new thread, so it need not be `Send`.
pub fn spawn_thread<F: Future>(
    name: &'static str,
    work: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    let runtime = runtime::Handle::current();
    let run = move || runtime.block_on(supervised(name, async { work().await }));
    thread::Builder::new().name(name.into()).spawn(run)?;
    Ok(())
}

/// Runs `work`, and reports a panic in it to [`failure`].
pub async fn supervised(name: &'static str, work: impl Future) {
    if AssertUnwindSafe(work).catch_unwind().await.is_err() {
        FAILED.send_modify(|failed| *failed = failed.or(Some(name)));
    }
}

/// The name of a worker that has panicked, if one has.
pub fn failed() -> Option<&'static str> {
    *FAILED.borrow()
}

/// Completes once a worker has panicked.
pub async fn failure() {
    FAILED.subscribe().wait_for(Option::is_some).await.ok();
}

/// Runs work that may block for long, such as closing a producer. Tokio's blocking pool has a
/// fixed size, and Produce and `/metrics` would wait behind such work there.
///
/// The work goes on if the returned future is dropped.
pub fn run_detached(work: impl FnOnce() + Send + 'static) -> impl Future<Output = ()> + Send {
    let (running, finished) = oneshot::channel::<()>();
    let run = move || {
        work();
        drop(running);
    };
    if let Err(error) = thread::Builder::new().name("kafka-close".into()).spawn(run) {
        tracing::warn!(%error, "cannot start a thread to close a Kafka client");
    }
    finished.map(drop)
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier};

    use super::*;

    #[tokio::test]
    async fn only_a_worker_that_panics_is_a_failure() {
        supervised("finishes", async {}).await;
        assert_eq!(failed(), None);
        spawn_thread("panics", async || panic!("on purpose")).unwrap();
        failure().await;
        assert_eq!(failed(), Some("panics"));
    }

    #[test]
    fn detached_work_leaves_the_blocking_pool_free() {
        const CLOSING: usize = 600;
        let mut runtime = runtime::Builder::new_current_thread();
        let runtime = runtime.max_blocking_threads(1).build().unwrap();
        runtime.block_on(async {
            // Nothing finishes until the blocking pool has run a task too.
            let barrier = Arc::new(Barrier::new(CLOSING + 1));
            let wait = || {
                let barrier = barrier.clone();
                move || _ = barrier.wait()
            };
            let closing = Vec::from_iter((0..CLOSING).map(|_| run_detached(wait())));
            tokio::task::spawn_blocking(wait()).await.unwrap();
            futures_util::future::join_all(closing).await;
        });
    }
}
