//! Confirm, Readiness and the CatchUp that waits for acks, on the bare protocol.

use std::time::Duration;

use crate::support::*;

fn confirming(topic: &str) -> v1::Open {
    of_topic(topic)
        .in_group(topic)
        .with(|open| open.confirm_rebalances = true)
}

fn confirm_ids(history: &History) -> Vec<u64> {
    history.pick(|event| match event {
        Event::Assigned(it) if it.confirm_id > 0 => Some(it.confirm_id),
        _ => None,
    })
}

async fn confirm(session: &Session, confirm_id: u64, topic: &str, offsets: &[i64]) {
    let offset = |(partition, &offset)| v1::PartitionOffset {
        topic: topic.into(),
        partition: Some(partition),
        offset: Some(offset),
        ..Default::default()
    };
    let offsets = (0..).zip(offsets).map(offset).collect();
    let confirm = v1::Confirm {
        confirm_id,
        offsets,
        failed: false,
    };
    session.ask(Command::Confirm(confirm)).await.unwrap();
}

#[tokio::test]
async fn a_chosen_offset_outside_its_log_begins_at_the_first_record() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 6).await;
    kafka.trim(&topic, 2).await;
    let cases = [
        (0, 2, None),
        (1, 2, Some("RECORDS_EXPIRED")),
        (4, 4, None),
        (7, 2, Some("OFFSET_OUT_OF_RANGE")),
    ];
    for (chosen, first, reason) in cases {
        let open = of_topic(&topic).with(|open| open.confirm_rebalances = true);
        let session = server.open(open).await;
        // The second offset is for a partition that the session does not have.
        confirm(
            &session,
            confirm_ids(&session.history())[0],
            &topic,
            &[chosen, 0],
        )
        .await;
        let history = session.receives(6 - first as usize).await;
        assert_eq!(history.offsets(), Vec::from_iter(first..6));
        let reasons = history.pick(|event| match event {
            Event::Notice(notice) => Some(notice.problem.clone()?.reason),
            _ => None,
        });
        assert_eq!(reasons, Vec::from_iter(reason));
    }
}

#[tokio::test]
async fn a_chosen_offset_repeats_what_the_progress_map_has_as_settled() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 3).await;
    let earlier = server.open(of_topic(&topic).in_group(&topic)).await;
    earlier.receives(3).await;
    earlier.ack([2]).await;
    earlier.commit().await;
    drop(earlier);
    let session = server.open(confirming(&topic)).await;
    session.owns(1).await;
    confirm(&session, confirm_ids(&session.history())[0], &topic, &[0]).await;
    assert_eq!(session.receives(3).await.offsets(), [0, 1, 2]);
}

#[tokio::test]
async fn a_partition_moves_without_a_late_confirm_which_then_counts_for_nothing() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 3).await;
    let drain_timeout = Duration::from_secs(1).try_into().ok();
    let session = server
        .open(confirming(&topic).with(|open| open.drain_timeout = drain_timeout))
        .await;
    session.owns(1).await;
    session
        .resubscribe(of_topic(&unique("other")))
        .await
        .unwrap();
    session.notice("CONFIRM_OVERDUE").await;
    assert!(
        session
            .owns(0)
            .await
            .has(|event| matches!(event, Event::Drained(_)))
    );
    session.resubscribe(of_topic(&topic)).await.unwrap();
    let ids = confirm_ids(&session.owns(1).await);
    confirm(&session, ids[0], &topic, &[0]).await;
    confirm(&session, ids[1], &topic, &[2]).await;
    assert_eq!(session.receives(1).await.offsets(), [2]);
}

#[tokio::test]
async fn a_session_is_not_ready_while_kafka_is_unreachable() {
    let (kafka, relay) = Kafka::behind_proxy().await;
    let server = Server::behind(&relay).await;
    let topic = unique("topic");
    kafka.create(&topic, 1).await;
    let session = server
        .open(of_topic(&topic).with(|open| open.report_readiness = true))
        .await;
    let reports = |history: &History| {
        history.pick(|event| match event {
            Event::Readiness(it) => Some((it.ready, it.problem.clone().map(|it| it.reason))),
            _ => None,
        })
    };
    session
        .until("it is ready", |history| reports(history).len() == 1)
        .await;
    relay.freeze();
    session
        .until("it is not ready", |history| reports(history).len() >= 2)
        .await;
    relay.set(LinkState::default());
    let is_back = |history: &History| reports(history).last() == Some(&(true, None));
    let history = session.until("it is ready again", is_back).await;
    assert_eq!(
        reports(&history)[..2],
        [(true, None), (false, Some("KAFKA_UNAVAILABLE".into()))]
    );
}

#[tokio::test]
async fn a_batch_job_refuses_a_misspelt_topic_and_a_queue_refuses_confirms() {
    let (_, server, topic) = stage(1).await;
    let misspelt = server
        .refusal(of_topic(&format!("{topic}x")).to_the_end())
        .await;
    assert_eq!(reason(&misspelt), "TOPIC_NOT_FOUND");
    let in_queue = server.refusal(confirming(&topic).in_queue(&topic)).await;
    assert!(
        in_queue.message().starts_with("open.confirm_rebalances"),
        "{in_queue}"
    );
    let with_retries = server
        .refusal(confirming(&topic).with_retry_topic(&format!("{topic}.retry")))
        .await;
    assert!(
        with_retries
            .message()
            .starts_with("open.confirm_rebalances"),
        "{with_retries}"
    );
}

#[tokio::test]
async fn a_catch_up_waits_for_the_records_behind_an_open_transaction() {
    let (kafka, server, topic) = stage(1).await;
    let transaction = kafka.begin(&topic, 1).await;
    kafka.fill(&topic, [0], 2).await;
    let mut sessions = Vec::new();
    // The command comes before the assignment in one session, and after it in the other.
    for is_grouped in [false, true] {
        let open = of_topic(&topic).at_earliest();
        sessions.insert(
            0,
            match is_grouped {
                true => Session::start(server.channel(), open.in_group(&topic), true),
                false => server.worker(open).await,
            },
        );
    }
    let catch_up = Command::CatchUp(v1::CatchUp {
        until_settled: true,
    });
    let delivered = async |session: &Session| {
        session.ask(catch_up.clone()).await.unwrap();
        session.history().records.len()
    };
    let abort = async {
        kafka.stabilizes_at(&topic, &[1]).await;
        kafka.end(transaction, false).await;
    };
    let (first, second, ()) = tokio::join!(delivered(&sessions[0]), delivered(&sessions[1]), abort);
    assert_eq!((first, second), (2, 2));
}
