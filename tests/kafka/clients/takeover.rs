//! A worker keeps its place in its group, and its running handlers, when it loses its instance.

use std::time::Duration;

use itertools::Itertools;
use serde_json::json;

use super::{driver::Driver, rig::commits};
use crate::{security::pki::Folder, support::*};

/// A step's orders keep a worker busy for several times its drain timeout.
const STEP: usize = 300;
const LEASE: Duration = Duration::from_secs(5);
const PACE: &str = "concurrency=4 work_ms=20 drain_timeout_ms=200";

/// Two instances behind nginx, and a group in which one partition is a native member's.
struct Site {
    kafka: &'static Kafka,
    servers: [Server; 2],
    nginx: Nginx,
    /// It is the group's name too.
    topic: String,
    native: NativeMember<'static>,
    /// How many orders there are. Each has a key of its own.
    written: usize,
    files: Folder,
}

impl Site {
    async fn new() -> Self {
        let (kafka, one, topic) = stage(2).await;
        let servers = [one, Server::start(kafka).await];
        let subscription = json!({"topic": topic, "settings": {
            "heartbeat.interval.ms": 100, "auto.commit.interval.ms": 100,
        }});
        let native = kafka.join(&topic, subscription).await;
        kafka.stabilizes_at(&topic, &[2]).await;
        Self {
            kafka,
            nginx: Nginx::start(servers.each_ref()).await,
            servers,
            topic,
            native,
            written: 0,
            files: Folder::new(),
        }
    }

    async fn worker(&self, language: Language, more: &str) -> Driver {
        let arguments = format!("group={} {more}", self.topic);
        Driver::start(language, &self.nginx.address, &self.topic, &arguments).await
    }

    /// A worker with a handler that runs until [`Self::finish`], and the group's generation.
    async fn holding_worker(&mut self, language: Language) -> (Driver, i32) {
        let hold = format!("hold=0,1 hold_file={}", self.files.write("hold", ""));
        let worker = self.worker(language, &format!("{PACE} {hold}")).await;
        let generation = self.generation().await;
        (self.kafka)
            .write_padded(&self.topic, (2, 2), "none", json!({}))
            .await;
        self.written = 2;
        worker.process.prints("holds").await;
        (worker, generation)
    }

    /// It waits until both members have their partition. Every rebalance raises it.
    async fn generation(&self) -> i32 {
        self.kafka.stabilizes_at(&self.topic, &[1, 1]).await;
        let log = self.servers[0].log(ids(&[&self.topic])).await.unwrap();
        let generations = log.into_iter().filter_map(|logged| match logged.entry {
            Some(Entry::GroupMetadata(group)) => Some(group.generation),
            _ => None,
        });
        generations.max().unwrap()
    }

    /// The index of the instance that serves the worker, once the other has no session.
    async fn host(&self) -> usize {
        let mut counts = [0; 2];
        eventually("one instance has the worker", async || {
            for (count, server) in counts.iter_mut().zip(&self.servers) {
                *count = server.sessions().await.len();
            }
            counts[0] + counts[1] == 1
        })
        .await;
        counts[1]
    }

    /// Writes a step's orders, and returns when the worker has begun on them.
    async fn keep_busy(&mut self, worker: &Process) {
        let before = worker.line_count();
        let orders = self.written..self.written + STEP;
        self.written = orders.end;
        self.kafka.write_orders(&self.topic, orders).await;
        eventually("it is at work", async || worker.line_count() > before).await;
    }

    async fn handles_all_but(&self, held: usize, worker: &Process) {
        eventually("the members have caught up", async || {
            worker.line_count() + self.native.seen().await.len() + held >= self.written
        })
        .await;
    }

    /// Stops the worker's instance in the midst of a step, and starts it again once it is left.
    async fn lose_host(&mut self, signal: &str, held: usize, worker: &Process) {
        let host = self.host().await;
        self.keep_busy(worker).await;
        let [lost, other] = self.servers.get_disjoint_mut([host, 1 - host]).unwrap();
        let has_moved = eventually("the other instance has the worker", async || {
            !other.sessions().await.is_empty()
        });
        lost.restart(signal, has_moved).await;
        lost.ready().await;
        self.handles_all_but(held, worker).await;
    }

    /// Every record has been handled once and committed, and the group has not rebalanced.
    async fn assert_undisturbed(&self, generation: i32, lines: impl Fn() -> Vec<String>) {
        commits(self.kafka, &self.topic, &self.topic, self.written).await;
        assert_eq!(self.generation().await, generation);
        let native = self.native.seen().await.len();
        eventually("its output is read", async || {
            lines().len() + native >= self.written
        })
        .await;
        assert_eq!(lines().iter().duplicates().collect_vec(), [""; 0]);
        assert_eq!(lines().len() + native, self.written);
    }

