//! Nacks of whole batches.

use super::{later, ordered};
use crate::support::{v1::Order, *};

#[tokio::test]
async fn a_batch_is_split_until_its_bad_record_fails_alone() {
    let (kafka, server, topic) = stage(1).await;
    let dead = unique("dead");
    kafka.write_orders(&topic, 0..32).await;
    let open = ordered(&topic, &topic, Order::None).with_dead_letters(5, &dead);
    let session = server.open(open).await;
    let hopeless = |nack: &mut v1::Nack| (nack.as_batch, nack.dead_letter) = (true, true);
    session.receives(32).await;
    session.nack(1..=32, hopeless).await;
    assert_eq!(session.receives(64).await.isolated, [2; 16]);
    session.ack(35..=64).await;
    session.nack([33, 34], hopeless).await;
    assert_eq!(later(&session, 64, 2).await, [(0, 0), (1, 0)]);
    assert_eq!(session.history().isolated[16..], [1, 1]);
    session.ack([65]).await;
    session.nack([66], hopeless).await;
    session.close().await;
    assert_eq!(kafka.order_numbers(&dead).await, [1]);
    assert_eq!(kafka.offsets(&topic).await, [32]);
}

#[tokio::test]
async fn a_named_record_alone_loses_an_attempt_and_the_order_holds() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 4).await;
    let session = server.open(ordered(&topic, &topic, Order::Partition)).await;
    session.receives(4).await;
    let stranger = v1::Nack {
        ids: vec![1, 2],
        culprit_id: 3,
        ..Default::default()
    };
    let refusal = session.ask(Command::Nack(stranger)).await;
    assert_eq!(refusal.unwrap_err(), "INVALID_ARGUMENT");

    session.nack(1..=4, |nack| nack.culprit_id = 3).await;
    assert_eq!(later(&session, 4, 3).await, [(0, 0), (1, 0), (2, 1)]);
    session.ack(5..=7).await;
    assert_eq!(later(&session, 7, 1).await, [(3, 0)]);
}

#[tokio::test]
async fn an_ack_with_more_outputs_than_a_request_may_list_is_a_failed_batch() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 2).await;
    let session = server.open(ordered(&topic, &topic, Order::None)).await;
    session.receives(2).await;
    let outputs = vec![v1::NewRecord::default(); 120_000];
    let refusal = session.ask(ack_with(vec![1, 2], &topic, outputs)).await;
    assert_eq!(refusal.unwrap_err(), "INVALID_ARGUMENT");
    assert_eq!(later(&session, 2, 2).await, [(0, 0), (1, 0)]);
    assert_eq!(session.history().isolated, [1, 1]);
}
