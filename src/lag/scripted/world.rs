//! A group, its topics and a monitor, played sample by sample.

use std::sync::Arc;

use crate::{
    groups::{
        Progress,
        log::{CommitHistory, GroupLog},
    },
    kafka::{OpenTransaction, Watermarks},
    lag::{
        Cause, Policy, Severity, Status, Totals,
        collect::{GroupReading, LogState, RowReading},
        evidence::{Evidence, SampleContext, follows_records},
        history::History,
        incident::RECOVERY_SAMPLES,
        log_history::LogHistory,
        policy,
        report::GroupLag,
        timestamps::FirstUnread,
    },
    model::{GroupMember, GroupState, TopicPartition},
};

pub const INTERVAL_MS: i64 = 10_000;
const START_MS: i64 = 1_800_000_000_000;
pub const SAMPLES: i64 = 400;

/// It has one partition.
#[derive(Default)]
pub struct Topic {
    pub start: i64,
    /// The timestamp of each record.
    stamps: Vec<i64>,
    /// Where it begins, and when it did.
    pub transaction: Option<(i64, i64)>,
    pub committed: Option<i64>,
    pub progress: Progress,
    pub is_owned: bool,
    history: Option<CommitHistory>,
}

impl Topic {
    pub fn end(&self) -> i64 {
        self.stamps.len() as i64
    }

    fn last_stable_offset(&self) -> i64 {
        self.transaction.map_or(self.end(), |open| open.0)
    }
}

#[derive(Default)]
pub struct World {
    pub now_ms: i64,
    pub topics: [Topic; 2],
    /// Added to the timestamps of new records.
    pub skew_ms: i64,
    pub is_swept: bool,
    members: u64,
    log: GroupLog,
}

impl World {
    pub fn produce(&mut self, topic: usize, count: usize) {
        let stamp = self.now_ms + self.skew_ms;
        self.topics[topic].stamps.extend([stamp].repeat(count));
    }

    pub fn commit(&mut self, topic: usize, offset: i64) {
        let topic = &mut self.topics[topic];
        topic.committed = Some(offset);
        let history =
            (topic.history).get_or_insert_with(|| CommitHistory::new(self.now_ms, offset));
        history.add(self.now_ms, offset, self.log.rebalances.last_ms());
    }

    pub fn read(&mut self, topic: usize, count: i64) {
        let offset = self.topics[topic]
            .committed
            .unwrap_or(0)
            .saturating_add(count);
        self.commit(topic, offset.min(self.topics[topic].last_stable_offset()));
    }

    pub fn catch_up(&mut self, topic: usize) {
        self.read(topic, i64::MAX);
    }

    /// With no topics, the group has no members.
    pub fn rebalance(&mut self, owned: &[usize]) {
        self.members = if owned.is_empty() {
            0
        } else {
            self.now_ms as u64
        };
        self.log.rebalances.add(self.now_ms);
        for (index, topic) in self.topics.iter_mut().enumerate() {
            topic.is_owned = owned.contains(&index);
        }
        if !owned.is_empty() {
            let topics = owned.iter().map(|&index| partition(index).topic);
            self.log.assigned = Some(Arc::new((self.now_ms, topics.collect())));
        }
    }

    /// Leaves the last record of each key.
    fn compact(&mut self) {
        for topic in &mut self.topics {
            let last = topic.history.as_ref().zip(topic.committed);
            topic.history =
                last.map(|(history, offset)| CommitHistory::new(history.last_ms, offset));
        }
        let last = std::mem::take(&mut self.log.rebalances).last_ms();
        last.into_iter()
            .for_each(|time_ms| self.log.rebalances.add(time_ms));
        self.log.assigned.take_if(|_| self.members == 0);
    }
}

