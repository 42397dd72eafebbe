//! Signs that a group without members is in use: a live session, or an open transaction.
//!
//! Kafka itself refuses to change a group only while it has members.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;
use jiff::Timestamp;
use tokio::{sync::OnceCell, time::Instant};

use super::{CommitMetadata, Groups, log, retry::topics};
use crate::{
    kafka::{Admin, Fault},
    model::{Problem, Reason, StoredOffset, TopicPartition, offsets_partition},
    single_flight::SingleFlight,
    topics::Catalog,
};

/// Three of a session's periodic commits.
const SESSION_TIMEOUT_MS: i64 = 30_000;
const PARTITIONS_PER_FETCH: usize = 1000;
/// One ListOffsets on `__consumer_offsets` serves all the groups that are checked in this time.
const LOG_CHECK_LIFETIME: Duration = Duration::from_millis(250);
const LOG_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

/// Whether a session that has not joined the group is committing this offset.
pub fn has_live_session(offset: &StoredOffset) -> bool {
    let now = Timestamp::now().as_millisecond();
    let alive_ms = CommitMetadata::read(&offset.metadata).alive_ms;
    alive_ms.is_some_and(|then| now.saturating_sub(then) < SESSION_TIMEOUT_MS)
}

pub(super) fn refuse_live_session<'a>(
    group: &str,
    offsets: impl IntoIterator<Item = (&'a TopicPartition, &'a StoredOffset)>,
) -> Result<(), Problem> {
    match offsets
        .into_iter()
        .find(|(_, offset)| has_live_session(offset))
    {
        None => Ok(()),
        Some((partition, _)) => Err(Reason::GroupHasMembers.because(format!(
            "a session commits {partition} for group {group:?} without joining it; close it \
             first, or if its instance died, wait {} seconds",
            SESSION_TIMEOUT_MS / 1000
        ))),
    }
}

/// Finds commits in open transactions, for many groups.
///
/// An OffsetFetch for all of a group's partitions leaves out those that have no offset yet, even
/// if a transaction is committing one. Only a request that names the partition shows that.
pub(super) struct TransactionCheck<'a> {
    groups: &'a Groups,
    catalog: OnceCell<Arc<Catalog>>,
    /// For each partition of the offsets log, whether it is known to have no open transaction.
    log: SingleFlight<Option<Vec<bool>>>,
}

impl<'a> TransactionCheck<'a> {
    pub fn new(groups: &'a Groups) -> Self {
        Self {
            groups,
            catalog: OnceCell::new(),
            log: SingleFlight::default(),
        }
    }

    pub async fn has_open_commit(&self, group: &str, deadline: Instant) -> Result<bool, Problem> {
        if self.is_log_stable(group).await {
            return Ok(false);
        }
        let catalog = self
            .catalog
            .get_or_try_init(|| topics(&self.groups.watcher, deadline));
        let partitions = catalog.await?.partitions().collect_vec();
        has_open_commit(&self.groups.admin, group, &partitions, deadline).await
    }

    /// The usual case, which spares a request that names every partition of the cluster.
    async fn is_log_stable(&self, group: &str) -> bool {
        let stable = self
            .log
            .run(LOG_CHECK_LIFETIME, self.stable_log_partitions())
            .await;
        stable.is_some_and(|stable| stable[offsets_partition(group, stable.len() as i32) as usize])
    }

    async fn stable_log_partitions(&self) -> Option<Vec<bool>> {
        let admin = &self.groups.admin;
        let deadline = Instant::now() + LOG_CHECK_TIMEOUT;
        let partitions = log::partitions(admin, deadline).await.ok()?;
        let logs = admin.watermarks(&partitions, deadline).await.ok()?;
        let is_stable = |partition| {
            (logs.get(partition)).is_some_and(|log| log.last_stable_offset == log.high_watermark)
        };
        Some(partitions.iter().map(is_stable).collect())
    }
}

/// Whether the group has a commit for one of `partitions` in an open transaction.
pub(super) async fn has_open_commit(
    admin: &Admin,
    group: &str,
    partitions: &[TopicPartition],
    deadline: Instant,
) -> Result<bool, Problem> {
    for chunk in partitions.chunks(PARTITIONS_PER_FETCH) {
        match admin.committed(group, Some(chunk), deadline).await {
            Err(error) if error.fault == Fault::OpenTransaction => return Ok(true),
            offsets => drop(offsets?),
        }
    }
    Ok(false)
}
