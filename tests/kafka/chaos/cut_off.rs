//! A leader that loses the controller and is replaced, while the instances can still reach it.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::{
    journal::{Journal, Kind, Log, Millis, Role, name, now},
    run::Run,
};
use crate::support::comes_true;

#[derive(Clone, Debug)]
pub struct CutOff {
    /// Records that were written after the leader was replaced, one to each partition.
    pub written: Vec<(Log, i64)>,
    /// When the former leader could reach the controller again.
    pub until: Millis,
}

impl Run<'_> {
    /// Returns whether the leader was replaced.
    pub async fn cut_leader_off(&self) -> bool {
        let kafka = &self.cluster.kafka;
        let topic = &self.topics.steady;
        let leader = async || {
            let replicas = kafka.ask(json!({"op": "replicas", "topic": topic})).await;
            replicas["leader"].as_u64()
        };
        let former = leader().await;
        kafka.isolate(former.map(|id| id as u32));
        let is_replaced = comes_true(async || leader().await.is_some_and(|id| Some(id) != former));
        let is_replaced = is_replaced.await;
        let mut cut_off = CutOff {
            written: Vec::new(),
            until: Millis::MAX,
        };
        for log in self
            .traffic
            .logs()
            .into_iter()
            .filter(|log| *log.topic == **topic)
        {
            let record = vec![(log.partition, Kind::Healthy, None)];
            let offset = self.traffic.write(topic, record, json!({})).await;
            cut_off.written.push((log, offset));
        }
        comes_true(async || {
            sleep(Duration::from_millis(200)).await;
            cut_off.stalls(&self.journal.lock()).is_empty()
        })
        .await;
        cut_off.until = now();
        self.journal.lock().cut_offs.push(cut_off);
        kafka.isolate(None);
        let is_back = async || {
            let replicas = kafka.ask(json!({"op": "replicas", "topic": topic})).await;
            replicas["isr"] == json!([1, 2, 3])
        };
        let is_back = comes_true(is_back).await;
        kafka.ask(json!({"op": "elect"})).await;
        is_replaced && is_back
    }
}

impl CutOff {
    /// Each record must have been committed by the group, and have reached the other clients that
    /// read its partition.
    fn stalls(&self, journal: &Journal) -> Vec<String> {
        let mut breaches = Vec::new();
        for (log, offset) in &self.written {
            let name = name(log, *offset);
            let assignments = || journal.assignments.iter().filter(|it| it.log == *log);
            let mut commits =
                (assignments().filter(|it| it.role.is_worker())).flat_map(|it| &it.committed);
            if !commits.any(|&(committed, at)| committed > *offset && at <= self.until) {
                breaches.push(format!(
                    "{name} was not committed while a former leader was cut off"
                ));
            }
            for reader in assignments().filter(|it| it.role == Role::Broadcast) {
                let has_moved_on = (reader.deliveries.iter().rev())
                    .find(|delivery| delivery.at <= self.until)
                    .is_some_and(|delivery| delivery.offset >= *offset);
                let was_reading =
                    reader.start <= *offset && (reader.began..=reader.end.1).contains(&self.until);
                if was_reading && !has_moved_on {
                    let client = reader.client;
                    breaches.push(format!(
                        "client {client} waited at a former leader for {name}"
                    ));
                }
            }
        }
        breaches
    }
}

pub fn stalls_at_former_leaders(journal: &Journal) -> Vec<String> {
    let cut_offs = journal.cut_offs.iter();
    cut_offs
        .flat_map(|cut_off| cut_off.stalls(journal))
        .collect()
}
