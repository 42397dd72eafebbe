//! Seeded schedules of several members and their coordinator, over a network that delays and loses.
//!
//! At every step, no partition has two owners that the coordinator counts as members, and none that
//! could both commit it. Once the faults end, every partition has one.

mod classic_group;
mod consumer_group;
mod network;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use classic_group::ClassicGroup;
use consumer_group::ConsumerGroup;
use itertools::Itertools;
use network::{CallId, REBALANCE_TIMEOUT, Replies, SESSION_TIMEOUT};

use super::{
    messages::Request,
    standing::{MemberConfig, MemberEvent, Predecessor},
    state::MemberState,
};
use crate::{
    kafka::{Fault, settings::MemberSettings},
    model::{AssignedPartition, Assignor, TopicName, TopicPartition, topics_hash},
};

const SEEDS: u64 = 200;
const TICK: Duration = Duration::from_millis(100);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
/// Long enough for every member that has died to expire, and for the rounds that follow.
const RECOVERY_TICKS: usize = 700;
const WORKERS: usize = 4;

/// A member, and the session that it belongs to.
struct Process {
    worker: usize,
    state: MemberState,
    /// The partitions that its session reads or drains.
    owned: BTreeSet<i32>,
    assigned: BTreeSet<i32>,
    /// It neither sends nor hears anything before then.
    frozen_until: Instant,
    /// Its client has gone to a successor.
    is_abandoned: bool,
}

struct Call {
    process: u64,
    request: Request,
    deadline: Instant,
}

struct World {
    rng: fastrand::Rng,
    now: Instant,
    assignor: Assignor,
    partition_count: i32,
    is_faulty: bool,
    classic: ClassicGroup,
    consumer: ConsumerGroup,
    last_id: u64,
    processes: BTreeMap<u64, Process>,
    calls: BTreeMap<CallId, Call>,
    /// On their way to the coordinator.
    requests: Vec<CallId>,
    replies: Replies,
    happened: BTreeSet<&'static str>,
}

fn topics() -> BTreeSet<TopicName> {
    ["topic".into()].into()
}

fn index_of(partition: &AssignedPartition) -> i32 {
    match partition {
        AssignedPartition::Named(name) => name.index,
        AssignedPartition::ById((_, index)) => *index,
    }
}

/// The last worker is a dynamic member.
fn instance_id(worker: usize) -> Option<String> {
    (worker < WORKERS - 1).then(|| format!("worker{worker}"))
}

impl World {
    fn new(seed: u64) -> Self {
        use Assignor::*;
        fastrand::seed(seed);
        Self {
            rng: fastrand::Rng::with_seed(seed),
            now: Instant::now(),
            assignor: [CooperativeSticky, Range, RoundRobin, Broker][seed as usize % 4],
            partition_count: 5,
            is_faulty: false,
            classic: ClassicGroup::default(),
            consumer: ConsumerGroup::default(),
            last_id: 0,
            processes: BTreeMap::new(),
            calls: BTreeMap::new(),
            requests: Vec::new(),
            replies: Replies::default(),
            happened: BTreeSet::new(),
        }
    }

    fn process_of(&mut self, worker: usize) -> Option<&mut Process> {
        (self.processes.values_mut()).find(|it| it.worker == worker && !it.is_abandoned)
    }

    /// The worker opens a session, which takes the place of any earlier one.
    fn open(&mut self, worker: usize) {
        let inherited = self.process_of(worker).map(|process| {
            process.is_abandoned = true;
            std::mem::take(&mut process.owned)
        });
        let instance_id = instance_id(worker);
        let holder = (self.classic.holder_of(instance_id.as_deref()))
            .or(self.consumer.holder_of(instance_id.as_deref()));
        let names = (inherited.into_iter().flatten()).map(|it| TopicPartition::new("topic", it));
        let predecessor = holder.map(|member_id| Predecessor {
            member_id,
            topics_hash: self.classic.is_stable().then(|| topics_hash(&topics())),
            partitions: names.collect(),
        });
        let config = MemberConfig {
            assignor: Some(self.assignor),
            instance_id,
            settings: MemberSettings {
                session_timeout: SESSION_TIMEOUT,
                heartbeat_interval: Duration::from_millis(500),
                rebalance_timeout: REBALANCE_TIMEOUT,
                remote_assignor: None,
                rack: String::new(),
            },
        };
        let mut state = MemberState::new(self.now, config, predecessor);
        state.subscribe(self.now, topics(), false);
        let process = Process {
            worker,
            state,
            owned: BTreeSet::new(),
            assigned: BTreeSet::new(),
            frozen_until: self.now,
            is_abandoned: false,
        };
        self.last_id += 1;
        self.processes.insert(self.last_id, process);
        self.set_partition_count(self.partition_count);
    }

