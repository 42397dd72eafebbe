//! librdkafka's settings for each kind of handle: our defaults, then the operator's, then ours.

use itertools::Itertools;
use rdkafka::{ClientConfig, error::KafkaError};

use super::{Bell, Error, Fault, ffi::Handle};
use crate::model::{Assignor, Isolation};

/// A consumer handle needs a group id even if it never joins or commits.
const UNUSED_GROUP: &str = "topicwire-unused";

/// What one look at a partition fetches, unless its first batch is larger.
pub const PEEK_BYTES: usize = 16 * 1024;

/// Settings that a promise depends on, each with why it cannot be changed.
const RESERVED: &[(&[&str], &str)] = &[
    (
        &["bootstrap.servers", "metadata.broker.list"],
        "use --bootstrap-server",
    ),
    (
        &[
            "group.id",
            "group.instance.id",
            "group.protocol",
            "group.protocol.type",
            "partition.assignment.strategy",
            "isolation.level",
        ],
        "each session sets it",
    ),
    (
        &[
            "enable.auto.commit",
            "auto.commit.enable",
            "enable.auto.offset.store",
            "auto.offset.reset",
            "enable.partition.eof",
        ],
        "it could skip or commit records that were never acked",
    ),
    (
        &[
            "acks",
            "request.required.acks",
            "enable.idempotence",
            "transactional.id",
            "delivery.report.only.error",
            "partitioner",
        ],
        "Produce promises full replication, order, and Java's partitioning",
    ),
    (
        &["allow.auto.create.topics"],
        "looking at a topic would create it",
    ),
];

type Pairs<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone, Debug)]
pub struct Settings {
    bootstrap: String,
    overrides: Vec<(String, String)>,
}

impl Settings {
    /// Checks the operator's settings, and reports every mistake in them.
    pub fn new(bootstrap: String, overrides: Vec<(String, String)>) -> Result<Self, Vec<String>> {
        let mistakes: Vec<_> = overrides
            .iter()
            .filter_map(|(key, value)| Some(format!("-X {key}: {}", mistake(key, value)?)))
            .collect();
        if !mistakes.is_empty() {
            return Err(mistakes);
        }
        let settings = Self {
            bootstrap,
            overrides,
        };
        // Some values are wrong only beside others, which shows when a handle is made.
        let member = settings.member(UNUSED_GROUP, "topicwire", Assignor::CooperativeSticky);
        let reader = settings.reader(None, "topicwire", Isolation::ReadCommitted);
        for mut config in [member, reader] {
            config
                .remove("bootstrap.servers")
                .remove("debug")
                .set("log_level", "0");
            Handle::consumer(&config, &Bell::default()).map_err(|e| vec![format!("-X: {e}")])?;
        }
        Ok(settings)
    }

    pub fn bootstrap(&self) -> &str {
        &self.bootstrap
    }

    pub(super) fn admin(&self) -> ClientConfig {
        self.consumer(UNUSED_GROUP, &[], &[])
    }

    pub(super) fn reader(
        &self,
        group: Option<&str>,
        client_id: &str,
        isolation: Isolation,
    ) -> ClientConfig {
        let isolation = match isolation {
            Isolation::ReadCommitted => "read_committed",
            Isolation::ReadUncommitted => "read_uncommitted",
        };
        let mut config = self.consumer(
            group.unwrap_or(UNUSED_GROUP),
            &[
                // A new partition waits for the fetch that is under way.
                ("fetch.wait.max.ms", "100"),
                ("fetch.error.backoff.ms", "100"),
                ("fetch.queue.backoff.ms", "10"),
                ("queued.max.messages.kbytes", "4096"),
                ("queued.min.messages", "20000"),
                ("check.crcs", "true"),
            ],
            &[
                ("client.id", client_id),
                ("isolation.level", isolation),
                ("enable.partition.eof", "true"),
                ("auto.offset.reset", "error"),
            ],
        );
        // Only this log shows that a topic was created again under the reader.
        let debug = ["topic"].into_iter().chain(config.get("debug")).join(",");
        config.set("debug", debug).set("log_level", "7");
        config
    }

    pub(super) fn peeker(&self) -> ClientConfig {
        let mut config = self.reader(None, "topicwire-time-lag", Isolation::ReadCommitted);
        config
            .remove("fetch.message.max.bytes")
            .set("max.partition.fetch.bytes", PEEK_BYTES.to_string())
            .set("fetch.wait.max.ms", "0")
            .set("fetch.min.bytes", "1")
            .set("queued.min.messages", "1");
        config
    }

