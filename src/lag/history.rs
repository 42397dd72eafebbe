//! What is remembered of a group between samples, and how a new reading is judged by it. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    collect::{GroupReading, LogState, RowReading},
    dead_letters::{DeadLetters, DeadShare},
    evidence::{Evidence, SampleContext},
    incident::Incidents,
    partition::{Finding, Judgement, PartitionHistory, Peers, written_ms},
    report::{GroupLag, Incident, LastKnown, Row},
    status::{Cause, Diagnosis, Level, Status},
    timestamps::FirstUnread,
};
use crate::{
    groups::log::Rebalances,
    model::{TopicId, TopicName, TopicPartition},
};

/// A session that commits without joining does so every 10 seconds.
const LIVENESS_TIMEOUT_MS: u32 = 12_000;
/// A new member that commits rarely gets this many samples for its first commit.
const NO_COMMITS_SAMPLES: i64 = 60;
const DEFAULT_TIME_TOLERANCE: Duration = Duration::from_secs(600);

#[derive(Clone, Default)]
pub struct History {
    /// A map would take two kilobytes for a group with one partition.
    partitions: Vec<(TopicPartition, PartitionHistory)>,
    liveness: Option<Liveness>,
    /// A hash of its members' ids.
    members: Option<u64>,
    /// As the samples show them.
    rebalances: Rebalances,
    /// At how many samples in a row it was alive.
    running: u32,
    dead_letters: Option<Box<DeadLetters>>,
    incidents: Incidents,
}

#[derive(Clone, Copy)]
struct Liveness {
    sequence: u64,
    since_ms: u32,
    has_changed: bool,
}

/// What the rest of the group means for a row.
struct Context<'a> {
    sample: &'a SampleContext,
    peers: Peers,
    has_commits: bool,
    /// The status of a partition whose commit does not move.
    status_if_not_moving: Status,
    is_abandoned: bool,
    rebalances: [Rebalances; 2],
    dead_share: Option<DeadShare>,
}

impl History {
    /// Takes the reading in, with the evidence for each of its rows.
    pub fn advance(
        &mut self,
        sample: &SampleContext,
        reading: GroupReading,
        evidence: Vec<Evidence>,
    ) -> GroupLag {
        let context = self.context(sample, &reading);
        let owned = reading.rows.iter().filter(|row| row.owner.is_some());
        let read_topics: BTreeSet<_> = owned.map(|row| row.partition.topic.clone()).collect();
        let left_topics = left_topics(sample, &reading, &evidence);
        let mut before = BTreeMap::from_iter(self.partitions.drain(..));
        self.partitions.reserve_exact(reading.rows.len());
        let mut is_any_moving = false;
        let judge = |(row, evidence): (RowReading, _)| {
            let old = before.remove(&row.partition);
            let mut history = match (old, &row.log) {
                (Some(old), Ok(log)) if !TopicId::differ(old.origin.topic_id, log.topic_id) => old,
                (_, Ok(log)) => PartitionHistory::new(log.clone()),
                (Some(old), Err(_)) => old,
                (None, Err(_)) => {
                    let is_ignored = sample.rule.ignored_topics.has(&row.partition.topic, true);
                    return Row::unknown(row, is_ignored, LastKnown::default());
                }
            };
            if reading.is_stable && !read_topics.is_empty() {
                history.is_dropped = Some(!read_topics.contains(&row.partition.topic));
            }
            history.has_had_owner |= row.owner.is_some();
            let is_dropped =
                (history.is_dropped).unwrap_or(left_topics.contains(&row.partition.topic));
            let row = context.judge(&mut history, row, evidence, is_dropped);
            is_any_moving |= !row.is_ignored && history.trend.has_moved_lately();
            self.partitions
                .push((row.reading.partition.clone(), history));
            row
        };
        let mut rows = Vec::with_capacity(reading.rows.len());
        rows.extend(reading.rows.into_iter().zip(evidence).map(judge));
        let stalled = rows
            .iter_mut()
            .filter_map(|row| row.last_known.diagnosis.as_mut());
        for diagnosis in
            stalled.filter(|diagnosis| is_any_moving && diagnosis.cause == Cause::NotMoving)
        {
            diagnosis.cause = Cause::StuckPartition;
        }
        // A rebalance hides the partitions that are assigned and not committed.
        if !reading.is_stable {
            before.retain(|_, history| {
                !reading.state.has_no_members() || history.has_had_owner && !context.has_commits
            });
            self.partitions.extend(before);
        }
        GroupLag {
            state: reading.state,
            member_count: reading.member_count,
            dead_share: context.dead_share,
            rows,
        }
    }

