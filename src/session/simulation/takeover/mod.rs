//! Seeded takeovers of one worker's place. Its receipts and commits pass through their real encodings,
//! and whatever is on its way when a stream breaks may be lost.

mod client;
mod topic;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use client::{Answer, Client, Journal};
use topic::{Topic, key_of, partition_of};

use super::{Seed, assert_fired, config, member};
use crate::{
    groups::CommitMetadata,
    kafka::ReaderEvent,
    model::{Assignor, NewRecord, Output, TopicPartition},
    session::{
        Blame, DeliveryConfig, Event, Nack, Order, RetrySchedule, Takeover,
        offsets::Recalled,
        shutting_down,
        state::{
            Action, Commit, OutputOutcome, RequestId, SessionState, TargetAssignment, WallClock,
        },
    },
};

const SEEDS: u64 = 200;
const FAULTY_TICKS: usize = 250;
const TICK: Duration = Duration::from_millis(30);
/// From a shutdown until the client leaves.
const MOVE: Duration = Duration::from_millis(600);
const HANDLERS: usize = 4;

/// One session, and what it has under way.
struct Instance {
    session: SessionState,
    events: VecDeque<Event>,
    fetching: BTreeMap<TopicPartition, usize>,
    lookups: Vec<(RequestId, TargetAssignment)>,
    commit: Option<Vec<Commit>>,
    outputs: Option<Vec<Vec<Output>>>,
    closed_at: Option<Instant>,
    has_ended: bool,
}

struct World {
    rng: fastrand::Rng,
    clock: WallClock,
    config: DeliveryConfig,
    /// Every third job's ack has outputs.
    has_outputs: bool,
    /// Only streams and instances fail, so no plain ack may be forgotten.
    is_exact: bool,
    topic: Topic,
    client: Client,
    instance: Option<Instance>,
    /// Whether the group still knows the last session's member.
    has_place: bool,
    old_journals: Vec<Journal>,
    /// The jobs that a commit may pass.
    done: BTreeSet<usize>,
    /// Jobs that a reset has made owed again, by the delivery id of a handler that had begun before.
    void_ids: BTreeSet<u64>,
    /// The last job that was begun in each key or partition.
    latest: BTreeMap<usize, usize>,
    happened: BTreeSet<&'static str>,
}

impl World {
    fn new(seed: u64, is_exact: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        fastrand::seed(seed);
        let config = DeliveryConfig {
            has_retry_policy: true,
            max_attempts: None,
            start_paused: false,
            order: [Order::None, Order::Key, Order::Partition][rng.usize(..3)],
            ..config(&mut rng)
        };
        Self {
            has_outputs: rng.bool(),
            clock: WallClock {
                instant: Instant::now(),
                since_1970: Duration::from_secs(1_800_000_000),
            },
            rng,
            config,
            is_exact,
            topic: Topic::new(),
            client: Client::default(),
            instance: None,
            has_place: false,
            old_journals: Vec::new(),
            done: BTreeSet::new(),
            void_ids: BTreeSet::new(),
            latest: BTreeMap::new(),
            happened: BTreeSet::new(),
        }
    }

