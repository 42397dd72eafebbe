//! One worker of a group, a healthy Kafka, and a handler that fails as the test decides.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use itertools::Itertools;

use super::worker::{Answer, Pool, Worker};
use crate::{
    kafka::ReaderEvent,
    model::{FetchPosition, Reason, Record, TopicPartition},
    session::{
        Batch, DeliveryConfig, Event, Order, RetrySchedule,
        simulation::member,
        state::{Action, Commit, ForwardOutcome, SessionState, StartOffset, WallClock},
    },
};

/// Of the stream, in each direction.
const LATENCY: Duration = Duration::from_millis(1);
const FETCHED_RECORDS: usize = 5000;

/// The jobs are numbered in the order in which they are written.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub jobs: usize,
    /// Zero for a backlog.
    pub interval: Duration,
    pub keys: usize,
    pub partitions: usize,
}

enum Message {
    Batch(Batch),
    Revoking,
}

pub struct World {
    config: DeliveryConfig,
    pool: Pool,
    traffic: Traffic,
    start: WallClock,
    pub elapsed: Duration,
    /// By partition: each record, and its job.
    logs: Vec<Vec<(Record, usize)>>,
    written: usize,
    commits: BTreeMap<i32, Commit>,
    fetching: BTreeMap<TopicPartition, i64>,
    session: SessionState,
    worker: Worker,
    to_worker: VecDeque<(Instant, Message)>,
    to_session: VecDeque<(Instant, Answer)>,
    is_circuit_open: bool,
    /// The latest job of each partition or key that has been handled or dead-lettered.
    latest: BTreeMap<usize, usize>,
    /// When each job first took effect.
    pub handled: BTreeMap<usize, Duration>,
    pub dead_letters: BTreeMap<usize, Duration>,
    pub repeats: usize,
    pub calls: usize,
    pub openings: usize,
}

impl World {
    pub fn new(config: DeliveryConfig, pool: Pool, traffic: Traffic) -> Self {
        let start = WallClock {
            instant: Instant::now(),
            since_1970: Duration::from_secs(1_800_000_000),
        };
        let mut world = Self {
            session: SessionState::new(member(), config, &RetrySchedule::default(), start),
            worker: Worker::new(pool),
            logs: vec![Vec::new(); traffic.partitions],
            config,
            pool,
            traffic,
            start,
            elapsed: Duration::ZERO,
            written: 0,
            commits: BTreeMap::new(),
            fetching: BTreeMap::new(),
            to_worker: VecDeque::new(),
            to_session: VecDeque::new(),
            is_circuit_open: false,
            latest: BTreeMap::new(),
            handled: BTreeMap::new(),
            dead_letters: BTreeMap::new(),
            repeats: 0,
            calls: 0,
            openings: 0,
        };
        world.kill();
        world
    }

    fn now(&self) -> Instant {
        self.start.instant + self.elapsed
    }

    /// Replaces the worker and its session, which make no last commit.
    pub fn kill(&mut self) {
        let schedule = RetrySchedule::default();
        self.session = SessionState::new(member(), self.config, &schedule, self.start);
        (self.worker, self.is_circuit_open) = (Worker::new(self.pool), false);
        self.to_worker.clear();
        self.to_session.clear();
        self.fetching.clear();
        let all = (0..self.logs.len()).map(|index| TopicPartition::new("topic", index as i32));
        let target = all.map(|name| name.with_id(None)).collect();
        self.session.set_target(self.now(), target, |_| false);
    }

    /// The worker stops gracefully, and another one takes its place.
    pub fn restart(&mut self) {
        self.session.close(self.now(), Ok(()));
    }

    pub fn is_done(&self) -> bool {
        self.handled.len() + self.dead_letters.len() >= self.traffic.jobs
    }

    pub fn is_marked_as_outage(&self) -> bool {
        (self.commits.values()).any(|commit| commit.notes.circuit_open_ms.is_some())
    }

