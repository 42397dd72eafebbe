//! `/metrics`, in Prometheus's text format. A scrape never asks Kafka anything.

mod calls;
mod gauges;
mod hosts;
mod lag;
mod pushed;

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
use gauges::{Gauges, Name, declare};
pub use hosts::{check_host, host_name};
use opentelemetry::metrics::Meter;
use prometheus::{Registry, TextEncoder, proto::MetricFamily};
use tokio::sync::Semaphore;

use crate::{lag::Lag, memory::MemoryBudget, session::Sessions};

declare! {
    INSTANCE = "topicwire_instance_info", "1, with the cluster that the instance serves.";
    SESSIONS = "topicwire_sessions", "Open sessions.";
    OWN_READERS = "topicwire_own_readers",
        "Groupless sessions that are behind, and have a reader of their own.";
    UNACKED = "topicwire_unacked_records", "Records that are sent and not acked.";
    WAITING_RETRIES = "topicwire_waiting_retries",
        "Records that sessions hold until their due time.";
    OPEN_CIRCUITS = "topicwire_open_circuits", "Sessions whose circuit breaker is open.";
    MEMORY_BUDGET = "topicwire_memory_budget_bytes", "The memory budget.";
    MEMORY_USED = "topicwire_memory_used_bytes",
        "What records, requests and sessions take of the memory budget.";
}

pub struct Metrics {
    pub registry: Registry,
    pub lag: Arc<Lag>,
    pub sessions: Sessions,
    pub budget: MemoryBudget,
    pub cluster_name: String,
    pub most_series: usize,
    /// The last scrape left series out, which has been logged.
    pub is_cut: AtomicBool,
}

impl Metrics {
    /// With a meter, the gauges go to it too.
    pub fn router(self, meter: Option<Meter>) -> Router {
        // A page can be tens of megabytes, so only one is made at a time.
        let metrics = Arc::new(self);
        let turn = Arc::new(Semaphore::new(1));
        if let Some(meter) = meter {
            let names = [lag::NAMES, NAMES].concat();
            let metrics = Arc::downgrade(&metrics);
            pushed::observe(&meter, &names, move || {
                metrics
                    .upgrade()
                    .map(|metrics| metrics.gauges())
                    .unwrap_or_default()
            });
        }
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
        let mut families = self.registry.gather();
        families.iter_mut().for_each(calls::drop_implied_labels);
        families.extend(self.gauges());
        TextEncoder.encode_to_string(&families)
    }

    fn gauges(&self) -> Vec<MetricFamily> {
        let mut own = Gauges::new(&[]);
        let total = |of| self.sessions.total(of) as f64;
        own.set(SESSIONS, &[], total(|_| 1));
        own.set(
            OWN_READERS,
            &[],
            total(|session| session.has_own_reader.into()),
        );
        own.set(UNACKED, &[], total(|session| session.stats.unacked));
        own.set(
            WAITING_RETRIES,
            &[],
            total(|session| session.stats.waiting_retries),
        );
        own.set(
            OPEN_CIRCUITS,
            &[],
            total(|session| session.stats.circuit_open_ms.is_some().into()),
        );
        own.set(MEMORY_BUDGET, &[], self.budget.total() as f64);
        own.set(MEMORY_USED, &[], self.budget.used() as f64);

        let mut of_lag = Gauges::new(&[("cluster_name", &self.cluster_name)]);
        of_lag.set(INSTANCE, &[], 1.0);
        let dropped = lag::write(&mut of_lag, &self.lag, self.most_series);
        if !self.is_cut.swap(dropped > 0, Relaxed) && dropped > 0 {
            tracing::warn!(
                dropped,
                "past --max-lag-series, /metrics has only each group's totals"
            );
        }
        own.finish().chain(of_lag.finish()).collect()
    }
}
