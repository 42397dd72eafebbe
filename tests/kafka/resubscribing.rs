//! A session goes on while one of its commands waits for Kafka.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn answers_pass_a_resubscribe_that_waits_for_kafka() {
    let (kafka, proxy) = Kafka::behind_proxy().await;
    let server = Server::serving(&["--bootstrap-server", &proxy.address]).await;
    server.ready().await;
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 1).await;
    let queue = kafka.create_queue(json!({})).await;
    let strict = of_topic("orders").with(|open| open.require_topics = true);
    let sessions = [
        server.open(strict.clone().in_group("group")).await,
        server.open(strict.in_queue(&queue)).await,
    ];
    let replies = |history: History| {
        history.pick(|event| match event {
            Event::Reply(reply) if reply.command_id.starts_with('#') => {
                Some(reply.command_id.clone())
            }
            _ => None,
        })
    };
    for session in &sessions {
        session.receives(1).await;
    }
    proxy.freeze();
    for session in &sessions {
        let resubscribe = v1::Resubscribe {
            topics: Some(names(&["absent"])),
            partitions: Vec::new(),
        };
        session
            .send(Command::Resubscribe(resubscribe), "#resubscribe")
            .await;
        session.send(pause(Vec::new()), "#pause").await;
        let ack = v1::Ack {
            ids: vec![1],
            ..Default::default()
        };
        session.send(Command::Ack(ack), "#ack").await;
        let history = session
            .until("a Reply", |history| !replies(history.clone()).is_empty())
            .await;
        assert_eq!(replies(history), ["#ack"]);
    }
    proxy.set(LinkState::default());
    for session in sessions {
        assert_eq!(
            replies(session.close().await),
            ["#ack", "#resubscribe", "#pause"]
        );
    }
    assert_eq!(kafka.offsets("group").await, [1]);
}