    fn run(mut self) -> BTreeSet<&'static str> {
        for _ in 0..FAULTY_TICKS {
            self.topic.write(self.rng.usize(..10).saturating_sub(7));
            self.tick();
            self.strike();
        }
        for _ in 0..20_000 {
            self.tick();
            if self.topic.is_committed() {
                assert!(self.topic.jobs().is_subset(&self.done), "a job is lost");
                return self.happened;
            }
        }
        panic!("it stalls");
    }

    fn tick(&mut self) {
        self.clock.instant += TICK;
        self.clock.since_1970 += TICK;
        let closed_at = self.instance.as_ref().and_then(|it| it.closed_at);
        if closed_at.is_some_and(|at| self.clock.instant >= at + MOVE) {
            self.break_stream();
        }
        for _ in 0..6 {
            match self.rng.u8(..9) {
                0 if self.instance.is_none() => self.open(),
                0 | 1 => self.deliver_events(),
                2 => self.deliver_answers(),
                3 => self.fetch(),
                4 => self.finish_requests(),
                5 | 6 => self.begin_jobs(),
                _ => self.finish_job(),
            }
            self.step();
        }
    }

    fn strike(&mut self) {
        let now = self.clock.instant;
        // A place can be taken over once its first commit is stored.
        let has_tenure = |name| {
            let stored = self.topic.commits.get(name);
            stored.is_some_and(|it| CommitMetadata::read(&it.metadata).tenure.is_some())
        };
        if self.is_exact && !self.topic.logs.keys().all(has_tenure) {
            return;
        }
        match (self.rng.u8(..60), &mut self.instance) {
            (0..3, Some(_)) => self.break_stream(),
            (3, Some(instance)) => {
                self.happened.insert("a shutdown");
                instance.closed_at.get_or_insert(now);
                instance.session.close(now, Err(shutting_down()));
            }
            (4, _) => self.topic.elect(),
            (_, Some(_)) => {}
            _ if self.is_exact => {}
            (5..8, _) => {
                self.happened.insert("a truncation");
                self.topic.truncate(&mut self.rng);
            }
            (8..11, _) => {
                self.happened.insert("a reset");
                for job in self.topic.reset(&mut self.rng) {
                    self.done.remove(&job);
                    let running = self.client.running.iter().filter(|it| it.job == job);
                    self.void_ids.extend(running.map(|it| it.id));
                }
            }
            (11, _) => {
                self.happened.insert("a recreated topic");
                self.topic.recreate();
            }
            (12..14, _) => self.has_place = false,
            (14..17, _) if let Some(old) = self.rng.choice(&self.old_journals) => {
                self.happened.insert("a stale journal");
                self.client = Client::default();
                self.client.journal = old.clone();
                self.void_ids.clear();
            }
            _ => {}
        }
    }

    /// The instance dies, or it lives on without its client for a while.
    fn break_stream(&mut self) {
        self.client.on_stream_ended();
        self.old_journals.push(self.client.journal.clone());
        if let Some(instance) = self.instance.as_mut().filter(|_| self.rng.bool()) {
            instance.session.on_disconnect(self.clock.instant, Ok(()));
            for _ in 0..self.rng.u8(..3) {
                self.step();
                self.finish_requests();
            }
        }
        if self.rng.bool() {
            self.finish_requests();
        }
        self.instance = None;
    }

    fn open(&mut self) {
        let (now, takeover) = (self.clock.instant, self.client.open(&self.config));
        let is_held = takeover.partitions.values().any(|it| !it.held.is_empty());
        self.happened.extend(is_held.then_some("a held record"));
        let schedule = RetrySchedule([2 * TICK].into());
        let mut session = SessionState::new(member(), self.config, &schedule, self.clock);
        let place = ("worker".to_owned(), Assignor::CooperativeSticky);
        session.take_over(now, takeover, place, self.has_place);
        session.set_target(now, self.topic.partitions(), |_| false);
        self.has_place = true;
        self.instance = Some(Instance {
            session,
            events: VecDeque::new(),
            fetching: BTreeMap::new(),
            lookups: Vec::new(),
            commit: None,
            outputs: None,
            closed_at: None,
            has_ended: false,
        });
    }

    fn step(&mut self) {
        while let Some(instance) = self.instance.as_mut().filter(|it| !it.has_ended) {
            let actions = instance.session.step(self.clock.instant, usize::MAX);
            if actions.is_empty() {
                return;
            }
            actions.into_iter().for_each(|it| instance.perform(it));
        }
    }

    fn deliver_events(&mut self) {
        let Some(instance) = &mut self.instance else {
            return;
        };
        for event in (instance.events).drain(..self.rng.usize(..=instance.events.len())) {
            if let Event::Revoked { lost: true, .. } = event {
                assert!(!self.is_exact, "a partition is lost");
                self.happened.insert("a lost partition");
            }
            self.client.on_event(event);
        }
        if instance.has_ended && instance.events.is_empty() {
            self.break_stream();
        }
    }

    fn deliver_answers(&mut self) {
        let (Some(Instance { session, .. }), now) = (&mut self.instance, self.clock.instant) else {
            return;
        };
        let answers = &mut self.client.answers;
        for answer in answers.drain(..self.rng.usize(..=answers.len())) {
            match answer {
                Answer::Ack(id) => drop(session.ack(now, &[id], 0).unwrap()),
                Answer::Release(ids) => drop(session.release(now, &ids).unwrap()),
                Answer::Nack(id) => drop(session.nack(now, &nack(id)).unwrap()),
                Answer::AckWithOutputs(id, job) => {
                    (session.ack_with_outputs(now, vec![id], Ok(vec![output(job)]))).unwrap();
                }
            }
        }
    }

    fn fetch(&mut self) {
        let Some(instance) = &mut self.instance else {
            return;
        };
        for (partition, next) in &mut instance.fetching {
            let records = self.topic.logs[partition][*next..].iter();
            let records = Vec::from_iter(records.take(self.rng.usize(..8)).cloned());
            *next += records.len();
            let event = ReaderEvent::Records(partition.clone(), records);
            (instance.session.on_fetched(self.clock.instant, event)).unwrap();
        }
    }

    fn finish_requests(&mut self) {
        let (Some(instance), now) = (&mut self.instance, self.clock.instant) else {
            return;
        };
        let session = &mut instance.session;
        for (request, target) in std::mem::take(&mut instance.lookups) {
            let recalled = Recalled::of(session, &target);
            let starts =
                (target.into_iter()).map(|id| self.topic.start_offset(id, Some(&recalled)));
            session.on_start_offsets(now, request, starts.collect());
        }
        if let Some(lists) = instance.outputs.take() {
            let job = |list: &Vec<Output>| client::job_in(list[0].record.value.as_deref());
            self.done.extend(lists.iter().map(job));
            session.on_outputs_written(now, vec![OutputOutcome::Stored; lists.len()]);
        }
        if let Some(commits) = instance.commit.take() {
            for commit in commits {
                let passed = self.topic.store(commit);
                assert_eq!(passed.difference(&self.done).next(), None, "it is skipped");
            }
            session.on_commit_result(now, Ok(()));
        }
    }

    fn has_outputs(&self, job: usize) -> bool {
        self.has_outputs && job % 7 < 2
    }

    fn line_of(&self, job: usize) -> usize {
        match self.config.order {
            Order::None => job,
            Order::Key => key_of(job),
            Order::Partition => partition_of(job),
        }
    }

    fn begin_jobs(&mut self) {
        while self.client.running.len() < HANDLERS
            && let Some(job) = self.client.begin()
        {
            self.check_start(job);
        }
    }

    fn check_start(&mut self, job: usize) {
        let line = self.line_of(job);
        let is_beside = |other: &usize| self.line_of(*other) == line;
        let running = self.client.running.iter().map(|item| item.job);
        let rival = running.rev().skip(1).find(is_beside);
        assert!(
            rival.is_none_or(|rival| !self.topic.jobs().contains(&rival)),
            "{job} runs beside {rival:?}"
        );
        // Under partition order, the next record does not wait until outputs are stored.
        let is_eager = self.config.order == Order::Partition && self.has_outputs;
        if self.is_exact && !is_eager {
            let mut earlier = (0..job).filter(is_beside);
            assert_eq!(earlier.find(|it| !self.done.contains(it)), None, "{job}");
            let is_repeat = self.done.contains(&job);
            assert!(!is_repeat || self.has_outputs(job), "{job} came again");
            self.happened.extend(is_repeat.then_some("a repeat"));
            assert!(self.latest.insert(line, job) <= Some(job), "{job} is late");
        }
    }

    fn finish_job(&mut self) {
        let Some(place) = self.rng.choice(0..self.client.running.len()) else {
            return;
        };
        // Some handlers outlast several sessions.
        if self.client.running[place].job.is_multiple_of(13) && self.rng.u8(..12) > 0 {
            return;
        }
        let item = self.client.running.remove(place);
        if self.rng.u8(..10) == 0 {
            return self.client.nack(&item);
        }
        let has_outputs = self.has_outputs(item.job);
        if !has_outputs && !self.void_ids.remove(&item.id) {
            self.done.insert(item.job);
        }
        self.client.ack(&item, has_outputs);
    }
}

