//! What a search costs, and what sessions for other keys cost.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use rdkafka::producer::BaseRecord;
use tokio::{sync::Semaphore, task::block_in_place};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    backlog::{Backlog, Content},
    client::{next_batch, subscribe},
    figures::{cpu_time, figure, heading, report, verdict},
    native::{native_producer, send},
    support::*,
};

/// Returns how long it took, and how many lines it printed.
async fn timed(script: &str) -> (Duration, usize) {
    let began = Instant::now();
    let output = block_in_place(|| bash(&format!("set -o pipefail; {script}")).output()).unwrap();
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    (
        began.elapsed(),
        output.stdout.iter().filter(|&&byte| byte == b'\n').count(),
    )
}

pub async fn search(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    for content in [Content::Keyed(100), Content::Realistic("lz4")] {
        heading(&format!(
            "One key among 10 million records of {content:?}, in 6 partitions"
        ));
        let backlog = Backlog::new(kafka, 6, 10_000_000, content).await;
        let topic = &backlog.topic;
        let consume = format!(
            "{} consume --server {} --topic {topic} --from earliest --stop-at-end",
            topicwire().get_program().display(),
            server.address
        );
        // With its default queue, librdkafka would pause for a second at a time.
        let kcat = format!(
            r"kcat -C -b {} -t {topic} -e -q -X queued.min.messages=10000000 -X queued.max.messages.kbytes=2000000 \
              -X fetch.wait.max.ms=10 -f '%k %p %o\n' | grep -F 'customer-777 '",
            kafka.address
        );
        let [mut all, mut grepped, mut searched] = <[Vec<_>; 3]>::default();
        for _ in 0..3 {
            all.push(
                timed(&format!("{consume} --window 50000 --format none"))
                    .await
                    .0,
            );
            let (time, expected) = timed(&kcat).await;
            grepped.push(time);
            let (time, found) = timed(&format!("{consume} --key customer-777 --format json")).await;
            searched.push(time);
            assert_eq!(found, expected);
        }
        let all = report("baseline: consume --window 50000 --format none", all);
        let grepped = report(
            "baseline: kcat, printing only keys and offsets, | grep",
            grepped,
        );
        let searched = report("consume --key", searched);
        verdict(
            "times as fast as reading all (1.5)",
            all.div_duration_f64(searched),
            |ratio| ratio >= 1.5,
        );
        verdict(
            "times as fast as kcat (1)",
            grepped.div_duration_f64(searched),
            |ratio| ratio > 1.0,
        );
        backlog.delete().await;
    }
}

pub async fn key_each(kafka: &Kafka) {
    const RECORDS: usize = 1_000_000;
    /// Each burst ends with a record for the first session, and the next waits for its arrival.
    const BURST: usize = 10_000;
    heading("Sessions with a key each, on one partition");
    let server = Server::start(kafka).await;
    let topic = unique("tenants");
    kafka.create(&topic, 1).await;
    let producer = native_producer(kafka, &[]);
    let arrivals = Arc::new(Semaphore::new(0));
    let deliver = async |keys: &mut dyn Iterator<Item = String>, expected: usize| {
        block_in_place(|| {
            keys.for_each(|key| {
                send(
                    &producer,
                    BaseRecord::to(&topic)
                        .key(&key[..])
                        .payload(&[b'x'; 100][..]),
                )
            });
        });
        let arrived = tokio::time::timeout(WAIT_TIMEOUT, arrivals.acquire_many(expected as u32));
        arrived.await.unwrap().unwrap().forget();
    };
    let listen = async |number| {
        let key = format!("tenant-{number}");
        let (commands, mut events) = subscribe(&server, of_topic(&topic).for_key(&key)).await;
        while !matches!(
            events.message().await.unwrap().unwrap().event,
            Some(Event::CaughtUp(_))
        ) {}
        let (arrivals, key) = (
            arrivals.clone(),
            v1::consumed_record::Key::KeyBytes(key.into()),
        );
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let _stays_open = commands;
            loop {
                let records = next_batch(&mut events).await.records;
                assert!(
                    records
                        .iter()
                        .all(|record| record.key.as_ref() == Some(&key))
                );
                arrivals.add_permits(records.len());
            }
        }));
        (number, task)
    };
    let mut sessions = Vec::new();
    let mut costs = Vec::new();
    for count in [1, 100, 10_000] {
        let more = stream::iter(sessions.len()..count)
            .map(listen)
            .buffered(100);
        sessions.extend(more.collect::<Vec<_>>().await);
        let [mut micros, mut bytes, mut rates, mut idle] = <[Vec<_>; 4]>::default();
        for _ in 0..3 {
            let before = (
                cpu_time(server.process.id()),
                kafka.bytes_out(&topic).await,
                Instant::now(),
            );
            for _ in 0..RECORDS / BURST {
                let others = (1..BURST).map(|number| format!("absent-{number}"));
                deliver(&mut others.chain(["tenant-0".into()]), 1).await;
            }
            let elapsed = before.2.elapsed();
            micros.push(
                (cpu_time(server.process.id()) - before.0).as_secs_f64() * 1e6 / RECORDS as f64,
            );
            bytes.push((kafka.bytes_out(&topic).await - before.1) as f64 / RECORDS as f64);
            rates.push(RECORDS as f64 / elapsed.as_secs_f64() / 1e6);
            let before = cpu_time(server.process.id());
            tokio::time::sleep(elapsed).await;
            idle.push(
                (cpu_time(server.process.id()) - before).as_secs_f64() * 1e6 / RECORDS as f64,
            );
        }
        costs.push(figure(
            &format!("{count} open: the server's CPU a record, µs"),
            micros,
        ));
        figure(
            "  its CPU in as long a time without records, µs a record",
            idle,
        );
        figure("  the broker's bytes out a record", bytes);
        figure("  millions of records a second", rates);
    }
    let (before, began) = (kafka.bytes_out(&topic).await, Instant::now());
    deliver(
        &mut (0..sessions.len()).map(|number| format!("tenant-{number}")),
        sessions.len(),
    )
    .await;
    report(
        "one record for each of the 10,000 reaches it",
        vec![began.elapsed()],
    );
    figure(
        "  the broker's bytes out a record",
        vec![(kafka.bytes_out(&topic).await - before) as f64 / 1e4],
    );
    figure(
        "  peak memory, MiB",
        vec![server.process.peak_mebibytes() as f64],
    );
    assert_eq!(server.handovers().await.0, 0);
    verdict(
        "CPU a record with 10,000, of that with one (1)",
        costs[2] / costs[0],
        |ratio| ratio <= 1.0,
    );
}
