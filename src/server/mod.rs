//! `topicwire serve`: start-up and drain.

mod accept;
mod capacity;
mod check;
mod connection;
mod fleet;
mod gather;
mod logs;
mod metrics;
mod options;
mod probes;
mod reload;
mod security;
mod services;
mod setup;

use std::{net::SocketAddr, time::Duration};

use accept::Acceptor;
use anyhow::{Context, bail};
pub use check::{Finding, Probe, check};
pub use options::Options;
use services::report_health;
use tokio::{
    net::{TcpListener, TcpSocket},
    task::JoinSet,
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic_health::ServingStatus;

use crate::{background, model::text::plain, telemetry::Telemetry};

/// After the longest drain: the last commits, and leaving the groups.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(8);
/// After the last session: for clients to take their statuses, and for Produce calls to end.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// After a restart every client connects at once, and the usual 128 would have many reset.
const LISTEN_BACKLOG: u32 = 8192;

/// Serves until `stop`, and then drains.
pub async fn serve(options: Options, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let setup = tokio::task::block_in_place(|| setup::load(&options))?;
    logs::start(&options.log, options.log_format)?;
    setup
        .ignored
        .iter()
        .for_each(|sentence| tracing::warn!("{}", plain(sentence)));
    let grpc = bind(options.listen, "--listen")?;
    let http = bind(options.metrics_listen, "--metrics-listen")?;
    let grpc_address = grpc.local_addr()?;
    let http_address = http.local_addr()?;

    let shutdown = CancellationToken::new();
    let tasks = TaskTracker::new();
    let host = gethostname::gethostname();
    let instance = format!("{}-{}", host.to_string_lossy(), grpc_address.port());
    let telemetry = Telemetry::start(&setup.otlp, &instance).context("the OTEL_ variables")?;
    let authenticator = setup.authenticator.clone();
    let capacity = capacity::capacity(options.max_sessions);
    let services = services::start(
        &options, setup, &telemetry, instance, capacity, &shutdown, &tasks,
    )?;
    let health = services.health;
    report_health(&health, ServingStatus::Serving).await;

    // The gRPC port closes when the drain begins, so that clients connect to another instance. The
    // HTTP port stays open, so that probes see why it is not serving.
    let draining = CancellationToken::new();
    let drained = CancellationToken::new();
    let mut servers = JoinSet::new();
    let stop_grpc = draining.clone();
    let grpc =
        Acceptor::new(grpc, "grpc", capacity.descriptors).run(draining.clone(), move |accepted| {
            connection::serve_grpc(
                accepted,
                services.grpc.clone(),
                authenticator.clone(),
                stop_grpc.clone(),
            )
        });
    let http = Acceptor::new(http, "http", capacity.descriptors)
        .run(drained.clone(), move |accepted| {
            connection::serve_http(accepted, services.http.clone())
        });
    servers.spawn(background::supervised("grpc-port", grpc));
    servers.spawn(background::supervised("http-port", http));
    tracing::info!(grpc = %grpc_address, http = %http_address, "listening");

    tokio::select! {
        () = stop => {}
        () = background::failure() => {
            tracing::error!(worker = background::failed(), "a worker has panicked");
        }
    }
    let time_limit = options.max_drain_timeout + LEAVE_TIMEOUT;
    tracing::info!(at_most = ?(time_limit + DISCONNECT_TIMEOUT), "draining");
    report_health(&health, ServingStatus::NotServing).await;
    // GOAWAY goes first, or a client would open its next session on the same connection.
    draining.cancel();
    shutdown.cancel();
    tasks.close();
    if timeout(time_limit, tasks.wait()).await.is_err() {
        tracing::warn!("some sessions did not finish leaving their groups");
    }
    drained.cancel();
    timeout(DISCONNECT_TIMEOUT, async {
        while servers.join_next().await.is_some() {}
        telemetry.stop().await
    })
    .await
    .ok();
    tracing::info!("stopped");
    match background::failed() {
        Some(worker) => bail!("stopped because the worker {worker} panicked"),
        None => Ok(()),
    }
}

fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let advice = || format!("cannot listen on {address}; free it, or choose another with {flag}");
    let listen = || {
        let socket = if address.is_ipv6() {
            TcpSocket::new_v6()
        } else {
            TcpSocket::new_v4()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    listen().with_context(advice)
}
