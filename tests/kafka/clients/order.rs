//! A service that chooses no order gets the right one, whatever fails or restarts.

use std::collections::{HashMap, HashSet};

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::json;

use super::{
    driver::Driver,
    rig::{Rig, commits},
};
use crate::{security::pki::Folder, support::*};

const COUNT: usize = 100_000;
/// A failure holds its partition for 100 ms, so the partitions share a thousand such waits.
const PARTITIONS: usize = 16;
const STEPS: usize = 5;
/// The number of keys that [`order`] has.
const CUSTOMERS: usize = 997;

/// A record that has taken effect. Its lane is its partition or its key.
struct Effect {
    order: usize,
    lane: usize,
    position: usize,
    retries: usize,
}

/// Workers of one kind, which all append to one log.
struct Service {
    name: &'static str,
    group: String,
    arguments: String,
    log: String,
    is_by_key: bool,
    /// Those that have ended stay, since their lines count.
    workers: Vec<Driver>,
}

impl Service {
    fn new(name: &'static str, kind: &str, files: &Folder, more: &str) -> Self {
        let group = unique(kind);
        let log = files.write(&group, "");
        Self {
            name,
            arguments: format!("{kind}={group} fail_percent=1 log_file={log} {more}"),
            group,
            log,
            is_by_key: false,
            workers: Vec::new(),
        }
    }

    async fn add_worker(&mut self, rig: &Rig, topic: &str) {
        self.workers.push(rig.driver(topic, &self.arguments).await);
    }

    fn handled(&self) -> usize {
        self.workers.iter().map(|it| it.process.line_count()).sum()
    }

    async fn handles(&self, count: usize) {
        let what = format!("{} has handled {count}", self.name);
        eventually(&what, async || self.handled() >= count).await;
    }

    fn effects(&self) -> Vec<Effect> {
        let effect = |line: &str| {
            let fields = line.split(' ').take(5).map(|it| it.parse().unwrap_or(0));
            let (order, _, partition, offset, retries) = fields.collect_tuple().unwrap();
            let (lane, position) = match self.is_by_key {
                true => (order % CUSTOMERS, order / CUSTOMERS),
                false => (partition, offset),
            };
            Effect {
                order,
                lane,
                position,
                retries,
            }
        };
        let log = std::fs::read_to_string(&self.log).unwrap();
        // A worker may be writing the last line.
        let lines = log.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        lines.map(effect).collect()
    }

    /// A lane may go back once for each kill, and may never leave a record out.
    fn check_order(&self, kills: usize) {
        let mut lanes = HashMap::<usize, (usize, usize)>::new();
        for Effect { lane, position, .. } in self.effects() {
            let (next, rewinds) = lanes.entry(lane).or_default();
            *rewinds += usize::from(position < *next);
            assert!(
                position <= *next && *rewinds <= kills,
                "{}: lane {lane} has {position} in place of {next}, after {kills} kills",
                self.name
            );
            *next = position + 1;
        }
    }

    /// What a sink would have that stores its own offsets, and skips what is below them.
    fn rows(&self) -> usize {
        let (mut stored, mut rows) = (HashMap::new(), HashSet::new());
        for effect in self.effects() {
            let next = stored.entry(effect.lane).or_default();
            if effect.position >= *next {
                *next = effect.position + 1;
                rows.insert(effect.order);
            }
        }
        rows.len()
    }

    fn judge(&self, kills: usize) {
        self.check_order(kills);
        assert_eq!(self.rows(), COUNT, "{}", self.name);
        let effects = self.effects();
        let retried = effects.iter().filter(|it| it.retries > 0).count();
        let repeated = effects.len() - COUNT;
        println!("{}: {retried} retried, {repeated} repeated", self.name);
        assert!(retried > 0, "{}: no attempt has failed", self.name);
    }
}

/// Writes the next share of the orders, and returns while the services are at work on it.
async fn begin_step(rig: &Rig, topic: &str, step: usize, services: &[Service]) {
    let (first, share) = (step * COUNT / STEPS, COUNT / STEPS);
    join_all(services.iter().map(|it| it.handles(first))).await;
    let before = Vec::from_iter(services.iter().map(Service::handled));
    rig.kafka.write_orders(topic, first..first + share).await;
    let at_work = services.iter().zip(before);
    join_all(at_work.map(|(service, before)| service.handles(before + 100))).await;
}

