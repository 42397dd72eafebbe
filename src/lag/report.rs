//! A group as it was judged at one moment.

use std::time::{Duration, SystemTime};

use super::{Status, collect::RowReading};
use crate::model::{GroupState, Problem};

pub struct GroupReport {
    pub id: String,
    pub time: SystemTime,
    pub outcome: Result<GroupLag, Problem>,
}

impl GroupReport {
    pub fn failed(id: String, problem: Problem) -> Self {
        let time = SystemTime::now();
        let outcome = Err(problem);
        Self { id, time, outcome }
    }
}

pub struct GroupLag {
    pub state: GroupState,
    pub member_count: usize,
    /// Sorted by partition.
    pub rows: Vec<Row>,
}

pub struct Row {
    pub reading: RowReading,
    pub status: Status,
    pub time_lag: Option<Duration>,
    /// The group does not read it, as far as can be told, so it does not count for the group.
    pub is_ignored: bool,
    pub last_known: LastKnown,
    /// Offsets a second, consumed and produced.
    pub rates: Option<(f64, f64)>,
    pub commit_ms: Option<i64>,
}

/// What alerts go by. It stands while a partition cannot be read, so that they stay open.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastKnown {
    /// Unknown only while the history is too short.
    pub status: Option<Status>,
    pub time_lag: Option<Duration>,
}

impl Row {
    pub(super) fn unknown(reading: RowReading, is_ignored: bool, last_known: LastKnown) -> Self {
        Self {
            reading,
            status: Status::Unknown,
            time_lag: None,
            is_ignored,
            last_known,
            rates: None,
            commit_ms: None,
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
        let log = self.reading.log.as_ref().ok()?;
        let progress = self.reading.progress();
        // Retention may have passed some of what is settled.
        let settled = progress.settled - self.expired().unwrap_or(0).min(progress.settled);
        let unread =
            (log.high_watermark - self.reading.next(log) - settled - progress.not_due()).max(0);
        Some(
            self.reading
                .share_lag
                .flatten()
                .map_or(unread, |lag| lag.min(unread)),
        )
    }

    pub fn expired(&self) -> Option<i64> {
        Some((self.reading.log.as_ref().ok()?.log_start_offset - self.reading.resumes_at?).max(0))
    }
}
