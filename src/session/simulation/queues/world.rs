//! Two workers of one queue, and the schedule of all that happens to them.
//!
//! Time moves in ticks, and each tick takes every request and write a step further. So only a worker
//! that the schedule has frozen or cut off can be too slow to keep its locks.

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use super::{
    brokers::{CUT_OFF, FROZEN},
    share_group::{Lock, ShareGroup},
    worker::Worker,
};
use crate::session::{
    DeliveryConfig, Scope,
    simulation::{
        cluster::{Cluster, DEAD_LETTERS, INPUTS, OUTPUTS, Shared},
        driver::Pace,
    },
};

const WORKERS: usize = 2;
const TICK: Duration = Duration::from_millis(150);
/// The member id of a share consumer that is not one of our sessions.
pub const NATIVE_WORKER: usize = usize::MAX;

/// More causes for which Kafka may drop a record.
pub const KILLED: &str = "a drop after a kill";
pub const BY_NATIVE_WORKER: &str = "a drop by another client";
pub const NO_DEAD_LETTER_TOPIC: &str = "a drop at a drain without a dead-letter topic";

/// A frozen worker does nothing. One that is cut off runs on, but reaches no broker.
#[derive(Clone, Copy)]
struct Outage {
    is_frozen: bool,
    until: Instant,
}

pub struct World {
    pub cluster: Shared<Cluster>,
    pub group: Shared<ShareGroup>,
    config: DeliveryConfig,
    pub workers: Vec<Worker>,
    outages: [Option<Outage>; WORKERS],
    session_count: usize,
}

impl World {
    pub fn new(cluster: Cluster, mut group: ShareGroup, config: DeliveryConfig) -> Self {
        group.follow_topics(&cluster);
        let (cluster, group) = (Rc::new(RefCell::new(cluster)), Rc::new(RefCell::new(group)));
        Self {
            workers: Vec::from_iter(
                (0..WORKERS).map(|id| Worker::new(&cluster, &group, id, config)),
            ),
            outages: [None; WORKERS],
            session_count: WORKERS,
            cluster,
            group,
            config,
        }
    }

    fn pick(&self, count: usize) -> usize {
        self.cluster.borrow_mut().rng.usize(..count)
    }

    pub fn with_kafka(&self, change: impl FnOnce(&mut Cluster, &mut ShareGroup)) {
        let (cluster, group) = (
            &mut *self.cluster.borrow_mut(),
            &mut *self.group.borrow_mut(),
        );
        change(cluster, group);
        group.follow_topics(cluster);
    }

    /// One thing happens, good or bad.
    pub fn random_event(&mut self) {
        let at = self.pick(WORKERS);
        let outage = self.outages[at];
        match self.pick(100) {
            0..20 => return self.tick(),
            20..24 => return self.cluster.borrow_mut().add_jobs(),
            24..28 => return self.kafka_event(),
            _ if outage.is_some_and(|outage| outage.is_frozen) => return,
            28..46 if self.cluster.borrow().now() < self.workers[at].busy_until => {}
            28..46 => self.workers[at].driver.answer(),
            46..52 => self.workers[at].decode(1),
            52..57 => self.worker_event(at),
            _ if outage.is_some() => return,
            57..70 => self.workers[at].driver.advance_writes(Pace::AnyOne),
            70..76 => self.workers[at].heartbeat(),
            _ => self.workers[at].advance_requests(Pace::AnyOne),
        }
        self.step(at);
    }

    fn kafka_event(&mut self) {
        self.with_kafka(|cluster, group| {
            let Some(partition) = cluster.any_input() else {
                return cluster.create_missing_topics();
            };
            let id = partition.id().unwrap();
            match cluster.rng.u8(..16) {
                0 => group.move_leader(id),
                1 => cluster.expire(&partition),
                2 => {
                    let names = [INPUTS[1], OUTPUTS, DEAD_LETTERS];
                    let name = cluster.rng.choice(names).unwrap();
                    cluster.delete_topic(name);
                }
                3 | 4 => {
                    let mut locks = Vec::from_iter(group.locks());
                    if let Some((_, lock)) = cluster.rng.choice(&mut locks) {
                        cluster.happened.insert("a lock that expired");
                        (lock.until, lock.excuse) = (cluster.now(), Some(FROZEN));
                    }
                    let now = cluster.now();
                    group.release(cluster, |lock| lock.until <= now);
                }
                5..8 => _ = group.acquire(cluster, (NATIVE_WORKER, Some(BY_NATIVE_WORKER)), id, 3),
                8..12 => group.answer_as(cluster, NATIVE_WORKER),
                _ => cluster.create_missing_topics(),
            }
        });
    }