impl Instance {
    fn perform(&mut self, action: Action) {
        match action {
            Action::Deliver(batch) => self.events.push_back(Event::Batch(batch)),
            Action::Send(event) => self.events.push_back(event),
            Action::Revoked { partitions, lost } => {
                self.events.push_back(Event::Revoked { partitions, lost });
            }
            Action::Fetch(partition, None) => drop(self.fetching.remove(&partition)),
            Action::Fetch(partition, Some(start)) => {
                (self.fetching).insert(partition, start.position.offset as usize);
            }
            Action::ResolveStartOffsets(request, target) => self.lookups.push((request, target)),
            Action::Commit(commits) => assert!(self.commit.replace(commits).is_none()),
            Action::Produce(lists) => assert!(self.outputs.replace(lists).is_none()),
            Action::End(_) => self.has_ended = true,
            _ => {}
        }
    }
}

fn nack(id: u64) -> Nack {
    Nack {
        blame: Blame::Each,
        ids: vec![id],
        delay: None,
        reason: "no".into(),
        dead_letter: false,
    }
}

fn output(job: usize) -> Output {
    Output {
        encode: None,
        topic: "output".into(),
        record: NewRecord {
            key: None,
            value: Some(job.to_be_bytes().to_vec().into()),
            headers: Vec::new(),
            partition: None,
            timestamp_ms: None,
        },
    }
}

