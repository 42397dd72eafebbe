//! ORDER_PARTITION.

use super::{later, ordered};
use crate::support::{v1::Order, *};

#[tokio::test]
async fn a_failure_takes_back_later_records_even_if_they_are_acked() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 4).await;
    let session = server.open(ordered(&topic, &topic, Order::Partition)).await;
    let first_round = session.receives(4).await.round;
    session.ack([1, 3]).await;
    session.commit().await;
    assert_eq!(kafka.offsets(&topic).await, [1]);

    session.nack([2, 4], |_| {}).await;
    assert_eq!(later(&session, 4, 1).await, [(1, 1)]);
    assert!(session.history().round > first_round);
    session.commit().await;
    assert_eq!(session.history().records.len(), 5);

    session.ack([5]).await;
    assert_eq!(later(&session, 5, 2).await, [(2, 0), (3, 0)]);
    session.ack([7, 6]).await;
    session.close().await;
    assert_eq!(kafka.offsets(&topic).await, [4]);
}

#[tokio::test]
async fn a_waiting_record_blocks_its_partition_for_the_next_owner_and_no_other_partition() {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, [0], 20_000).await;
    let open = ordered(&topic, &topic, Order::Partition);
    let first = server.open(open.clone()).await;
    first.receives(1).await;
    first.nack([1], |nack| nack.delay = millis(600_000)).await;
    first.close().await;

    let second = server.worker(open).await;
    kafka.fill(&topic, [1], 20_000).await;
    let records = second.receives(20_000).await.record_ids();
    assert!(records.iter().all(|(_, partition, _)| *partition == 1));

    let skip = format!("groups skip {topic} --topic={topic} --partition=0 --offset=0 --execute");
    server.run(&skip).await.unwrap();
    let offsets = second.receives(39_999).await.offsets().split_off(20_000);
    assert_eq!(offsets, Vec::from_iter(1..20_000));
}

#[tokio::test]
async fn a_skip_in_flight_begins_a_new_round_once_earlier_records_are_answered() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 3).await;
    let session = server.open(ordered(&topic, &topic, Order::Partition)).await;
    let first_round = session.receives(3).await.round;
    let skip = format!("groups skip {topic} --topic={topic} --partition=0 --offset=1 --execute");
    server.run(&skip).await.unwrap();
    session.commit().await;
    assert_eq!(session.history().records.len(), 3);
    session.ack([1]).await;
    assert_eq!(later(&session, 3, 1).await, [(2, 0)]);
    assert!(session.history().round > first_round);
}

#[tokio::test]
async fn an_output_that_is_refused_takes_back_the_records_after_it() {
    for is_transactional in [false, true] {
        let (kafka, server, topic) = stage(1).await;
        let output = unique("output");
        kafka.create(&output, 1).await;
        kafka.write_orders(&topic, 0..3).await;
        let open = ordered(&topic, &topic, Order::Partition);
        let session = (server.open(open.with(|open| open.transactional = is_transactional))).await;
        let answer = async |id: u64, topic: &str| {
            let record = copy_of(&session.history().records[id as usize - 1].1);
            session
                .send(ack_with(vec![id], topic, vec![record]), "")
                .await;
        };
        session.receives(3).await;
        answer(1, "absent").await;
        session.ack([2]).await;
        assert_eq!(later(&session, 3, 1).await, [(0, 1)]);
        answer(4, &output).await;
        assert_eq!(later(&session, 4, 2).await, [(1, 0), (2, 0)]);
        answer(5, &output).await;
        answer(6, &output).await;
        session.close().await;
        assert_eq!(kafka.order_numbers(&output).await, [0, 1, 2]);
    }
}

#[tokio::test]
async fn several_handlers_get_records_of_several_partitions() {
    let (kafka, server, topic) = stage(4).await;
    kafka.fill(&topic, 0..4, 10_000).await;
    let open = ordered(&topic, &topic, Order::Partition).windowed(|window| window.concurrency = 4);
    let records = server.open(open).await.receives(500).await.record_ids();
    for partition in 0..4 {
        assert_eq!(records.iter().filter(|it| it.1 == partition).count(), 125);
    }
}

#[tokio::test]
async fn an_order_that_cannot_be_kept_is_refused() {
    let (_, server, topic) = stage(1).await;
    let open = ordered(&topic, &topic, Order::Partition);
    for (open, field) in [
        (
            open.clone().with(|open| open.one_per_key = true),
            "open.one_per_key",
        ),
        (
            open.clone().with_retry_topic("retries"),
            "open.retry.retry_topic",
        ),
        (open.clone().in_queue(&topic), "open.order"),
        (open.clone().broadcast(&topic), "open.order"),
        (open.with(|open| open.order = 9), "open.order"),
    ] {
        let refusal = server.refusal(open).await;
        assert!(refusal.message().starts_with(field), "{refusal}");
    }
}
