//! Samples every group on a clock, for requests, watches and metrics to share.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    GroupReport,
    collect::{ExpectedTopics, Reading, collect, without_commits},
    evidence::SampleContext,
    history::History,
    incident::RECOVERY_SAMPLES,
    observations::Observations,
    policy::{Policy, Rule},
    timestamps::TimestampLookup,
};
use crate::{
    groups::{Groups, Listing, broadcast},
    kafka::Readers,
    model::{Filter, Problem, Reason, TopicName},
};

const LIST_GROUPS_TIMEOUT: Duration = Duration::from_secs(5);
/// A sample ends much sooner if Kafka stops answering.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long offsets that are ready wait for time lags and commit times.
const TIMESTAMP_TIMEOUT: Duration = Duration::from_secs(1);

/// What spans are counted in while the monitor is off.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);
/// For this many samples, a stall waits for what the offsets log may say of it.
const LOADING_SAMPLES: u32 = 60;

pub struct MonitorConfig {
    /// Unset if the monitor is off.
    pub interval: Option<Duration>,
    pub groups: Filter,
    /// For time lags, at each sample or request.
    pub fetch_bytes: usize,
    /// Replaced when its file changes.
    pub policy: Arc<Mutex<Arc<Policy>>>,
}

#[derive(Default)]
pub struct Snapshot {
    pub groups: BTreeMap<String, Arc<GroupReport>>,
    /// When the last sample that Kafka answered ended, and how long it took.
    pub sampled: Option<(Instant, Duration)>,
    /// Set while Kafka cannot be reached. Every group is then unknown.
    pub outage: Option<Problem>,
    /// How many samples Kafka has answered.
    pub count: u32,
    /// The names of the policy's rules that apply to no group.
    pub unused_rules: Vec<String>,
}

impl Snapshot {
    /// Until then, that it sees no trouble does not show that an incident is over.
    pub fn is_warming_up(&self) -> bool {
        self.count <= RECOVERY_SAMPLES
    }

    pub fn has_sample(&self) -> bool {
        self.sampled.is_some() || self.outage.is_some()
    }
}

pub struct Lag {
    pub monitor_config: MonitorConfig,
    groups: Groups,
    observations: Observations,
    began: Instant,
    histories: Mutex<HashMap<String, History>>,
    snapshot: watch::Sender<Arc<Snapshot>>,
}

impl Lag {
    pub fn new(readers: Readers, groups: Groups, monitor_config: MonitorConfig) -> Self {
        let cache_lifetime =
            (monitor_config.interval.unwrap_or_default() * 3).max(Duration::from_secs(30));
        let interval = monitor_config.interval.unwrap_or(DEFAULT_INTERVAL);
        Self {
            observations: Observations {
                groups: groups.clone(),
                timestamps: TimestampLookup::start(
                    readers,
                    monitor_config.fetch_bytes,
                    cache_lifetime,
                ),
                interval_ms: (interval.as_millis() as i64).max(1),
                logs: Mutex::default(),
            },
            monitor_config,
            groups,
            began: Instant::now(),
            histories: Mutex::default(),
            snapshot: watch::Sender::default(),
        }
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.borrow().clone()
    }

    pub fn follow(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshot.subscribe()
    }

    pub async fn listing(&self, deadline: Instant) -> Result<Listing, Problem> {
        (self
            .groups
            .list(deadline.min(Instant::now() + LIST_GROUPS_TIMEOUT)))
        .await
    }

    /// Reads these groups now. They are judged by their histories, which only the clock adds to.
    pub async fn read_now(
        &self,
        listing: &Listing,
        ids: Vec<String>,
        with_times: bool,
        deadline: Instant,
    ) -> Vec<GroupReport> {
        let policy = self.policy();
        let readings = collect(&self.groups, listing, ids, &required_by(&policy), deadline).await;
        self.judge_now(&policy, readings, with_times, deadline)
            .await
    }

    /// Like [`Lag::read_now`], with rows for `topics` even if Kafka does not know the group.
    pub async fn read_with_topics(
        &self,
        id: &str,
        topics: Vec<TopicName>,
        deadline: Instant,
    ) -> Result<GroupReport, Problem> {
        let listing = self.listing(deadline).await?;
        let expected: ExpectedTopics = &|_| topics.clone();
        let mut readings = collect(
            &self.groups,
            &listing,
            vec![id.to_owned()],
            expected,
            deadline,
        )
        .await;
        let is_unknown = |reading: &Reading| {
            (reading.outcome.as_ref()).is_err_and(|problem| problem.reason == Reason::GroupNotFound)
        };
        if !topics.is_empty() && readings.iter().any(is_unknown) {
            readings = vec![without_commits(&self.groups, id.to_owned(), topics, deadline).await];
        }
        let mut reports = self
            .judge_now(&self.policy(), readings, true, deadline)
            .await;
        reports
            .pop()
            .ok_or_else(|| Reason::Internal.because("the group was not read"))
    }

    /// Why the offsets log cannot be read, if no retry can help.
    pub fn offsets_log_problem(&self) -> Option<Problem> {
        self.groups.activity.problem()
    }

    fn policy(&self) -> Arc<Policy> {
        self.monitor_config.policy.lock().clone()
    }

