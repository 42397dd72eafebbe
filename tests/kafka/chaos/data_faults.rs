//! Faults of the data. Each says whether it took effect.

use serde_json::json;

use super::{faults::DataFault, journal::Kind, run::Run};
use crate::support::{comes_true, unique};

impl Run<'_> {
    pub async fn inject_data_fault(&self, fault: DataFault) -> bool {
        let kafka = &self.cluster.kafka;
        let traffic = &self.traffic;
        let topics = &self.topics;
        let write =
            |topic, kind, count| traffic.write(topic, vec![(0, kind, None); count], json!({}));
        match fault {
            DataFault::AddedPartition => traffic.add_partition(&topics.steady).await,
            DataFault::OversizeRecord => self.write_oversize_record().await,
            DataFault::AbortedTransaction => {
                let id = unique("transaction");
                let records = vec![(0, Kind::Aborted, None); 50];
                traffic
                    .write(&topics.steady, records, json!({"transactional.id": id}))
                    .await;
                kafka.end(id, false).await;
            }
            DataFault::Retention => {
                let expire = async {
                    let last = write(&topics.brief, Kind::Healthy, 1500).await;
                    traffic.mark_for_deletion(&topics.brief, last + 1, Kind::Expired);
                    kafka.trim(&topics.brief, last + 1).await;
                    write(&topics.brief, Kind::Healthy, 5).await;
                };
                self.behind_or_beside_workers(&topics.brief, expire).await;
            }
            DataFault::RecreatedTopic => {
                let recreate = async {
                    write(&topics.brief, Kind::Healthy, 1500).await;
                    traffic.mark_for_deletion(&topics.brief, i64::MAX, Kind::Deleted);
                    traffic.delete(&topics.brief).await;
                    traffic.create(&topics.brief, 1, json!({})).await;
                    write(&topics.brief, Kind::Healthy, 2000).await;
                };
                self.behind_or_beside_workers(&topics.brief, recreate).await;
            }
            DataFault::Compaction => {
                self.behind_or_beside_workers(&topics.compacted, self.compact())
                    .await;
            }
        }
        true
    }

    /// Half of the time the workers pause that one topic, so that the fault finds records unread.
    /// They go on with the other topics, and nothing waits for them.
    async fn behind_or_beside_workers(&self, topic: &str, fault: impl Future<Output = ()>) {
        let paused = (self.pick(2) == 0).then(|| topic.to_owned());
        self.workers
            .iter()
            .for_each(|worker| worker.state().pauses = paused.clone());
        fault.await;
        self.workers
            .iter()
            .for_each(|worker| worker.state().pauses = None);
    }

    async fn compact(&self) {
        let kafka = &self.cluster.kafka;
        let topic = &self.topics.compacted;
        let key = unique("key");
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
                .all(|read| read["offset"] != gone)
        });
        assert!(has_gaps.await, "Kafka did not compact {topic}");
    }
}