    /// Lets the held handler return, which must have run through all that has happened.
    async fn finish(self, mut worker: Driver, generation: i32) {
        std::fs::remove_file(self.files.path("hold")).unwrap();
        self.assert_undisturbed(generation, || worker.process.stdout())
            .await;
        assert_eq!(
            ["holds", "was cancelled"].map(|it| worker.logged(it)),
            [1, 0]
        );
        worker.stop().await;
        // Its id was not its user's choice, so it has left.
        self.kafka.stabilizes_at(&self.topic, &[2]).await;
        self.native.leave().await;
    }
}

pub async fn a_handler_runs_on_while_instances_stop_and_die(language: Language) {
    let mut site = Site::new().await;
    let (worker, generation) = site.holding_worker(language).await;
    site.lose_host("TERM", 1, &worker.process).await;
    assert_eq!(worker.logged("the session has ended"), 0);
    site.lose_host("KILL", 1, &worker.process).await;
    site.finish(worker, generation).await;
}

pub async fn a_frozen_instance_is_left_and_does_not_take_the_place_back(language: Language) {
    let mut site = Site::new().await;
    let (worker, generation) = site.holding_worker(language).await;
    let frozen = site.host().await;
    site.keep_busy(&worker.process).await;
    site.servers[frozen].process.signal("STOP");
    site.keep_busy(&worker.process).await;
    site.handles_all_but(1, &worker.process).await;
    let successor = async |site: &Site| {
        let sessions = site.servers[1 - frozen].sessions().await;
        sessions.into_iter().map(|it| it.session_id).collect_vec()
    };
    let before = successor(&site).await;
    assert_eq!(before.len(), 1);
    let moved_at = tokio::time::Instant::now();

    site.servers[frozen].process.signal("CONT");
    site.servers[frozen].has_no_sessions().await;
    site.keep_busy(&worker.process).await;
    site.handles_all_but(1, &worker.process).await;
    assert_eq!(successor(&site).await, before);

    // Once a stream has been lively for a lease, the next silence is found as soon as the first.
    tokio::time::sleep_until(moved_at + LEASE + LEASE / 5).await;
    site.servers[1 - frozen].process.signal("STOP");
    site.keep_busy(&worker.process).await;
    site.handles_all_but(1, &worker.process).await;
    site.servers[1 - frozen].process.signal("CONT");
    site.finish(worker, generation).await;
}

pub async fn a_worker_finds_its_way_past_a_frozen_instance_and_a_dead_one(language: Language) {
    let (kafka, frozen, topic) = stage(1).await;
    let mut healthy = Server::start(kafka).await;
    // The first stream and the one after it reach the instance that freezes.
    let targets = [vec![&*frozen.address; 2], vec![&*healthy.address; 500]];
    let proxy = Proxy::to(&targets.concat()).await;
    let files = Folder::new();
    let hold = files.write("hold", "");
    let arguments = format!("group={topic} concurrency=4 hold=0 hold_file={hold}");
    let mut worker = Driver::start(language, &proxy.address, &topic, &arguments).await;
    kafka.write_orders(&topic, 0..2).await;
    worker.process.prints("holds").await;
    let has_stored_both = async || {
        let commits = kafka.commits(&topic).await;
        commits.values().any(|commit| commit.1.contains("map="))
    };
    eventually("order 1 is committed", has_stored_both).await;

    frozen.process.signal("STOP");
    kafka.write_orders(&topic, 2..3).await;
    worker.handles(2).await;
    // A backoff would by now wait for longer than the lease has left.
    let before = proxy.accepted_count();
    let has_tried = eventually("it has tried often", async || {
        proxy.accepted_count() > before + 5
    });
    healthy.restart("KILL", has_tried).await;
    kafka.write_orders(&topic, 3..4).await;
    worker.handles(3).await;
    std::fs::remove_file(hold).unwrap();
    commits(kafka, &topic, &topic, 4).await;
    worker.stop().await;
    assert_eq!(worker.orders(), [1, 2, 3, 0]);
    assert_eq!(worker.logged("the lease has run out"), 0);
}

pub async fn a_stop_goes_on_when_its_instance_dies(language: Language) {
    let mut site = Site::new().await;
    let hold = format!("hold=0,1 hold_file={}", site.files.write("hold", ""));
    let mut worker = site
        .worker(language, &format!("concurrency=4 {hold}"))
        .await;
    site.generation().await;
    (site.kafka)
        .write_padded(&site.topic, (2, 2), "none", json!({}))
        .await;
    worker.process.prints("holds").await;
    let host = site.host().await;
    worker.process.signal("TERM");
    site.servers[host].process.prints("closing").await;
    let [lost, other] = site.servers.get_disjoint_mut([host, 1 - host]).unwrap();
    lost.restart("KILL", other.process.prints("closing")).await;
    std::fs::remove_file(site.files.path("hold")).unwrap();
    let code = worker.process.exit().await.code();
    assert_eq!(code, Some(language.clean_exit_code()));
    assert_eq!(
        (worker.logged("was cancelled"), worker.orders().len()),
        (0, 1)
    );
    site.kafka.stabilizes_at(&site.topic, &[2]).await;
    site.native.leave().await;
}