    async fn judge_now(
        &self,
        policy: &Policy,
        readings: Vec<Reading>,
        with_times: bool,
        deadline: Instant,
    ) -> Vec<GroupReport> {
        if with_times {
            self.observations.look_up(&readings, soon(deadline)).await;
        }
        let judge = |reading: Reading| {
            let history = self.histories.lock().get(&reading.id).cloned();
            self.judge(
                &mut history.unwrap_or_default(),
                policy.rule_for(&reading.id),
                reading,
            )
        };
        readings.into_iter().map(judge).collect()
    }

    /// Runs until it is dropped.
    pub async fn monitor(self: Arc<Self>) {
        let Some(period) = self.monitor_config.interval else {
            return;
        };
        let mut clock = interval(period);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            clock.tick().await;
            let snapshot = self.sample().await;
            self.snapshot.send_replace(Arc::new(snapshot));
        }
    }

    async fn sample(&self) -> Snapshot {
        let began = Instant::now();
        let before = self.snapshot();
        let deadline = began + SAMPLE_TIMEOUT;
        let listing = match self.listing(deadline).await {
            Ok(listing) => listing,
            Err(problem) => {
                let unknown = |id: &String| {
                    (
                        id.clone(),
                        Arc::new(GroupReport::failed(id.clone(), problem.clone())),
                    )
                };
                let groups = before.groups.keys().map(unknown).collect();
                return Snapshot {
                    groups,
                    sampled: before.sampled,
                    outage: Some(problem),
                    count: before.count,
                    unused_rules: before.unused_rules.clone(),
                };
            }
        };
        let listed = listing.groups.iter().map(|group| &group.id);
        let listed = listed.filter(|id| self.monitor_config.groups.matches(id));
        let ids: BTreeSet<_> = listed.chain(before.groups.keys()).collect();
        let ids = ids.into_iter().cloned().collect();
        let mut groups = BTreeMap::new();
        let policy = self.policy();
        let readings = collect(&self.groups, &listing, ids, &required_by(&policy), deadline).await;
        let wall_ms = Timestamp::now().as_millisecond();
        tokio::join!(
            self.observations
                .add_sample(wall_ms, &readings, soon(deadline)),
            self.observations.look_up(&readings, soon(deadline)),
        );
        for reading in readings {
            let is_gone = |problem: &Problem| match problem.reason {
                Reason::GroupNotFound => true,
                Reason::KafkaUnavailable => false,
                // It may be hidden from us now, or have changed its protocol.
                _ => listing.find(&reading.id).is_none(),
            };
            if reading.outcome.as_ref().is_err_and(is_gone) {
                self.histories.lock().remove(&reading.id);
            } else {
                let report = self.judge(
                    self.histories.lock().entry(reading.id.clone()).or_default(),
                    policy.rule_for(&reading.id),
                    reading,
                );
                groups.insert(report.id.clone(), Arc::new(report));
            }
            // Judging thousands of groups must not hold a worker from the sessions' streams.
            tokio::task::consume_budget().await;
        }
        let unused_rules = policy.unused(groups.values().map(|report| &report.rule));
        if !unused_rules.is_empty() && unused_rules != before.unused_rules {
            tracing::warn!(rules = ?unused_rules, "these rules of the lag policy apply to no group");
        }
        Snapshot {
            groups,
            sampled: Some((Instant::now(), began.elapsed())),
            outage: None,
            count: before.count.saturating_add(1),
            unused_rules,
        }
    }

    fn judge(
        &self,
        history: &mut History,
        rule: Arc<Rule>,
        Reading { id, outcome }: Reading,
    ) -> GroupReport {
        let rows = outcome.iter().flat_map(|reading| &reading.rows);
        let log = (self.groups.activity).group_log(&id, rows.map(|row| &row.partition));
        let is_log_loading =
            matches!(log, Ok(None)) && self.snapshot.borrow().count < LOADING_SAMPLES;
        let mut log = log.ok().flatten();
        let mut commits = log
            .as_mut()
            .map(|log| std::mem::take(&mut log.commits))
            .unwrap_or_default()
            .into_iter();
        let sample = SampleContext {
            at_ms: self.began.elapsed().as_millis() as u32,
            wall_ms: Timestamp::now().as_millisecond(),
            interval_ms: self.observations.interval_ms,
            is_broadcast: broadcast::is_generated(&id),
            is_swept: self.groups.sweep_config.will_sweep(&id),
            rule,
            log,
            is_log_loading,
        };
        let outcome = outcome.map(|reading| {
            let evidence = |row| {
                self.observations
                    .evidence(&sample, row, commits.next().flatten())
            };
            let evidence = reading.rows.iter().map(evidence).collect();
            history.advance(&sample, reading, evidence)
        });
        GroupReport {
            incident: history.incident(&sample, &id, outcome.as_ref().ok()),
            id,
            time: SystemTime::now(),
            outcome,
            rule: sample.rule,
        }
    }
}

fn soon(deadline: Instant) -> Instant {
    deadline.min(Instant::now() + TIMESTAMP_TIMEOUT)
}

fn required_by(policy: &Policy) -> impl Fn(&str) -> Vec<TopicName> + Sync {
    |id| {
        policy
            .rule_for(id)
            .required_topics
            .iter()
            .cloned()
            .collect()
    }
}