    fn worker_event(&mut self, at: usize) {
        let now = self.cluster.borrow().now();
        let (event, millis) = (self.pick(32), self.pick(20_000));
        let worker = &mut self.workers[at];
        let session = &mut worker.driver.session;
        match event {
            0..3 => session.close(now, Ok(())),
            3..6 => session.on_disconnect(now, Ok(())),
            6 => {
                let id = worker.id;
                (self.group.borrow_mut()).excuse(KILLED, |lock| lock.member == id);
                self.restart(at);
            }
            7 => {
                self.outages[at] = Some(Outage {
                    is_frozen: millis % 2 == 0,
                    until: now + Duration::from_millis(millis as u64),
                });
            }
            8 | 9 => worker.topic_count = 1,
            10..14 => worker.topic_count = INPUTS.len(),
            14 => session.set_paused(&Scope::All, true).unwrap(),
            15..22 => session.set_paused(&Scope::All, false).unwrap(),
            22 => worker.busy_until = now + Duration::from_millis(2 * millis as u64),
            _ => worker.ask_commit(),
        }
    }

    pub fn tick(&mut self) {
        self.cluster.borrow_mut().wait(TICK);
        let now = self.cluster.borrow().now();
        for at in 0..WORKERS {
            let outage = self.outages[at];
            self.outages[at].take_if(|outage| outage.until <= now);
            let worker = &mut self.workers[at];
            if self.outages[at].is_none() {
                worker.advance_requests(Pace::All);
                worker.driver.advance_writes(Pace::All);
                worker.decode(usize::MAX);
            }
            // The requests that an outage has held up reach Kafka in the tick that ends it.
            if let Some(outage) = outage {
                let excuse = if outage.is_frozen { FROZEN } else { CUT_OFF };
                (self.group.borrow_mut()).excuse(excuse, |lock| lock.member == worker.id);
            }
            if worker.driver.session.has_drains()
                && !self.cluster.borrow().topics.contains_key(DEAD_LETTERS)
            {
                let is_held = |lock: &Lock| lock.member == worker.id;
                (self.group.borrow_mut()).excuse(NO_DEAD_LETTER_TOPIC, is_held);
            }
            if self.outages[at].is_none_or(|outage| !outage.is_frozen) {
                self.step(at);
            }
        }
        self.with_kafka(|cluster, group| {
            for (key, lock) in group.locks().filter(|(_, lock)| lock.until <= now) {
                assert!(lock.excuse.is_some(), "the lock on {key:?} was not renewed");
            }
            group.release(cluster, |lock| lock.until <= now);
        });
    }

    fn step(&mut self, at: usize) {
        self.workers[at].step();
        if self.workers[at].driver.has_ended {
            // A session that ends closes its share sessions, which releases whatever is still locked.
            let id = self.workers[at].id;
            let is_cut_off = self.outages[at].is_some();
            self.with_kafka(|cluster, group| {
                group.excuse(CUT_OFF, |lock| lock.member == id && is_cut_off);
                group.release(cluster, |lock| lock.member == id && !is_cut_off);
            });
            self.restart(at);
        }
    }

    fn restart(&mut self, at: usize) {
        self.workers[at] = Worker::new(&self.cluster, &self.group, self.session_count, self.config);
        self.session_count += 1;
    }

    /// The faults stop, and everybody does their part until Kafka has no job left to hand out.
    pub fn recover(&mut self) {
        self.with_kafka(|cluster, _| {
            cluster.is_faulty = false;
            cluster.create_missing_topics();
        });
        for _ in 0..2000 {
            self.tick();
            if (self.group.borrow()).has_finished_everything(&self.cluster.borrow()) {
                return;
            }
            for at in 0..WORKERS {
                if self.outages[at].is_none() {
                    let worker = &mut self.workers[at];
                    worker.topic_count = INPUTS.len();
                    worker.heartbeat();
                    (worker.driver.session.set_paused(&Scope::All, false)).unwrap();
                    (0..4).for_each(|_| worker.driver.answer());
                    self.step(at);
                }
            }
        }
        panic!("the queue stalls");
    }
}
