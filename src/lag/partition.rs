//! Judges one partition of a group by its history. No I/O. `docs/lag.md` has the rules.

use std::{sync::Arc, time::Duration};

use super::{
    collect::{LogState, RowReading},
    evidence::{Evidence, SampleContext},
    log_history::Blockage,
    report::LastKnown,
    timestamps::FirstUnread,
    trend::{Certainty, EVENT_SAMPLES, STALL_SAMPLES, Sample, Trend},
};
use crate::groups::log::{CommitHistory, Jump};

/// With the offsets log, a new instance reports a stall after this many samples.
const CONFIRMING_SAMPLES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Fine,
    /// It is behind, and has not been watched for long enough.
    TooEarly,
    /// It turns on an offset that cannot be read.
    Doubtful,
    FallingBehind,
    Rewound,
    /// Stalled or stopped, which depends on its group.
    NotMoving,
    /// It has read all that it can, up to a transaction that hangs.
    Blocked,
    DataLost,
}

/// What the rest of the group means for a partition.
#[derive(Clone, Copy)]
pub struct Peers {
    pub is_alive: bool,
    /// For how long it has had members, as far as the samples show.
    pub running_ms: i64,
    pub has_rebalanced: bool,
    /// The group's unread records are within its `record_tolerance`.
    pub is_tolerated: bool,
}

pub struct Judgement {
    pub finding: Finding,
    /// Whether more samples or the offsets log could show that it is not fine.
    pub is_provisional: bool,
    pub time_lag: Option<Duration>,
    /// How long its commit has stood with a record to read.
    pub waited_ms: i64,
    /// How long that may be.
    pub allowed_ms: i64,
    pub commit_interval_ms: Option<i64>,
    pub was_rewound: bool,
    pub is_busy: bool,
    /// The samples can show by now whether its timestamps mislead.
    pub is_time_lag_checked: bool,
    /// Set if it is blocked.
    pub blockage: Option<Blockage>,
}

#[derive(Clone)]
pub struct PartitionHistory {
    /// The log when this topic id was first seen.
    pub origin: Arc<LogState>,
    pub trend: Trend,
    /// As the samples show them, on a clock that counts samples and so leaves outages out.
    commits: CommitHistory,
    log_start_offset: i64,
    /// From the first offset to the second, the log held no record.
    empty_range: Option<(i64, i64)>,
    /// Of a share group, at the last sample.
    share_lag: Option<i64>,
    /// When that was last zero.
    share_empty_ms: Option<i64>,
    /// Whether the group's members left its topic unread, the last time that showed.
    pub is_dropped: Option<bool>,
    pub has_had_owner: bool,
    pub last_known: LastKnown,
}

impl PartitionHistory {
    pub fn new(origin: Arc<LogState>) -> Self {
        Self {
            log_start_offset: origin.log_start_offset,
            origin,
            trend: Trend::default(),
            commits: CommitHistory::default(),
            empty_range: None,
            share_lag: None,
            share_empty_ms: None,
            is_dropped: None,
            has_had_owner: false,
            last_known: LastKnown::default(),
        }
    }

