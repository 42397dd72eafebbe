//! Builds the gRPC services and the work that runs beside them.

use std::sync::Arc;

use axum::middleware::{from_fn, from_fn_with_state};
use futures_util::{FutureExt, future::BoxFuture};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{codec::CompressionEncoding, server::NamedService, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};

use super::{
    Options,
    capacity::default_memory_budget,
    metrics::{self, Metrics},
    probes,
    reload::follow_files,
    setup::Setup,
};
use crate::{
    api::externalscaler::external_scaler_server::ExternalScalerServer,
    api::peer::peer_service_server::PeerServiceServer,
    api::v1::{
        access_service_server::AccessServiceServer, consumer_service_server,
        dead_letter_service_server::DeadLetterServiceServer,
        group_service_server::GroupServiceServer, lag_service_server::LagServiceServer,
        operator_service_server::OperatorServiceServer,
        producer_service_server::ProducerServiceServer, topic_service_server::TopicServiceServer,
    },
    background,
    groups::{
        Groups, Sweeper,
        dead_letters::DeadLetters,
        log::{Activity, LogWatches},
    },
    grpc::{
        AccessApi, ConsumerApi, DESCRIPTORS, DeadLetterApi, Fleet, GroupApi, LagApi, OperatorApi,
        ProducerApi, ScalerApi, TopicApi, admit, authorize,
    },
    kafka::{Admin, Client, Members, Producer, Readers},
    lag::Lag,
    memory::MemoryBudget,
    model::{
        Isolation,
        limits::{PRODUCE_REQUEST_BYTES, STANDARD_REQUEST_BYTES},
    },
    operator::{LocalSessions, Operator},
    schemas::Registry,
    session::{self, Capacity, Permits, Sessions, SharedFetchers},
    telemetry::Telemetry,
    topics::Watcher,
};

const SERVICES: [&str; 9] = [
    AccessServiceServer::<AccessApi>::NAME,
    DeadLetterServiceServer::<DeadLetterApi>::NAME,
    OperatorServiceServer::<OperatorApi>::NAME,
    ExternalScalerServer::<ScalerApi>::NAME,
    consumer_service_server::SERVICE_NAME,
    GroupServiceServer::<GroupApi>::NAME,
    LagServiceServer::<LagApi>::NAME,
    ProducerServiceServer::<ProducerApi>::NAME,
    TopicServiceServer::<TopicApi>::NAME,
];

const STANDARD_SERVICES: [&str; 2] = [
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
];

pub struct Services {
    pub grpc: axum::Router,
    pub http: axum::Router,
    pub health: HealthReporter,
}

