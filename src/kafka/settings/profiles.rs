//! librdkafka's settings for each kind of handle: our defaults, then the operator's, then ours.

use itertools::Itertools;
use rdkafka::{ClientConfig, producer::BaseProducer};

use super::{KafkaConfig, without_value};
use crate::{
    kafka::{Error, SharedNotify, ffi::Handle},
    model::{Assignor, Isolation},
};

/// A consumer handle needs a group id even if it never joins or commits.
const UNUSED_GROUP: &str = "topicwire-unused";

/// What one look at a partition fetches, unless its first batch is larger.
pub const PEEK_BYTES: usize = 16 * 1024;

type Pairs<'a> = &'a [(&'a str, &'a str)];

/// How soon a full prefetch is topped up. librdkafka wakes that often for as long as it is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pace {
    #[default]
    Brisk,
    Calm,
}

/// How a producer forms record batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Batching {
    /// Of at most this many bytes. A larger record has a batch of its own.
    UpTo(usize),
    Single,
    /// With the strongest compression that librdkafka has.
    SingleCompressed,
}

impl Batching {
    pub fn max_bytes(self) -> usize {
        match self {
            Self::UpTo(bytes) => bytes,
            Self::Single | Self::SingleCompressed => 0,
        }
    }
}

impl KafkaConfig {
    /// Some values are wrong only beside others, which shows when a handle is made.
    pub(super) fn validate(&self) -> Result<(), Error> {
        let offline = |mut config: ClientConfig| {
            config
                .remove("bootstrap.servers")
                .remove("debug")
                .set("log_level", "0");
            config
        };
        let member = self.member(UNUSED_GROUP, "topicwire", Assignor::CooperativeSticky);
        let reader = self.reader(None, "topicwire", Isolation::ReadCommitted, Pace::Brisk);
        for config in [member, reader] {
            Handle::unsigned(&offline(config), &SharedNotify::default())?;
        }
        let producer = offline(self.producer(Batching::Single)).create::<BaseProducer>();
        producer.map(drop).map_err(without_value)
    }

    pub(in crate::kafka) fn admin(&self) -> ClientConfig {
        self.consumer(UNUSED_GROUP, &[], &[])
    }

    pub(in crate::kafka) fn reader(
        &self,
        group: Option<&str>,
        client_id: &str,
        isolation: Isolation,
        pace: Pace,
    ) -> ClientConfig {
        let backoff = match pace {
            Pace::Brisk => "2",
            Pace::Calm => "100",
        };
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
                ("fetch.queue.backoff.ms", backoff),
                // librdkafka holds each fetch response to this size too.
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

    pub(in crate::kafka) fn peeker(&self) -> ClientConfig {
        let mut config = self.reader(
            None,
            "topicwire-time-lag",
            Isolation::ReadCommitted,
            Pace::Brisk,
        );
        config
            .remove("fetch.message.max.bytes")
            .remove("debug")
            .remove("log_level")
            .set("max.partition.fetch.bytes", PEEK_BYTES.to_string())
            .set("fetch.wait.max.ms", "0")
            .set("fetch.min.bytes", "1")
            .set("queued.min.messages", "1");
        config
    }

    pub(in crate::kafka) fn member(
        &self,
        group: &str,
        client_id: &str,
        assignor: Assignor,
    ) -> ClientConfig {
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

    /// Whether the operator has chosen a codec for produced records.
    pub(in crate::kafka) fn compresses(&self) -> bool {
        let mut codecs = (self.overrides.iter()).filter(|(key, _)| {
            key.ends_with("compression.type") || key.ends_with("compression.codec")
        });
        codecs.any(|(_, codec)| codec != "none")
    }

    pub(in crate::kafka) fn producer(&self, batching: Batching) -> ClientConfig {
        let mut config = self.layered(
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
        );
        let operators = config.get("batch.size").and_then(|size| size.parse().ok());
        let bytes = batching.max_bytes().min(operators.unwrap_or(usize::MAX));
        config.set("batch.size", bytes.max(1).to_string());
        if batching == Batching::SingleCompressed {
            for key in self
                .overrides
                .keys()
                .filter(|key| key.contains("compression."))
            {
                config.remove(key);
            }
            config
                .set("compression.type", "zstd")
                .set("compression.level", "12");
        }
        config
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
            ("allow.auto.create.topics", "false"),
            ("bootstrap.servers", self.bootstrap.as_str()),
        ];
        let overrides = self.overrides.iter().map(|(k, v)| (k.as_str(), v.as_str()));
        // A bundled OpenSSL does not know where this system keeps its certificates.
        let has_authorities = self.overrides.contains_key("ssl.ca.pem");
        (common.into_iter())
            .chain((!has_authorities).then_some(("ssl.ca.location", "probe")))
            .chain(defaults.iter().copied())
            .chain(overrides)
            .chain(fixed.iter().copied())
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect()
    }
}
