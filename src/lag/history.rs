//! What is remembered of a group between samples, and how a new reading is judged by it. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{
    collect::{GroupReading, LogState, RowReading},
    report::{LastKnown, Row},
    status::{Certainty, Finding, KEPT_SAMPLES, Sample, Status, evaluate, rates},
    timestamps::FirstUnread,
};
use crate::model::{TopicId, TopicPartition};

/// A session that commits without joining does so every 10 seconds.
const LIVENESS_TIMEOUT_MS: u32 = 12_000;

#[derive(Clone, Default)]
pub struct History {
    /// A map would take two kilobytes for a group with one partition.
    partitions: Vec<(TopicPartition, PartitionHistory)>,
    liveness: Option<Liveness>,
}

#[derive(Clone, Copy)]
struct Liveness {
    sequence: u64,
    since_ms: u32,
    has_changed: bool,
}

#[derive(Clone)]
struct PartitionHistory {
    /// The log when this topic id was first seen.
    origin: Arc<LogState>,
    samples: VecDeque<Sample>,
    /// The group's members did not read its topic, the last time that showed.
    is_dropped: bool,
    has_had_owner: bool,
    /// From the first offset to the second, the log held no record.
    empty_range: Option<(i64, i64)>,
    last_known: LastKnown,
}

/// What a reading is judged with.
pub struct SampleContext {
    pub at_ms: u32,
    pub wall_ms: i64,
    pub is_broadcast: bool,
    pub has_sweep_rule: bool,
}

/// What the rest of the group means for a row.
struct Context {
    has_commits: bool,
    /// The status of a partition whose commit does not move.
    status_if_not_moving: Status,
    is_abandoned: bool,
}

impl History {
    /// Takes the reading in. `first_unread_by_row` has what is known of each row's first unread
    /// record.
    pub fn advance(
        &mut self,
        sample: &SampleContext,
        reading: GroupReading,
        first_unread_by_row: Vec<Option<FirstUnread>>,
    ) -> Vec<Row> {
        let context = self.context(sample, &reading);
        let owned = reading.rows.iter().filter(|row| row.owner.is_some());
        let read_topics: BTreeSet<_> = owned.map(|row| row.partition.topic.clone()).collect();
        let mut before = BTreeMap::from_iter(self.partitions.drain(..));
        self.partitions.reserve_exact(reading.rows.len());
        let evaluate_row = |(row, first_unread): (RowReading, _)| {
            let old = before.remove(&row.partition);
            let mut history = match (old, &row.log) {
                (Some(old), Ok(log)) if !TopicId::differ(old.origin.topic_id, log.topic_id) => old,
                (_, Ok(log)) => PartitionHistory::new(log.clone()),
                (Some(old), Err(_)) => old,
                (None, Err(_)) => return Row::unknown(row, false, LastKnown::default()),
            };
            if reading.is_stable {
                history.is_dropped = !read_topics.contains(&row.partition.topic);
            }
            history.has_had_owner |= row.owner.is_some();
            let row = history.advance(sample, &context, row, first_unread);
            self.partitions
                .push((row.reading.partition.clone(), history));
            row
        };
        let rows = reading
            .rows
            .into_iter()
            .zip(first_unread_by_row)
            .map(evaluate_row)
            .collect();
        // A rebalance hides the partitions that are assigned and not committed.
        if !reading.is_stable && !reading.state.has_no_members() {
            self.partitions.extend(before);
        }
        rows
    }

    fn context(&mut self, sample: &SampleContext, reading: &GroupReading) -> Context {
        self.liveness = reading
            .liveness_sequence
            .map(|sequence| match self.liveness {
                Some(liveness) if liveness.sequence == sequence => liveness,
                before => Liveness {
                    sequence,
                    since_ms: sample.at_ms,
                    has_changed: before.is_some(),
                },
            });
        let is_alive = match self.liveness {
            _ if !reading.state.has_no_members() => Some(true),
            Some(liveness)
                if sample.at_ms.wrapping_sub(liveness.since_ms) < LIVENESS_TIMEOUT_MS =>
            {
                liveness.has_changed.then_some(true)
            }
            _ => Some(false),
        };
        let is_abandoned = match is_alive {
            Some(true) => false,
            Some(false) => sample.is_broadcast || sample.has_sweep_rule,
            None => sample.has_sweep_rule,
        };
        Context {
            has_commits: reading.rows.iter().any(|row| row.committed.is_some()),
            status_if_not_moving: match is_alive {
                Some(true) => Status::Stalled,
                _ if is_abandoned => Status::Abandoned,
                None if sample.is_broadcast => Status::Unknown,
                _ => Status::Stopped,
            },
            is_abandoned,
        }
    }
}

impl PartitionHistory {
    fn new(origin: Arc<LogState>) -> Self {
        Self {
            origin,
            samples: VecDeque::new(),
            is_dropped: false,
            has_had_owner: false,
            empty_range: None,
            last_known: LastKnown::default(),
        }
    }

