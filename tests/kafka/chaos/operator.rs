//! An operator's skips and pauses, through any instance, and the check that they held.

use std::time::Duration;

use serde_json::json;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use super::{
    causes::{server_faults, stream_faults},
    client::{Client, Exit},
    journal::{Journal, Kind, Millis, name, now},
    run::Run,
};
use crate::support::{
    comes_true, offset_in,
    v1::{self, operator_service_client::OperatorServiceClient},
};

/// For a client to read the batches that were sent before a pause.
const IN_TRANSIT_MS: Millis = 1000;

impl Run<'_> {
    fn operator(&self) -> OperatorServiceClient<Channel> {
        let address = format!(
            "http://127.0.0.1:{}",
            self.ports[self.pick(self.ports.len())]
        );
        OperatorServiceClient::new(Channel::from_shared(address).unwrap().connect_lazy())
    }

    pub async fn skip_stuck_record(&self) -> bool {
        let topic = &self.topics.steady;
        let log = self
            .traffic
            .logs()
            .into_iter()
            .filter(|log| *log.topic == **topic)
            .nth(self.pick(8))
            .unwrap();
        let offset = self
            .traffic
            .write(topic, vec![(log.partition, Kind::Stuck, None)], json!({}))
            .await;
        let is_delivered = comes_true(async || {
            let journal = self.journal.lock();
            let its = journal
                .group_assignments()
                .filter(|assignment| assignment.log == log);
            its.flat_map(|assignment| &assignment.deliveries)
                .any(|delivery| delivery.offset == offset)
        });
        let request = v1::SkipRecordRequest {
            group_id: self.name.clone(),
            record: Some(offset_in(topic, log.partition, offset)),
            dead_letter: true,
            ..Default::default()
        };
        let is_skipped = timeout(Duration::from_secs(10), is_delivered).await.is_ok()
            && self.operator().skip_record(request).await.is_ok();
        self.journal
            .lock()
            .skips
            .extend(is_skipped.then(|| (log, offset, now())));
        is_skipped
    }

    /// A worker leaves and comes back meanwhile.
    pub async fn pause_group(&self, worker: &Client) -> bool {
        let request = v1::PauseGroupRequest {
            group_id: self.name.clone(),
            ..Default::default()
        };
        let is_paused = self.operator().pause_group(request).await.is_ok();
        if is_paused {
            let from = now();
            tokio::join!(
                self.leave(worker, Exit::Close),
                sleep(Duration::from_secs(2))
            );
            self.journal.lock().pauses.push((from, now()));
        }
        // A call that failed may have paused some partitions.
        let request = v1::ResumeGroupRequest {
            group_id: self.name.clone(),
            ..Default::default()
        };
        comes_true(async || self.operator().resume_group(request.clone()).await.is_ok()).await
            && is_paused
    }
}

pub fn ignored_commands(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for assignment in journal.group_assignments() {
        let log = &assignment.log;
        // One that a fault held up may not have heard, or may be reading old batches.
        let knows =
            |since: Millis, at: Millis| {
                let mut faults = stream_faults(journal, assignment, (since, at))
                    .chain(server_faults(journal, assignment, (since, since)));
                faults.next().is_none() && (assignment.began > since || at > since + IN_TRANSIT_MS)
            };
        for &(from, to) in &journal.pauses {
            let sent = assignment
                .deliveries
                .iter()
                .find(|delivery| (from..to).contains(&delivery.at) && knows(from, delivery.at));
            breaches.extend(
                sent.map(|delivery| format!("{} came during a pause", name(log, delivery.offset))),
            );
        }
        for &(_, offset, since) in journal.skips.iter().filter(|skip| skip.0 == *log) {
            let is_sought = |at| {
                (journal.seeks.iter()).any(|seek| {
                    seek.log == *log
                        && seek.offset <= offset
                        && seek.ended >= since
                        && seek.sent <= at
                })
            };
            let mut again = assignment
                .deliveries
                .iter()
                .filter(|delivery| delivery.offset == offset && delivery.at > since);
            if again.any(|delivery| knows(since, delivery.at) && !is_sought(delivery.at)) {
                breaches.push(format!("{} came after its skip", name(log, offset)));
            }
        }
    }
    breaches
}
