//! `Ack.produce`, alike in a group, in a transaction and in a queue.

use serde_json::json;

use crate::support::*;

/// An input of `count` orders in one partition, a topic for outputs and one for dead letters, and
/// an Open of each kind.
async fn kinds(count: usize) -> Vec<(&'static Kafka, Server, v1::Open, String, String)> {
    let mut all = Vec::new();
    for kind in ["group", "transaction", "queue"] {
        let (kafka, server, input) = stage(1).await;
        let [output, dead] = ["output", "dead"].map(unique);
        kafka
            .create_with(
                &output,
                1,
                json!({"max.message.bytes": 10_000, "cleanup.policy": "compact"}),
            )
            .await;
        kafka.create(&dead, 1).await;
        kafka.write_orders(&input, 0..count).await;
        let open = of_topic(&input).windowed(|window| window.max_records = 100);
        let open = match kind {
            "queue" => open.in_queue(&kafka.create_queue(json!({})).await),
            _ => open
                .in_group(&input)
                .with(|open| open.transactional = kind == "transaction"),
        };
        all.push((kafka, server, open, output, dead));
    }
    all
}

fn copy(history: &History, id: u64) -> v1::NewRecord {
    copy_of(&history.records[id as usize - 1].1)
}

#[tokio::test]
async fn outputs_keep_the_order_of_their_acks_and_a_stale_ack_writes_none() {
    for (kafka, server, open, output, _) in kinds(4).await {
        let session = server.open(open).await;
        let history = session.receives(4).await;
        let ack = |id| session.reply_to(ack_with(vec![id], &output, vec![copy(&history, id)]));
        for id in [3, 1, 4] {
            assert_eq!(ack(id).await.problem, None);
        }
        assert_eq!(ack(1).await.ignored_ids, [1]);
        session.nack([2], |nack| nack.delay = millis(50_000)).await;
        assert_eq!(ack(2).await.ignored_ids, [2]);
        session.commit().await;
        assert_eq!(kafka.order_numbers(&output).await, [2, 0, 3]);
    }
}

#[tokio::test]
async fn acks_that_share_a_message_take_effect_in_order_and_each_by_itself() {
    for (kafka, server, open, output, dead) in kinds(5).await {
        let session = server.open(open.with_dead_letters(1, &dead)).await;
        let history = session.receives(5).await;
        let ack = |id, topic: &str| v1::Ack {
            ids: vec![id],
            through: 0,
            produce: Vec::from_iter((!topic.is_empty()).then(|| v1::ProduceRequest {
                encode: None,
                topic: topic.into(),
                records: vec![copy(&history, id)],
            })),
        };
        let acks = [
            (4, &*output),
            (2, "absent"),
            (5, ""),
            (1, &output),
            (4, &output),
            (3, &output),
        ];
        let acks = Command::Acks(v1::Acks {
            acks: acks.map(|(id, topic)| ack(id, topic)).into(),
        });
        let refusal = session.reply_to(acks.clone()).await.problem.unwrap();
        assert!(refusal.message.contains("command_id"), "{refusal:?}");
        session.send(acks, "").await;
        eventually("one is a dead letter", async || {
            kafka.read(&dead).await.len() == 1
        })
        .await;
        session.commit().await;
        assert_eq!(kafka.order_numbers(&output).await, [3, 0, 2]);
        assert_eq!(kafka.order_numbers(&dead).await, [1]);
        let ignored = session.reply_to(plain_ack(vec![5])).await.ignored_ids;
        assert_eq!(ignored, [5]);
    }
}

#[tokio::test]
async fn an_output_that_kafka_never_takes_fails_only_its_own_record() {
    for (kafka, server, open, output, dead) in kinds(6).await {
        let session = server.open(open.with_dead_letters(1, &dead)).await;
        let history = session.receives(6).await;
        let mut random = fastrand::Rng::with_seed(1);
        let noise = Vec::from_iter((0..20_000).map(|_| random.u8(..)));
        for id in 1..=6 {
            let (mut topic, mut record) = (&*output, copy(&history, id));
            match id {
                2 => record.value = Some(v1::new_record::Value::ValueBytes(noise.clone().into())),
                // A compacted topic needs a key.
                3 => record.key = None,
                5 => topic = "absent",
                _ => {}
            }
            session
                .send(ack_with(vec![id], topic, vec![record]), "")
                .await;
        }
        eventually("three are dead letters", async || {
            kafka.read(&dead).await.len() == 3
        })
        .await;
        let notices = session.close().await.notices("OUTPUT_FAILED");
        let mut failed = Vec::from_iter(notices.iter().map(v1::Notice::offset));
        failed.sort();
        assert_eq!(failed, [1, 2, 4]);
        assert_eq!(kafka.order_numbers(&output).await, [0, 3, 5]);
        let letters = kafka.read(&dead).await;
        let missing = letters
            .iter()
            .find(|letter| origin(letter, "offset") == "4")
            .unwrap();
        assert!(origin(missing, "reason").contains("absent does not exist"));
    }
}

#[tokio::test]
async fn without_a_transaction_a_record_is_settled_only_once_its_outputs_are_stored() {
    let (kafka, server, input) = stage(1).await;
    let output = unique("output");
    kafka.create(&output, 1).await;
    kafka.write_orders(&input, 0..1).await;
    let session = server
        .open(of_topic(&input).in_group(&input).with_backoff(&[10]))
        .await;
    let record = copy(&session.receives(1).await, 1);
    session
        .send(ack_with(vec![1], "absent", vec![record.clone()]), "")
        .await;
    assert_eq!(session.receives(2).await.attempts(), [(0, 0), (0, 1)]);
    session.commit().await;
    assert_eq!(kafka.offsets(&input).await, [0]);
    session
        .send(ack_with(vec![2], &output, vec![record]), "")
        .await;
    session.commit().await;
    assert_eq!(
        (
            kafka.offsets(&input).await,
            kafka.order_numbers(&output).await
        ),
        (vec![1], vec![0])
    );
}
