//! Quotas and slow links. They may delay records, but they are no failures, and so excuse nothing.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::{
    faults::{Fault, LimitFault},
    injection::{PAST_SESSION_TIMEOUT, with_link_state},
    journal::{Journal, Kind, name},
    replies::{FETCH, PRODUCE, is_throttled},
    run::Run,
};
use crate::support::{LinkState, comes_true};

/// One oversize record's dead letter is more than this allows over the broker's whole window.
const PRODUCED_BYTES_PER_SECOND: u32 = 8000;
/// Less than a shared reader fetches from each broker.
const FETCHED_BYTES_PER_SECOND: u32 = 20_000;
/// Past the time limit of a metadata request.
const THROTTLED_TIME: Duration = Duration::from_secs(4);

impl Run<'_> {
    /// It ends when the group has caught up, so that the next fault finds no write delayed.
    pub async fn inject_limit(&self, fault: LimitFault, instance: usize) -> bool {
        let kafka = &self.cluster.kafka;
        let took_effect = match fault {
            LimitFault::ProduceQuota => {
                let rate = Some(PRODUCED_BYTES_PER_SECOND);
                kafka.set_produce_quota(Some("topicwire"), rate).await;
                let was_throttled = self.until_throttled(PRODUCE).await;
                kafka.set_produce_quota(Some("topicwire"), None).await;
                was_throttled
            }
            LimitFault::FetchQuota => {
                let rate = Some(FETCHED_BYTES_PER_SECOND);
                kafka.set_fetch_quota(None, rate).await;
                let was_throttled = self.until_throttled(FETCH).await;
                kafka.set_fetch_quota(None, None).await;
                was_throttled
            }
            LimitFault::SlowLink => {
                let meanwhile = async {
                    self.write_oversize_record().await;
                    sleep(PAST_SESSION_TIMEOUT).await;
                };
                let slow = LinkState {
                    bytes_per_second: Some(FETCHED_BYTES_PER_SECOND),
                    ..LinkState::default()
                };
                with_link_state(&self.cluster.links[instance], slow, meanwhile).await
            }
        };
        self.recovers().await;
        took_effect
    }

    /// Its dead letter follows at once.
    pub async fn write_oversize_record(&self) {
        let record = vec![(0, Kind::Oversize, None)];
        (self.traffic.write(&self.topics.steady, record, json!({}))).await;
    }

    /// Returns whether a broker has throttled a request of this kind.
    async fn until_throttled(&self, api_key: i16) -> bool {
        let edits = self
            .cluster
            .edit_replies(false, move |was_throttled, reply| {
                *was_throttled |= reply.api_key == api_key && is_throttled(&reply);
            });
        self.write_oversize_record().await;
        let was_throttled = comes_true(async || *edits.state()).await;
        sleep(THROTTLED_TIME).await;
        was_throttled
    }
}

/// What a quota or a slow link must not cause, beside repeats, unclean ends and dead letters of
/// healthy records, which have checks of their own.
pub fn failures_under_limits(journal: &Journal) -> Vec<String> {
    let mut breaches = Vec::new();
    for fired in &journal.fired {
        let Fault::Limit(limit) = fired.fault else {
            continue;
        };
        let is_under_it = |at| (fired.from..=fired.to).contains(&at);
        for notice in &journal.notices {
            let is_failure =
                notice.reason == "KAFKA_UNAVAILABLE" || notice.reason.ends_with("_FAILED");
            if is_failure && is_under_it(notice.at) {
                breaches.push(format!("{limit:?} caused {notice:?}"));
            }
        }
        for ((log, offset), dead_letter) in &journal.dead_letters {
            if dead_letter.times.iter().skip(1).any(|&at| is_under_it(at)) {
                let name = name(log, *offset);
                breaches.push(format!("{limit:?} repeated the dead letter of {name}"));
            }
        }
    }
    breaches
}
