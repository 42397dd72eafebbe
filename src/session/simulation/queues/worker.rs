//! One session of the queue, with the part of its driver that talks to the share group.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{
    brokers::{self, Answer, Contents},
    share_group::ShareGroup,
};
use crate::{
    kafka::{AckType, ReaderEvent, ShareAcks, ShareFetched},
    model::PartitionId,
    session::{
        DeliveryConfig, Event, SessionKind,
        simulation::{
            cluster::{Cluster, INPUTS, Shared, partitions_of},
            driver::{Driver, Pace, Tasks},
            history::Job,
        },
        state::{Action, Content, QueueRequest, TargetAssignment},
    },
};

pub struct Worker {
    pub id: usize,
    pub driver: Driver,
    /// The session reads this many of the input topics. A Resubscribe changes it.
    pub topic_count: usize,
    /// The client has a long job, and answers nothing before this time.
    pub busy_until: Instant,
    client: QueueClient,
    target: TargetAssignment,
    undecoded: Contents,
}

struct QueueClient {
    member: usize,
    group: Shared<ShareGroup>,
    requests: Tasks<Answer>,
    /// The brokers that have a request under way.
    busy: BTreeSet<i32>,
    /// The latest delivery count of each offset that the session has acquired.
    deliveries: BTreeMap<(PartitionId, i64), u32>,
    /// The offsets whose records a broker has failed to send whole.
    unreadable: BTreeSet<(PartitionId, i64)>,
    has_given_up_partitions: bool,
    /// While a Commit command waits: the jobs whose acks its Reply must cover.
    committing: Option<Vec<Job>>,
}

impl Worker {
    pub fn new(
        cluster: &Shared<Cluster>,
        group: &Shared<ShareGroup>,
        id: usize,
        config: DeliveryConfig,
    ) -> Self {
        let kind = SessionKind::Queue("group".into());
        let mut driver = Driver::new(cluster.clone(), id, kind, config, None);
        (driver.session).use_locks(cluster.borrow().now(), group.borrow().config.clone());
        Self {
            id,
            driver,
            topic_count: INPUTS.len(),
            busy_until: cluster.borrow().now(),
            client: QueueClient {
                member: id,
                group: group.clone(),
                requests: Tasks::new(),
                busy: BTreeSet::new(),
                deliveries: BTreeMap::new(),
                unreadable: BTreeSet::new(),
                has_given_up_partitions: false,
                committing: None,
            },
            target: TargetAssignment::new(),
            undecoded: Contents::new(),
        }
    }

    pub fn step(&mut self) {
        (self.driver).step(|driver, action| self.client.perform(driver, action));
    }

    /// The session learns that it has joined, and which topics there are.
    pub fn heartbeat(&mut self) {
        let (cluster, session) = (self.driver.cluster.borrow(), &mut self.driver.session);
        session.on_queue_joined(cluster.now());
        let names = partitions_of(&INPUTS[..self.topic_count]);
        let target = TargetAssignment::from_iter(names.iter().filter_map(|it| cluster.current(it)));
        if target != self.target {
            let is_deleted = |name: &_| cluster.current(name).is_none();
            session.set_target(cluster.now(), target.clone(), is_deleted);
            self.target = target;
        }
    }

    pub fn ask_commit(&mut self) {
        if self.client.committing.is_none() && !self.driver.session.is_closing() {
            self.client.committing = Some(std::mem::take(&mut self.driver.handler.acked));
            let now = self.driver.cluster.borrow().now();
            self.driver.session.commit(now, "commit".into());
        }
    }

