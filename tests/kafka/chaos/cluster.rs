//! Three brokers, and a relay between each of them and each instance.

use std::sync::Arc;

use itertools::Itertools;
use serde_json::json;
use tokio::sync::Mutex;

use crate::support::{Kafka, KafkaReply, Node, Proxy, Server, free_port};

pub const INSTANCES: usize = 2;

pub struct TestCluster {
    pub kafka: Kafka,
    pub nodes: Vec<Mutex<Node>>,
    /// For each instance, its proxies.
    pub links: [Vec<Proxy>; INSTANCES],
}

/// The relays leave replies alone again once it is dropped.
pub struct Edits<'a, T> {
    cluster: &'a TestCluster,
    state: Arc<parking_lot::Mutex<T>>,
}

impl<T> Edits<'_, T> {
    pub fn state(&self) -> parking_lot::MutexGuard<'_, T> {
        self.state.lock()
    }
}

impl<T> Drop for Edits<'_, T> {
    fn drop(&mut self) {
        for relay in self.cluster.links.iter().flatten() {
            relay.edit_replies(|_| {});
        }
    }
}

impl TestCluster {
    pub async fn start() -> Self {
        let mut kafka = Kafka::stopped_cluster(&[
            "min.insync.replicas=2",
            "transaction.state.log.replication.factor=3",
            "share.coordinator.state.topic.replication.factor=3",
            "group.share.heartbeat.interval.ms=500",
            "group.share.min.heartbeat.interval.ms=500",
            "broker.heartbeat.interval.ms=500",
            "broker.session.timeout.ms=6000",
            "log.cleaner.backoff.ms=200",
            "group.consumer.heartbeat.interval.ms=500",
            "group.consumer.min.heartbeat.interval.ms=500",
            "group.consumer.session.timeout.ms=10000",
            "group.consumer.min.session.timeout.ms=10000",
        ])
        .await;
        let mut links = [(); INSTANCES].map(|()| Vec::new());
        for (instance, proxies) in links.iter_mut().enumerate() {
            for node in &mut kafka.nodes {
                let address = format!("127.0.0.1:{}", free_port());
                let proxy = Proxy::relay(&address).await;
                node.listen(
                    &format!("REPLICA{instance}"),
                    "PLAINTEXT",
                    &address,
                    &proxy.address,
                );
                proxies.push(proxy);
            }
        }
        kafka.add_gates().await;
        kafka.resume().await;
        let nodes = kafka.nodes.drain(..).map(Mutex::new).collect();
        Self {
            kafka,
            nodes,
            links,
        }
    }

    /// Shows `edit` the replies in every relay, with one state for them all.
    pub fn edit_replies<T: Send + 'static>(
        &self,
        state: T,
        edit: impl Fn(&mut T, KafkaReply) + Clone + Send + 'static,
    ) -> Edits<'_, T> {
        let state = Arc::new(parking_lot::Mutex::new(state));
        for relay in self.links.iter().flatten() {
            let (state, edit) = (state.clone(), edit.clone());
            relay.edit_replies(move |reply| edit(&mut state.lock(), reply));
        }
        Edits {
            cluster: self,
            state,
        }
    }

    /// Its leaders and coordinators move away, and then back.
    pub async fn restart_broker(&self, index: usize, signal: &str) {
        let mut node = self.nodes[index].lock().await;
        node.stop(signal).await;
        node.start().await;
        self.kafka.ask(json!({"op": "elect"})).await;
    }

    pub async fn start_instances(&self) -> [Server; INSTANCES] {
        let brokers = (self.links.each_ref())
            .map(|proxies| proxies.iter().map(|proxy| &proxy.address).join(","));
        // A buffer of half a second, so that broadcasts fall out of it.
        let [one, other] = (brokers.each_ref()).map(|brokers| {
            [
                "--bootstrap-server",
                brokers,
                "--shared-buffer-bytes",
                "200000",
            ]
        });
        Server::fleet([&one, &other]).await
    }
}