    pub fn advance(
        &mut self,
        context: &SampleContext,
        peers: Peers,
        reading: &RowReading,
        log: &LogState,
        mut evidence: Evidence,
    ) -> Judgement {
        self.correct_for_share_group(context, reading, log, &mut evidence);
        let sample = self.remember(context, peers, reading, log, &evidence);
        let rule = &context.rule;
        let commit_interval_ms = match &evidence.commits {
            // A session repeats its offsets every 10 seconds, whatever its client does.
            _ if reading.is_by_topicwire => self.commits.interval_ms(),
            Some(_) if evidence.follows_records => None,
            Some(commits) => commits.interval_ms().or(self.commits.interval_ms()),
            None => self.commits.interval_ms(),
        };
        let usual_ms =
            commit_interval_ms.filter(|_| peers.is_alive || !has_emptied(context, &evidence));
        let usual_ms = usual_ms.map_or(0, |interval| 2 * interval);
        let running_ms = usual_ms
            .max(context.stall_ms())
            .max(millis(rule.time_tolerance));
        let is_overdue_to_move = peers.is_alive && peers.running_ms >= running_ms;
        let allowed_ms = match rule.max_gap {
            Some(_) if !is_overdue_to_move => {
                millis(rule.max_gap.max(rule.time_tolerance)).max(context.stall_ms())
            }
            _ => running_ms,
        };
        let waited_ms = self.waited_ms(context, &evidence);
        let is_at_blockage =
            sample.waiting != Certainty::Yes && sample.position <= log.last_stable_offset;
        let blockage = evidence.blockage.clone().filter(|_| is_at_blockage);
        let is_provisional = blockage
            .as_ref()
            .is_some_and(|blockage| blockage.is_age_unknown);
        let blockage =
            blockage.filter(|blockage| blockage.age_ms >= blockage.limit_ms.max(allowed_ms));
        let time_lag = match &blockage {
            Some(blockage) => Some(blockage.age_ms),
            None => self.time_lag_ms(context, &evidence),
        };
        let event_ms = EVENT_SAMPLES as i64 * context.interval_ms;
        let was_rewound = match &evidence.commits {
            Some(commits) => {
                (commits.rewound_ms()).is_some_and(|at| context.wall_ms - at < event_ms)
            }
            None => {
                (self.commits.rewound_ms()).is_some_and(|at| self.clock_ms(context) - at < event_ms)
            }
        };
        let is_tolerated = peers.is_tolerated;
        let is_in_time = time_lag.is_some_and(|lag| lag < millis(rule.time_tolerance));
        let trend = &self.trend;
        let is_overdue = trend.stuck > 0 && waited_ms >= allowed_ms && !is_tolerated;
        let has_looked = trend.stuck >= STALL_SAMPLES
            || trend.stuck >= CONFIRMING_SAMPLES && stuck_since_ms(context, &evidence).is_some();
        let finding = if trend.has_lost() {
            Finding::DataLost
        } else if is_overdue && (!has_looked || context.is_log_loading) {
            Finding::TooEarly
        } else if is_overdue && trend.is_wait_certain() {
            Finding::NotMoving
        } else if blockage.is_some() {
            Finding::Blocked
        } else if is_overdue || sample.waiting == Certainty::No && sample.lost == Certainty::Perhaps
        {
            Finding::Doubtful
        } else if sample.waiting == Certainty::No {
            Finding::Fine
        } else if trend.is_rewound() || was_rewound {
            Finding::Rewound
        } else if is_tolerated || is_in_time {
            Finding::Fine
        } else if trend.is_falling_behind() {
            Finding::FallingBehind
        } else if trend.is_too_short()
            && !trend.was_caught_up
            && !self.is_up_to_date(context, peers, &evidence, allowed_ms)
        {
            Finding::TooEarly
        } else {
            Finding::Fine
        };
        Judgement {
            finding,
            is_provisional: is_provisional && finding == Finding::Fine,
            time_lag: time_lag.map(|millis| Duration::from_millis(millis.try_into().unwrap_or(0))),
            waited_ms,
            allowed_ms,
            commit_interval_ms,
            was_rewound,
            is_busy: sample.is_busy,
            is_time_lag_checked: trend.count >= STALL_SAMPLES,
            blockage,
        }
    }

    /// Kafka stores a share group's start offset only with the next ack, so the record there may
    /// have been settled long ago. The group's lag is current.
    fn correct_for_share_group(
        &mut self,
        context: &SampleContext,
        reading: &RowReading,
        log: &LogState,
        evidence: &mut Evidence,
    ) {
        if reading.share_lag == Some(Some(0)) {
            evidence.first_unread = Some(FirstUnread::NoneBefore(log.last_stable_offset));
            self.share_empty_ms = Some(context.wall_ms);
        } else if let Some(empty_ms) = self.share_empty_ms {
            let (least, most) = evidence.age_ms;
            let since = (context.wall_ms - empty_ms).max(0);
            evidence.age_ms = (
                least.min(since),
                Some(most.map_or(since, |most| most.min(since))),
            );
        }
    }

    fn clock_ms(&self, context: &SampleContext) -> i64 {
        i64::from(self.trend.count) * context.interval_ms
    }