    fn set_partition_count(&mut self, count: i32) {
        self.partition_count = count;
        for process in self.processes.values_mut() {
            process.state.set_partition_counts(Arc::new(move |_| count));
        }
    }

    fn tick(&mut self) {
        self.now += TICK;
        self.classic.advance(self.now, &mut self.replies);
        self.consumer.advance(self.now, self.partition_count);
        for id in Vec::from_iter(self.processes.keys().copied()) {
            self.run_process(id);
        }
        for call in std::mem::take(&mut self.requests) {
            match self.fate() {
                Fate::Late => self.requests.push(call),
                Fate::Lost => self.replies.refuse(call, Fault::Retriable),
                Fate::Arrives => self.serve(call),
            }
        }
        let overdue = self.calls.iter().filter(|(_, it)| self.now >= it.deadline);
        overdue.for_each(|(&call, _)| self.replies.refuse(call, Fault::Retriable));
        for (id, answer) in std::mem::take(&mut self.replies.0) {
            let fate = self.fate();
            let process = (self.calls.get(&id)).and_then(|it| self.processes.get_mut(&it.process));
            match (process, fate) {
                (None, _) => drop(self.calls.remove(&id)),
                (_, Fate::Lost) => drop(self.happened.insert("a lost answer")),
                (Some(process), Fate::Arrives) if self.now >= process.frozen_until => {
                    let request = self.calls.remove(&id).unwrap().request;
                    process.state.on_answer(self.now, &request, answer);
                }
                _ => self.replies.0.push((id, answer)),
            }
        }
        self.check_owners();
    }

    fn fate(&mut self) -> Fate {
        match self.rng.u8(..30) {
            0 if self.is_faulty => Fate::Lost,
            1..8 => Fate::Late,
            _ => Fate::Arrives,
        }
    }

    fn serve(&mut self, id: CallId) {
        let Some(call) = self.calls.get(&id) else {
            return;
        };
        let Some(process) = self.processes.get(&call.process) else {
            return;
        };
        let instance_id = process.state.standing.config.instance_id.as_deref();
        match &call.request {
            Request::FullHeartbeat {
                generation, owned, ..
            } => match (self.consumer).heartbeat(self.now, instance_id, generation, owned) {
                Ok(answer) => self.replies.answer(id, answer),
                Err(fault) => self.replies.refuse(id, fault),
            },
            request => {
                (self.classic).handle(self.now, (id, instance_id), request, &mut self.replies)
            }
        }
    }

    fn run_process(&mut self, id: u64) {
        let (now, process) = (self.now, self.processes.get_mut(&id).unwrap());
        if now < process.frozen_until {
            return;
        }
        while let Some(request) = process.state.next_request(now) {
            self.last_id += 1;
            self.requests.push(self.last_id);
            let call = Call {
                process: id,
                deadline: now + request.held_for().unwrap_or(ATTEMPT_TIMEOUT),
                request,
            };
            self.calls.insert(self.last_id, call);
        }
        assert!(process.state.next_deadline(now).is_none_or(|at| at > now));
        match process.state.standing.poll() {
            Ok(Some(MemberEvent::Assignment { partitions, lost })) if !process.is_abandoned => {
                self.happened.extend(lost.then_some("a loss"));
                process.owned.retain(|_| !lost);
                process.assigned = partitions.iter().map(index_of).collect();
                process.owned.extend(&process.assigned);
            }
            Ok(_) => {}
            Err(_) => {
                self.happened.insert("a lost place");
                process.end(now, false);
            }
        }
        // A drain takes a while.
        if !process.is_abandoned && process.owned != process.assigned && self.rng.u8(..5) == 0 {
            process.owned = process.assigned.clone();
            process.state.release(now);
        }
        if process.state.has_left() {
            self.processes.remove(&id);
        }
    }

