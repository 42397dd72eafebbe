//! The server's own figures. Their names are part of the API: `docs/metrics.md` lists them.
//!
//! In Prometheus a dot becomes an underscore, and a counter gains `_total`.

use std::sync::{LazyLock, OnceLock};

use opentelemetry::{
    InstrumentationScope, KeyValue, global,
    metrics::{Counter, Gauge, Histogram, Meter},
};

use super::names::SCHEMA_URL;

/// In seconds.
const BUCKETS: [f64; 11] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
];

/// A counter with at most one label, whose values are known.
pub struct Count {
    name: &'static str,
    help: &'static str,
    label: &'static str,
    values: &'static [&'static str],
    counter: OnceLock<Counter<u64>>,
}

pub static DELIVERED: Count = Count::new(
    "topicwire.delivered_records",
    "Records sent to clients.",
    "",
    &[],
);
pub static NACKED: Count = Count::new(
    "topicwire.nacked_records",
    "Deliveries that clients nacked.",
    "",
    &[],
);
pub static DEAD_LETTERS: Count = Count::new(
    "topicwire.dead_letters",
    "Writes to dead-letter topics, by Kafka's answer.",
    "outcome",
    &["stored", "failed"],
);
pub static RETRY_WRITES: Count = Count::new(
    "topicwire.retry_topic_writes",
    "Records written to retry topics, by Kafka's answer.",
    "outcome",
    &["stored", "failed"],
);
pub static COMMITS: Count = Count::new(
    "topicwire.commits",
    "Commits of sessions, by Kafka's answer.",
    "outcome",
    &["stored", "failed"],
);
pub static REBALANCES: Count = Count::new(
    "topicwire.rebalances",
    "Steps of rebalances that sessions took part in.",
    "step",
    &["assigned", "revoked", "lost"],
);
pub static SWEPT: Count = Count::new(
    "topicwire.swept_groups",
    "Groups that the sweeper deleted.",
    "kind",
    &["broadcast", "rule"],
);
pub static HANDOVERS: Count = Count::new(
    "topicwire.handovers",
    "Partitions that moved between the shared reader and a groupless session's own.",
    "to",
    &["own", "shared"],
);
pub static DENIALS: Count = Count::new(
    "topicwire.denials",
    "Calls and commands that were refused for who sent them.",
    "reason",
    &[
        "ACCESS_DENIED",
        "CREDENTIALS_EXPIRED",
        "NOT_AUTHENTICATED",
        "READ_ONLY",
        "TOO_MANY_SESSIONS",
    ],
);

pub(super) static GROUP_DEAD_LETTERS: LazyLock<Counter<u64>> = LazyLock::new(|| {
    let help =
        "Dead letters that Kafka stored, by their group and the topic that they were read from.";
    meter()
        .u64_counter("topicwire.group_dead_letters")
        .with_description(help)
        .build()
});
pub(super) static CONSUMED: LazyLock<Counter<u64>> = LazyLock::new(|| {
    messages(
        "messaging.client.consumed.messages",
        "Records sent to clients, by topic.",
    )
});
pub(super) static SENT: LazyLock<Counter<u64>> = LazyLock::new(|| {
    messages(
        "messaging.client.sent.messages",
        "Records that Produce tried to write.",
    )
});
pub(super) static CALLS: LazyLock<Histogram<f64>> =
    LazyLock::new(|| seconds("rpc.server.call.duration", "How long gRPC calls lasted."));
pub(super) static OPERATIONS: LazyLock<Histogram<f64>> = LazyLock::new(|| {
    seconds(
        "messaging.client.operation.duration",
        "How long Produce waited for Kafka.",
    )
});

static STALE_SETTINGS: LazyLock<Gauge<u64>> = LazyLock::new(|| {
    let help =
        "1 while the newest version of these settings is broken, and an older one is in force.";
    meter()
        .u64_gauge("topicwire.settings_stale")
        .with_description(help)
        .build()
});

pub fn settings_are_stale(settings: &'static str, is_stale: bool) {
    STALE_SETTINGS.record(is_stale.into(), &[KeyValue::new("settings", settings)]);
}

/// Counters show from the start, so that a rate sees their first step.
pub(super) fn start_at_zero() {
    DELIVERED.add(0);
    NACKED.add(0);
    for count in [
        &COMMITS,
        &DEAD_LETTERS,
        &DENIALS,
        &HANDOVERS,
        &REBALANCES,
        &RETRY_WRITES,
        &SWEPT,
    ] {
        count.values.iter().for_each(|value| count.add_to(value, 0));
    }
}

impl Count {
    const fn new(
        name: &'static str,
        help: &'static str,
        label: &'static str,
        values: &'static [&'static str],
    ) -> Self {
        Self {
            name,
            help,
            label,
            values,
            counter: OnceLock::new(),
        }
    }

    pub fn add(&self, count: u64) {
        self.counter().add(count, &[]);
    }

    pub fn add_to(&self, value: &'static str, count: u64) {
        self.counter()
            .add(count, &[KeyValue::new(self.label, value)]);
    }

    fn counter(&self) -> &Counter<u64> {
        self.counter.get_or_init(|| {
            meter()
                .u64_counter(self.name)
                .with_description(self.help)
                .build()
        })
    }
}

pub(super) fn scope() -> InstrumentationScope {
    let scope = InstrumentationScope::builder("topicwire").with_version(env!("CARGO_PKG_VERSION"));
    scope.with_schema_url(SCHEMA_URL).build()
}

fn meter() -> Meter {
    global::meter_with_scope(scope())
}

fn messages(name: &'static str, help: &'static str) -> Counter<u64> {
    meter()
        .u64_counter(name)
        .with_description(help)
        .with_unit("{message}")
        .build()
}

fn seconds(name: &'static str, help: &'static str) -> Histogram<f64> {
    meter()
        .f64_histogram(name)
        .with_description(help)
        .with_unit("s")
        .with_boundaries(BUCKETS.into())
        .build()
}
