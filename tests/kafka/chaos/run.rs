//! One seed's run: instances, clients and topics of its own, and the evidence gathered at its end.

use std::{
    cell::{Cell, RefCell},
    io::Write,
    path::PathBuf,
    time::Duration,
};

use itertools::Itertools;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{
    client::{CLIENT_ID, Client},
    cluster::{INSTANCES, TestCluster},
    evidence::{add_retries, dead_letters, logged_notices, stored_commits, watch_topics},
    faults::fire_all,
    journal::{Journal, Kind, Log, Notice, Role, SharedJournal},
    movers::Mover,
    plan::Plan,
    traffic::Traffic,
    unclean::UncleanTopic,
};
use crate::support::*;

pub const MAX_ATTEMPTS: u32 = 5;
/// With the default backoff, bad records would block their partitions for a third of the time.
const ORDERED_BACKOFF_MS: u64 = 20;

/// Where the instances' logs go.
pub fn log_file(seed: u64) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("chaos-{seed}.log"))
}

/// The number at the end of an address, or of an instance's name.
pub fn port_of(text: &str, separator: char) -> u16 {
    text.rsplit(separator).next().unwrap().parse().unwrap()
}

pub struct TopicNames {
    /// Has the steady flow of records.
    pub steady: String,
    /// Is cut short and created again.
    pub brief: String,
    pub compacted: String,
}

pub struct Run<'a> {
    pub cluster: &'a TestCluster,
    pub journal: SharedJournal,
    pub traffic: Traffic<'a>,
    pub topics: TopicNames,
    pub unclean: UncleanTopic<'a>,
    pub instances: Vec<Mutex<Server>>,
    pub ports: Vec<u16>,
    pub workers: Vec<Client>,
    pub broadcast_clients: Vec<Client>,
    pub movers: Vec<Mover>,
    /// The group's id, and how its topics' and broadcasts' names begin.
    pub name: String,
    pub dead_letters: String,
    /// A partition of it.
    pub retry_topic: Option<Log>,
    random: RefCell<fastrand::Rng>,
    log: std::fs::File,
    /// From the instances' logs, each with its session's id.
    logged_notices: RefCell<Vec<(String, Notice)>>,
    _watches: Vec<AbortOnDropHandle<()>>,
}

