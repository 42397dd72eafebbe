//! The operator's settings in librdkafka's words, and the tokens that go with them.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    plain,
    properties::{RawProperties, Sources},
    sasl, stores,
};
use crate::{
    files::{ConfigErrors, Files},
    kafka::{
        Error, Fault,
        ffi::Bearers,
        oauth::{Client, Tokens},
    },
};

const LOCAL_BROKER: &str = "127.0.0.1:9092";

pub struct KafkaConfig {
    pub(super) bootstrap: String,
    pub(super) overrides: BTreeMap<String, String>,
    /// A sentence for each setting that has no effect.
    pub ignored: Vec<String>,
    oauth: Option<Client>,
    tokens: Mutex<Option<Tokens>>,
    pub(super) is_replaced: AtomicBool,
}

impl KafkaConfig {
    /// Reports every mistake.
    pub fn load(sources: &Sources, files: &mut Files) -> Result<Arc<Self>, ConfigErrors> {
        let mut properties = RawProperties::read(sources, files);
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
        stores::translate(&mut properties, files);
        let oauth = sasl::translate(&mut properties, files);
        plain::translate(&mut properties);
        if !properties.errors.is_empty() {
            return Err(properties.errors);
        }
        let kafka_config = Arc::new(Self {
            bootstrap: bootstrap.unwrap_or(LOCAL_BROKER.into()),
            overrides: properties.translated,
            ignored: properties.ignored,
            oauth,
            tokens: Mutex::default(),
            is_replaced: false.into(),
        });
        let origin = sources
            .file
            .as_ref()
            .map_or("-X".into(), |file| file.display().to_string());
        kafka_config
            .validate()
            .map_err(|error| vec![format!("{origin}: {error}")])?;
        Ok(kafka_config)
    }

    /// Whether newer settings are in force.
    pub fn is_replaced(&self) -> bool {
        self.is_replaced.load(Relaxed)
    }

    /// Unset without OAuth. The first call starts to fetch tokens.
    pub(in crate::kafka) fn bearers(&self) -> Result<Option<Arc<Bearers>>, Error> {
        let mut tokens = self.tokens.lock();
        if let Some(client) = self.oauth.as_ref().filter(|_| tokens.is_none()) {
            let started = Tokens::start(client.clone());
            *tokens = Some(started.map_err(|error| Fault::Retriable.because(error.to_string()))?);
        }
        Ok(tokens.as_ref().map(|tokens| tokens.bearers.clone()))
    }

    pub(in crate::kafka) fn token_failure(&self) -> Option<String> {
        self.tokens.lock().as_ref()?.failure()
    }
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