    /// Takes requests a step further, and gives the session the answers that have come.
    pub fn advance_requests(&mut self, pace: Pace) {
        let now = self.driver.cluster.borrow().now();
        let session = &mut self.driver.session;
        for answer in self.client.requests.poll(&self.driver.cluster, pace) {
            let mut outcome = Ok(());
            match answer {
                Answer::Leaders(leaders) => session.on_leaders(now, leaders),
                Answer::Surveyed(samples) => session.on_surveyed(now, samples),
                Answer::Fetched(broker, fetched, contents) => {
                    self.client.busy.remove(&broker);
                    if let Ok(fetched) = &fetched {
                        self.client.on_fetched(fetched, &contents);
                    }
                    self.undecoded.extend(contents);
                    outcome = session.on_share_fetched(now, broker, fetched);
                }
                Answer::Acknowledged(broker, answer) => {
                    self.client.busy.remove(&broker);
                    outcome = session.on_acknowledged(now, broker, answer);
                }
            }
            if let Err(error) = outcome {
                session.close(now, Err(error.into()));
            }
        }
    }

    /// Gives the session up to `count` of the offsets that it has locked, if it has room for them.
    pub fn decode(&mut self, count: usize) {
        let cluster = &mut *self.driver.cluster.borrow_mut();
        let (now, session) = (cluster.now(), &mut self.driver.session);
        if session.free_capacity() == 0 && !session.has_drains() {
            return;
        }
        for (key, content) in self.undecoded.drain(..count.min(self.undecoded.len())) {
            match (content, session.awaits_content(key)) {
                (_, None) => {}
                (Content::Record(record), Some(false)) => {
                    let name = session.locked_partition(key.0).unwrap().clone();
                    let event = ReaderEvent::Records(name, vec![record]);
                    session.on_fetched(now, event).unwrap();
                }
                (content, Some(is_last)) => {
                    if is_last && session.is_closing() {
                        cluster.happened.insert("a last delivery during a close");
                    }
                    session.on_locked(now, key, content);
                }
            }
        }
    }
}

impl QueueClient {
    fn perform(&mut self, driver: &mut Driver, action: Action) {
        match action {
            Action::Queue(request) => {
                if let QueueRequest::Fetch(broker, _) | QueueRequest::Acknowledge(broker, _) =
                    request
                {
                    assert!(self.busy.insert(broker), "a broker has two requests");
                }
                if let QueueRequest::Acknowledge(_, acks) = &request {
                    self.check_releases(acks);
                }
                let (cluster, group) = (driver.cluster.clone(), self.group.clone());
                (self.requests).spawn(brokers::send(cluster, group, self.member, request));
            }
            Action::Send(Event::Reply { problem, .. }) => {
                self.check_reply(driver, problem.is_none())
            }
            Action::Send(Event::Revoking(..)) | Action::Revoked { .. } => {
                self.has_given_up_partitions = true;
            }
            Action::Send(_) | Action::Fetch(_, None) => {}
            other => unreachable!("{other:?}"),
        }
    }

    fn on_fetched(&mut self, fetched: &ShareFetched, contents: &Contents) {
        self.deliveries.extend(fetched.acquired.iter().copied());
        let lacking =
            (contents.iter()).filter(|(_, content)| !matches!(content, Content::Record(_)));
        self.unreadable.extend(lacking.map(|(key, _)| *key));
    }

    /// Near Kafka's limit a nacked record stays with its session, since no worker gets a last delivery.
    fn check_releases(&self, acks: &ShareAcks) {
        let limit = self.group.borrow().config.delivery_limit;
        for (key, _) in acks.iter().filter(|(_, kind)| **kind == AckType::Release) {
            let has_no_choice = self.has_given_up_partitions || self.unreadable.contains(key);
            assert!(
                has_no_choice || self.deliveries[key] + 1 < limit,
                "{key:?} is released too near the limit"
            );
        }
    }

    /// A Reply without a problem means that Kafka has stored the acks from before the Commit.
    fn check_reply(&mut self, driver: &mut Driver, is_ok: bool) {
        let cluster = &mut *driver.cluster.borrow_mut();
        let acked = self.committing.take().unwrap();
        if !is_ok {
            // The client now knows that any of its acks so far may be lost.
            driver.handler.acked.clear();
            cluster.happened.insert("a Commit that failed");
            return;
        }
        for job in acked {
            cluster.happened.insert("a Commit that confirmed an ack");
            let is_over =
                self.group.borrow().done.contains(&job) || cluster.history.removed.contains(&job);
            assert!(is_over, "Commit confirmed job {job}, which comes again");
        }
    }
}