impl<'a> Run<'a> {
    pub async fn start(cluster: &'a TestCluster, seed: u64) -> Self {
        let plan = Plan::of(seed);
        let name = unique("chaos");
        let dead_letters = unique("dead");
        let journal = SharedJournal::default();
        let mut random = fastrand::Rng::with_seed(seed);
        let traffic = Traffic::new(&cluster.kafka, journal.clone(), random.fork());
        let [steady, brief, compacted] =
            ["steady", "brief", "compacted"].map(|suffix| format!("{name}-{suffix}"));
        let compacting =
            json!({"cleanup.policy": "compact", "segment.ms": 100, "min.cleanable.dirty.ratio": 0});
        traffic.create(&steady, 8, json!({})).await;
        traffic.create(&brief, 1, json!({})).await;
        traffic.create(&compacted, 1, compacting).await;
        let stamping = json!({"message.timestamp.type": "LogAppendTime"});
        cluster
            .kafka
            .create_with(&dead_letters, 1, stamping.clone())
            .await;
        let retries = unique("retries");
        // The compacted topic keeps its records for ever, so they would otherwise wait in place.
        let mut lasting = stamping;
        lasting["retention.ms"] = (-1).into();
        let retry_topic = Log {
            topic_id: cluster.kafka.create_with(&retries, 3, lasting).await.into(),
            topic: retries.into(),
            partition: 0,
        };
        let retry_topic = plan.has_retry_topic.then_some(retry_topic);
        journal.lock().retry_topic = retry_topic.as_ref().map(|log| log.topic.clone());
        journal.lock().has_breaker = plan.has_breaker;

        let instances = cluster.start_instances().await;
        let one = instances[0].address.as_str();
        let other = instances[1].address.as_str();
        let working = (of_prefix(&name).in_group_by(&name, plan.assignor))
            .with_dead_letters(MAX_ATTEMPTS, &dead_letters)
            .with_retry_topic(retry_topic.as_ref().map_or("", |log| &log.topic))
            .with_retries(|policy| policy.circuit_breaker = plan.has_breaker)
            .windowed(|window| window.max_message_bytes = 64 << 10);
        let (working, [plain, keyed]) = match plan.has_partition_order {
            true => (
                working.with_backoff(&[ORDERED_BACKOFF_MS]),
                [Role::OrderedWorker; 2],
            ),
            false => (working, [Role::Worker, Role::KeyedWorker]),
        };
        let late = of_prefix(&name).starting(v1::position::At::Ago(millis(3000).unwrap()));
        let manual = |open: v1::Open| open.with(|open| open.ack_mode = v1::AckMode::Manual.into());
        let automatic = of_prefix(&name).in_group_by(&format!("{name}-auto"), plan.assignor);
        let automatic = automatic.with(|open| open.ack_mode = v1::AckMode::Auto.into());
        let mut workers = Vec::new();
        for (role, open, targets) in [
            (plain, working.clone(), [one, other]),
            (plain, working.clone(), [other, one]),
            (keyed, working.clone(), [one, other]),
            (keyed, working, [other, one]),
            (
                Role::Broadcast,
                manual(of_prefix(&name).broadcast(&format!("{name}-cast"))),
                [one; 2],
            ),
            (Role::Broadcast, manual(of_prefix(&name)), [other; 2]),
            (Role::Broadcast, late.clone(), [one; 2]),
            (
                Role::Broadcast,
                late.broadcast(&format!("{name}-cast")),
                [other; 2],
            ),
            (Role::AutoWorker, automatic, [one, other]),
        ] {
            let proxy = Proxy::to(&targets).await;
            workers.push(Client::start(
                workers.len(),
                proxy,
                role,
                open,
                random.u64(..),
                journal.clone(),
            ));
        }
        journal.lock().moves.topic = steady.as_str().into();
        let moving = of_topic(&steady).in_group_by(&format!("{name}-moving"), plan.assignor);
        let mut movers = Vec::new();
        for targets in [[one, other], [other, one]] {
            let proxy = Proxy::to(&targets).await;
            movers.push(Mover::start(proxy, moving.clone(), journal.clone()));
        }
        let watch = |(index, server): (usize, &Server)| {
            let watch = watch_topics(index, server.topics(), name.clone(), journal.clone());
            AbortOnDropHandle::new(tokio::spawn(watch))
        };
        Self {
            _watches: instances.iter().enumerate().map(watch).collect(),
            unclean: UncleanTopic::start(cluster, [one, other]).await,
            cluster,
            journal,
            traffic,
            topics: TopicNames {
                steady,
                brief,
                compacted,
            },
            ports: instances
                .iter()
                .map(|instance| port_of(&instance.address, ':'))
                .collect(),
            instances: instances.into_iter().map(Mutex::new).collect(),
            broadcast_clients: workers.split_off(4),
            workers,
            movers,
            name,
            dead_letters,
            retry_topic,
            random: random.into(),
            logged_notices: RefCell::default(),
            log: std::fs::File::create(log_file(seed)).unwrap(),
        }
    }

    pub fn pick(&self, below: usize) -> usize {
        self.random.borrow_mut().usize(..below)
    }

    fn clients(&self) -> impl Iterator<Item = &Client> {
        self.workers.iter().chain(&self.broadcast_clients)
    }

    pub async fn live(self, seed: u64, duration: Duration) -> Journal {
        let is_over = Cell::new(false);
        tokio::join!(self.traffic.flow(&self.topics.steady, &is_over), async {
            if self.recovers().await {
                for mover in &self.movers {
                    mover.works().await;
                }
                fire_all(&self, seed, duration).await;
            }
            is_over.set(true);
        });
        for log in self.traffic.logs() {
            let last = vec![(log.partition, Kind::Healthy, Some(unique("last")))];
            self.traffic.write(&log.topic, last, json!({})).await;
        }
        self.recovers().await;
        let retries = self.finished_retries().await;
        let elections = self.unclean.finish().await;
        comes_true(async || {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let journal = self.journal.lock();
            journal.moves.missing(&journal).is_empty()
        })
        .await;
        self.movers.iter().for_each(Mover::stop);
        self.clients().for_each(Client::stop);
        comes_true(async || self.leftovers().await.is_empty()).await;
        comes_true(async || {
            let journal = self.journal.lock();
            (0..INSTANCES).all(|instance| journal.watches.get(&instance) == Some(&journal.topics))
        })
        .await;
        for instance in &self.instances {
            let process = &mut instance.lock().await.process;
            self.examine(process);
            self.keep_log(process);
        }
        let kafka = &self.cluster.kafka;
        let leftovers = self.leftovers().await;
        let stored = stored_commits(kafka, &self.name).await;
        let dead_letters = dead_letters(kafka, &self.dead_letters).await;
        let mut journal = std::mem::take(&mut *self.journal.lock());
        if let Some(topic) = &self.retry_topic {
            add_retries(&mut journal, topic, &retries);
        }
        let mut logged = self.logged_notices.take();
        logged.retain(|(session, _)| !journal.sessions_heard_out.contains(session));
        journal
            .notices
            .extend(logged.into_iter().map(|(_, notice)| notice));
        Journal {
            leftovers,
            stored,
            dead_letters,
            elections,
            ..journal
        }
    }