    /// Call it once for each sample, with the group if it could be read.
    pub fn incident(
        &mut self,
        sample: &SampleContext,
        id: &str,
        group: Option<&GroupLag>,
    ) -> Option<Arc<Incident>> {
        self.incidents.advance(sample, id, group)
    }

    fn context<'a>(&mut self, sample: &'a SampleContext, reading: &GroupReading) -> Context<'a> {
        let is_alive = self.is_alive(sample, reading);
        let is_abandoned = match is_alive {
            Some(true) => false,
            Some(false) => sample.is_broadcast || sample.is_swept,
            None => sample.is_swept,
        };
        let has_rebalanced = (self.members.replace(reading.members_hash))
            .is_some_and(|old| old != reading.members_hash);
        if has_rebalanced {
            self.rebalances.add(sample.wall_ms);
        }
        self.running = if is_alive == Some(true) {
            self.running.saturating_add(1)
        } else {
            0
        };
        let rule = &sample.rule;
        let counted = (reading.rows.iter())
            .filter(|row| !rule.ignored_topics.has(&row.partition.topic, true));
        let is_tolerated = |most| {
            counted
                .filter_map(RowReading::unread)
                .fold(0, i64::saturating_add)
                <= most
        };
        Context {
            sample,
            peers: Peers {
                is_alive: is_alive != Some(false),
                running_ms: i64::from(self.running.saturating_sub(1)) * sample.interval_ms,
                has_rebalanced,
                is_tolerated: rule.record_tolerance.is_some_and(is_tolerated),
            },
            has_commits: reading.rows.iter().any(|row| row.committed.is_some()),
            status_if_not_moving: match is_alive {
                Some(true) => Status::Stalled,
                _ if is_abandoned => Status::Abandoned,
                None if sample.is_broadcast => Status::Unknown,
                _ => Status::Stopped,
            },
            is_abandoned,
            rebalances: [
                self.rebalances,
                sample
                    .log
                    .as_ref()
                    .map(|log| log.rebalances)
                    .unwrap_or_default(),
            ],
            dead_share: DeadLetters::advance(&mut self.dead_letters, sample, &reading.rows),
        }
    }

    /// Unset while a session that commits without joining has not been watched for long enough.
    fn is_alive(&mut self, sample: &SampleContext, reading: &GroupReading) -> Option<bool> {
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
        match self.liveness {
            _ if !reading.state.has_no_members() => Some(true),
            Some(liveness)
                if sample.at_ms.wrapping_sub(liveness.since_ms) < LIVENESS_TIMEOUT_MS =>
            {
                liveness.has_changed.then_some(true)
            }
            _ => Some(false),
        }
    }
}