    pub(super) fn member(&self, group: &str, client_id: &str, assignor: Assignor) -> ClientConfig {
        let classic_only = [
            ("session.timeout.ms", "10000"),
            // Members hear of a rebalance at their next heartbeat.
            ("heartbeat.interval.ms", "500"),
        ];
        let mut config = self.consumer(group, &classic_only, &[("client.id", client_id)]);
        if assignor == Assignor::Broker {
            config.set("group.protocol", "consumer");
            for (key, _) in classic_only {
                config.remove(key);
            }
        } else {
            config.set("partition.assignment.strategy", assignor.to_string());
            config.remove("group.remote.assignor");
        }
        config
    }

    pub(super) fn producer(&self) -> ClientConfig {
        self.layered(
            &[
                ("linger.ms", "1"),
                ("message.timeout.ms", "30000"),
                // The broker knows each topic's limit.
                ("message.max.bytes", "34000000"),
                ("queue.buffering.max.messages", "1000000"),
                ("queue.buffering.max.kbytes", "262144"),
            ],
            &[
                ("enable.idempotence", "true"),
                ("partitioner", "murmur2_random"),
            ],
        )
    }

    fn consumer(&self, group: &str, defaults: Pairs, fixed: Pairs) -> ClientConfig {
        let mut config = self.layered(defaults, fixed);
        config
            .set("group.id", group)
            .set("group.protocol", "classic")
            .set("enable.auto.commit", "false")
            .set("enable.auto.offset.store", "false");
        config
    }

    fn layered(&self, defaults: Pairs, fixed: Pairs) -> ClientConfig {
        let common = [
            ("client.id", "topicwire"),
            ("reconnect.backoff.max.ms", "1000"),
            ("socket.keepalive.enable", "true"),
            ("socket.nagle.disable", "true"),
            ("enable.metrics.push", "false"),
            // The bundled OpenSSL does not know where this system keeps its certificates.
            ("ssl.ca.location", "probe"),
            ("allow.auto.create.topics", "false"),
            ("bootstrap.servers", self.bootstrap.as_str()),
        ];
        let overrides = self.overrides.iter().map(|(k, v)| (k.as_str(), v.as_str()));
        (common.into_iter())
            .chain(defaults.iter().copied())
            .chain(overrides)
            .chain(fixed.iter().copied())
            .map(|(key, value)| (main_name(key).to_owned(), value.to_owned()))
            .collect()
    }
}

/// Settings reach librdkafka in no fixed order, so an alias could lose to our default.
fn main_name(key: &str) -> &str {
    match key {
        "queue.buffering.max.ms" => "linger.ms",
        "delivery.timeout.ms" => "message.timeout.ms",
        _ => key,
    }
}

fn mistake(key: &str, value: &str) -> Option<String> {
    // librdkafka also takes topic settings under this prefix.
    let bare = key.strip_prefix("topic.").unwrap_or(key);
    if let Some((_, why)) = RESERVED.iter().find(|(keys, _)| keys.contains(&bare)) {
        return Some(format!("cannot be set: {why}"));
    }
    let error = ClientConfig::new()
        .set(key, value)
        .create_native_config()
        .err()?;
    Some(without_value(error).message)
}

/// The crate's own text repeats the value, which may be a password.
pub(super) fn without_value(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, description, _, _) => Fault::Refused.because(description),
        other => other.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: Pairs) -> Result<Settings, Vec<String>> {
        let pairs = pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        Settings::new("127.0.0.1:1".into(), pairs)
    }

    #[test]
    fn every_codec_and_tls_are_compiled_in() {
        let config = ClientConfig::new().create_native_config().unwrap();
        let features = config.get("builtin.features").unwrap();
        for feature in ["gzip", "snappy", "lz4", "zstd", "ssl", "sasl_scram"] {
            assert!(features.split(',').any(|f| f == feature), "{features}");
        }
        settings(&[("security.protocol", "ssl")]).unwrap();
    }

    #[test]
    fn all_mistakes_are_reported_together() {
        let pairs = [
            ("enable.auto.commit", "true"),
            ("topic.auto.offset.reset", "latest"),
            ("no.such.key", "secret"),
            ("linger.ms", "soon"),
        ];
        let mistakes = settings(&pairs).unwrap_err();
        assert_eq!(mistakes.len(), pairs.len());
        assert!(!mistakes.concat().contains("secret"));
    }

    #[test]
    fn values_that_clash_are_found_at_the_start() {
        let mistakes = settings(&[("max.poll.interval.ms", "1000")]).unwrap_err();
        assert!(mistakes[0].contains("session.timeout.ms"), "{mistakes:?}");
    }

    #[test]
    fn an_override_wins_under_its_alias_too() {
        let config = settings(&[("queue.buffering.max.ms", "7")])
            .unwrap()
            .producer();
        assert_eq!(config.get("linger.ms"), Some("7"));
    }
}
