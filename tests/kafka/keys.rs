//! `one_per_key`.

use serde_json::json;

use crate::support::*;

fn keyed(topic: &str, group: &str) -> v1::Open {
    of_topic(topic)
        .in_group(group)
        .with(|open| open.one_per_key = true)
}

async fn write(
    kafka: &Kafka,
    topic: &str,
    keys: impl IntoIterator<Item = Option<&str>>,
    size: usize,
) {
    let record = |key: Option<&str>| json!({"key": key.map(base64), "size": size});
    kafka
        .write(topic, keys.into_iter().map(record), json!({}))
        .await;
}

#[tokio::test]
async fn a_key_waits_for_its_earlier_record_through_retries_and_dead_letters() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    // The instance does not create a topic with this prefix.
    let dead = unique("__topicwire.dead");
    let a = Some("a");
    let empty = Some("");
    write(kafka, &topic, [a, a, None, None, empty, empty, a], 8).await;
    let session = server
        .open(
            keyed(&topic, &group)
                .with_dead_letters(2, &dead)
                .to_the_end(),
        )
        .await;
    assert_eq!(session.receives(4).await.offsets(), [0, 2, 3, 4]);
    session.ack([2, 3, 4]).await;
    session.receives(5).await;
    session.nack([1], |_| {}).await;
    assert_eq!(session.receives(6).await.offsets()[4..], [5, 0]);

    // Until its dead letter is stored, the record keeps its key.
    session.nack([6], |_| {}).await;
    session
        .until("a failure", |history| {
            history.notices("DEAD_LETTER_FAILED").len() == 2
        })
        .await;
    session.commit().await;
    assert_eq!(
        (session.history().records.len(), kafka.offsets(&group).await),
        (6, vec![0])
    );
    kafka.create(&dead, 1).await;
    session.receives(7).await;
    session.ack([5, 7]).await;
    session.receives(8).await;
    session.ack([8]).await;
    assert_eq!(session.finish().await.offsets()[6..], [1, 6]);
    assert_eq!(kafka.offsets(&group).await, [7]);
}

#[tokio::test]
async fn a_hot_key_does_not_starve_the_others_and_a_close_loses_none_of_it() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    write(
        kafka,
        &topic,
        std::iter::repeat_n(Some("hot"), 5000).chain([Some("cold")]),
        8,
    )
    .await;
    let session = server
        .open(keyed(&topic, &group).windowed(|window| window.max_records = 2))
        .await;
    assert_eq!(session.receives(2).await.offsets(), [0, 5000]);
    session.ack([2]).await;
    session.send(Command::Close(v1::Close {}), "").await;
    session.ack([1]).await;
    assert_eq!(session.finish().await.offsets(), [0, 5000]);
    assert_eq!(kafka.offsets(&group).await, [1]);
}

#[tokio::test]
async fn held_records_are_bounded_and_hold_up_only_their_own_partition() {
    let (kafka, server, topic) = stage(2).await;
    let hot = json!({"partition": 0, "key": base64("hot"), "size": 128 << 10});
    let cold = json!({"partition": 0, "key": base64("cold")});
    kafka
        .write(&topic, vec![hot; 1200].into_iter().chain([cold]), json!({}))
        .await;
    let open = keyed(&topic, &unique("group")).windowed(|window| window.max_bytes = 4 << 20);
    let session = Session::answering(server.channel(), open, |record| match record.id {
        1 => Answer::Withhold,
        _ => Answer::Ack,
    });
    session.receives(1).await;
    kafka.fill(&topic, [1], 20_000).await;
    assert!(
        session.receives(20_001).await.record_ids()[1..]
            .iter()
            .all(|record| record.1 == 1)
    );

    session.ack([1]).await;
    let mut offsets = session.receives(21_201).await.offsets().split_off(20_001);
    offsets.retain(|&offset| offset != 1200);
    assert_eq!(offsets, Vec::from_iter(1..1200));
    assert!(
        server.process.peak_mebibytes() < 100,
        "it took in all 150 MiB"
    );
    kafka.delete(&topic).await;
}