pub async fn a_worker_that_is_cut_off_lets_go_before_its_key_moves(language: Language) {
    let (kafka, server, topic) = stage(1).await;
    let proxy = Proxy::to(&[&server.address]).await;
    let files = Folder::new();
    let hold = files.write("hold", "");
    let arguments = format!("group={topic} concurrency=4 hold=0 hold_file={hold}");
    let mut first = Driver::start(language, &proxy.address, &topic, &arguments).await;
    kafka.write_orders(&topic, 0..5).await;
    first.process.prints("holds").await;
    first.handles(4).await;
    let mut second = Driver::start(language, &server.address, &topic, &arguments).await;
    kafka.stabilizes_at(&topic, &[1, 0]).await;

    // A reset that is over within the lease costs nothing.
    let session_ids = async || {
        server
            .sessions()
            .await
            .into_iter()
            .map(|it| it.session_id)
            .collect_vec()
    };
    let before = session_ids().await;
    proxy.reset();
    eventually("it has a new session", async || {
        session_ids().await.iter().any(|id| !before.contains(id))
    })
    .await;
    kafka.write_orders(&topic, 5..10).await;
    first.handles(9).await;
    assert_eq!(
        (first.logged("was cancelled"), second.logged("holds")),
        (0, 0)
    );

    proxy.freeze();
    proxy.reset();
    second.process.prints("holds").await;
    assert_eq!(first.logged("was cancelled"), 1);
    assert_eq!(first.logged("the lease has run out"), 1);

    std::fs::remove_file(hold).unwrap();
    commits(kafka, &topic, &topic, 10).await;
    proxy.set(LinkState::default());
    kafka.stabilizes_at(&topic, &[1, 0]).await;
    second.stop().await;
    assert!(second.orders().contains(&0));
    // The worker that was cut off is of use again.
    kafka.write_orders(&topic, 10..15).await;
    commits(kafka, &topic, &topic, 15).await;
    first.stop().await;
    assert_eq!(first.sorted_orders(), (1..15).collect_vec());
}

pub async fn a_named_worker_restarts_in_place_and_cannot_run_twice(language: Language) {
    let mut site = Site::new().await;
    let mut first = site.worker(language, "instance_id=worker-1").await;
    let generation = site.generation().await;
    site.keep_busy(&first.process).await;
    first.stop().await;

    let mut second = site.worker(language, "instance_id=worker-1").await;
    site.keep_busy(&second.process).await;
    commits(site.kafka, &site.topic, &site.topic, site.written).await;

    let mut third = site.worker(language, "instance_id=worker-1").await;
    second.fails_with("failed with 9 [INSTANCE_ID_TAKEN]").await;
    site.keep_busy(&third.process).await;
    let lines = || {
        [&first, &second, &third]
            .map(|it| it.process.stdout())
            .concat()
    };
    site.assert_undisturbed(generation, lines).await;
    third.stop().await;

    let arguments = "broadcast=all instance_id=worker-1";
    let mut wrong = Driver::start(language, &site.nginx.address, &site.topic, arguments).await;
    assert!(!wrong.process.exit().await.success());
    assert!(
        wrong
            .process
            .stderr()
            .to_lowercase()
            .contains("needs a group")
    );
    site.native.leave().await;
}

#[tokio::test]
async fn the_command_line_keeps_its_place_too() {
    let mut site = Site::new().await;
    let (topic, address) = (site.topic.clone(), site.nginx.address.clone());
    let consume = |more: &str| {
        let words = format!(
            "consume --topic {topic} --group {topic} --format json --server {address} {more}"
        );
        Process::start(topicwire().args(words.split_whitespace()))
    };
    let mut worker = consume("");
    let generation = site.generation().await;
    site.lose_host("TERM", 0, &worker).await;
    assert!(!worker.stderr().contains("trying again"));
    site.lose_host("KILL", 0, &worker).await;
    let frozen = site.host().await;
    site.servers[frozen].process.signal("STOP");
    site.keep_busy(&worker).await;
    site.servers[frozen].process.signal("CONT");
    site.assert_undisturbed(generation, || worker.stdout())
        .await;
    worker.signal("INT");
    assert!(worker.exit().await.success());
    site.kafka.stabilizes_at(&topic, &[2]).await;

    let mut named = consume("--instance-id terminal");
    let generation = site.generation().await;
    let successor = consume("--instance-id terminal");
    assert!(!named.exit().await.success());
    assert!(named.stderr().contains("INSTANCE_ID_TAKEN"));
    site.keep_busy(&successor).await;
    site.assert_undisturbed(generation, || {
        [worker.stdout(), successor.stdout()].concat()
    })
    .await;
    site.native.leave().await;
}
