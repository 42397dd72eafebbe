//! `topicwire serve`: start-up and drain.

mod capacity;
mod check;
mod listener;
mod logs;
mod metrics;
mod options;
mod probes;
mod reload;
mod security;
mod services;
mod setup;

use std::{net::SocketAddr, time::Duration};

use anyhow::Context;
pub use check::{Finding, Probe, check};
pub use options::Options;
use services::report_health;
use tokio::{net::TcpListener, task::JoinSet, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic_health::ServingStatus;

use crate::{model::text::plain, telemetry::Telemetry};

/// After the longest drain: the last commits, and leaving the groups.
const LEAVING_TIME: Duration = Duration::from_secs(8);
/// After the last session: for clients to take their statuses, and for Produce calls to end.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

/// Serves until `stop`, and then drains.
pub async fn serve(options: Options, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let setup = tokio::task::block_in_place(|| setup::load(&options))?;
    logs::start(&options.log, options.log_format)?;
    setup
        .ignored
        .iter()
        .for_each(|it| tracing::warn!("{}", plain(it)));
    let grpc = bind(options.listen, "--listen").await?;
    let http = bind(options.metrics_listen, "--metrics-listen").await?;
    let (grpc_address, http_address) = (grpc.local_addr()?, http.local_addr()?);

    let (shutdown, tasks) = (CancellationToken::new(), TaskTracker::new());
    let host = gethostname::gethostname();
    let replica = format!("{}-{}", host.to_string_lossy(), grpc_address.port());
    let telemetry = Telemetry::start(&setup.otlp, &replica).context("the OTEL_ variables")?;
    let gate = setup.gate.clone();
    let services = services::start(&options, setup, &telemetry, replica, &shutdown, &tasks)?;
    let health = services.health;
    report_health(&health, ServingStatus::Serving).await;

    // Both listeners stay open through the drain, so that probes see why it is not serving.
    let drained = CancellationToken::new();
    let mut servers = JoinSet::new();
    let grpc = listener::serve(grpc, services.grpc, gate, drained.clone().cancelled_owned());
    servers.spawn(async { grpc.await.context("serving gRPC") });
    let http =
        axum::serve(http, services.http).with_graceful_shutdown(drained.clone().cancelled_owned());
    servers.spawn(async { http.await.context("serving HTTP") });
    tracing::info!(grpc = %grpc_address, http = %http_address, "listening");

    let outcome = tokio::select! {
        () = stop => Ok(()),
        Some(ended) = servers.join_next() => ended?,
    };
    let patience = options.max_drain_timeout + LEAVING_TIME;
    tracing::info!(at_most = ?(patience + FAREWELL_TIME), "draining");
    report_health(&health, ServingStatus::NotServing).await;
    shutdown.cancel();
    tasks.close();
    if timeout(patience, tasks.wait()).await.is_err() {
        tracing::warn!("some sessions did not finish leaving their groups");
    }
    drained.cancel();
    timeout(FAREWELL_TIME, async {
        servers.join_all().await;
        telemetry.stop().await
    })
    .await
    .ok();
    tracing::info!("stopped");
    outcome
}

async fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let advice = || format!("cannot listen on {address}; free it, or choose another with {flag}");
    TcpListener::bind(address).await.with_context(advice)
}