/// All that it starts is in `tasks`, or ends with `shutdown` or when the result is dropped.
pub fn start(
    options: &Options,
    setup: Setup,
    telemetry: &Telemetry,
    instance: String,
    capacity: Capacity,
    shutdown: &CancellationToken,
    tasks: &TaskTracker,
) -> anyhow::Result<Services> {
    let Setup {
        kafka: settings,
        authenticator,
        monitor_config,
        watched,
        keys,
        ..
    } = setup;
    let until_shutdown = |name, work: BoxFuture<'static, ()>| {
        let work = shutdown.clone().run_until_cancelled_owned(work);
        tasks.spawn(background::supervised(name, work));
    };
    until_shutdown("file-reload", follow_files(watched).boxed());
    keys.into_iter()
        .for_each(|keys| until_shutdown("jwks-reload", keys.follow(authenticator.clone()).boxed()));
    let budget = MemoryBudget::new(options.memory_budget.unwrap_or_else(default_memory_budget));
    until_shutdown("heap-trimmer", budget.clone().trim_heap().boxed());
    let client = Client::new(settings.clone());
    let watcher = Watcher::start(&client);
    let admin = Admin::new(&client);
    let committer = Admin::new(&client);
    let readers = Readers::new(&client, &budget);
    let producer = Producer::new(settings.clone(), committer.clone());
    let groups = Groups {
        activity: Activity::new(admin.clone()).into(),
        admin: admin.clone(),
        watcher: watcher.clone(),
        sweep_config: options.sweep_config().into(),
    };
    let lag = Arc::new(Lag::new(readers.clone(), groups.clone(), monitor_config));
    until_shutdown(
        "offsets-log",
        groups.activity.clone().run(readers.clone()).boxed(),
    );
    until_shutdown("sweeper", Sweeper::new(groups.clone()).run().boxed());
    until_shutdown("lag-monitor", lag.clone().monitor().boxed());

    let watches = LogWatches::new(readers.clone());
    tracing::info!(
        capacity.sessions,
        capacity.descriptors,
        memory_budget = budget.total(),
        "limits"
    );
    let shared_fetchers = SharedFetchers::new(options.shared_buffer_bytes, &budget);
    for isolation in [Isolation::ReadCommitted, Isolation::ReadUncommitted] {
        let work = shared_fetchers
            .of(isolation)
            .run(readers.clone(), isolation, budget.clone());
        until_shutdown("shared-reader", work.boxed());
    }
    let access = AccessServiceServer::new(AccessApi {
        instance: instance.clone(),
    });
    let registry = Arc::new(Registry::new(settings.clone()));
    let shared = session::Services {
        admin: admin.clone(),
        committer,
        members: Members::new(&admin),
        client,
        transactional_id_prefix: options.transactional_id_prefix.clone(),
        readers: readers.clone(),
        summaries: Default::default(),
        permits: Permits::new(capacity, settings.clone(), budget.clone()).into(),
        budget: budget.clone(),
        registry: registry.clone(),
        watcher: watcher.clone(),
        producer: producer.clone(),
        instance,
        shutdown: shutdown.clone(),
        tasks: tasks.clone(),
    };
    let sessions = Sessions::new(shared, shared_fetchers);
    let metrics = Metrics {
        registry: telemetry.registry.clone(),
        lag: lag.clone(),
        sessions: sessions.clone(),
        budget: budget.clone(),
        cluster_name: options.cluster_name.clone(),
        most_series: options.max_lag_series,
        is_cut: false.into(),
    };
    let fleet = Fleet {
        local: LocalSessions(sessions.clone()),
        peers: options.fleet.config(&options.security).into(),
    };
    let peer = PeerServiceServer::new(fleet.clone());
    let dead_letters = DeadLetters::new(groups.clone(), readers.clone(), producer.clone());
    let operator = OperatorServiceServer::new(OperatorApi {
        operator: Operator {
            local: fleet.local.clone(),
            peers: fleet.peers.clone(),
            groups: groups.clone(),
            dead_letters: dead_letters.clone(),
            lag: lag.clone(),
            readers,
        },
        shutdown: shutdown.clone(),
    });
    let dead_letters = DeadLetterServiceServer::new(DeadLetterApi {
        dead_letters,
        shutdown: shutdown.clone(),
    });
    let consumer = ConsumerApi {
        sessions,
        fleet,
        longest_drain: options.max_drain_timeout,
        shutdown: shutdown.clone(),
        tasks: tasks.clone(),
    };
    let groups = GroupServiceServer::new(GroupApi {
        groups,
        watches,
        shutdown: shutdown.clone(),
    });
    let producer = ProducerServiceServer::new(ProducerApi {
        producer,
        registry,
        watcher: watcher.clone(),
        tasks: tasks.clone(),
    });
    let topics = TopicApi {
        admin,
        watcher: watcher.clone(),
        shutdown: shutdown.clone(),
    };
    let (health, health_service) = tonic_health::server::health_reporter();
    let scaler = ExternalScalerServer::new(ScalerApi {
        lag: lag.clone(),
        watcher: watcher.clone(),
        shutdown: shutdown.clone(),
    });
    let lag = LagServiceServer::new(LagApi {
        lag,
        shutdown: shutdown.clone(),
    });
    // tonic's servers have these methods in common, but no trait.
    macro_rules! accepting {
        ($server:expr, $max_bytes:expr) => {
            $server
                .accept_compressed(CompressionEncoding::Gzip)
                .accept_compressed(CompressionEncoding::Deflate)
                .max_decoding_message_size($max_bytes)
        };
    }
    // Admission has applied each method's own limit by then.
    let admitted = PRODUCE_REQUEST_BYTES;
    let grpc = Routes::new(accepting!(health_service, STANDARD_REQUEST_BYTES))
        .add_service(accepting!(reflection().build_v1()?, STANDARD_REQUEST_BYTES))
        .add_service(accepting!(
            reflection().build_v1alpha()?,
            STANDARD_REQUEST_BYTES
        ))
        .add_service(accepting!(access, admitted))
        .add_service(accepting!(dead_letters, admitted))
        .add_service(accepting!(operator, admitted))
        .add_service(accepting!(peer, admitted))
        .add_service(accepting!(groups, admitted))
        .add_service(accepting!(lag, admitted))
        .add_service(accepting!(scaler, admitted))
        .add_service(accepting!(producer, admitted))
        .add_service(accepting!(TopicServiceServer::new(topics), admitted));
    let mut page = metrics.router(telemetry.meter_for_gauges());
    if let Some(hosts) = options.metrics_hosts() {
        page = page.route_layer(from_fn_with_state(Arc::from(hosts), metrics::check_host));
    }
    Ok(Services {
        grpc: grpc
            .into_axum_router()
            .merge(consumer.into_router())
            .layer(from_fn_with_state(budget, admit))
            .layer(from_fn_with_state(authenticator, authorize))
            .layer(from_fn(metrics::timed)),
        http: probes::router(watcher, shutdown.clone()).merge(page),
        health,
    })
}

fn reflection() -> tonic_reflection::server::Builder<'static> {
    let builder = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        // So that grpcurl can print the details of an error.
        .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET);
    (SERVICES.iter().chain(&STANDARD_SERVICES))
        .fold(builder, |builder, &name| builder.with_service_name(name))
}

pub async fn report_health(health: &HealthReporter, status: ServingStatus) {
    const WHOLE_SERVER: &str = "";
    for service in SERVICES.into_iter().chain([WHOLE_SERVER]) {
        health.set_service_status(service, status).await;
    }
}
