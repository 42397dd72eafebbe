//! The brokers that the cluster lists, and those that it has dropped.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kafka_protocol::messages::MetadataResponse;
use tokio::time::Instant;

use crate::model::Broker;

/// By then, nothing still has its address from before.
const DROPPED_MEMORY: Duration = Duration::from_secs(600);

pub fn listed_brokers(response: &MetadataResponse) -> HashMap<i32, Broker> {
    let brokers = (response.brokers.iter())
        .map(|broker| Broker::new(*broker.node_id, &broker.host, broker.port));
    brokers.map(|broker| (broker.id, broker)).collect()
}

#[derive(Default)]
pub struct Brokers {
    pub listed: HashMap<i32, Broker>,
    /// When the request for `listed` was sent.
    pub asked_at: Option<Instant>,
    /// By address, each with when it was first missing.
    pub dropped: HashMap<Arc<str>, Instant>,
}

impl Brokers {
    pub fn update(&mut self, listed: HashMap<i32, Broker>, asked_at: Instant) {
        if Some(asked_at) < self.asked_at {
            return;
        }
        self.asked_at = Some(asked_at);
        let former = std::mem::replace(&mut self.listed, listed).into_values();
        self.dropped
            .extend(former.map(|broker| (broker.address, asked_at)));
        for broker in self.listed.values() {
            self.dropped.remove(&broker.address);
        }
        self.dropped
            .retain(|_, since| asked_at < *since + DROPPED_MEMORY);
    }
}
