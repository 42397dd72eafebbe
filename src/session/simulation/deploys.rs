//! Seeded restarts of one worker, whose progress passes through the real commit metadata and a
//! retry topic.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{Seed, assert_fired, config, member};
use crate::{
    groups::{CommitMetadata, own_topics::RetryTopicCheck, progress_map},
    kafka::ReaderEvent,
    model::{
        AclFilter, FetchPosition, HeaderRef, Record, StoredOffset, TopicId, TopicPartition,
        retry_record,
    },
    session::{
        Blame, Delivery, DeliveryConfig, Nack, Order, Retries, RetrySchedule,
        state::{
            Action, Destination, FailedRecord, ForwardOutcome, ReadScope, SessionState,
            StartOffset, WallClock,
        },
    },
};

const SEEDS: u64 = 150;
const RECORDS: i64 = 60;
const TICK: Duration = Duration::from_millis(100);
const BACKOFF: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(3)];

/// What has become of one record of the topic.
#[derive(Default)]
struct Outcome {
    failures: u32,
    due: Option<Instant>,
    is_acked: bool,
}

struct Deploys {
    rng: fastrand::Rng,
    clock: WallClock,
    config: DeliveryConfig,
    retries: Retries,
    /// Kills and small commits may repeat records, and forget their attempts.
    is_exact: bool,
    max_metadata_bytes: usize,
    logs: BTreeMap<TopicPartition, Vec<Record>>,
    commits: BTreeMap<TopicPartition, StoredOffset>,
    outcomes: BTreeMap<i64, Outcome>,
    session: SessionState,
    fetching: BTreeMap<TopicPartition, i64>,
    /// Delivery ids, and offsets in the topic.
    in_flight: Vec<(u64, i64)>,
    writing: Option<Vec<FailedRecord>>,
    has_ended: bool,
    happened: BTreeSet<&'static str>,
}

fn topic() -> TopicPartition {
    TopicPartition::new("topic", 0)
}

fn append(log: &mut Vec<Record>, key: Option<&[u8]>, headers: &[HeaderRef]) {
    let position = FetchPosition {
        offset: log.len() as i64,
        leader_epoch: Some(log.len() as i32 / 25),
    };
    log.push(Record::new(position, None, key, None, headers));
}

fn new_session(config: DeliveryConfig, retries: &Retries, clock: WallClock) -> SessionState {
    let mut session = SessionState::new(member(), config, &retries.schedule, clock);
    session.set_readable(AclFilter::default());
    session.set_scope(ReadScope {
        group: Some("group".into()),
        named_retry_topic: retries.topic.clone(),
        retry_topics: retries.topic.iter().cloned().collect(),
        ..ReadScope::default()
    });
    session.set_retry_topic_check(RetryTopicCheck {
        max_delay: Duration::MAX,
        safe_sources: (retries.topic.iter())
            .flat_map(|name| [name.clone(), topic().topic])
            .collect(),
        ..RetryTopicCheck::default()
    });
    session
}

impl Deploys {
    fn new(seed: u64, is_exact: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let config = DeliveryConfig {
            has_retry_policy: true,
            max_attempts: None,
            start_paused: false,
            ..config(&mut rng)
        };
        let retries = Retries {
            schedule: RetrySchedule(BACKOFF.into()),
            topic: (rng.u8(..4) > 0).then(|| "retries".into()),
        };
        let mut logs = BTreeMap::from([(topic(), Vec::new())]);
        for _ in 0..RECORDS {
            let key = [rng.u8(..6)];
            append(
                logs.get_mut(&topic()).unwrap(),
                (key[0] > 2).then_some(&key),
                &[],
            );
        }
        for index in (0..2).filter(|_| retries.topic.is_some()) {
            logs.insert(TopicPartition::new("retries", index), Vec::new());
        }
        let clock = WallClock {
            instant: Instant::now(),
            since_1970: Duration::from_micros(1_800_000_000_000_000 + rng.u64(..1_000_000)),
        };
        Self {
            session: new_session(config, &retries, clock),
            max_metadata_bytes: if is_exact { 4096 } else { rng.usize(..200) },
            rng,
            clock,
            config,
            retries,
            is_exact,
            logs,
            commits: BTreeMap::new(),
            outcomes: (0..RECORDS)
                .map(|offset| (offset, Outcome::default()))
                .collect(),
            fetching: BTreeMap::new(),
            in_flight: Vec::new(),
            writing: None,
            has_ended: true,
            happened: BTreeSet::new(),
        }
    }

