//! How every client reaches Kafka: the operator's settings, translated, checked and kept current.

mod config;
mod jaas;
mod jks;
mod member;
mod msk;
mod oauth;
mod plain;
mod producer;
mod properties;
mod providers;
mod registry;
mod sasl;
mod spring;
mod stores;
#[cfg(test)]
mod tests;
mod tls;
mod transport;

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

pub use config::{KafkaConfig, brokers};
pub use member::MemberSettings;
use parking_lot::Mutex;
pub use producer::Batching;
pub use properties::Sources;
use rdkafka::error::KafkaError;
pub use registry::RegistryConfig;
pub use tls::Tls;
pub use transport::{Sasl, Transport};

use super::{Error, Fault};

#[derive(Clone)]
pub struct Settings {
    kafka_config: Arc<Mutex<Arc<KafkaConfig>>>,
    read_only: bool,
    /// New connections a second. Unset for no limit.
    pub(super) connection_rate: Option<NonZeroU32>,
    /// From the last Metadata response.
    pub(super) broker_count: Arc<AtomicUsize>,
}

impl Settings {
    pub fn new(
        kafka_config: Arc<KafkaConfig>,
        read_only: bool,
        connection_rate: Option<NonZeroU32>,
    ) -> Self {
        let kafka_config = Arc::new(Mutex::new(kafka_config));
        Self {
            kafka_config,
            read_only,
            connection_rate,
            broker_count: Arc::new(1.into()),
        }
    }

    /// New connections use it at once.
    pub fn replace(&self, kafka_config: Arc<KafkaConfig>) -> Result<(), String> {
        let mut current = self.kafka_config.lock();
        // Sessions would commit one cluster's offsets to another.
        if current.bootstrap != kafka_config.bootstrap {
            return Err("bootstrap.servers changes only with a restart".into());
        }
        std::mem::replace(&mut *current, kafka_config)
            .is_replaced
            .store(true, Relaxed);
        Ok(())
    }

    pub fn bootstrap(&self) -> String {
        self.kafka_config().bootstrap.clone()
    }

    pub fn registry(&self) -> Option<Arc<RegistryConfig>> {
        self.kafka_config().registry.clone()
    }

    /// The brokers that the cluster lists, and the bootstrap addresses.
    pub fn address_count(&self) -> usize {
        self.broker_count.load(Relaxed) + self.kafka_config().transport.bootstrap.len()
    }

    pub(super) fn kafka_config(&self) -> Arc<KafkaConfig> {
        self.kafka_config.lock().clone()
    }

    /// The last line of defence: whatever writes to Kafka asks this first.
    pub(super) fn check_writable(&self) -> Result<(), Error> {
        match self.read_only {
            true => Err(Fault::Refused.because("this instance runs with --read-only")),
            false => Ok(()),
        }
    }
}

/// The crate's own text repeats the value, which may be a password.
pub(super) fn without_value(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, description, _, _) => Fault::Refused.because(description),
        other => other.into(),
    }
}
