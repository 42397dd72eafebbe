//! Exactly once: its rate beside Java's loop, and how long a dead owner holds the next one up.

use std::time::Instant;

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    backlog::{Backlog, Content},
    client::subscribe,
    drain::large,
    figures::{figure, heading, report, verdict},
    support::*,
};

pub async fn rate(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    for (count, content) in [
        (2_000_000, Content::Keyed(100)),
        (500_000, Content::Realistic("lz4")),
    ] {
        heading(&format!(
            "Copying {content:?} exactly once, thousands a second"
        ));
        let backlog = Backlog::new(kafka, 6, count, content).await;
        let [mut java, mut wide, mut automatic] = <[Vec<_>; 3]>::default();
        by_java(kafka, &backlog).await;
        for _ in 0..3 {
            java.push(by_java(kafka, &backlog).await);
            wide.push(by_topicwire(kafka, &server, &backlog, large()).await);
            let auto = v1::Window {
                auto: true,
                ..Default::default()
            };
            automatic.push(by_topicwire(kafka, &server, &backlog, auto).await);
        }
        let java = figure("baseline: Java's loop, with transactions of 100 ms", java);
        figure("a window of 50,000", wide);
        let ours = figure("a window that sizes itself", automatic);
        verdict("of Java's rate (0.9)", ours / java, |ratio| ratio >= 0.9);
        backlog.delete().await;
    }
}

/// Runs `copy` with a new group and topic of one name, and checks that it has copied everything.
async fn measure(kafka: &Kafka, backlog: &Backlog<'_>, copy: impl AsyncFnOnce(&str) -> f64) -> f64 {
    let name = unique("copy");
    kafka.create(&name, 6).await;
    let seconds = copy(&name).await;
    check_copy(kafka, backlog, &name).await;
    kafka.delete(&name).await;
    backlog.count as f64 / seconds / 1e3
}

/// `name` is that of the group and of its output topic.
pub async fn check_copy(kafka: &Kafka, backlog: &Backlog<'_>, name: &str) {
    eventually("the group has committed every record", async || {
        kafka.offsets(name).await.iter().sum::<i64>() == backlog.count as i64
    })
    .await;
    let settings = json!({"group.id": unique("reader"), "auto.offset.reset": "earliest", "isolation.level": "read_committed", "max.poll.records": 10_000});
    let read = kafka
        .ask(json!({"op": "drain", "topic": name, "count": backlog.count, "settings": settings}))
        .await;
    assert_eq!(read[1], backlog.bytes);
}

pub async fn by_java(kafka: &Kafka, backlog: &Backlog<'_>) -> f64 {
    let settings = json!({"batch.size": 500_000, "linger.ms": 10, "buffer.memory": 128 << 20, "retry.backoff.ms": 10});
    measure(kafka, backlog, async |name| {
        let request = json!({
            "op": "transform", "topic": backlog.topic, "output": name, "group": name,
            "count": backlog.count, "millis": 100, "settings": settings,
        });
        kafka.ask(request).await.as_f64().unwrap()
    })
    .await
}

async fn by_topicwire(
    kafka: &Kafka,
    server: &Server,
    backlog: &Backlog<'_>,
    window: v1::Window,
) -> f64 {
    measure(kafka, backlog, async |name| {
        let open = of_topic(&backlog.topic).in_group(name).transactional();
        let (commands, mut events) =
            subscribe(server, open.with(|open| open.window = Some(window))).await;
        let (mut began, mut left) = (None, backlog.count);
        loop {
            match events.message().await.unwrap().unwrap().event.unwrap() {
                Event::Batch(batch) => {
                    began.get_or_insert_with(Instant::now);
                    left -= batch.records.len();
                    // Java's loop copies no headers.
                    let (ids, outputs) = (batch.records.into_iter())
                        .map(|record| {
                            (
                                record.id,
                                copy_of(&v1::ConsumedRecord {
                                    headers: Vec::new(),
                                    ..record
                                }),
                            )
                        })
                        .unzip();
                    commands
                        .send(request(ack_with(ids, name, outputs), ""))
                        .await
                        .unwrap();
                    if left == 0 {
                        commands
                            .send(request(Command::Commit(v1::Commit {}), "last"))
                            .await
                            .unwrap();
                    }
                }
                Event::Reply(reply) => {
                    assert_eq!(reply.problem, None);
                    return began.unwrap().elapsed().as_secs_f64();
                }
                _ => {}
            }
        }
    })
    .await
}

pub async fn takeover(kafka: &Kafka) {
    heading("From kill -9 of a transactional owner to the next owner's first record");
    let survivor = Server::start(kafka).await;
    // Many at once, so that some die with their offsets in an open transaction.
    let mut times = Vec::new();
    for _ in 0..3 {
        let killed_instance = Server::start(kafka).await;
        let start = async |_| {
            let topic = unique("cycle");
            kafka.create(&topic, 1).await;
            kafka.write_orders(&topic, 0..5).await;
            let open = of_topic(&topic).in_group(&topic).transactional();
            // Its outputs are its inputs, so it is never idle.
            let (channel, own) = (killed_instance.channel(), open.clone());
            let owner = tokio::spawn(shuffling(
                channel,
                own,
                std::future::pending(),
                move |record| ack_with(vec![record.id], &topic, vec![copy_of(record)]),
            ));
            (owner, open)
        };
        let owners = join_all((0..20).map(start)).await;
        eventually("all are busy", async || {
            let sessions = killed_instance.sessions().await;
            sessions.len() == owners.len()
                && sessions
                    .iter()
                    .all(|session| session.delivered_records > 50)
        })
        .await;
        killed_instance.process.signal("KILL");
        let killed = Instant::now();
        let inherit = async |(_, open)| {
            Session::start(survivor.channel(), open, false)
                .receives(1)
                .await;
            killed.elapsed()
        };
        times.extend(join_all(owners.into_iter().map(inherit)).await);
    }
    let longest = times.iter().max().unwrap().as_secs_f64();
    report("with a session timeout of 10 s", times);
    verdict("the longest, s (25)", longest, |seconds| seconds <= 25.0);
}
