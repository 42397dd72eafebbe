//! Samples every group on a clock, for requests, watches and metrics to share.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, SystemTime},
};

use itertools::Itertools;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    GroupReport,
    collect::{Reading, RowReading, collect},
    history::{History, SampleContext},
    report::GroupLag,
    timestamps::{LogOffset, TimestampLookup, TimestampQuery},
};
use crate::{
    groups::{Groups, Listing, broadcast},
    kafka::Readers,
    model::{Filter, Problem, Reason},
};

const LIST_GROUPS_TIMEOUT: Duration = Duration::from_secs(5);
/// A sample ends much sooner if Kafka stops answering.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long offsets that are ready wait for time lags and commit times.
const TIMESTAMP_TIMEOUT: Duration = Duration::from_secs(1);

pub struct MonitorConfig {
    /// Unset if the monitor is off.
    pub interval: Option<Duration>,
    pub groups: Filter,
    /// For time lags, at each sample or request.
    pub fetch_bytes: usize,
}

#[derive(Default)]
pub struct Snapshot {
    pub groups: BTreeMap<String, Arc<GroupReport>>,
    /// When the last sample that Kafka answered ended, and how long it took.
    pub sampled: Option<(Instant, Duration)>,
    /// Set while Kafka cannot be reached. Every group is then unknown.
    pub outage: Option<Problem>,
}

impl Snapshot {
    pub fn has_sample(&self) -> bool {
        self.sampled.is_some() || self.outage.is_some()
    }
}

pub struct Lag {
    pub monitor_config: MonitorConfig,
    groups: Groups,
    timestamps: TimestampLookup,
    began: Instant,
    histories: Mutex<HashMap<String, History>>,
    snapshot: watch::Sender<Arc<Snapshot>>,
}

impl Lag {
    pub fn new(readers: Readers, groups: Groups, monitor_config: MonitorConfig) -> Self {
        let cache_lifetime =
            (monitor_config.interval.unwrap_or_default() * 3).max(Duration::from_secs(30));
        Self {
            timestamps: TimestampLookup::start(readers, monitor_config.fetch_bytes, cache_lifetime),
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
        let readings = self.read(listing, ids, with_times, deadline).await;
        let evaluate = |reading: Reading| {
            let mut history = self
                .histories
                .lock()
                .get(&reading.id)
                .cloned()
                .unwrap_or_default();
            self.evaluate(&mut history, reading)
        };
        readings.into_iter().map(evaluate).collect()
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
                };
            }
        };
        let listed = listing.groups.iter().map(|group| &group.id);
        let listed = listed.filter(|id| self.monitor_config.groups.matches(id));
        let ids: BTreeSet<_> = listed.chain(before.groups.keys()).collect();
        let ids = ids.into_iter().cloned().collect();
        let mut groups = BTreeMap::new();
        for reading in self.read(&listing, ids, true, deadline).await {
            let is_gone = |problem: &Problem| match problem.reason {
                Reason::GroupNotFound => true,
                Reason::KafkaUnavailable => false,
                // It may be hidden from us now, or have changed its protocol.
                _ => listing.find(&reading.id).is_none(),
            };
            if reading.outcome.as_ref().is_err_and(is_gone) {
                self.histories.lock().remove(&reading.id);
            } else {
                let report = self.evaluate(
                    self.histories.lock().entry(reading.id.clone()).or_default(),
                    reading,
                );
                groups.insert(report.id.clone(), Arc::new(report));
            }
            // Judging thousands of groups must not hold a worker from the sessions' streams.
            tokio::task::consume_budget().await;
        }
        Snapshot {
            groups,
            sampled: Some((Instant::now(), began.elapsed())),
            outage: None,
        }
    }

    async fn read(
        &self,
        listing: &Listing,
        ids: Vec<String>,
        with_times: bool,
        deadline: Instant,
    ) -> Vec<Reading> {
        let readings = collect(&self.groups, listing, ids, deadline).await;
        if with_times {
            let deadline = deadline.min(Instant::now() + TIMESTAMP_TIMEOUT);
            let known = readings
                .iter()
                .filter_map(|reading| reading.outcome.as_ref().ok());
            let queries = known
                .flat_map(|group| &group.rows)
                .filter_map(query)
                .unique()
                .collect();
            let (_, ()) = tokio::join!(
                self.groups.activity.catch_up(None, deadline),
                self.timestamps.look_up(queries, deadline),
            );
        }
        readings
    }

    fn evaluate(&self, history: &mut History, Reading { id, outcome }: Reading) -> GroupReport {
        let sample = SampleContext {
            at_ms: self.began.elapsed().as_millis() as u32,
            wall_ms: Timestamp::now().as_millisecond(),
            is_broadcast: broadcast::is_generated(&id),
            has_sweep_rule: self.groups.sweep_config.rule_for(&id).is_some(),
        };
        let outcome = outcome.map(|reading| {
            let first_unread = |row| self.timestamps.first_unread(&query(row)?);
            let first_unread_by_row = reading.rows.iter().map(first_unread).collect();
            let state = reading.state;
            let member_count = reading.member_count;
            let mut rows = history.advance(&sample, reading, first_unread_by_row);
            for row in rows
                .iter_mut()
                .filter(|row| row.reading.committed.is_some())
            {
                row.commit_ms = self
                    .groups
                    .activity
                    .commit_time(&id, &row.reading.partition);
            }
            GroupLag {
                state,
                member_count,
                rows,
            }
        });
        GroupReport {
            id,
            time: SystemTime::now(),
            outcome,
        }
    }
}

fn query(row: &RowReading) -> Option<TimestampQuery> {
    let log = row.log.as_ref().ok()?;
    let location = LogOffset {
        partition: row.partition.clone(),
        topic_id: log.topic_id,
        offset: row.next(log),
    };
    Some(TimestampQuery {
        location,
        last_stable_offset: log.last_stable_offset,
    })
}
