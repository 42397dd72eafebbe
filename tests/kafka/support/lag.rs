//! Short ways to call LagService, and to read `/metrics`.

use std::cell::RefCell;

use tonic::{Streaming, transport::Channel};

pub use super::v1::{LagStatus, watch_lag_response::Event as LagEvent};
use super::{
    Kafka, Server, WAIT_TIMEOUT, eventually, ids, unique,
    v1::{self, lag_service_client::LagServiceClient},
};

/// The shared broker, a new topic, a new group id, and a server that samples groups of that
/// prefix five times a second.
pub async fn monitored(
    partitions: i32,
    flags: &[&str],
) -> (&'static Kafka, Server, String, String) {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    let group = unique("group");
    kafka.create(&topic, partitions).await;
    let pattern = format!("(?s){group}.*");
    let flags: Vec<_> = flags
        .iter()
        .map(|flag| flag.replace("GROUP", &group))
        .collect();
    let quick = ["--lag-interval", "200ms", "--lag-groups", &pattern].into_iter();
    let flags: Vec<_> = quick.chain(flags.iter().map(String::as_str)).collect();
    (kafka, Server::with(kafka, &flags).await, topic, group)
}

/// A file with one rule.
pub struct LagPolicy(tempfile::NamedTempFile);

impl LagPolicy {
    pub fn new(rule: &str) -> Self {
        let policy = Self(tempfile::NamedTempFile::new().unwrap());
        policy.replace(rule);
        policy
    }

    pub fn replace(&self, rule: &str) {
        std::fs::write(&self.0, format!("version = 1\n[[rule]]\n{rule}\n")).unwrap();
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}

pub fn seconds(span: Option<prost_types::Duration>) -> Option<f64> {
    span.map(|span| span.seconds as f64 + f64::from(span.nanos) / 1e9)
}

/// How many of the group's partitions have a time lag.
pub fn time_lag_count(lag: &v1::GroupLag) -> usize {
    let has_time_lag = |partition: &&v1::PartitionLag| partition.time_lag.is_some();
    lag.partitions.iter().filter(has_time_lag).count()
}

pub struct LagWatch(Streaming<v1::WatchLagResponse>);

impl LagWatch {
    /// Returns the events up to and including the first that `is_it`.
    pub async fn until(&mut self, is_it: impl Fn(&LagEvent) -> bool) -> Vec<LagEvent> {
        let mut events = Vec::new();
        let read = async {
            while !events.last().is_some_and(&is_it) {
                events.extend(self.0.message().await.unwrap().unwrap().event);
            }
        };
        let waited = tokio::time::timeout(WAIT_TIMEOUT, read).await;
        assert!(waited.is_ok(), "gave up after {:?}", events.last());
        events
    }

    pub async fn status(&mut self, status: LagStatus) -> Vec<LagEvent> {
        self.until(|event| matches!(event, LagEvent::Group(event) if event.status() == status))
            .await
    }
}

impl Server {
    pub fn lag_client(&self) -> LagServiceClient<Channel> {
        LagServiceClient::new(self.channel())
    }

    pub async fn lags(&self, groups: Option<v1::GroupFilter>) -> Vec<v1::GroupLag> {
        self.all_pages(v1::GetLagRequest {
            groups,
            ..Default::default()
        })
        .await
    }

    pub async fn all_pages(&self, mut request: v1::GetLagRequest) -> Vec<v1::GroupLag> {
        let mut all = Vec::new();
        loop {
            let page = self
                .lag_client()
                .get_lag(request.clone())
                .await
                .unwrap()
                .into_inner();
            all.extend(page.groups);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return all;
            }
        }
    }

    pub async fn lag(&self, group: &str) -> v1::GroupLag {
        self.lags(ids(&[group])).await.remove(0)
    }

    pub async fn lag_when(
        &self,
        group: &str,
        holds: impl Fn(&v1::GroupLag) -> bool,
    ) -> v1::GroupLag {
        let last = RefCell::new(None);
        let wait = async {
            while !last.borrow().as_ref().is_some_and(&holds) {
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                last.replace(Some(self.lag(group).await));
            }
        };
        assert!(
            tokio::time::timeout(WAIT_TIMEOUT, wait).await.is_ok(),
            "gave up at {last:?}"
        );
        last.take().unwrap()
    }

    pub async fn becomes(&self, group: &str, status: LagStatus) -> v1::GroupLag {
        self.lag_when(group, |lag| lag.status() == status).await
    }

    pub async fn has_cause(&self, group: &str, cause: v1::LagCause) -> v1::GroupLag {
        self.lag_when(group, |lag| lag.cause() == cause).await
    }

    pub async fn watch_lag(
        &self,
        groups: Option<v1::GroupFilter>,
        status_changes_only: bool,
    ) -> LagWatch {
        let request = v1::WatchLagRequest {
            groups,
            status_changes_only,
            ..Default::default()
        };
        LagWatch(
            self.lag_client()
                .watch_lag(request)
                .await
                .unwrap()
                .into_inner(),
        )
    }

    /// The lines of `/metrics` that hold all of these.
    pub async fn series(&self, parts: &[&str]) -> Vec<String> {
        let page = self.metrics().await;
        let lines = page.lines().filter(|line| !line.starts_with('#'));
        lines
            .filter(|line| parts.iter().all(|needle| line.contains(needle)))
            .map(Into::into)
            .collect()
    }

    pub async fn has_series(&self, parts: &[&str], count: usize) {
        let what = format!("{count} series have {parts:?}");
        eventually(&what, async || self.series(parts).await.len() == count).await;
    }
}
