//! `topicwire serve`: wiring, start-up and drain.

mod options;
mod probes;

use std::{io::IsTerminal, net::SocketAddr, time::Duration};

use anyhow::{Context, anyhow};
pub use options::Options;
use tokio::{net::TcpListener, task::JoinSet, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{
    server::NamedService,
    service::Routes,
    transport::{Server, server::TcpIncoming},
};
use tonic_health::{ServingStatus, server::HealthReporter};
use tracing_subscriber::EnvFilter;

use crate::{
    api::v1::{
        consumer_service_server::ConsumerServiceServer, group_service_server::GroupServiceServer,
        producer_service_server::ProducerServiceServer, topic_service_server::TopicServiceServer,
    },
    groups::{
        Groups, Sweeper,
        log::{Activity, Watches},
        receipt,
    },
    grpc::{ConsumerApi, DESCRIPTORS, GroupApi, ProducerApi, TopicApi},
    kafka::{Admin, Producer, Settings},
    model::limits,
    session::{Services, Sessions},
    topics::Watcher,
};

/// A silent client is dropped after one interval and one timeout.
const KEEPALIVE: Duration = Duration::from_secs(10);
const STREAMS_PER_CONNECTION: u32 = 10_000;
/// After the longest drain: the last commits, and leaving the groups.
const LEAVING_TIME: Duration = Duration::from_secs(8);
/// After the last session: for clients to take their statuses, and for Produce calls to end.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

/// Serves until `stop`, and then drains.
pub async fn serve(options: Options, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let filter = EnvFilter::try_new(&options.log).context("--log")?;
    let filter = filter.add_directive(format!("{}=info", receipt::TARGET).parse()?);
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr);
    logs.with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();

    let (bootstrap, overrides) = (options.bootstrap_server.clone(), options.overrides());
    let (settings, producer) =
        tokio::task::spawn_blocking(|| connect(bootstrap, overrides)).await??;
    let grpc = bind(options.listen, "--listen").await?;
    let http = bind(options.metrics_listen, "--metrics-listen").await?;
    let (grpc_address, http_address) = (grpc.local_addr()?, http.local_addr()?);

    let (shutdown, tasks) = (CancellationToken::new(), TaskTracker::new());
    let watcher = Watcher::start(settings.clone())?;
    let host = gethostname::gethostname();
    let admin = Admin::start(settings.clone())?;
    let groups = GroupApi {
        groups: Groups {
            activity: Activity::start(settings.clone(), admin.clone(), shutdown.clone())?,
            admin: admin.clone(),
            watcher: watcher.clone(),
            sweeping: options.sweeping().into(),
        },
        watches: Watches::new(settings.clone()),
        shutdown: shutdown.clone(),
    };
    let sweeper = Sweeper::new(groups.groups.clone());
    tasks.spawn(shutdown.clone().run_until_cancelled_owned(sweeper.run()));
    let services = Services {
        admin,
        settings,
        watcher: watcher.clone(),
        replica: format!("{}-{}", host.to_string_lossy(), grpc_address.port()),
        shutdown: shutdown.clone(),
        tasks: tasks.clone(),
    };
    let consumer = ConsumerApi {
        sessions: Sessions::new(services, options.max_sessions as usize),
        longest_drain: options.max_drain_timeout,
        shutdown: shutdown.clone(),
        tasks: tasks.clone(),
    };
    let (health, routes) = routes(consumer, groups, producer, &watcher)?;
    report_health(&health, ServingStatus::Serving).await;

    // Both listeners stay open through the drain, so that probes see why it is not serving.
    let drained = CancellationToken::new();
    let mut servers = JoinSet::new();
    let grpc = Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_keepalive_timeout(Some(KEEPALIVE))
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .add_routes(routes)
        .serve_with_incoming_shutdown(
            TcpIncoming::from(grpc).with_nodelay(Some(true)),
            drained.clone().cancelled_owned(),
        );
    servers.spawn(async { grpc.await.context("serving gRPC") });
    let http = axum::serve(http, probes::router(watcher, shutdown.clone()))
        .with_graceful_shutdown(drained.clone().cancelled_owned());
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
    timeout(FAREWELL_TIME, servers.join_all()).await.ok();
    tracing::info!("stopped");
    outcome
}

fn connect(
    bootstrap: String,
    overrides: Vec<(String, String)>,
) -> anyhow::Result<(Settings, Producer)> {
    let settings = Settings::new(bootstrap, overrides).map_err(|it| anyhow!(it.join("\n")))?;
    Ok((settings.clone(), Producer::new(settings).context("-X")?))
}

async fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let advice = || format!("cannot listen on {address}; free it, or choose another with {flag}");
    TcpListener::bind(address).await.with_context(advice)
}

fn routes(
    consumer: ConsumerApi,
    groups: GroupApi,
    producer: Producer,
    watcher: &Watcher,
) -> anyhow::Result<(HealthReporter, Routes)> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that grpcurl can print the details of an error.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET);
        (SERVICES.iter().chain(&STANDARD_SERVICES))
            .fold(builder, |it, &name| it.with_service_name(name))
    };
    let topics = TopicApi {
        watcher: watcher.clone(),
        shutdown: consumer.shutdown.clone(),
    };
    let watcher = watcher.clone();
    let producer = ProducerServiceServer::new(ProducerApi { producer, watcher });
    let routes = Routes::new(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(
            ConsumerServiceServer::new(consumer).max_decoding_message_size(limits::COMMAND_BYTES),
        )
        .add_service(producer.max_decoding_message_size(limits::PRODUCE_REQUEST_BYTES))
        .add_service(
            GroupServiceServer::new(groups).max_decoding_message_size(limits::COMMAND_BYTES),
        )
        .add_service(TopicServiceServer::new(topics));
    Ok((reporter, routes))
}

const SERVICES: [&str; 4] = [
    ConsumerServiceServer::<ConsumerApi>::NAME,
    GroupServiceServer::<GroupApi>::NAME,
    ProducerServiceServer::<ProducerApi>::NAME,
    TopicServiceServer::<TopicApi>::NAME,
];

const STANDARD_SERVICES: [&str; 2] = [
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
];

async fn report_health(health: &HealthReporter, status: ServingStatus) {
    const WHOLE_SERVER: &str = "";
    for service in SERVICES.into_iter().chain([WHOLE_SERVER]) {
        health.set_service_status(service, status).await;
    }
}
