//! The operator's settings as topicwire's own connections use them.
//!
//! librdkafka parses each value, so both kinds of client take the same names, forms and defaults.

use std::{collections::BTreeMap, str::FromStr, sync::Arc, time::Duration};

use rdkafka::ClientConfig;

use super::{Tls, without_value};
use crate::kafka::{Error, Fault};

/// Where these differ from librdkafka's.
pub(super) const DEFAULTS: &[(&str, &str)] = &[
    // A new partition waits for the long poll that is under way.
    ("fetch.wait.max.ms", "100"),
    ("fetch.error.backoff.ms", "100"),
    ("socket.timeout.ms", "10000"),
    ("connections.max.idle.ms", "30000"),
    ("check.crcs", "true"),
    // A leader that has lost the controller is replaced after 9 seconds, and does not say so.
    ("metadata.max.age.ms", "5000"),
];

pub struct Transport {
    /// Each is `HOST:PORT`. There is at least one.
    pub bootstrap: Vec<Arc<str>>,
    pub client_id: Arc<str>,
    pub tls: Option<Tls>,
    pub sasl: Option<Sasl>,
    /// Set if only IPv6, or only IPv4, may be used.
    pub ipv6: Option<bool>,
    pub keepalive: bool,
    pub nodelay: bool,
    /// Zero leaves it to the system.
    pub send_buffer_bytes: u32,
    pub receive_buffer_bytes: u32,
    pub setup_timeout: Duration,
    /// How long a request or a response that is under way may move no byte.
    pub stall_timeout: Duration,
    pub max_idle: Duration,
    pub metadata_max_age: Duration,
    /// The first delay, and the longest.
    pub reconnect_backoff: (Duration, Duration),
    pub max_response_bytes: usize,
    pub fetch: FetchSettings,
}

pub struct FetchSettings {
    pub rack: String,
    pub max_wait: Duration,
    pub min_bytes: i32,
    pub max_bytes: i32,
    pub partition_max_bytes: i32,
    pub error_backoff: Duration,
    pub timeout: Duration,
    pub checks_crcs: bool,
}

pub enum Sasl {
    Password {
        mechanism: String,
        username: String,
        password: String,
    },
    OAuthBearer,
}

impl Transport {
    /// `config` has our defaults and the operator's `overrides`.
    pub(super) fn new(
        config: &ClientConfig,
        overrides: &BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        let native = config.create_native_config().map_err(without_value)?;
        let text = |key: &str| native.get(key).unwrap_or_default();
        let millis = |key| parse(key, text(key)).map(Duration::from_millis);
        let is_on = |key| text(key) == "true";
        let given = |key: &str| overrides.get(key).cloned().unwrap_or_default();
        let protocol = given("security.protocol");
        let bootstrap = config
            .get("bootstrap.servers")
            .unwrap_or_default()
            .split(',');
        let number = |key| parse::<i32>(key, text(key));
        Ok(Self {
            bootstrap: bootstrap
                .map(|broker| {
                    broker
                        .split_once("://")
                        .map_or(broker, |(_, address)| address)
                        .into()
                })
                .collect(),
            client_id: text("client.id").into(),
            tls: protocol
                .ends_with("SSL")
                .then(|| Tls::new(overrides, &text))
                .transpose()?,
            sasl: protocol
                .starts_with("SASL")
                .then(|| match given("sasl.mechanism") {
                    mechanism if mechanism == "OAUTHBEARER" => Sasl::OAuthBearer,
                    mechanism => Sasl::Password {
                        mechanism,
                        username: given("sasl.username"),
                        password: given("sasl.password"),
                    },
                }),
            ipv6: Some(text("broker.address.family"))
                .filter(|family| family != "any")
                .map(|family| family == "v6"),
            keepalive: is_on("socket.keepalive.enable"),
            nodelay: is_on("socket.nagle.disable"),
            send_buffer_bytes: number("socket.send.buffer.bytes")?.unsigned_abs(),
            receive_buffer_bytes: number("socket.receive.buffer.bytes")?.unsigned_abs(),
            setup_timeout: millis("socket.connection.setup.timeout.ms")?,
            stall_timeout: millis("socket.timeout.ms")?,
            metadata_max_age: millis("metadata.max.age.ms")?,
            max_idle: match millis("connections.max.idle.ms")? {
                Duration::ZERO => Duration::from_secs(24 * 3600),
                limit => limit,
            },
            reconnect_backoff: (
                millis("reconnect.backoff.ms")?,
                millis("reconnect.backoff.max.ms")?,
            ),
            max_response_bytes: number("receive.message.max.bytes")? as usize,
            fetch: FetchSettings {
                rack: text("client.rack"),
                max_wait: millis("fetch.wait.max.ms")?,
                min_bytes: number("fetch.min.bytes")?,
                max_bytes: number("fetch.max.bytes")?,
                partition_max_bytes: number("fetch.message.max.bytes")?,
                error_backoff: millis("fetch.error.backoff.ms")?,
                timeout: millis("socket.timeout.ms")?,
                checks_crcs: is_on("check.crcs"),
            },
        })
    }
}

fn parse<T: FromStr>(key: &str, value: String) -> Result<T, Error> {
    value
        .parse()
        .map_err(|_| Fault::Refused.because(format!("{key} is not a number")))
}