    fn check_owners(&self) {
        let is_member = |it: &&Process| {
            let id = it.state.id();
            (self.classic.has(id) || self.consumer.has(id)) && !it.state.standing.was_lost
        };
        let members = self.processes.values().filter(is_member);
        let owned = members.flat_map(|process| &process.owned);
        assert_eq!(owned.duplicates().next(), None, "it has two owners");
        let may_commit = |process: &&Process| {
            (process.state.generation()).is_some_and(|it| {
                self.classic.accepts_commit(&it) || self.consumer.accepts_commit(&it)
            })
        };
        let owned = (self.processes.values().filter(may_commit)).flat_map(|it| &it.owned);
        assert_eq!(owned.duplicates().next(), None, "two can commit it");
    }

    fn strike(&mut self) {
        let (now, worker) = (self.now, self.rng.usize(..WORKERS));
        let (choice, span) = (self.rng.u8(..150), TICK * self.rng.u32(..200));
        match (choice, self.process_of(worker)) {
            (0..20, None) => self.open(worker),
            (0, Some(process)) => process.frozen_until = now + span,
            (1 | 2, Some(process)) => {
                process.end(now, choice == 1 && instance_id(worker).is_some())
            }
            (3 | 4, Some(_)) => {
                self.happened.insert("a takeover");
                self.open(worker);
                // The predecessor's instance has died, or finds that its client is gone.
                self.end_abandoned(worker, choice == 3);
            }
            (5, _) => self.set_partition_count((self.partition_count + 1).min(9)),
            _ => {}
        }
    }

    fn end_abandoned(&mut self, worker: usize, has_died: bool) {
        self.processes.retain(|_, process| {
            let is_it = process.worker == worker && process.is_abandoned;
            if is_it {
                process.end(self.now, false);
            }
            !(is_it && has_died)
        });
    }

    /// Every worker runs, and the network loses nothing.
    fn recover(&mut self) {
        for _ in 0..RECOVERY_TICKS {
            for worker in 0..WORKERS {
                if self.process_of(worker).is_none() {
                    self.open(worker);
                }
            }
            self.tick();
        }
    }

    fn shares(&mut self) -> Vec<BTreeSet<i32>> {
        Vec::from_iter((0..WORKERS).map(|it| self.process_of(it).unwrap().owned.clone()))
    }

    fn assert_settled(&mut self) {
        let shares = self.shares();
        let owned = shares.iter().flatten().copied().sorted();
        assert!(owned.eq(0..self.partition_count), "{shares:?}");
        let (least, most) = (shares.iter().map(BTreeSet::len).minmax().into_option()).unwrap();
        assert!(most <= least + 1, "{shares:?}");
    }
}

#[derive(Clone, Copy)]
enum Fate {
    Arrives,
    Late,
    Lost,
}

impl Process {
    fn end(&mut self, now: Instant, keeps_place: bool) {
        (self.is_abandoned, self.owned) = (true, BTreeSet::new());
        self.state.retire();
        self.state.leave(now, keeps_place);
    }
}

fn for_each_seed(play: impl Fn(&mut World)) -> BTreeSet<&'static str> {
    let run = |seed| {
        println!("seed {seed}");
        let mut world = World::new(seed);
        play(&mut world);
        world.happened
    };
    (0..SEEDS).flat_map(run).collect()
}

#[test]
fn a_partition_never_has_two_owners_and_has_one_once_faults_end() {
    let happened = for_each_seed(|world| {
        world.is_faulty = true;
        for _ in 0..1500 {
            world.strike();
            world.tick();
        }
        world.is_faulty = false;
        world.recover();
        world.assert_settled();
    });
    let expected = ["a loss", "a lost answer", "a lost place", "a takeover"];
    assert_eq!(happened, expected.into());
}

#[test]
fn a_takeover_moves_nothing_and_its_predecessor_never_comes_back() {
    let happened = for_each_seed(|world| {
        world.recover();
        let state = |it: &mut World| (it.shares(), it.classic.generation, it.consumer.epoch);
        let before = state(world);
        for worker in 0..WORKERS - 1 {
            // It wakes at any time, and does not know that its client is gone.
            let wakes_at = world.now + TICK * world.rng.u32(..150);
            world.process_of(worker).unwrap().frozen_until = wakes_at;
            world.open(worker);
            (0..50).for_each(|_| world.tick());
            assert_eq!(state(world), before);
        }
        (0..200).for_each(|_| world.tick());
        assert_eq!((state(world), world.processes.len()), (before, WORKERS));
    });
    assert_eq!(happened, ["a lost place"].into());
}
