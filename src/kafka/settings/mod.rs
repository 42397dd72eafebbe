//! How every handle reaches Kafka: the operator's settings, translated, checked and kept current.

mod account;
mod plain;
mod profiles;
mod sasl;
mod sheet;
mod stores;
#[cfg(test)]
mod tests;

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

pub use account::{Account, brokers};
pub use profiles::{Batching, PEEK_BYTES};
use rdkafka::error::KafkaError;
pub use sheet::Sources;

use super::{Error, Fault};
use crate::sync::lock;

#[derive(Clone)]
pub struct Settings {
    account: Arc<Mutex<Arc<Account>>>,
    read_only: bool,
    /// As at the last look at the cluster.
    pub(super) broker_count: Arc<AtomicUsize>,
}

impl Settings {
    pub fn new(account: Arc<Account>, read_only: bool) -> Self {
        let account = Arc::new(Mutex::new(account));
        Self {
            account,
            read_only,
            broker_count: Arc::new(1.into()),
        }
    }

    /// New handles use it at once. Those that are connected go on until a connection fails.
    pub fn replace(&self, account: Arc<Account>) -> Result<(), String> {
        let mut current = lock(&self.account);
        // Sessions would commit one cluster's offsets to another.
        if current.bootstrap != account.bootstrap {
            return Err("bootstrap.servers changes only with a restart".into());
        }
        std::mem::replace(&mut *current, account)
            .is_replaced
            .store(true, Relaxed);
        Ok(())
    }

    pub fn bootstrap(&self) -> String {
        self.account().bootstrap.clone()
    }

    /// The most threads and descriptors that one handle takes.
    pub fn cost_of_handle(&self) -> (usize, usize) {
        // Beside the brokers, it has a thread for the coordinator and one for partitions without a
        // leader. Each has a pipe and a socket.
        let bootstrap = self.account().bootstrap.split(',').count();
        let connections = self.broker_count.load(Relaxed) + bootstrap + 2;
        (connections + 1, connections * 3)
    }

    pub(super) fn account(&self) -> Arc<Account> {
        lock(&self.account).clone()
    }

    /// The last line of defence: whatever writes to Kafka asks this first.
    pub(super) fn check_writable(&self) -> Result<(), Error> {
        match self.read_only {
            true => Err(Fault::Refused.because("this replica runs with --read-only")),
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
