//! What the responses of all services have in common.

use std::{pin::Pin, time::Duration};

use async_stream::try_stream;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status};

use crate::{
    access::{Caller, rights_changed},
    model::Problem,
    session::shutting_down,
};

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

pub type RpcResult<T> = Result<Response<T>, Status>;
pub type Streamed<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Sends `heartbeat` whenever the stream has been quiet, so that proxies keep it open.
fn with_heartbeats<T: Clone>(
    stream: impl Stream<Item = Result<T, Status>>,
    heartbeat: T,
) -> impl Stream<Item = Result<T, Status>> {
    let mut interval = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    (stream.timeout_repeating(interval))
        .map(move |item| item.unwrap_or_else(|_| Ok(heartbeat.clone())))
}

/// A watch ends when its caller's rights change, so that the next one begins with what it may see.
pub fn watch_response<T: Clone + Send + 'static>(
    caller: Caller,
    stream: impl Stream<Item = Result<T, Status>> + Send + 'static,
    heartbeat: T,
) -> RpcResult<Streamed<T>> {
    until_rights_change(caller, with_heartbeats(stream, heartbeat))
}

pub fn until_rights_change<T: Send + 'static>(
    caller: Caller,
    stream: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> RpcResult<Streamed<T>> {
    let mut stream = Box::pin(stream);
    let mut changed = Box::pin(caller.changed());
    Ok(Response::new(Box::pin(try_stream! {
        while let Some(item) = tokio::select! {
            biased;
            changed = &mut changed => Some(Err(changed.err().unwrap_or_else(rights_changed).into())),
            next = stream.next() => next,
        } {
            yield item?;
        }
    })))
}

pub async fn until<T>(
    shutdown: &CancellationToken,
    work: impl Future<Output = T>,
) -> Result<T, Problem> {
    (shutdown.run_until_cancelled(work).await).ok_or_else(shutting_down)
}