impl Context<'_> {
    fn judge(
        &self,
        history: &mut PartitionHistory,
        mut reading: RowReading,
        mut evidence: Evidence,
        is_dropped: bool,
    ) -> Row {
        let rule = &self.sample.rule;
        let topic = &reading.partition.topic;
        let is_required = rule.required_topics.contains(topic);
        let is_excluded = rule.ignored_topics.has(topic, true);
        let is_left = is_dropped && !is_required;
        let Ok(log) = reading.log.clone() else {
            return Row::unknown(reading, is_left || is_excluded, history.last_known);
        };
        evidence.first_unread = by_due_time(self.sample, &mut reading, &log, evidence.first_unread);
        let has_nothing_to_read = matches!(evidence.first_unread, Some(FirstUnread::NoneBefore(_)));
        let commit_ms = evidence.commits.as_ref().map(|commits| commits.last_ms);
        let moved_ms = evidence.commits.as_ref().map(|commits| commits.moved_ms);
        let judgement = history.advance(self.sample, self.peers, &reading, &log, evidence);
        // Most clients commit only partitions that gave them records, so a group that began at
        // the end has none for a quiet one.
        let owes_a_commit = is_required && !history.has_had_owner
            || history.has_had_owner
                && (!self.has_commits || log.high_watermark > history.origin.high_watermark);
        let is_unjudged = reading.committed.is_none() && !owes_a_commit;
        let is_unread = is_dropped || reading.committed.is_none() && !history.has_had_owner;
        let (status, diagnosis) = match judgement.finding {
            _ if is_excluded => (Status::Ok, None),
            // Retention does not wait for a pause.
            finding if reading.pause.is_some() && finding != Finding::DataLost => {
                (Status::Ok, Some(Level::Expected.because(Cause::Paused)))
            }
            Finding::NotMoving | Finding::DataLost
                if is_left && !self.is_abandoned && reading.committed.is_some() =>
            {
                (Status::Ok, Some(Level::Trouble.because(Cause::UnreadTopic)))
            }
            _ if is_left => (Status::Ok, None),
            Finding::Fine if is_unjudged => (Status::Ok, None),
            _ if is_unjudged => (Status::Unknown, None),
            Finding::NotMoving if is_required && is_unread => (
                Status::Stopped,
                Some(Level::Outage.because(Cause::UnreadTopic)),
            ),
            _ => self.verdict(&reading, &judgement),
        };
        let has_moved = history.trend.back(0).map(|now| now.position)
            != history.trend.back(1).map(|last| last.position);
        let kept_time_lag =
            (history.last_known.time_lag).filter(|_| !has_moved || status != Status::Ok);
        history.last_known = LastKnown {
            status: match judgement.finding {
                Finding::Doubtful => None,
                _ if judgement.is_provisional => Some(Status::Unknown),
                _ => Some(status),
            },
            diagnosis: diagnosis.filter(|_| status != Status::Abandoned),
            time_lag: judgement.time_lag.or(kept_time_lag),
        };
        let since_move = moved_ms.map(|moved| self.sample.wall_ms.saturating_sub(moved));
        let with_record = since_move.min(judgement.time_lag.map(|lag| lag.as_millis() as i64));
        let stuck_ms = with_record.unwrap_or(0).max(judgement.waited_ms);
        Row {
            stuck_seconds: (stuck_ms / 1000).try_into().unwrap_or(0),
            status,
            time_lag: judgement.time_lag,
            is_ignored: is_excluded || is_left || is_unjudged,
            has_nothing_to_read,
            last_known: history.last_known,
            rates: history.trend.rates(),
            commit_ms: commit_ms.filter(|_| reading.committed.is_some()),
            commit_interval_ms: judgement
                .commit_interval_ms
                .map(|millis| millis.try_into().unwrap_or(u32::MAX)),
            transaction: judgement.blockage.and_then(|blockage| blockage.transaction),
            reading,
        }
    }

    /// For a partition that counts.
    fn verdict(&self, reading: &RowReading, judgement: &Judgement) -> (Status, Option<Diagnosis>) {
        let sample = self.sample;
        let stuck_since_ms = sample.wall_ms - judgement.waited_ms;
        let is_loop =
            (self.rebalances.iter()).any(|known| known.is_loop(stuck_since_ms, sample.wall_ms));
        let not_moving = self.status_if_not_moving;
        let outage =
            |cause| Some(Level::Outage.because(cause)).filter(|_| not_moving != Status::Unknown);
        let outage_ms = (reading.progress().notes.circuit_open_ms)
            .filter(|_| self.peers.is_alive && reading.unread() > Some(0))
            .map(|since| sample.wall_ms.saturating_sub(since));
        let is_stalled = outage_ms >= Some(sample.stall_ms()) && !self.peers.is_tolerated;
        let (status, diagnosis) = match judgement.finding {
            finding if outage_ms.is_some() && finding != Finding::DataLost => {
                if is_stalled || finding == Finding::NotMoving {
                    (
                        Status::Stalled,
                        Some(Level::Outage.because(Cause::CircuitOpen)),
                    )
                } else {
                    // A run of bad records opens a circuit for a few seconds, which needs nobody.
                    (
                        Status::Unknown,
                        Some(Level::Expected.because(Cause::CircuitOpen)),
                    )
                }
            }
            Finding::Fine => (Status::Ok, None),
            Finding::TooEarly | Finding::Doubtful => (Status::Unknown, None),
            Finding::FallingBehind => (
                Status::FallingBehind,
                Some(Level::Trouble.because(Cause::TooSlow)),
            ),
            Finding::Rewound => (
                Status::Rewound,
                Some(Level::Expected.because(Cause::Rewind)),
            ),
            Finding::NotMoving if is_loop => (not_moving, outage(Cause::RebalanceLoop)),
            // Nothing shows whether it reads.
            Finding::NotMoving | Finding::DataLost if !self.has_commits => {
                let is_overdue = judgement.waited_ms >= NO_COMMITS_SAMPLES * sample.interval_ms;
                let level = if is_overdue {
                    Level::Trouble
                } else {
                    Level::Expected
                };
                return (Status::Unknown, Some(level.because(Cause::NoCommits)));
            }
            Finding::NotMoving if not_moving == Status::Stalled => {
                (not_moving, outage(Cause::NotMoving))
            }
            Finding::NotMoving => (not_moving, outage(Cause::NoMembers)),
            Finding::Blocked => (not_moving, outage(Cause::HangingTransaction)),
            Finding::DataLost if self.is_abandoned => (Status::Abandoned, None),
            Finding::DataLost => (
                Status::DataLost,
                Some(Level::Outage.because(Cause::Retention)),
            ),
        };
        let others = self
            .other_diagnoses(reading, judgement)
            .into_iter()
            .flatten();
        (status, others.chain(diagnosis).max())
    }

    /// Those that have no status of their own.
    fn other_diagnoses(
        &self,
        reading: &RowReading,
        judgement: &Judgement,
    ) -> [Option<Diagnosis>; 5] {
        let rule = &self.sample.rule;
        let progress = reading.progress();
        let allowed = Duration::from_millis(judgement.allowed_ms.unsigned_abs());
        let tolerance = [
            rule.time_tolerance.or(Some(DEFAULT_TIME_TOLERANCE)),
            rule.max_gap,
            Some(allowed),
        ];
        let is_late = judgement.time_lag > tolerance.into_iter().max().flatten()
            && judgement.is_time_lag_checked
            && self.has_commits
            && !judgement.is_busy
            && !self.peers.is_tolerated
            && !self.is_abandoned;
        let is_between_runs =
            rule.max_gap.is_some() && !self.peers.is_alive && judgement.waited_ms > 0;
        let busy = if progress.waiting > 0 {
            Cause::WaitingRetries
        } else {
            Cause::LongJob
        };
        let dead_share = self
            .dead_share
            .filter(|_| progress.notes.dead_letters.is_some());
        [
            is_between_runs.then_some(Level::Expected.because(Cause::BetweenRuns)),
            judgement.is_busy.then_some(Level::Expected.because(busy)),
            is_late.then_some(Level::Trouble.because(Cause::TimeLag)),
            judgement
                .was_rewound
                .then_some(Level::Trouble.because(Cause::Rewind)),
            dead_share.map(|share| share.level.because(Cause::DeadLetters)),
        ]
    }
}

