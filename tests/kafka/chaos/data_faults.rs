//! Faults of the data. Each says whether it struck.

use serde_json::json;

use super::{faults::DataFault, journal::Kind, run::Run};
use crate::support::{comes_true, unique};

impl Run<'_> {
    pub async fn strike_data(&self, fault: DataFault) -> bool {
        let (kafka, traffic, topics) = (&self.rig.kafka, &self.traffic, &self.topics);
        let write =
            |topic, kind, count| traffic.write(topic, vec![(0, kind, None); count], json!({}));
        match fault {
            DataFault::AddedPartition => traffic.add_partition(&topics.steady).await,
            DataFault::OversizeRecord => drop(write(&topics.steady, Kind::Oversize, 1).await),
            DataFault::AbortedTransaction => {
                let (id, records) = (unique("transaction"), vec![(0, Kind::Aborted, None); 50]);
                traffic
                    .write(&topics.steady, records, json!({"transactional.id": id}))
                    .await;
                kafka.end(id, false).await;
            }
            DataFault::Retention => {
                let expire = async {
                    let last = write(&topics.brief, Kind::Expired, 50).await;
                    write(&topics.brief, Kind::Healthy, 5).await;
                    kafka.trim(&topics.brief, last + 1).await;
                };
                return self.while_paused(expire).await;
            }
            DataFault::RecreatedTopic => {
                let recreate = async {
                    write(&topics.brief, Kind::Deleted, 50).await;
                    traffic.delete(&topics.brief).await;
                    traffic.create(&topics.brief, 1, json!({})).await;
                    write(&topics.brief, Kind::Healthy, 100).await;
                };
                return self.while_paused(recreate).await;
            }
            DataFault::Compaction => return self.while_paused(self.compact()).await,
        }
        true
    }

    /// Does it behind the workers' backs, and lets them take it in before anything else goes wrong.
    async fn while_paused(&self, deed: impl Future<Output = ()>) -> bool {
        self.workers
            .iter()
            .for_each(|it| it.desk().wants_pause = true);
        let is_paused =
            comes_true(async || self.workers.iter().all(|it| it.desk().is_paused)).await;
        if is_paused {
            deed.await;
        }
        self.workers
            .iter()
            .for_each(|it| it.desk().wants_pause = false);
        is_paused && self.settles().await
    }

    async fn compact(&self) {
        let (kafka, topic, key) = (&self.rig.kafka, &self.topics.compacted, unique("key"));
        let write = |kind, key: String, count| {
            self.traffic
                .write(topic, vec![(0, kind, Some(key)); count], json!({}))
        };
        let gone = write(Kind::Superseded, key.clone(), 50).await;
        write(Kind::Healthy, key, 1).await;
        let has_gaps = comes_true(async || {
            // Only a later record closes the segment.
            write(Kind::Healthy, unique("key"), 1).await;
            kafka
                .read(topic)
                .await
                .iter()
                .all(|it| it["offset"] != gone)
        });
        assert!(has_gaps.await, "Kafka did not compact {topic}");
    }
}
