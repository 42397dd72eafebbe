//! Gathers the evidence for a group's rows: from its records, its logs and the offsets log.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::join_all;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    collect::{LogState, Reading, RowReading},
    evidence::{Evidence, SampleContext, follows_records, telling_records},
    log_history::LogHistory,
    timestamps::{FirstUnread, LogOffset, TimestampLookup, TimestampQuery},
    trend::STALL_SAMPLES,
};
use crate::{
    groups::{Groups, log::CommitHistory},
    model::TopicPartition,
};

/// At each sample. The others are looked up at a later one.
const TRANSACTION_LOOKUPS: usize = 50;

pub struct Observations {
    pub groups: Groups,
    pub timestamps: TimestampLookup,
    pub interval_ms: i64,
    pub logs: Mutex<HashMap<TopicPartition, LogHistory>>,
}

fn rows(readings: &[Reading]) -> impl Iterator<Item = &RowReading> {
    let known = readings
        .iter()
        .filter_map(|reading| reading.outcome.as_ref().ok());
    known.flat_map(|group| &group.rows)
}

impl Observations {
    /// For the readings of a sample. Logs that no group reads any more are forgotten.
    pub async fn add_sample(&self, wall_ms: i64, readings: &[Reading], deadline: Instant) {
        let mut wanted = Vec::new();
        {
            let mut logs = self.logs.lock();
            let mut before = std::mem::take(&mut *logs);
            for row in rows(readings) {
                if logs.contains_key(&row.partition) {
                    continue;
                }
                let new = || row.log.as_deref().map(LogHistory::new).ok();
                let Some(mut history) = before.remove(&row.partition).or_else(new) else {
                    continue;
                };
                if let Ok(log) = &row.log {
                    history.add(wall_ms, self.interval_ms, log);
                    wanted.extend(history.wants_transaction().then(|| row.partition.clone()));
                }
                logs.insert(row.partition.clone(), history);
            }
            if readings.iter().any(|reading| reading.outcome.is_err()) {
                before.retain(|partition, _| {
                    self.groups.watcher.current().topic_of(partition).is_some()
                });
                logs.extend(before);
            }
        }
        fastrand::shuffle(&mut wanted);
        wanted.truncate(TRANSACTION_LOOKUPS);
        let lookups = wanted
            .iter()
            .map(|partition| self.groups.admin.open_transaction(partition, deadline));
        let found = join_all(lookups).await;
        let mut logs = self.logs.lock();
        for (partition, open) in wanted.iter().zip(found) {
            if let (Some(history), Ok(Some(open))) = (logs.get_mut(partition), open) {
                history.set_transaction(open);
            }
        }
    }

    /// Reads the offsets log to its end, and fetches the records whose times count.
    pub async fn look_up(&self, readings: &[Reading], deadline: Instant) {
        let unread = rows(readings).filter_map(|row| query(row, |log| row.next(log)));
        let mut queries = Vec::from_iter(unread.unique());
        for reading in readings {
            let Ok(group) = &reading.outcome else {
                continue;
            };
            let behind = || group.rows.iter().filter(|row| row.unread() > Some(0));
            if behind().next().is_none() {
                continue;
            }
            let log = self
                .groups
                .activity
                .group_log(&reading.id, behind().map(|row| &row.partition));
            let commits = log.into_iter().flatten().flat_map(|log| log.commits);
            for (row, commits) in behind().zip(commits) {
                let telling = commits
                    .iter()
                    .flat_map(|commits| telling_records(commits, self.stall_ms()));
                queries.extend(telling.filter_map(|(offset, _)| query(row, |_| offset)));
            }
        }
        let queries = queries.into_iter().unique().collect();
        let (_, ()) = tokio::join!(
            self.groups.activity.catch_up(None, deadline),
            self.timestamps.look_up(queries, deadline),
        );
    }

    fn stall_ms(&self) -> i64 {
        i64::from(STALL_SAMPLES - 1) * self.interval_ms
    }

    pub fn evidence(
        &self,
        context: &SampleContext,
        row: &RowReading,
        commits: Option<CommitHistory>,
    ) -> Evidence {
        let Ok(log) = &row.log else {
            return Evidence::default();
        };
        let first_at = |offset| self.timestamps.first_unread(&query(row, |_| offset)?);
        let written_ms = |offset| match first_at(offset)? {
            FirstUnread::Record(written) => written,
            _ => None,
        };
        let logs = self.logs.lock();
        let history = logs
            .get(&row.partition)
            .filter(|history| history.is_of(log));
        Evidence {
            first_unread: first_at(row.next(log)),
            follows_records: (commits.as_ref())
                .is_some_and(|commits| follows_records(commits, self.stall_ms(), written_ms)),
            age_ms: history.map_or((0, None), |history| {
                history.age_ms(row.next(log), context.wall_ms)
            }),
            blockage: history
                .and_then(|history| history.blockage(context.wall_ms, self.interval_ms, log)),
            commits,
        }
    }
}

fn query(row: &RowReading, offset: impl FnOnce(&Arc<LogState>) -> i64) -> Option<TimestampQuery> {
    let log = row.log.as_ref().ok()?;
    let location = LogOffset {
        partition: row.partition.clone(),
        topic_id: log.topic_id,
        offset: Some(offset(log)).filter(|&offset| offset >= log.log_start_offset)?,
    };
    Some(TimestampQuery {
        location,
        last_stable_offset: log.last_stable_offset,
    })
}