    /// A wait that began before the first sample is known from the offsets log and the record.
    fn waited_ms(&self, context: &SampleContext, evidence: &Evidence) -> i64 {
        let trend = &self.trend;
        let observed = i64::from(trend.stuck.saturating_sub(1)) * context.interval_ms;
        if !trend.is_stuck_from_the_start() {
            return observed;
        }
        let moved_ms = evidence.commits.as_ref().map(|commits| commits.moved_ms);
        let likely_ms = moved_ms
            .or(written_ms(evidence))
            .filter(|_| trend.stuck >= STALL_SAMPLES);
        let since_ms = stuck_since_ms(context, evidence).or(likely_ms);
        let most = evidence.age_ms.1.unwrap_or(i64::MAX);
        since_ms
            .map_or(0, |since| context.wall_ms.saturating_sub(since).min(most))
            .max(observed)
    }

    /// Whether a group that is behind at our first samples was not behind at its last commit, or is
    /// not expected to be running.
    fn is_up_to_date(
        &self,
        context: &SampleContext,
        peers: Peers,
        evidence: &Evidence,
        allowed_ms: i64,
    ) -> bool {
        let moved_ms = evidence.commits.as_ref().map(|commits| commits.moved_ms);
        let behind_ms = moved_ms
            .zip(written_ms(evidence))
            .map(|(moved, written)| moved.saturating_sub(written));
        let is_slow = allowed_ms > context.stall_ms();
        self.trend.back(0).is_some_and(|now| now.is_busy)
            || !peers.is_alive && context.rule.max_gap.is_some() && moved_ms.is_some()
            || is_slow
                && behind_ms
                    .is_some_and(|behind| (-allowed_ms..context.stall_ms() / 2).contains(&behind))
    }

    /// By the record's timestamp, unless the samples show that to be wrong.
    fn time_lag_ms(&self, context: &SampleContext, evidence: &Evidence) -> Option<i64> {
        let age = match evidence.first_unread? {
            FirstUnread::NoneBefore(_) => return Some(0),
            FirstUnread::Due(due_ms) => return Some(context.wall_ms.saturating_sub(due_ms)),
            _ => context.wall_ms.saturating_sub(written_ms(evidence)?),
        };
        let (least, most) = evidence.age_ms;
        let slack = context.interval_ms;
        match most {
            Some(most) if age > most + slack => Some(most),
            // It is stamped in the future, and may have been there for any time.
            None if age < -context.stall_ms() && least < context.stall_ms() => None,
            _ if age < least - slack => Some(least),
            _ => Some(age),
        }
    }

    fn remember(
        &mut self,
        context: &SampleContext,
        peers: Peers,
        reading: &RowReading,
        log: &LogState,
        evidence: &Evidence,
    ) -> Sample {
        let position = reading.resumes_at.unwrap_or(self.origin.log_start_offset);
        let progress = reading.progress();
        // Only a consumer that reads uncommitted records gets past the last stable offset.
        let reads_uncommitted = position > log.last_stable_offset && position < log.high_watermark;
        let waiting = match evidence.first_unread {
            _ if reads_uncommitted => Certainty::Yes,
            Some(FirstUnread::NoneBefore(_)) => Certainty::No,
            None if log.last_stable_offset - reading.next(log) == 1 => Certainty::Perhaps,
            _ => Certainty::Yes,
        };
        let clock_ms = self.clock_ms(context) + context.interval_ms;
        match self.trend.back(0) {
            None => {
                // The first gap began before we looked.
                let age_ms = written_ms(evidence)
                    .map_or(0, |written| context.wall_ms.saturating_sub(written));
                self.commits = CommitHistory::new(clock_ms - age_ms.max(0), position);
            }
            Some(last) if last.position != position => {
                self.commits
                    .add(clock_ms, position, peers.has_rebalanced.then_some(clock_ms));
            }
            Some(_) if waiting == Certainty::No => self.commits.restart_gap(clock_ms),
            Some(_) => {}
        }
        let lost = self.lost(reading, log, evidence.commits.as_ref());
        if waiting == Certainty::No && lost == Certainty::No && !reading.is_retry() {
            self.empty_range = Some((position, log.last_stable_offset));
        }
        self.log_start_offset = log.log_start_offset;
        let is_expected =
            (progress.notes.busy_until_ms).is_some_and(|until| context.wall_ms < until);
        // A queue's start offset stays at its longest job, while the other workers go on.
        let share_lag = reading.share_lag.flatten();
        let before = std::mem::replace(&mut self.share_lag, share_lag);
        let is_expected = is_expected
            || share_lag
                .zip(before)
                .is_some_and(|(now, before)| now < before);
        let sample = Sample {
            at_ms: context.at_ms,
            position,
            end: match reads_uncommitted {
                true => log.high_watermark,
                false => log.last_stable_offset - progress.not_due(),
            },
            waiting,
            lost,
            is_busy: reading.pause.is_some()
                || peers.is_alive && is_expected
                || !peers.is_alive
                    && !reading.is_retry()
                    && progress.waiting > 0
                    && reading.unread() <= Some(progress.waiting),
        };
        self.trend.add(sample);
        sample
    }