pub async fn order_holds_through_failures_and_restarts(language: Language) {
    let (mut rig, files) = (Rig::new(language).await, Folder::new());
    let topic = rig.topic(PARTITIONS as i32, 0).await;
    let batches = "batch_size=100 batch_wait_ms=20 concurrency=4";
    let mut services = [
        Service::new("one handler", "group", &files, ""),
        Service::new("batches", "group", &files, batches),
        Service {
            is_by_key: true,
            ..Service::new("several handlers", "group", &files, "concurrency=8")
        },
        Service::new("a broadcast", "broadcast", &files, "start=earliest"),
    ];
    // A broadcast's new process begins anew, so that one sees only the instance restart.
    let groups = ..3;
    for service in &mut services {
        service.add_worker(&rig, &topic).await;
    }

    begin_step(&rig, &topic, 0, &services).await;
    for service in &mut services[groups] {
        service.add_worker(&rig, &topic).await;
    }
    for service in &services[groups] {
        let halves = [PARTITIONS / 2; 2];
        rig.kafka.stabilizes_at(&service.group, &halves).await;
    }

    begin_step(&rig, &topic, 1, &services).await;
    join_all(services[groups].iter_mut().map(|it| it.workers[0].stop())).await;

    begin_step(&rig, &topic, 2, &services).await;
    rig.server.restart("TERM", async {}).await;

    begin_step(&rig, &topic, 3, &services).await;
    join_all(services[groups].iter_mut().map(|it| it.workers[1].kill())).await;
    for service in &mut services[groups] {
        service.check_order(0);
        service.add_worker(&rig, &topic).await;
    }

    begin_step(&rig, &topic, 4, &services).await;
    rig.server.restart("KILL", async {}).await;

    for service in &mut services[groups] {
        commits(rig.kafka, &service.group, &topic, COUNT).await;
        service.workers[2].stop().await;
        service.judge(2);
    }
    let [.., broadcast] = &mut services;
    // It commits nothing, and after a kill the count of its lines includes repeats.
    broadcast.handles(COUNT).await;
    eventually("the broadcast has every row", async || {
        broadcast.check_order(1);
        broadcast.rows() == COUNT
    })
    .await;
    broadcast.workers[0].stop().await;
    broadcast.judge(1);
}

pub async fn a_failure_holds_back_its_key_and_ordered_batches_do_not_wait(language: Language) {
    let rig = Rig::new(language).await;
    let keyed = async |keys: usize, count: usize| {
        let topic = rig.topic(1, 0).await;
        let records = (0..count).map(|number| {
            let mut record = text_record(0, &(number % keys).to_string(), "");
            record["headers"] = json!([["order", base64(number.to_string())]]);
            record
        });
        rig.kafka.write(&topic, records, json!({})).await;
        topic
    };
    let (one_key, twenty_keys) = tokio::join!(keyed(1, 3), keyed(20, 2000));

    let handles_in_turn = async |more: &str, expected: [usize; 3]| {
        let arguments = format!("fail_once=0 stop_at_end {more}");
        let mut worker = rig.worker(&one_key, &arguments).await;
        worker.finish().await;
        assert_eq!(worker.orders(), expected, "{more}");
    };
    // A batch that waited for its time even once would outlast the test.
    let batches = "batch_size=100 batch_wait_ms=600000";
    let in_partition_order = async {
        let mut worker = rig.worker(&twenty_keys, batches).await;
        worker.settles(2000).await;
        assert_eq!(worker.orders(), Vec::from_iter(0..2000));
        assert_eq!(worker.column(5), [100; 2000]);
    };
    let in_key_order = async {
        let arguments = format!("{batches} one_per_key");
        let mut worker = rig.worker(&twenty_keys, &arguments).await;
        // Nothing waits behind each key's last record, so those may wait for a full batch.
        worker.handles(1900).await;
        worker.stop().await;
        assert!(worker.column(5).iter().all(|&size| size <= 20));
    };
    tokio::join!(
        handles_in_turn("", [0, 1, 2]),
        handles_in_turn("concurrency=8", [0, 1, 2]),
        handles_in_turn("order=none", [1, 2, 0]),
        in_partition_order,
        in_key_order,
    );
}
