//! The operator's settings in librdkafka's words, and the tokens that go with them.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rdkafka::ClientConfig;

use super::{
    plain,
    properties::{RawProperties, Sources},
    providers,
    registry::{self, RegistryConfig},
    sasl, spring, stores,
    transport::{self, Transport},
};
use crate::{
    files::{ConfigErrors, Files},
    kafka::{
        Error, Fault,
        ffi::{Token, TokenRegistry},
        oauth::{TokenSource, Tokens, unsecured_token},
    },
};

const LOCAL_BROKER: &str = "127.0.0.1:9092";
const TOKEN_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct KafkaConfig {
    pub(super) bootstrap: String,
    pub(super) overrides: BTreeMap<String, String>,
    /// A sentence for each setting that does not apply as written.
    pub ignored: Vec<String>,
    pub(in crate::kafka) transport: Transport,
    token_source: Option<TokenSource>,
    pub(super) registry: Option<Arc<RegistryConfig>>,
    tokens: Mutex<Option<Tokens>>,
    pub(super) is_replaced: AtomicBool,
    current_brokers: Mutex<Option<String>>,
}

impl KafkaConfig {
    /// Reports every mistake.
    pub fn load(sources: &Sources, files: &mut Files) -> Result<Arc<Self>, ConfigErrors> {
        let mut properties = RawProperties::read(sources, files);
        providers::resolve(&mut properties, files);
        spring::translate(&mut properties);
        if !properties.errors.is_empty()
            && properties.find(|_, it| it.value.contains("${")).is_some()
        {
            // What follows from a value that is missing would only mislead.
            return Err(properties.errors);
        }
        let mut bootstrap = sources.bootstrap.clone();
        match properties.take("bootstrap.servers") {
            Some(property) if property.is_flag() => {
                properties.refuse(&property, "cannot be set: use --bootstrap-server")
            }
            Some(property) if bootstrap.is_some() => {
                properties.ignore(&property, "--bootstrap-server is set")
            }
            Some(property) => match brokers(&property.value) {
                Ok(brokers) => bootstrap = Some(brokers),
                Err(why) => properties.refuse(&property, why),
            },
            None => {}
        }
        let bootstrap = bootstrap.unwrap_or(LOCAL_BROKER.into());
        let of_registry = registry::split_off(&mut properties);
        sasl::check_protocol_is_set(&bootstrap, &mut properties);
        stores::translate(&mut properties, files);
        let token_source = sasl::translate(&bootstrap, &mut properties, files);
        let oauth = match &token_source {
            Some(TokenSource::OAuth(oauth, _)) => Some(oauth),
            _ => None,
        };
        let flag = sources.schema_registry.as_deref();
        let registry = registry::translate(flag, oauth, &mut properties, of_registry, files);
        plain::translate(&mut properties);
        if !properties.errors.is_empty() {
            return Err(properties.errors);
        }
        let origin = sources
            .file
            .as_ref()
            .map_or("-X".into(), |file| file.display().to_string());
        let invalid = |error: Error| vec![format!("{origin}: {error}")];
        let overrides = properties.translated;
        let for_transport = layered(&bootstrap, &overrides, transport::DEFAULTS, &[]);
        let kafka_config = Self {
            transport: Transport::new(&for_transport, &overrides).map_err(invalid)?,
            bootstrap,
            overrides,
            ignored: properties.ignored,
            token_source,
            registry: registry.map(Arc::new),
            tokens: Mutex::default(),
            is_replaced: false.into(),
            current_brokers: Mutex::default(),
        };
        kafka_config.validate_member().map_err(invalid)?;
        kafka_config.validate_producer().map_err(invalid)?;
        Ok(Arc::new(kafka_config))
    }

    /// Whether newer settings are in force.
    pub fn is_replaced(&self) -> bool {
        self.is_replaced.load(Relaxed)
    }

    /// Set while a broker answers with outdated metadata, to the addresses of the others. librdkafka
    /// would not leave that broker, so new producers begin at these.
    pub(in crate::kafka) fn current_brokers(&self) -> Option<String> {
        self.current_brokers.lock().clone()
    }