    /// Goes on until `end`, or until every job is done. `fails` gets the time and the job.
    pub fn run(&mut self, end: Duration, mut fails: impl FnMut(Duration, usize) -> bool) {
        while self.elapsed < end && !self.is_done() {
            self.write();
            self.step_session();
            self.step_worker(&mut fails);
            let now = self.now();
            let next_write = (self.written < self.traffic.jobs)
                .then(|| self.start.instant + self.traffic.interval * self.written as u32);
            let events = [
                Some(self.start.instant + end),
                next_write,
                self.session.next_deadline(),
                self.worker.next_event(now),
                self.to_worker.front().map(|message| message.0),
                self.to_session.front().map(|message| message.0),
            ];
            let next = events.into_iter().flatten().min().unwrap();
            assert!(next > now, "it would spin");
            self.elapsed = next - self.start.instant;
        }
    }

    fn write(&mut self) {
        while self.written < self.traffic.jobs
            && self.traffic.interval * self.written as u32 <= self.elapsed
        {
            let key = self.written % self.traffic.keys;
            let log = &mut self.logs[key % self.traffic.partitions];
            let position = FetchPosition {
                offset: log.len() as i64,
                leader_epoch: Some(0),
            };
            let record = Record::new(position, None, Some(&key.to_be_bytes()), None, &[]);
            log.push((record, self.written));
            self.written += 1;
        }
    }

    fn step_worker(&mut self, fails: &mut impl FnMut(Duration, usize) -> bool) {
        let now = self.now();
        let mut answers = Vec::new();
        while let Some((_, message)) = self.to_worker.pop_front_if(|it| it.0 <= now) {
            match message {
                Message::Revoking => answers.push(self.worker.release_waiting()),
                Message::Batch(batch) => {
                    let log = &self.logs[batch.partition.index as usize];
                    (self.worker).receive(now, &batch, |offset| log[offset as usize].1);
                }
            }
        }
        let mut done = Vec::new();
        answers.extend(self.worker.work(now, |jobs| {
            self.calls += 1;
            let culprit = jobs.iter().copied().find(|&job| fails(self.elapsed, job));
            done.extend(jobs.iter().filter(|_| culprit.is_none()));
            culprit
        }));
        for job in done {
            self.check_order(job);
            self.repeats += usize::from(self.handled.contains_key(&job));
            self.handled.entry(job).or_insert(self.elapsed);
        }
        (self.to_session).extend(answers.into_iter().map(|answer| (now + LATENCY, answer)));
    }

    /// A job follows the one before it in its partition or key. A repeat may only go back.
    fn check_order(&mut self, job: usize) {
        let Traffic {
            keys, partitions, ..
        } = self.traffic;
        let line = |job: usize| match self.config.order {
            Order::None => job,
            Order::Key => job % keys,
            Order::Partition => job % keys % partitions,
        };
        let latest = self.latest.insert(line(job), job);
        if self.config.order != Order::None {
            let mut between = latest.map_or(0, |latest| latest + 1)..job;
            // A dead letter stays settled when the records before it are repeated.
            let is_passed = |&other: &usize| {
                line(other) == line(job) && !self.dead_letters.contains_key(&other)
            };
            assert_eq!(between.find(is_passed), None, "job {job} has passed it");
        }
    }

    fn step_session(&mut self) {
        let now = self.now();
        while let Some((_, answer)) = self.to_session.pop_front_if(|it| it.0 <= now) {
            match answer {
                Answer::Ack(ids) => drop(self.session.ack(now, &ids, 0).unwrap()),
                Answer::Nack(nack) => drop(self.session.nack(now, &nack).unwrap()),
                Answer::Release(ids) => drop(self.session.release(now, &ids).unwrap()),
            }
        }
        loop {
            let actions = self.session.step(now, usize::MAX);
            let is_idle = actions.is_empty();
            actions.into_iter().for_each(|action| self.perform(action));
            if !self.fetch() && is_idle {
                return;
            }
        }
    }

