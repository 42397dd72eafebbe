//! The server's own figures. Their names are part of the API: `docs/metrics.md` lists them.

use std::sync::LazyLock;

use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry,
    core::Collector, proto::MetricFamily,
};

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::new);

pub static DELIVERED: LazyLock<IntCounter> = LazyLock::new(|| {
    register(IntCounter::new(
        "topicwire_delivered_records_total",
        "Records sent to clients.",
    ))
});

pub static NACKED: LazyLock<IntCounter> = LazyLock::new(|| {
    register(IntCounter::new(
        "topicwire_nacked_records_total",
        "Deliveries that clients nacked.",
    ))
});

pub static DEAD_LETTERS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Writes to dead-letter topics, by Kafka's answer.";
    counters(
        "topicwire_dead_letters_total",
        help,
        "outcome",
        &["stored", "failed"],
    )
});

pub static COMMITS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Commits of sessions, by Kafka's answer.";
    counters(
        "topicwire_commits_total",
        help,
        "outcome",
        &["stored", "failed"],
    )
});

pub static REBALANCES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Steps of rebalances that sessions took part in.";
    counters(
        "topicwire_rebalances_total",
        help,
        "step",
        &["assigned", "revoked", "lost"],
    )
});

pub static SWEPT: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Groups that the sweeper deleted.";
    counters(
        "topicwire_swept_groups_total",
        help,
        "kind",
        &["broadcast", "rule"],
    )
});

pub static HANDOVERS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Partitions that moved between the shared reader and a listener's own.";
    counters("topicwire_handovers_total", help, "to", &["own", "shared"])
});

pub static DENIALS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Calls and commands that were refused for who sent them.";
    let reasons = [
        "ACCESS_DENIED",
        "CREDENTIALS_EXPIRED",
        "NOT_AUTHENTICATED",
        "READ_ONLY",
        "TOO_MANY_SESSIONS",
    ];
    counters("topicwire_denials_total", help, "reason", &reasons)
});

pub static STALE_SETTINGS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help =
        "1 while the newest version of these settings is broken, and an older one is in force.";
    register(IntGaugeVec::new(
        Opts::new("topicwire_settings_stale", help),
        &["settings"],
    ))
});

/// Named as OpenTelemetry's `rpc.server.call.duration` is in Prometheus.
pub static CALLS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options = HistogramOpts::new(
        "rpc_server_call_duration_seconds",
        "How long gRPC calls lasted.",
    );
    register(HistogramVec::new(
        options,
        &["rpc_method", "rpc_response_status_code"],
    ))
});

/// Counters show from the start, so that a rate sees their first step.
pub fn gather() -> Vec<MetricFamily> {
    LazyLock::force(&DELIVERED);
    LazyLock::force(&NACKED);
    for counters in [
        &COMMITS,
        &DEAD_LETTERS,
        &DENIALS,
        &HANDOVERS,
        &REBALANCES,
        &SWEPT,
    ] {
        LazyLock::force(counters);
    }
    REGISTRY.gather()
}

fn counters(name: &str, help: &str, label: &str, values: &[&str]) -> IntCounterVec {
    let counters = register(IntCounterVec::new(Opts::new(name, help), &[label]));
    values
        .iter()
        .for_each(|it| drop(counters.with_label_values(&[it])));
    counters
}

#[expect(
    clippy::expect_used,
    reason = "the names are constants, and every scrape tests them"
)]
fn register<T: Collector + Clone + 'static>(metric: prometheus::Result<T>) -> T {
    let registered = metric.and_then(|it| REGISTRY.register(Box::new(it.clone())).map(|()| it));
    registered.expect("a valid metric with a name of its own")
}