    /// Returns whether that is a change.
    pub(in crate::kafka) fn set_current_brokers(&self, brokers: Option<String>) -> bool {
        let mut current = self.current_brokers.lock();
        std::mem::replace(&mut *current, brokers) != *current
    }

    /// Unset without OAuth. The first call starts to fetch tokens.
    pub(in crate::kafka) fn token_registry(&self) -> Result<Option<Arc<TokenRegistry>>, Error> {
        let mut tokens = self.tokens.lock();
        if let Some(source) = self.token_source.as_ref().filter(|_| tokens.is_none()) {
            let started = Tokens::start(source.clone());
            *tokens = Some(started.map_err(|error| Fault::Retriable.because(error.to_string()))?);
        }
        Ok(tokens.as_ref().map(|tokens| tokens.registry.clone()))
    }

    /// Waits for the first OAuth token. Fails with the reason that there is none.
    pub(in crate::kafka) async fn token(&self) -> Result<Token, String> {
        let Some(registry) = self.token_registry().map_err(|error| error.message)? else {
            let options = self.overrides.get("sasl.oauthbearer.config");
            return Ok(unsecured_token(options.map_or("", String::as_str)));
        };
        loop {
            let failure = self.tokens.lock().as_ref().and_then(Tokens::failure);
            match (registry.valid_token(), failure) {
                (Some(token), _) => return Ok(token),
                (None, Some(failure)) => return Err(failure),
                (None, None) => tokio::time::sleep(TOKEN_POLL_INTERVAL).await,
            }
        }
    }
}

pub(super) type Pairs<'a> = &'a [(&'a str, &'a str)];

/// Our defaults, then the operator's settings, then those that they cannot change.
pub(super) fn layered(
    bootstrap: &str,
    overrides: &BTreeMap<String, String>,
    defaults: Pairs,
    fixed: Pairs,
) -> ClientConfig {
    // librdkafka refuses a first delay above the longest.
    let first_delay = number(overrides, "reconnect.backoff.ms").unwrap_or(100);
    let longest_delay =
        number(overrides, "reconnect.backoff.max.ms").unwrap_or(first_delay.max(1000));
    let delays = [first_delay.min(longest_delay), longest_delay].map(|millis| millis.to_string());
    let common = [
        ("client.id", "topicwire"),
        ("socket.keepalive.enable", "true"),
        ("socket.nagle.disable", "true"),
        ("enable.metrics.push", "false"),
        ("allow.auto.create.topics", "false"),
        ("bootstrap.servers", bootstrap),
    ];
    // A bundled OpenSSL does not know where this system keeps its certificates.
    let has_authorities = overrides.contains_key("ssl.ca.pem");
    let of_system = std::env::var("SSL_CERT_FILE").unwrap_or("probe".into());
    (common.into_iter())
        .chain((!has_authorities).then_some(("ssl.ca.location", &*of_system)))
        .chain(defaults.iter().copied())
        .chain(
            overrides
                .iter()
                .map(|(key, value)| (key.as_str(), value.as_str())),
        )
        .chain(
            ["reconnect.backoff.ms", "reconnect.backoff.max.ms"]
                .into_iter()
                .zip(delays.iter().map(String::as_str)),
        )
        .chain(fixed.iter().copied())
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}

pub(super) fn number(overrides: &BTreeMap<String, String>, key: &str) -> Option<u64> {
    overrides.get(key)?.parse().ok()
}

/// Checks a list of brokers, and tidies it.
pub fn brokers(text: &str) -> Result<String, &'static str> {
    let brokers = Vec::from_iter(
        text.split(',')
            .map(str::trim)
            .filter(|broker| !broker.is_empty()),
    );
    let has_port = |broker: &&str| {
        let parts = broker.rsplit_once(':');
        parts.is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
    };
    if brokers.is_empty() || !brokers.iter().all(has_port) {
        return Err("expected HOST:PORT, or several separated by commas");
    }
    Ok(brokers.join(","))
}