/// The topics that a group without members had stopped reading before they left, by the offsets log.
fn left_topics(
    sample: &SampleContext,
    reading: &GroupReading,
    evidence: &[Evidence],
) -> BTreeSet<TopicName> {
    let log = sample
        .log
        .as_ref()
        .filter(|_| reading.state.has_no_members());
    let Some((log, emptied_ms)) = log.and_then(|log| Some((log, log.rebalances.last_ms()?))) else {
        return BTreeSet::new();
    };
    // For each topic, its last commit and its oldest unread record.
    let mut topics = BTreeMap::<_, (Option<i64>, i64)>::new();
    for (row, evidence) in reading.rows.iter().zip(evidence) {
        let (committed, written) = topics
            .entry(&row.partition.topic)
            .or_insert((None, i64::MAX));
        *committed = (*committed).max(evidence.commits.as_ref().map(|commits| commits.last_ms));
        *written = (*written).min(written_ms(evidence).unwrap_or(i64::MAX));
    }
    let last_commit_ms = topics
        .values()
        .filter_map(|times| times.0)
        .max()
        .unwrap_or(0);
    let is_left = |topic, (committed, written): (Option<i64>, i64)| match log.assigned.as_deref() {
        Some((assigned_ms, assigned)) => {
            committed <= Some(*assigned_ms) && !assigned.contains(topic)
        }
        // Compaction has taken the assignment. The members went on committing other topics.
        None => {
            last_commit_ms <= emptied_ms
                && committed.max(Some(written)) < Some(last_commit_ms - sample.stall_ms())
        }
    };
    let left = topics
        .into_iter()
        .filter(|&(topic, times)| is_left(topic, times));
    left.map(|(topic, _)| topic.clone()).collect()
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
        (reading.progress.as_mut()).filter(|progress| progress.notes.retry_backlog.is_some())
    else {
        return first_unread;
    };
    let nothing = FirstUnread::NoneBefore(log.last_stable_offset);
    match first_unread {
        Some(FirstUnread::Retry(_, due_ms)) if due_ms <= sample.wall_ms => {
            Some(FirstUnread::Due(due_ms))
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