fn partition(topic: usize) -> TopicPartition {
    TopicPartition::new(["first", "second"][topic], 0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetsLog {
    Whole,
    /// Just before the restart.
    Compacted,
    Unreadable,
}

#[derive(Default)]
struct Monitor {
    history: History,
    logs: [Option<LogHistory>; 2],
    samples: u32,
}

impl Monitor {
    fn sample(&mut self, world: &World, context: &SampleContext) -> GroupLag {
        self.samples += 1;
        let (mut rows, mut evidence) = (Vec::new(), Vec::new());
        for (index, topic) in world.topics.iter().enumerate() {
            let partition = partition(index);
            if topic.committed.is_none()
                && !topic.is_owned
                && !context.rule.required_topics.contains(&partition.topic)
            {
                continue;
            }
            let bounds = Watermarks {
                log_start_offset: topic.start,
                last_stable_offset: topic.last_stable_offset(),
                high_watermark: topic.end(),
                leader_epoch: None,
            };
            let log = LogState {
                topic_id: None,
                bounds,
            };
            let history = self.logs[index].get_or_insert_with(|| LogHistory::new(&log));
            history.add(world.now_ms, INTERVAL_MS, &log);
            if history.wants_transaction() {
                history.set_transaction(OpenTransaction {
                    producer_id: 7,
                    transactional_id: Some("writer".into()),
                    started_ms: topic.transaction.map(|open| open.1),
                });
            }
            let next = topic.committed.unwrap_or(0).max(topic.start);
            let written = |offset: i64| topic.stamps.get(offset as usize).copied();
            let commits = topic.history.clone().filter(|_| context.log.is_some());
            evidence.push(Evidence {
                first_unread: Some(match next < log.last_stable_offset {
                    true => FirstUnread::Record(written(next)),
                    false => FirstUnread::NoneBefore(log.last_stable_offset),
                }),
                follows_records: (commits.as_ref())
                    .is_some_and(|commits| follows_records(commits, context.stall_ms(), written)),
                commits,
                age_ms: history.age_ms(next, world.now_ms),
                blockage: history.blockage(world.now_ms, INTERVAL_MS, &log),
            });
            rows.push(RowReading {
                pause: None,
                partition,
                committed: topic.committed,
                resumes_at: topic.committed,
                progress: Some(topic.progress.into()),
                is_by_topicwire: false,
                share_lag: None,
                owner: topic.is_owned.then(|| GroupMember::default().into()),
                log: Ok(log.into()),
            });
        }
        let has_members = world.members != 0;
        let reading = GroupReading {
            state: if has_members {
                GroupState::Stable
            } else {
                GroupState::Empty
            },
            member_count: has_members.into(),
            members_hash: world.members,
            is_stable: has_members,
            liveness_sequence: None,
            rows,
        };
        self.history.advance(context, reading, evidence)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alert {
    pub opened: i64,
    pub closed: Option<i64>,
    pub severity: Severity,
    /// The last one.
    pub cause: Cause,
}

#[derive(Debug, Default)]
pub struct Story {
    pub alerts: Vec<Alert>,
    /// At each sample.
    pub statuses: Vec<Status>,
    pub explanations: Vec<String>,
    pub time_lags: Vec<Option<u64>>,
}

/// `script` acts before each sample. `rule` is the group's, in TOML. The monitor is replaced before
/// the sample `restart`. Alerts open and close as the shipped rules have them do.
pub fn play(script: impl Fn(&mut World, i64), rule: &str, log: OffsetsLog, restart: i64) -> Story {
    let policy: Policy =
        policy::tests::load(&format!("[[rule]]\ngroups = 'group'\n{rule}")).unwrap();
    let mut world = World::default();
    let mut monitor = Monitor::default();
    let mut story = Story::default();
    let mut pending = 0;
    for sample in 0..SAMPLES {
        world.now_ms = START_MS + sample * INTERVAL_MS;
        script(&mut world, sample);
        world.now_ms = START_MS + sample * INTERVAL_MS + INTERVAL_MS / 2;
        if sample == restart {
            monitor = Monitor::default();
            (log == OffsetsLog::Compacted).then(|| world.compact());
        }
        let context = SampleContext {
            at_ms: ((sample * INTERVAL_MS) as u32).wrapping_sub(25_000),
            wall_ms: world.now_ms,
            interval_ms: INTERVAL_MS,
            is_broadcast: false,
            is_swept: world.is_swept,
            rule: policy.rule_for("group"),
            log: (log != OffsetsLog::Unreadable).then(|| world.log.clone()),
            is_log_loading: false,
        };
        let group = monitor.sample(&world, &context);
        let totals = Totals::of(&group, None);
        let incident = monitor.history.incident(&context, "group", Some(&group));
        let is_decided = totals.is_judged() && monitor.samples > RECOVERY_SAMPLES;
        let delay = match incident.as_ref().map(|incident| incident.kind) {
            Some("falling_behind") => 30,
            Some("time_lag") => 12,
            _ => 0,
        };
        let is_held = pending > 0 && incident.is_none() && !is_decided;
        pending = if delay > 0 || is_held { pending + 1 } else { 0 };
        let open = story
            .alerts
            .last_mut()
            .filter(|alert| alert.closed.is_none());
        let is_kept = open.is_some_and(|open| {
            let is_kept = match &incident {
                Some(incident) if incident.severity == open.severity || delay > 0 => {
                    open.cause = incident.cause;
                    true
                }
                Some(incident) => incident.severity < open.severity && !is_decided,
                None => !is_decided && !context.rule.is_muted(world.now_ms),
            };
            open.closed = (!is_kept).then_some(sample);
            is_kept
        });
        story.alerts.extend(
            incident
                .filter(|_| !is_kept && pending >= delay)
                .map(|incident| Alert {
                    opened: sample,
                    closed: None,
                    severity: incident.severity,
                    cause: incident.cause,
                }),
        );
        story.statuses.push(totals.status);
        story.explanations.push(totals.explanation());
        story
            .time_lags
            .push(totals.max_time_lag.map(|lag| lag.as_secs()));
    }
    story
}
