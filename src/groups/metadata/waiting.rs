//! What a group's commits say of its waiting retries.

use super::{CommitMetadata, progress_map};
use crate::model::{SessionNotes, StoredOffset};

/// A live owner commits within seconds of a due time. After this, its last count is out of date.
const OVERDUE_MS: i64 = 15_000;

/// Of one partition, as of its last commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Offsets above the commit that are settled.
    pub settled: i64,
    /// Records that have failed, and are not due yet.
    pub waiting: i64,
    /// When the first of those is due, in milliseconds since 1970.
    pub next_due_ms: Option<i64>,
    pub notes: SessionNotes,
}

impl Progress {
    /// Records of a retry topic that are not due yet. They are not lag.
    pub fn not_due(self) -> i64 {
        self.notes.retry_backlog.map_or(0, |_| self.waiting)
    }

    /// `high_watermark` counts only for a partition of a retry topic.
    pub fn of(stored: &StoredOffset, high_watermark: Option<i64>, now_ms: i64) -> Self {
        let metadata = CommitMetadata::read(&stored.metadata);
        let map = progress_map(stored, metadata.topic_id);
        let mut progress = Self {
            settled: map.settled_count(),
            notes: metadata.notes,
            ..Self::default()
        };
        if let Some(backlog) = metadata.notes.retry_backlog {
            let unsettled = high_watermark.unwrap_or(0) - stored.position.offset;
            let is_current = |due: &i64| now_ms.saturating_sub(*due) <= OVERDUE_MS;
            progress.next_due_ms = backlog.next_due_ms.filter(is_current);
            if progress.next_due_ms.is_some() {
                progress.waiting =
                    (unsettled.saturating_sub(progress.settled + backlog.due)).max(0);
            }
            return progress;
        }
        for (offsets, state) in map.retries.iter() {
            if let Some(due_ms) = state.due_ms.filter(|&due_ms| due_ms > now_ms) {
                progress.waiting += offsets.end - offsets.start;
                progress.next_due_ms = Some(due_ms.min(progress.next_due_ms.unwrap_or(due_ms)));
            }
        }
        progress
    }
}