    /// Returns whether the session has got any record.
    fn fetch(&mut self) -> bool {
        let (now, mut has_fetched) = (self.now(), false);
        // The partition that has been served least goes first.
        for (partition, next) in self.fetching.iter_mut().sorted_by_key(|(_, next)| **next) {
            let rest = self.logs[partition.index as usize][*next as usize..].iter();
            let records = Vec::from_iter(rest.take(FETCHED_RECORDS).map(|it| it.0.clone()));
            if !records.is_empty() && self.session.free_capacity() > 0 {
                *next += records.len() as i64;
                let event = ReaderEvent::Records(partition.clone(), records);
                self.session.on_fetched(now, event).unwrap();
                has_fetched = true;
            }
        }
        has_fetched
    }

    fn perform(&mut self, action: Action) {
        let now = self.now();
        match action {
            Action::Deliver(batch) => {
                let is_probe = batch.is_isolated && batch.deliveries().count() == 1;
                assert!(is_probe || !self.is_circuit_open);
                (self.to_worker).push_back((now + LATENCY, Message::Batch(batch)));
            }
            Action::Send(Event::Revoking(..)) => {
                self.to_worker.push_back((now + LATENCY, Message::Revoking));
            }
            Action::Notify(notice) => {
                let reason = notice.problem.reason;
                if [Reason::CircuitOpened, Reason::CircuitClosed].contains(&reason) {
                    self.is_circuit_open = !self.is_circuit_open;
                    assert_eq!(self.is_circuit_open, reason == Reason::CircuitOpened);
                    self.openings += usize::from(self.is_circuit_open);
                }
            }
            Action::Fetch(partition, Some(start)) => {
                self.fetching.insert(partition, start.position.offset);
            }
            Action::Fetch(partition, None) => drop(self.fetching.remove(&partition)),
            Action::ResolveStartOffsets(request, target) => {
                let starts = target.into_iter().map(|partition| {
                    let commit = self.commits.get(&partition.name.index);
                    StartOffset {
                        high_watermark: 0,
                        position: commit.map_or(FetchPosition::at(0), |commit| commit.position),
                        end_offset: self.logs[partition.name.index as usize].len() as i64,
                        is_committed: commit.is_some(),
                        progress: commit.map(|it| it.progress.clone()).unwrap_or_default(),
                        was_in_outage: commit.is_some_and(|it| it.notes.circuit_open_ms.is_some()),
                        tenure: None,
                        pauses: Default::default(),
                        group_pause: None,
                        notice: None,
                        partition,
                    }
                });
                (self.session).on_start_offsets(now, request, starts.collect());
            }
            Action::Commit(commits) => {
                for commit in commits {
                    self.check_commit(&commit);
                    self.commits.insert(commit.partition.name.index, commit);
                }
                self.session.on_commit_result(now, Ok(()));
            }
            Action::Forward(to, records) => {
                for failed in &records {
                    let log = &self.logs[failed.partition.name.index as usize];
                    let job = log[failed.offset as usize].1;
                    self.dead_letters.entry(job).or_insert(self.elapsed);
                }
                let outcomes = vec![ForwardOutcome::Stored; records.len()];
                self.session.on_forwarded(now, to, outcomes);
            }
            Action::End(outcome) => {
                assert_eq!(outcome, Ok(()));
                self.kill();
            }
            _ => {}
        }
    }

    fn check_commit(&self, commit: &Commit) {
        let index = commit.partition.name.index;
        let before = self.commits.get(&index).map_or(0, |it| it.position.offset);
        let in_map = commit.progress.settled.iter().cloned().flatten();
        for offset in BTreeSet::from_iter((before..commit.position.offset).chain(in_map)) {
            let job = self.logs[index as usize][offset as usize].1;
            assert!(self.handled.contains_key(&job) || self.dead_letters.contains_key(&job));
        }
    }
}
