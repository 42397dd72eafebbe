//! A group as it was judged at one moment.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    collect::RowReading,
    dead_letters::DeadShare,
    policy::{Rule, Severity},
    status::{Cause, Diagnosis, Status},
};
use crate::{
    kafka::OpenTransaction,
    model::{GroupState, Problem, TopicPartition},
};

pub struct GroupReport {
    pub id: String,
    pub time: SystemTime,
    pub outcome: Result<GroupLag, Problem>,
    pub rule: Arc<Rule>,
    pub incident: Option<Arc<Incident>>,
}

impl GroupReport {
    pub fn failed(id: String, problem: Problem) -> Self {
        Self {
            id,
            time: SystemTime::now(),
            outcome: Err(problem),
            rule: Arc::default(),
            incident: None,
        }
    }
}

#[derive(Debug)]
pub struct Incident {
    /// Chooses the alert.
    pub kind: &'static str,
    pub severity: Severity,
    pub cause: Cause,
    pub partition: TopicPartition,
    pub transaction: Option<Arc<OpenTransaction>>,
    pub command: String,
}

pub struct GroupLag {
    pub state: GroupState,
    pub member_count: usize,
    pub dead_share: Option<DeadShare>,
    /// Sorted by partition.
    pub rows: Vec<Row>,
}

pub struct Row {
    pub reading: RowReading,
    pub status: Status,
    pub time_lag: Option<Duration>,
    /// The group does not read it, as far as can be told, so it does not count for the group.
    pub is_ignored: bool,
    /// Only markers, aborted records or an open transaction follow its commit.
    pub has_nothing_to_read: bool,
    pub last_known: LastKnown,
    /// Offsets a second, consumed and produced.
    pub rates: Option<(f64, f64)>,
    pub commit_ms: Option<i64>,
    /// How long its commit has stayed with a record to read.
    pub stuck_seconds: u32,
    /// How often it usually commits, if that is known.
    pub commit_interval_ms: Option<u32>,
    /// The one that hangs, if Kafka has told.
    pub transaction: Option<Arc<OpenTransaction>>,
}

/// What alerts go by. It stands while a partition cannot be read, so that they stay open.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastKnown {
    /// Unknown only while the history is too short.
    pub status: Option<Status>,
    pub diagnosis: Option<Diagnosis>,
    pub time_lag: Option<Duration>,
}

impl Row {
    pub(super) fn unknown(reading: RowReading, is_ignored: bool, last_known: LastKnown) -> Self {
        Self {
            reading,
            status: Status::Unknown,
            time_lag: None,
            is_ignored,
            has_nothing_to_read: false,
            last_known,
            rates: None,
            commit_ms: None,
            stuck_seconds: 0,
            commit_interval_ms: None,
            transaction: None,
        }
    }

    /// What Kafka's tool prints, but never negative. Of a retry topic, only what is due.
    pub fn lag(&self) -> Option<i64> {
        if let Some(lag) = self.reading.share_lag {
            return lag;
        } else if self.reading.is_retry() {
            return self.unread();
        }
        Some((self.reading.log.as_ref().ok()?.high_watermark - self.reading.committed?).max(0))
    }

    pub fn unread(&self) -> Option<i64> {
        self.reading.unread()
    }

    pub fn expired(&self) -> Option<i64> {
        self.reading.expired()
    }
}