    fn run(mut self) -> BTreeSet<&'static str> {
        for _ in 0..20_000 {
            self.tick();
            let is_committed = |(partition, log): (&TopicPartition, &Vec<Record>)| {
                (self.commits.get(partition))
                    .is_some_and(|stored| stored.position.offset == log.len() as i64)
            };
            if self.logs.iter().all(is_committed) {
                assert!(
                    self.outcomes.values().all(|outcome| outcome.is_acked),
                    "a record is lost"
                );
                return self.happened;
            }
        }
        panic!("it stalls");
    }

    fn tick(&mut self) {
        self.clock.instant += TICK;
        self.clock.since_1970 += TICK;
        let now = self.clock.instant;
        if self.has_ended {
            self.open();
        }
        for (partition, next) in &mut self.fetching {
            let records = self.logs[partition][*next as usize..]
                .iter()
                .take(self.rng.usize(..20));
            let records = Vec::from_iter(records.cloned());
            *next += records.len() as i64;
            let event = ReaderEvent::Records(partition.clone(), records);
            self.session.on_fetched(now, event).unwrap();
        }
        self.step();
        self.answer();
        self.write();
        match self.rng.u8(..40) {
            0 | 1 => self.session.close(now, Ok(())),
            2 if !self.is_exact => {
                self.happened.insert("a kill");
                return self.has_ended = true;
            }
            3 if let Some(log) = self.logs.get_mut(&TopicPartition::new("retries", 0)) => {
                append(log, None, &[]);
            }
            _ => {}
        }
        self.step();
    }

    fn open(&mut self) {
        self.has_ended = false;
        self.fetching.clear();
        self.in_flight.clear();
        self.writing = None;
        self.session = new_session(self.config, &self.retries, self.clock);
        let all = self.logs.keys().map(|name| name.with_id(TopicId::new(1)));
        (self.session).set_target(self.clock.instant, all.collect(), |_| false);
        self.step();
    }

    /// A closing worker answers everything, and otherwise some of it.
    fn answer(&mut self) {
        let now = self.clock.instant;
        let is_closing = self.session.is_closing();
        let answered = self
            .in_flight
            .extract_if(.., |_| is_closing || self.rng.bool());
        for (id, offset) in Vec::from_iter(answered) {
            let outcome = self.outcomes.get_mut(&offset).unwrap();
            if self.rng.u8(..3) > 0 {
                outcome.is_acked = true;
                assert_eq!(self.session.ack(now, &[id], 0), Ok(Vec::new()));
                continue;
            }
            outcome.failures += 1;
            outcome.due = Some(now + self.retries.schedule.delay(outcome.failures));
            let nack = Nack {
                blame: Blame::Each,
                ids: vec![id],
                delay: None,
                reason: "no".into(),
                dead_letter: false,
            };
            assert_eq!(self.session.nack(now, &nack).unwrap().records.len(), 1);
        }
    }

    fn write(&mut self) {
        let Some(records) = self.writing.take() else {
            return;
        };
        let store = |failed: FailedRecord| {
            if self.rng.u8(..5) == 0 {
                return ForwardOutcome::Failed("refused".into());
            }
            let headers = [
                ("format", "1".to_owned()),
                ("topic", failed.partition.name.topic.to_string()),
                ("partition", "0".into()),
                ("offset", failed.offset.to_string()),
                ("group", "group".into()),
                ("attempts", failed.attempts.to_string()),
                ("due_ms", failed.due_ms.unwrap().to_string()),
            ];
            let headers =
                headers.map(|(name, value)| (format!("{}{name}", retry_record::PREFIX), value));
            let headers = headers
                .each_ref()
                .map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
            let partition = TopicPartition::new("retries", (failed.attempts > 1).into());
            append(
                self.logs.get_mut(&partition).unwrap(),
                failed.record.key(),
                &headers,
            );
            ForwardOutcome::Stored
        };
        let outcomes = records.into_iter().map(store).collect();
        (self.session).on_forwarded(self.clock.instant, Destination::Retries, outcomes);
    }

    fn step(&mut self) {
        while !self.has_ended {
            let actions = self.session.step(self.clock.instant, usize::MAX);
            if actions.is_empty() {
                return;
            }
            actions.into_iter().for_each(|action| self.perform(action));
        }
    }

    fn perform(&mut self, action: Action) {
        let now = self.clock.instant;
        match action {
            Action::Deliver(batch) => batch.deliveries().for_each(|one| self.receive(one)),
            Action::Fetch(partition, None) => drop(self.fetching.remove(&partition)),
            Action::Fetch(partition, Some(start)) => {
                self.fetching.insert(partition, start.position.offset);
            }
            Action::ResolveStartOffsets(request, target) => {
                let starts = target.into_iter().map(|partition| {
                    let stored = self.commits.get(&partition.name);
                    StartOffset {
                        high_watermark: 0,
                        was_in_outage: false,
                        tenure: None,
                        position: stored.map_or(FetchPosition::at(0), |stored| stored.position),
                        end_offset: self.logs[&partition.name].len() as i64,
                        is_committed: stored.is_some(),
                        progress: (stored.map(|stored| progress_map(stored, partition.topic_id)))
                            .unwrap_or_default(),
                        pauses: Default::default(),
                        group_pause: None,
                        notice: None,
                        partition,
                    }
                });
                self.session
                    .on_start_offsets(now, request, starts.collect());
            }
            Action::Commit(commits) => {
                for commit in commits {
                    let metadata = CommitMetadata::of_topic(commit.partition.topic_id);
                    let (stored, left_out) = metadata.with_map(
                        commit.position,
                        &commit.progress,
                        self.max_metadata_bytes,
                    );
                    self.happened
                        .extend((!left_out.is_empty()).then_some("a map that was cut"));
                    self.commits.insert(commit.partition.name, stored);
                }
                self.session.on_commit_result(now, Ok(()));
            }
            Action::Forward(_, records) => assert!(self.writing.replace(records).is_none()),
            Action::Notify(notice) => drop(self.happened.insert(notice.problem.reason.name())),
            Action::End(outcome) => self.has_ended = outcome.map(|()| true).unwrap(),
            _ => {}
        }
    }

    fn receive(&mut self, delivery: Delivery) {
        let origin = delivery.origin.as_ref().map(|origin| origin.offset);
        self.happened
            .extend(origin.map(|_| "a record from the retry topic"));
        let offset = origin.unwrap_or(delivery.record.position.offset);
        let log = &self.logs[&topic()];
        let key = delivery.record.key();
        assert_eq!(key, log[offset as usize].key());
        let outcome = &self.outcomes[&offset];
        if self.is_exact {
            let is_in_flight = self.in_flight.iter().any(|sent| sent.1 == offset);
            assert!(!outcome.is_acked && !is_in_flight, "{offset} came again");
            assert!(Some(self.clock.instant) >= outcome.due, "{offset} is early");
            assert_eq!(delivery.retries, outcome.failures);
        }
        let is_ordered = self.config.order == Order::Key && key.is_some();
        for earlier in log[..offset as usize]
            .iter()
            .filter(|earlier| is_ordered && earlier.key() == key)
        {
            assert!(
                self.outcomes[&earlier.position.offset].is_acked,
                "{offset} passed its key"
            );
        }
        self.in_flight.push((delivery.id, offset));
    }
}

fn for_each_seed(is_exact: bool) -> BTreeSet<&'static str> {
    let run = |seed: Seed| Deploys::new(seed.0, is_exact).run();
    (0..SEEDS).map(Seed).flat_map(run).collect()
}

#[test]
fn clean_restarts_repeat_nothing_and_keep_attempts_and_due_times() {
    let expected = [
        "a record from the retry topic",
        "RETRY_TOPIC_FAILED",
        "FOREIGN_RECORD",
    ];
    assert_fired(&for_each_seed(true), &expected);
}

#[test]
fn kills_and_small_commits_lose_nothing() {
    assert_fired(&for_each_seed(false), &["a kill", "a map that was cut"]);
}