    fn advance(
        &mut self,
        sample: &SampleContext,
        context: &Context,
        mut reading: RowReading,
        first_unread: Option<FirstUnread>,
    ) -> Row {
        let Ok(log) = reading.log.clone() else {
            return Row::unknown(reading, self.is_dropped, self.last_known);
        };
        let first_unread = by_due_time(sample, &mut reading, &log, first_unread);
        self.remember(sample, &reading, &log, first_unread);
        // Most clients commit only partitions that gave them records, so a group that began at
        // the end has none for a quiet one.
        let owes_a_commit = self.has_had_owner
            && (!context.has_commits || log.high_watermark > self.origin.high_watermark);
        let is_ignored = self.is_dropped || reading.committed.is_none() && !owes_a_commit;
        let finding = evaluate(&self.samples);
        let status = match finding {
            _ if self.is_dropped => Status::Ok,
            Finding::Fine => Status::Ok,
            _ if is_ignored => Status::Unknown,
            Finding::TooEarly | Finding::Doubtful => Status::Unknown,
            Finding::FallingBehind => Status::FallingBehind,
            Finding::Rewound => Status::Rewound,
            Finding::NotMoving => context.status_if_not_moving,
            Finding::DataLost if context.is_abandoned => Status::Abandoned,
            Finding::DataLost => Status::DataLost,
        };
        let time_lag = first_unread.and_then(|first_unread| match first_unread {
            FirstUnread::NoneBefore(_) => Some(Duration::ZERO),
            FirstUnread::Record(written) | FirstUnread::Retry(written, _) => {
                let age = sample.wall_ms.saturating_sub(written?);
                Some(Duration::from_millis(age.try_into().unwrap_or(0)))
            }
        });
        let mut positions = self.samples.iter().rev().map(|sample| sample.position);
        let has_moved = positions.next() != positions.next();
        self.last_known = LastKnown {
            status: (finding != Finding::Doubtful).then_some(status),
            time_lag: time_lag.or(self
                .last_known
                .time_lag
                .filter(|_| !has_moved || status != Status::Ok)),
        };
        Row {
            status,
            time_lag,
            is_ignored,
            last_known: self.last_known,
            rates: rates(&self.samples),
            commit_ms: None,
            reading,
        }
    }

    fn remember(
        &mut self,
        sample: &SampleContext,
        reading: &RowReading,
        log: &LogState,
        first_unread: Option<FirstUnread>,
    ) {
        let position = reading.resumes_at.unwrap_or(self.origin.log_start_offset);
        let next = reading.next(log);
        let previous = self
            .samples
            .back()
            .filter(|sample| sample.position == position);
        let was_empty = self
            .empty_range
            .is_some_and(|(from, to)| from <= position && log.log_start_offset <= to);
        let lost = match reading.resumes_at.map_or(0, |at| log.log_start_offset - at) {
            ..=0 => Certainty::No,
            _ if was_empty => Certainty::No,
            1 if !previous.is_some_and(|sample| {
                sample.waiting == Certainty::Yes || sample.lost == Certainty::Yes
            }) =>
            {
                Certainty::Perhaps
            }
            _ => Certainty::Yes,
        };
        let waiting = match first_unread {
            Some(FirstUnread::NoneBefore(_)) => Certainty::No,
            None if log.last_stable_offset - next == 1 => Certainty::Perhaps,
            _ => Certainty::Yes,
        };
        if waiting == Certainty::No && lost == Certainty::No && !reading.is_retry() {
            self.empty_range = Some((position, log.last_stable_offset));
        }
        if self.samples.len() == KEPT_SAMPLES {
            self.samples.pop_front();
        } else if self.samples.len() == self.samples.capacity() {
            // Doubling would leave a quarter unused.
            self.samples.reserve_exact(KEPT_SAMPLES / 2);
        }
        self.samples.push_back(Sample {
            at_ms: sample.at_ms,
            position,
            last_stable_offset: log.last_stable_offset - reading.progress().not_due(),
            waiting,
            lost,
        });
    }
}

/// A record of the group's retry topic is unread from its due time on, and not before.
fn by_due_time(
    sample: &SampleContext,
    reading: &mut RowReading,
    log: &LogState,
    first_unread: Option<FirstUnread>,
) -> Option<FirstUnread> {
    let unsettled = log.high_watermark - reading.next(log) - reading.progress().settled;
    let Some(progress) =
        (reading.progress.as_mut()).filter(|progress| progress.retry_backlog.is_some())
    else {
        return first_unread;
    };
    let nothing = FirstUnread::NoneBefore(log.last_stable_offset);
    match first_unread {
        Some(FirstUnread::Retry(_, due_ms)) if due_ms <= sample.wall_ms => {
            Some(FirstUnread::Record(Some(due_ms)))
        }
        Some(FirstUnread::Retry(_, due_ms)) => {
            // It was written after the last commit.
            if progress.next_due_ms.is_none() {
                progress.next_due_ms = Some(due_ms);
                progress.waiting = unsettled.max(0);
            }
            Some(nothing)
        }
        None if progress.waiting >= unsettled => Some(nothing),
        other => other,
    }
}
