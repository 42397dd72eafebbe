//! The settings for producing: our defaults, then the operator's, then those that promises need.

use rdkafka::{ClientConfig, producer::BaseProducer};

use super::{
    KafkaConfig,
    config::{Pairs, layered, number},
    without_value,
};
use crate::kafka::Error;

/// How a producer forms record batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Batching {
    /// Of at most this many bytes. A larger record has a batch of its own.
    UpTo(usize),
    Single,
    /// With nearly the strongest compression that librdkafka has.
    SingleCompressed,
}

const MESSAGE_TIMEOUT_MS: u64 = 30_000;
/// The next owner of a dead session's partitions waits for this.
const TRANSACTION_TIMEOUT_MS: u64 = 10_000;
/// The most that librdkafka allows. The broker knows each topic's limit.
const MAX_REQUEST_BYTES: usize = 1_000_000_000;
/// Event Hubs closes the connection at a larger request.
const EVENT_HUBS_REQUEST_BYTES: usize = 1_046_528;
/// librdkafka leaves a request's header out of `message.max.bytes`.
const REQUEST_HEADER_BYTES: usize = 1024;
const LEAST_MESSAGE_MAX_BYTES: usize = 1000;

impl Batching {
    pub fn max_bytes(self) -> usize {
        match self {
            Self::UpTo(bytes) => bytes,
            Self::Single | Self::SingleCompressed => 0,
        }
    }
}

impl KafkaConfig {
    /// Some values are wrong only beside others, which shows when a producer is made.
    pub(super) fn validate_producer(&self) -> Result<(), Error> {
        let mut offline = self.producer(Batching::Single);
        (offline.remove("bootstrap.servers").remove("debug")).set("log_level", "0");
        let producer = offline.create::<BaseProducer>();
        producer.map(drop).map_err(without_value)
    }

    /// Another program's longer one would hold up every reader after a crash.
    pub(in crate::kafka) fn transaction_timeout_ms(&self) -> u64 {
        number(&self.overrides, "transaction.timeout.ms").map_or(TRANSACTION_TIMEOUT_MS, |given| {
            given.min(TRANSACTION_TIMEOUT_MS)
        })
    }

    /// The operator's codec for produced records.
    pub(in crate::kafka) fn codec(&self) -> Option<&str> {
        let codecs = (self.overrides.iter()).filter(|(key, _)| {
            key.ends_with("compression.type") || key.ends_with("compression.codec")
        });
        codecs
            .map(|(_, codec)| codec.as_str())
            .find(|codec| *codec != "none")
    }

    /// The most that one Produce request may take.
    pub(in crate::kafka) fn max_request_bytes(&self) -> usize {
        let default = if self.bootstrap.contains(".servicebus.") {
            EVENT_HUBS_REQUEST_BYTES
        } else {
            MAX_REQUEST_BYTES
        };
        number(&self.overrides, "message.max.bytes").map_or(default, |given| given as usize)
    }

    pub(in crate::kafka) fn producer(&self, batching: Batching) -> ClientConfig {
        let linger = number(&self.overrides, "linger.ms").unwrap_or(0);
        let max_bytes = (self
            .max_request_bytes()
            .saturating_sub(REQUEST_HEADER_BYTES))
        .max(LEAST_MESSAGE_MAX_BYTES);
        let mut config = self.layered(
            &[
                ("linger.ms", "1"),
                (
                    "message.timeout.ms",
                    &(MESSAGE_TIMEOUT_MS + linger).to_string(),
                ),
                ("queue.buffering.max.messages", "1000000"),
                ("queue.buffering.max.kbytes", "262144"),
            ],
            &[
                ("enable.idempotence", "true"),
                ("partitioner", "murmur2_random"),
                ("message.max.bytes", &max_bytes.to_string()),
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
                // The one level above this needs tables of twice the size.
                .set("compression.level", "11")
                // The largest record that can be read must fit, and such records go one at a time.
                .set("queue.buffering.max.kbytes", "1048576");
        }
        config
    }

    fn layered(&self, defaults: Pairs, fixed: Pairs) -> ClientConfig {
        let current = self.current_brokers();
        let bootstrap = current.as_ref().unwrap_or(&self.bootstrap);
        layered(bootstrap, &self.overrides, defaults, fixed)
    }
}
