//! What every response stream has in common.

use std::{pin::Pin, time::Duration};

use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tokio_stream::{Stream, StreamExt};
use tonic::Status;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

pub type Streamed<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Sends `heartbeat` whenever the stream has been quiet, so that proxies keep it open.
pub fn with_heartbeats<T: Clone>(
    stream: impl Stream<Item = Result<T, Status>>,
    heartbeat: T,
) -> impl Stream<Item = Result<T, Status>> {
    let mut interval = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    (stream.timeout_repeating(interval))
        .map(move |item| item.unwrap_or_else(|_| Ok(heartbeat.clone())))
}
