//! `/metrics`, in Prometheus's text format. A scrape never asks Kafka anything.

mod calls;
mod gauges;
mod lag;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
pub use calls::timed;
use gauges::Gauges;
use prometheus::TextEncoder;
use tokio::sync::Semaphore;

use crate::{lag::Lag, session::Sessions, telemetry};

pub struct Metrics {
    pub lag: Arc<Lag>,
    pub sessions: Sessions,
    pub cluster_name: String,
    pub most_series: usize,
    /// The last scrape left series out, which has been logged.
    pub is_cut: AtomicBool,
}

impl Metrics {
    pub fn router(self) -> Router {
        // A page can be tens of megabytes, so only one is made at a time.
        let (metrics, turn) = (Arc::new(self), Arc::new(Semaphore::new(1)));
        let scrape = move || async move {
            let turn = turn.acquire_owned().await;
            let render = move || {
                let _turn = turn;
                metrics.page()
            };
            let page = tokio::task::spawn_blocking(render).await;
            match page {
                Ok(Ok(page)) => Ok((
                    [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
                    page,
                )),
                _ => Err(StatusCode::INTERNAL_SERVER_ERROR),
            }
        };
        Router::new().route("/metrics", get(scrape))
    }

    fn page(&self) -> prometheus::Result<String> {
        let mut own = Gauges::new(&[]);
        let (count, unacked) = self.sessions.load();
        own.set(("topicwire_sessions", "Open sessions."), &[], count as f64);
        let readers = self.sessions.own_readers() as f64;
        own.set(
            (
                "topicwire_own_readers",
                "Listeners that are behind, and have a reader of their own.",
            ),
            &[],
            readers,
        );
        let unacked_help = "Records that are sent and not acked.";
        own.set(
            ("topicwire_unacked_records", unacked_help),
            &[],
            unacked as f64,
        );

        let mut of_lag = Gauges::new(&[("cluster_name", &self.cluster_name)]);
        let dropped = lag::write(&mut of_lag, &self.lag, self.most_series);
        if !self.is_cut.swap(dropped > 0, Relaxed) && dropped > 0 {
            tracing::warn!(
                dropped,
                "past --max-lag-series, /metrics has only each group's totals"
            );
        }
        let families = telemetry::gather()
            .into_iter()
            .chain(own.finish())
            .chain(of_lag.finish());
        TextEncoder.encode_to_string(&families.collect::<Vec<_>>())
    }
}
