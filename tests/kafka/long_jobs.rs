//! Records that take longer than an ack timeout, or than a rebalance usually waits.

use std::time::{Duration, Instant};

use tonic::Code;

use crate::support::*;

fn extend(ids: &[u64]) -> Command {
    Command::Extend(v1::Extend { ids: ids.into() })
}

#[tokio::test]
async fn extend_keeps_only_the_records_that_it_names() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 1).await;
    let open = of_topic(&topic).in_group(&topic);
    let session = server
        .open(open.windowed(|window| window.ack_timeout = TIMEOUT.try_into().ok()))
        .await;
    session.receives(1).await;
    assert_eq!(session.ask(extend(&[2])).await, Err("UNKNOWN_ID".into()));
    let began = Instant::now();
    eventually("two timeouts have passed", async || {
        assert_eq!(session.reply_to(extend(&[1])).await.ignored_ids, [0; 0]);
        began.elapsed() > 2 * TIMEOUT
    })
    .await;
    kafka.fill(&topic, [0], 1).await;
    eventually("the session ends", async || {
        session.send(extend(&[1]), "").await;
        session.history().end.is_some()
    })
    .await;
    let end = session.end().await.unwrap_err();
    assert_eq!(reason(&end), "ACK_TIMEOUT");
    assert!(end.message().starts_with("offset 1 "), "{end}");
}

#[tokio::test]
async fn a_rebalance_waits_for_a_job_while_the_rest_of_the_group_works() {
    let kafka = Kafka::shared().await;
    let server = Server::with(kafka, &["--max-drain-timeout", "1h"]).await;
    let topic = unique("topic");
    kafka.create(&topic, 2).await;
    kafka.fill(&topic, [0, 1], 1).await;
    let open = |assignor| {
        let open = of_topic(&topic).in_group_by(&topic, assignor);
        open.with(|open| open.drain_timeout = millis(3_600_000))
    };
    for assignor in [v1::Assignor::Unspecified, v1::Assignor::Range] {
        let status = server.refusal(open(assignor)).await;
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(
            status.message().contains("needs ASSIGNOR_BROKER"),
            "{status}"
        );
    }

    let jobs = |record: &v1::ConsumedRecord| match record.offset() {
        0 => Answer::Withhold,
        _ => Answer::Ack,
    };
    let first = Session::answering(server.channel(), open(v1::Assignor::Broker), jobs);
    first.receives(2).await;
    let second = Session::start(server.channel(), open(v1::Assignor::Unspecified), true);
    first.revoking().await;
    kafka.fill(&topic, [0, 1], 5).await;
    first.receives(7).await;
    first.commit().await;
    assert_eq!(second.history().records.len(), 0);
    let ack = Command::Ack(v1::Ack {
        ids: vec![1, 2],
        through: 0,
        produce: Vec::new(),
    });
    assert_eq!(first.reply_to(ack).await.ignored_ids, [0; 0]);
    assert_eq!(second.receives(5).await.offsets(), [1, 2, 3, 4, 5]);
    assert_eq!(first.history().revocations(), [false]);
}

#[tokio::test]
async fn a_reply_names_the_ids_that_came_too_late() {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, [0, 1], 2).await;
    let open = of_topic(&topic)
        .in_group(&topic)
        .with(|open| open.drain_timeout = millis(0));
    let first = server.open(open.clone()).await;
    let records = first.receives(4).await.records;
    let second = server.open(open).await;
    let moved = second.receives(2).await.record_ids();
    let late = records.iter().filter(|(place, _)| moved.contains(place));
    let late = Vec::from_iter(late.map(|(_, record)| record.id));
    let ack = |ids: &[u64], through| {
        Command::Ack(v1::Ack {
            ids: ids.into(),
            through,
            produce: Vec::new(),
        })
    };
    let nack = Command::Nack(v1::Nack {
        ids: late.clone(),
        ..Default::default()
    });
    for command in [ack(&[], 4), ack(&late, 0), extend(&late), nack] {
        let reply = first.reply_to(command).await;
        assert_eq!((reply.problem, &reply.ignored_ids), (None, &late));
    }
}
