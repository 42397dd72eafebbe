//! Liveness and readiness over plain HTTP.

use axum::{Router, http::StatusCode, routing::get};
use tokio_util::sync::CancellationToken;

use crate::{background, topics::Watcher};

/// An instance stays ready through a later outage: all would fail together, and clients would lose
/// the errors that say why.
pub fn router(watcher: Watcher, shutdown: CancellationToken) -> Router {
    let ready = move || async move {
        if shutdown.is_cancelled() {
            (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
        } else if watcher.has_answered() {
            (StatusCode::OK, "ready\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "waiting for Kafka\n")
        }
    };
    let alive = async || match background::failed() {
        None => (StatusCode::OK, "alive\n"),
        Some(_) => (StatusCode::INTERNAL_SERVER_ERROR, "a worker has panicked\n"),
    };
    Router::new()
        .route("/healthz", get(alive))
        .route("/readyz", get(ready))
}
