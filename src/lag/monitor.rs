//! Samples every group on a clock, for requests, watches and metrics to share.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    GroupReport,
    ages::{Ages, Place, Question},
    history::{History, Moment},
    report::Judged,
    survey::{Reading, RowReading, survey},
};
use crate::{
    groups::{Groups, Listing, broadcast},
    kafka::Settings,
    model::{Filter, Problem, Reason},
    sync::lock,
};

const LISTING_PATIENCE: Duration = Duration::from_secs(5);
/// A sample ends much sooner if Kafka stops answering.
const SAMPLE_PATIENCE: Duration = Duration::from_secs(300);
/// How long offsets that are ready wait for time lags and commit times.
const TIMES_PATIENCE: Duration = Duration::from_secs(1);

pub struct Monitoring {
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
    pub fn has_news(&self) -> bool {
        self.sampled.is_some() || self.outage.is_some()
    }
}

pub struct Lag {
    pub monitoring: Monitoring,
    groups: Groups,
    ages: Ages,
    began: Instant,
    histories: Mutex<HashMap<String, History>>,
    snapshot: watch::Sender<Arc<Snapshot>>,
}

impl Lag {
    pub fn new(settings: Settings, groups: Groups, monitoring: Monitoring) -> io::Result<Self> {
        let memory = (monitoring.interval.unwrap_or_default() * 3).max(Duration::from_secs(30));
        Ok(Self {
            ages: Ages::start(settings, monitoring.fetch_bytes, memory)?,
            monitoring,
            groups,
            began: Instant::now(),
            histories: Mutex::default(),
            snapshot: watch::Sender::default(),
        })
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
            .list(deadline.min(Instant::now() + LISTING_PATIENCE)))
        .await
    }

    /// Reads these groups now. They are judged by their histories, which only the clock adds to.
    pub async fn afresh(
        &self,
        listing: &Listing,
        ids: Vec<String>,
        with_times: bool,
        deadline: Instant,
    ) -> Vec<GroupReport> {
        let readings = self.read(listing, ids, with_times, deadline).await;
        let judge = |reading: Reading| {
            let mut history = self
                .histories()
                .get(&reading.id)
                .cloned()
                .unwrap_or_default();
            self.judge(&mut history, reading)
        };
        readings.into_iter().map(judge).collect()
    }

    /// Runs until it is dropped.
    pub async fn monitor(self: Arc<Self>) {
        let Some(period) = self.monitoring.interval else {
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
        let (began, before) = (Instant::now(), self.snapshot());
        let deadline = began + SAMPLE_PATIENCE;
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
        let listed = listing.groups.iter().map(|it| &it.id);
        let listed = listed.filter(|id| self.monitoring.groups.matches(id));
        let ids: BTreeSet<_> = listed.chain(before.groups.keys()).collect();
        let ids = ids.into_iter().cloned().collect();
        let mut groups = BTreeMap::new();
        for reading in self.read(&listing, ids, true, deadline).await {
            let is_gone = |it: &Problem| match it.reason {
                Reason::GroupNotFound => true,
                Reason::KafkaUnavailable => false,
                // It may be hidden from us now, or have changed its protocol.
                _ => listing.find(&reading.id).is_none(),
            };
            if reading.outcome.as_ref().is_err_and(is_gone) {
                self.histories().remove(&reading.id);
            } else {
                let report = self.judge(
                    self.histories().entry(reading.id.clone()).or_default(),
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
        let readings = survey(&self.groups, listing, ids, deadline).await;
        if with_times {
            let deadline = deadline.min(Instant::now() + TIMES_PATIENCE);
            let known = readings.iter().filter_map(|it| it.outcome.as_ref().ok());
            let questions = known.flat_map(|it| &it.rows).filter_map(question).collect();
            let (_, ()) = tokio::join!(
                self.groups.activity.catch_up(None, deadline),
                self.ages.look_up(questions, deadline),
            );
        }
        readings
    }

    fn judge(&self, history: &mut History, Reading { id, outcome }: Reading) -> GroupReport {
        let moment = Moment {
            at_ms: self.began.elapsed().as_millis() as u32,
            wall_ms: Timestamp::now().as_millisecond(),
            is_broadcast: broadcast::is_generated(&id),
            has_sweep_rule: self.groups.sweeping.rule_for(&id).is_some(),
        };
        let outcome = outcome.map(|reading| {
            let answer = |row| self.ages.answer(&question(row)?);
            let answers = reading.rows.iter().map(answer).collect();
            let (state, member_count) = (reading.state, reading.member_count);
            let mut rows = history.advance(&moment, reading, answers);
            for row in rows.iter_mut().filter(|it| it.reading.committed.is_some()) {
                row.commit_ms = self
                    .groups
                    .activity
                    .commit_time(&id, &row.reading.partition);
            }
            Judged {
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

    fn histories(&self) -> MutexGuard<'_, HashMap<String, History>> {
        lock(&self.histories)
    }
}

fn question(row: &RowReading) -> Option<Question> {
    let span = row.span.as_ref().ok()?;
    let place = Place {
        partition: row.partition.clone(),
        topic_id: span.topic_id,
        offset: row.next(span),
    };
    Some(Question {
        place,
        stable_end: span.stable_end,
    })
}
