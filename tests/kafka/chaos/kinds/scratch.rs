//! A second input of the transactions, which is deleted or truncated while they write.

use std::{fs::File, time::Duration};

use kafka_protocol::ResponseError::RequestTimedOut;
use serde_json::json;
use tokio::time::sleep;

use super::{
    replies::{Hits, PRODUCE, leave_alone},
    workers::Worker,
};
use crate::{chaos::cluster::TestCluster, support::*};

pub const TOPIC: &str = "scratch";
pub const OUTPUT: &str = "scratch-output";
/// Above the numbers of all other orders.
pub const FIRST_NUMBER: usize = 1_000_000_000;
const ORDERS_PER_WRITE: usize = 50;

pub struct Scratch {
    next_number: usize,
}

impl Scratch {
    pub async fn create(kafka: &Kafka) -> Self {
        kafka.create(OUTPUT, 1).await;
        create_topic(kafka).await;
        Self {
            next_number: FIRST_NUMBER,
        }
    }

    async fn write(&mut self, kafka: &Kafka) {
        let first = self.next_number;
        self.next_number += ORDERS_PER_WRITE;
        kafka.write_orders(TOPIC, first..self.next_number).await;
    }

    /// Does `harm` while writes are under way and the topic has acks that are not committed. Returns
    /// whether it came to that.
    async fn under_transactions(
        &mut self,
        cluster: &TestCluster,
        workers: &[Worker],
        harm: impl Future<Output = ()>,
    ) -> bool {
        let stalled = Hits::default();
        for relay in cluster.links.iter().flatten() {
            stalled.spoil(relay, PRODUCE, |_| Some(RequestTimedOut));
        }
        let seen = || workers.iter().map(Worker::scratched).sum::<usize>();
        let before = seen();
        self.write(&cluster.kafka).await;
        let is_under_way = comes_true(async || seen() > before).await && stalled.come().await;
        harm.await;
        // The instances must hear of it while the writes are still stalled.
        sleep(Duration::from_secs(1)).await;
        cluster.links.iter().flatten().for_each(leave_alone);
        is_under_way
    }

    pub async fn delete(&mut self, cluster: &TestCluster, workers: &[Worker]) -> bool {
        let delete = cluster.kafka.delete(TOPIC);
        let took_effect = self.under_transactions(cluster, workers, delete).await;
        create_topic(&cluster.kafka).await;
        took_effect
    }

    /// Its only replica loses the whole log, so that no record can rightly come twice.
    pub async fn truncate(&mut self, cluster: &TestCluster, workers: &[Worker]) -> bool {
        let kafka = &cluster.kafka;
        let commit = async || kafka.commits("keyed").await.remove(&(TOPIC.into(), 0));
        self.write(kafka).await;
        eventually("some are committed", async || {
            commit().await.is_some_and(|(offset, _)| offset > 0)
        })
        .await;
        let cut = async {
            let mut node = cluster.nodes[0].lock().await;
            node.stop("TERM").await;
            File::create(node.segment(TOPIC)).unwrap();
            node.remove_indexes(TOPIC);
            node.start().await;
            kafka.ask(json!({"op": "elect"})).await;
        };
        self.under_transactions(cluster, workers, cut).await
            && comes_true(async || commit().await.is_some_and(|(offset, _)| offset == 0)).await
    }
}

async fn create_topic(kafka: &Kafka) {
    let settings = json!({"min.insync.replicas": 1});
    let request = json!({"op": "create", "topic": TOPIC, "partitions": 1, "brokers": [1], "settings": settings});
    kafka.ask(request).await;
}