fn for_each_seed(is_exact: bool) -> BTreeSet<&'static str> {
    let run = |seed: Seed| World::new(seed.0, is_exact).run();
    (0..SEEDS).map(Seed).flat_map(run).collect()
}

#[test]
fn takeovers_keep_the_order_and_repeat_only_what_had_outputs() {
    let expected = ["a held record", "a shutdown", "a repeat"];
    assert_fired(&for_each_seed(true), &expected);
}

#[test]
fn a_journal_that_no_longer_holds_skips_nothing() {
    let expected = [
        "a truncation",
        "a reset",
        "a recreated topic",
        "a stale journal",
        "a lost partition",
    ];
    assert_fired(&for_each_seed(false), &expected);
}

#[test]
fn damaged_receipts_are_refused_or_read_and_never_crash_a_session() {
    let mut outcomes = BTreeSet::new();
    for seed in (0..40).map(Seed) {
        let mut world = World::new(seed.0, true);
        world.topic.write(60);
        (0..30).for_each(|_| world.tick());
        let sound = world.client.journal.clone();
        for _ in 0..100 {
            let mut journal = sound.clone();
            for _ in 0..world.rng.u8(1..4) {
                let at = world.rng.usize(..=journal.receipts.len());
                let end = (at + world.rng.usize(..3)).min(journal.receipts.len());
                let byte = [0xff, world.rng.u8(..8), world.rng.u8(..)][world.rng.usize(..3)];
                let count = [0, 1, 1, 8][world.rng.usize(..4)];
                journal.receipts.splice(at..end, vec![byte; count]);
            }
            let answers = (&journal.acked_ids[..], &[][..]);
            let is_read = Takeover::read(&journal.receipts, answers, &world.config).is_some();
            outcomes.insert(is_read);
            if is_read {
                world.client = Client::default();
                world.client.journal = journal;
                world.open();
                // What a client wrongly says that it has finished is its own loss.
                world.done.extend(world.topic.jobs());
                for act in [World::finish_requests, World::fetch, World::deliver_events] {
                    world.step();
                    act(&mut world);
                }
            }
        }
    }
    assert_eq!(outcomes.len(), 2);
}