    fn lost(
        &self,
        reading: &RowReading,
        log: &LogState,
        logged: Option<&CommitHistory>,
    ) -> Certainty {
        let Some(position) = reading.resumes_at else {
            return Certainty::No;
        };
        let start = log.log_start_offset;
        let previous = (self.trend.back(0)).filter(|sample| sample.position == position);
        let was_empty =
            (self.empty_range).is_some_and(|(from, to)| from <= position && start <= to);
        let was_a_record =
            |sample: &Sample| [sample.waiting, sample.lost].contains(&Certainty::Yes);
        match start.saturating_sub(position) {
            // Kafka Streams deletes what it has committed.
            ..=0 if reading.partition.topic.ends_with("-repartition") => Certainty::No,
            ..=0 if logged
                .unwrap_or(&self.commits)
                .jumps()
                .any(|jump| self.is_reset(jump, start)) =>
            {
                Certainty::Yes
            }
            ..=0 => Certainty::No,
            _ if was_empty => Certainty::No,
            1 if !previous.is_some_and(was_a_record) => Certainty::Perhaps,
            _ => Certainty::Yes,
        }
    }

    /// Whether the jump since the last sample passed records that retention took. They had waited
    /// for two samples, so the group's pace was all that it could do.
    fn is_reset(&self, jump: &Jump, log_start_offset: i64) -> bool {
        let (Some(last), Some(earlier)) = (self.trend.back(0), self.trend.back(1)) else {
            return false;
        };
        last.position <= jump.from
            && self.log_start_offset <= jump.from
            && jump.reach < earlier.end
            && (jump.reach + 1..=jump.to).contains(&log_start_offset)
    }
}

fn millis(span: Option<Duration>) -> i64 {
    span.map_or(0, |span| {
        span.as_millis().try_into().unwrap_or(i64::MAX / 4)
    })
}

/// Whether its members left a while ago, and nothing has committed for it since.
fn has_emptied(context: &SampleContext, evidence: &Evidence) -> bool {
    let emptied_ms = (context.log.as_ref()).and_then(|log| log.rebalances.last_ms());
    let committed_ms = evidence
        .commits
        .as_ref()
        .map_or(0, |commits| commits.last_ms);
    emptied_ms.is_some_and(|emptied| {
        (committed_ms..=context.wall_ms).contains(&(emptied + context.stall_ms()))
    })
}

pub fn written_ms(evidence: &Evidence) -> Option<i64> {
    match evidence.first_unread? {
        FirstUnread::Record(written) | FirstUnread::Retry(written, _) => written,
        FirstUnread::Due(due_ms) => Some(due_ms),
        FirstUnread::NoneBefore(_) => None,
    }
}

/// Since when the first unread record has waited for the next commit, if its timestamp fits the
/// last one. One that is stamped long before that may have arrived at any time.
fn stuck_since_ms(context: &SampleContext, evidence: &Evidence) -> Option<i64> {
    let moved_ms = evidence.commits.as_ref()?.moved_ms;
    let earliest = moved_ms.saturating_sub(context.wall_ms.saturating_sub(moved_ms));
    let written =
        written_ms(evidence).filter(|written| (earliest..=context.wall_ms).contains(written))?;
    Some(written.max(moved_ms))
}
