//! Two workers of one group, and the schedule of all that happens to them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use super::member::Member;
use crate::{
    model::TopicPartition,
    session::{
        DeliveryConfig,
        simulation::{
            cluster::{Cluster, DEAD_LETTERS, INPUTS, OUTPUTS, RETRIES, Shared, partitions_of},
            consumer_group::ConsumerGroup,
            driver::Pace,
        },
    },
};

const WORKERS: usize = 2;
/// The default of `offset.metadata.max.bytes`.
pub const METADATA_BYTES: usize = 4096;

pub struct World {
    pub cluster: Shared<Cluster>,
    group: Shared<ConsumerGroup>,
    config: DeliveryConfig,
    /// Each worker's current session.
    members: Vec<Member>,
    session_count: usize,
    /// The worker to which the assignor wants to give each partition.
    plan: BTreeMap<TopicPartition, usize>,
}

impl World {
    pub fn new(cluster: Cluster, config: DeliveryConfig, max_metadata_bytes: usize) -> Self {
        let cluster = Rc::new(RefCell::new(cluster));
        let group = Shared::<ConsumerGroup>::default();
        group.borrow_mut().max_metadata_bytes = max_metadata_bytes;
        let partitions = partitions_of(&[INPUTS[0], INPUTS[1], RETRIES]);
        Self {
            members: Vec::from_iter(
                (0..WORKERS).map(|id| Member::new(&cluster, &group, id, config)),
            ),
            session_count: WORKERS,
            plan: partitions.into_iter().map(|name| (name, 0)).collect(),
            cluster,
            group,
            config,
        }
    }

    fn pick(&self, count: usize) -> usize {
        self.cluster.borrow_mut().rng.usize(..count)
    }

    fn strikes(&self, fault: &'static str, one_in: u32) -> bool {
        self.cluster.borrow_mut().strikes(fault, one_in)
    }

    /// One thing happens, good or bad.
    pub fn random_event(&mut self) {
        let worker = self.pick(WORKERS);
        match self.pick(100) {
            0..3 => self.cluster.borrow_mut().add_jobs(),
            3..10 => self.members[worker].fetch(),
            10..20 => self.members[worker].driver.answer(),
            20..40 => self.members[worker].driver.advance_writes(Pace::AnyOne),
            40..68 => self.members[worker].advance_transaction(),
            68..83 => self.members[worker].advance_request(),
            83..89 => self.heartbeat(worker),
            89..95 => self.wait(self.pick(300)),
            95 => self.cluster.borrow_mut().create_missing_topics(),
            96 => self.finish_abandoned_transactions(),
            _ => self.random_fault(worker),
        }
        self.step(worker);
    }

    fn random_fault(&mut self, worker: usize) {
        let now = self.cluster.borrow().now();
        let member = &mut self.members[worker];
        let fault = self.cluster.borrow_mut().rng.u8(..12);
        match fault {
            0 => member.driver.session.close(now, Ok(())),
            1 => member.driver.session.on_disconnect(now, Ok(())),
            2 => self.group.borrow_mut().remove_member(member.member_id()),
            3 => (self.group.borrow_mut())
                .finish_transaction(&mut self.cluster.borrow_mut(), member.id),
            4 if self.strikes("a kill", 1) => self.restart(worker),
            5 if self.strikes("a stall", 1) => self.wait(self.pick(8000)),
            6 if self.cluster.borrow().has_leader_epochs => self.cluster.borrow_mut().truncate(),
            7 | 8 => self.delete_topic(),
            _ => {
                let at = self.pick(self.plan.len());
                *self.plan.values_mut().nth(at).unwrap() = worker;
            }
        }
    }

    fn delete_topic(&mut self) {
        // Metadata under a small limit may lack the topic id, which alone tells a recreated input apart.
        let names: &[_] = if self.group.borrow().max_metadata_bytes < METADATA_BYTES {
            &[OUTPUTS, DEAD_LETTERS]
        } else {
            &[OUTPUTS, DEAD_LETTERS, INPUTS[1]]
        };
        let name = names[self.pick(names.len())];
        self.cluster.borrow_mut().delete_topic(name);
        self.group.borrow_mut().on_topic_deleted(name);
    }

    fn wait(&mut self, millis: usize) {
        (self.cluster.borrow_mut()).wait(Duration::from_millis(millis as u64));
    }

    fn heartbeat(&mut self, worker: usize) {
        let wanted = self.plan.iter().filter(|(_, owner)| **owner == worker);
        let wanted = BTreeSet::from_iter(wanted.map(|(name, _)| name.clone()));
        self.members[worker].heartbeat(&wanted);
    }

    fn step(&mut self, worker: usize) {
        self.members[worker].step();
        if self.members[worker].driver.has_ended {
            self.restart(worker);
        }
    }

    /// Replaces a worker's session. Only what Kafka has stored outlives the old one.
    fn restart(&mut self, worker: usize) {
        let new = Member::new(&self.cluster, &self.group, self.session_count, self.config);
        let old = std::mem::replace(&mut self.members[worker], new);
        self.session_count += 1;
        self.group.borrow_mut().remove_member(old.member_id());
    }

    fn finish_abandoned_transactions(&mut self) {
        let group = &mut *self.group.borrow_mut();
        for session in Vec::from_iter(group.transactions.keys().copied()) {
            if self.members.iter().all(|member| member.id != session) {
                group.finish_transaction(&mut self.cluster.borrow_mut(), session);
                group.transactions.remove(&session);
            }
        }
    }

    /// The faults stop, and everybody does their part until every record is settled.
    pub fn recover(&mut self) {
        self.cluster.borrow_mut().is_faulty = false;
        self.cluster.borrow_mut().create_missing_topics();
        let tasks = [
            Member::fetch,
            |member: &mut Member| member.driver.answer(),
            |member: &mut Member| member.driver.advance_writes(Pace::All),
            Member::advance_transaction,
            Member::advance_request,
        ];
        for _ in 0..5000 {
            self.finish_abandoned_transactions();
            if (self.group.borrow()).has_settled_everything(&self.cluster.borrow()) {
                return;
            }
            self.wait(50);
            for worker in 0..WORKERS {
                self.heartbeat(worker);
                self.step(worker);
                for task in tasks {
                    task(&mut self.members[worker]);
                    self.step(worker);
                }
            }
        }
        panic!("the group stalls");
    }
}
