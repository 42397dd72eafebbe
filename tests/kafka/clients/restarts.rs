//! Servers and workers come and go. The checker of the chaos run judges the outcome.

use itertools::Itertools;

use super::driver::Driver;
use crate::{
    chaos::kinds::checks::{Evidence, Jobs, always_fails, exactly_once},
    support::*,
};

const COUNT: usize = 6000;

fn failures() -> String {
    let always = (0..COUNT).filter(|&number| always_fails(number)).join(",");
    assert!(!always.is_empty());
    format!(
        "fail_always={always} fail_once={}",
        (50..COUNT).step_by(500).join(",")
    )
}

async fn judge(kafka: &Kafka, outputs: Vec<usize>, dead: &str, is_keyed: bool) {
    let evidence = Evidence {
        inputs: COUNT,
        is_keyed: Box::new(move |_| is_keyed),
        outputs,
        dead_letters: kafka.order_numbers(dead).await,
        job_count: 0,
        dead_jobs: Vec::new(),
        jobs: Jobs::default(),
    };
    assert_eq!(exactly_once(&evidence), [""; 0]);
}

async fn topics(kafka: &Kafka) -> [String; 2] {
    let names = ["output", "dead"].map(unique);
    for name in &names {
        kafka.create(name, 1).await;
    }
    names
}

pub async fn rolling_restarts_lose_and_repeat_nothing(language: Language) {
    let (kafka, one, topic) = stage(4).await;
    let mut servers = [one, Server::start(kafka).await];
    let balancer = Proxy::to(&[&servers[0].address, &servers[1].address]).await;
    let [output, dead] = topics(kafka).await;
    let arguments = format!(
        "group={topic} concurrency=8 one_per_key work_ms=10 max_attempts=3 dead_letter_topic={dead} output={output} {}",
        failures()
    );
    let start = |more| Driver::start(language, &balancer.address, &topic, more);
    // In Python, the second worker's handler is a plain function.
    let threads = format!("{arguments} threads");
    let mut workers = vec![start(&arguments).await, start(&threads).await];
    let handled = |workers: &[Driver]| {
        workers
            .iter()
            .map(|worker| worker.process.line_count())
            .sum::<usize>()
    };
    for step in 0..4 {
        kafka.stabilizes_at(&topic, &[2, 2]).await;
        let before = handled(&workers);
        kafka
            .write_orders(&topic, step * COUNT / 4..(step + 1) * COUNT / 4)
            .await;
        eventually("they are at work", async || handled(&workers) > before + 50).await;
        match step % 2 {
            0 => drop(servers[step / 2].restart("TERM", async {}).await),
            _ => {
                workers[step / 2].stop().await;
                workers.push(start(&arguments).await);
            }
        }
    }
    eventually("all are settled", async || {
        kafka.offsets(&topic).await.iter().sum::<i64>() == COUNT as i64
    })
    .await;
    kafka.stabilizes_at(&topic, &[2, 2]).await;
    for worker in &mut workers[2..] {
        worker.stop().await;
    }
    assert!(kafka.has_no_members(&topic).await);
    judge(
        kafka,
        workers.iter().flat_map(Driver::orders).collect(),
        &dead,
        false,
    )
    .await;
    judge(kafka, kafka.order_numbers(&output).await, &dead, true).await;
}

pub async fn outputs_of_batches_come_once_though_a_worker_is_killed(language: Language) {
    let (kafka, server, topic) = stage(4).await;
    let [output, dead] = topics(kafka).await;
    kafka.write_orders(&topic, 0..COUNT).await;
    let arguments = format!(
        "group={topic} transactional output={output} concurrency=4 batch_size=20 batch_wait_ms=10 work_ms=30 fail_once=100,5000 stop_at_end"
    );
    let first = Driver::start(language, &server.address, &topic, &arguments).await;
    first.handles(500).await;
    drop(first);
    Driver::start(language, &server.address, &topic, &arguments)
        .await
        .finish()
        .await;
    judge(kafka, kafka.order_numbers(&output).await, &dead, false).await;
}

pub async fn a_filtered_broadcast_resumes(language: Language) {
    let (kafka, mut server, topic) = stage(2).await;
    kafka.write_orders(&topic, 0..100).await;
    let arguments = format!("broadcast={topic} key_prefix=customer-1 concurrency=4 work_ms=5");
    let mut worker = Driver::start(language, &server.address, &topic, &arguments).await;
    eventually("it has its partitions", async || {
        server
            .sessions()
            .await
            .iter()
            .any(|session| session.partitions.len() == 2)
    })
    .await;
    kafka.write_orders(&topic, 100..3000).await;
    worker.handles(10).await;
    let meanwhile = async {
        kafka.grow(&topic, 3).await;
        kafka.write_orders(&topic, 3000..4000).await;
    };
    server.restart("TERM", meanwhile).await;
    let expected =
        Vec::from_iter((100..4000).filter(|&number| order(number).0.starts_with("customer-1")));
    worker.handles(expected.len()).await;
    worker.stop().await;
    assert_eq!(
        Vec::from_iter(worker.orders().into_iter().sorted()),
        expected
    );
}