    /// Waits until every client is at work, and the commits have passed all that is written now.
    pub async fn recovers(&self) -> bool {
        let end = |log: Log| {
            let last = self
                .journal
                .lock()
                .written
                .get(&log)
                .and_then(|records| records.keys().last().copied());
            (log, last.map_or(0, |offset| offset + 1))
        };
        let mut behind = Vec::from_iter(self.traffic.logs().into_iter().map(end));
        if !self.journal.lock().stuck.is_empty() {
            return false;
        }
        let has_settled = comes_true(async || {
            let commits = self.cluster.kafka.commits(&self.name).await;
            behind.retain(|(log, end)| {
                let commit = commits.get(&(log.topic.to_string(), log.partition));
                commit.is_none_or(|(offset, said)| offset < end || !said.contains(&*log.topic_id))
            });
            tokio::time::sleep(Duration::from_millis(100)).await;
            behind.is_empty() && self.clients().all(|client| client.state().is_ready)
        });
        let has_settled = has_settled.await;
        assert!(
            has_settled || !behind.is_empty(),
            "a client cannot open a session"
        );
        self.journal.lock().stuck = behind.into_iter().map(|(log, _)| log).collect();
        has_settled
    }

    /// The records of the retry topic, once the group has committed them all.
    async fn finished_retries(&self) -> Vec<Value> {
        let kafka = &self.cluster.kafka;
        let Some(log) = &self.retry_topic else {
            return Vec::new();
        };
        let mut records = Vec::new();
        let is_finished = comes_true(async || {
            let commits = kafka.commits(&self.name).await;
            records = kafka.read(&log.topic).await;
            let counts = records
                .iter()
                .counts_by(|record| record["partition"].as_i64().unwrap() as i32);
            (counts.into_iter()).all(|(partition, count)| {
                commits
                    .get(&(log.topic.to_string(), partition))
                    .is_some_and(|commit| commit.0 == count as i64)
            })
        });
        if !is_finished.await {
            self.journal.lock().stuck.push(log.clone());
        }
        records
    }

    /// Notes an instance's memory, and says whether it is running.
    pub fn examine(&self, instance: &mut Process) -> bool {
        let is_running = instance.is_running();
        let mut journal = self.journal.lock();
        if is_running {
            journal.peak_mebibytes = journal.peak_mebibytes.max(instance.peak_mebibytes());
        } else {
            journal
                .crashes
                .push(format!("an instance ended: {}", instance.stderr()));
        }
        is_running
    }

    pub fn keep_log(&self, instance: &Process) {
        let log = instance.stderr();
        writeln!(&self.log, "{log}").unwrap();
        self.logged_notices
            .borrow_mut()
            .extend(logged_notices(&log, &self.name));
        let panics = log.lines().filter(|line| line.contains("panicked"));
        self.journal.lock().crashes.extend(panics.map(String::from));
    }

    async fn leftovers(&self) -> Vec<String> {
        let kafka = &self.cluster.kafka;
        let mut occupied = 0;
        for group in ["", "-auto", "-moving"].map(|suffix| format!("{}{suffix}", self.name)) {
            occupied += usize::from(!kafka.has_no_members(&group).await);
        }
        let links = self.cluster.links.iter().flatten();
        let counts = [
            (
                "open streams",
                self.clients().filter(|client| !client.is_gone()).count()
                    + self.movers.iter().filter(|mover| !mover.is_gone()).count(),
            ),
            (
                "sockets",
                links
                    .map(|link| {
                        link.connections_of(CLIENT_ID) + link.connections_of("topicwire-shared")
                    })
                    .sum(),
            ),
            ("groups with members", occupied),
            (
                "broadcast groups",
                kafka.groups(&format!("{}-cast", self.name)).await.len(),
            ),
        ];
        let left = counts.into_iter().filter(|(_, count)| *count > 0);
        left.map(|(what, count)| format!("{count} {what}"))
            .collect()
    }
}
