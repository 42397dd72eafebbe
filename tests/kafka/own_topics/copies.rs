//! A dead letter, or another group's retry, is not a new record.

use serde_json::json;

use super::{holds, passes};
use crate::support::*;

#[tokio::test]
async fn groups_whose_pattern_takes_each_others_topics_get_only_their_own_attempts() {
    let (kafka, server, topic) = stage(1).await;
    let groups = ["first", "second"].map(|name| format!("{topic}-{name}"));
    let own_topics = |group: &str| [format!("{group}-retries"), format!("{group}-dead")];
    let mut sessions = Vec::new();
    for name in groups.iter().flat_map(|group| own_topics(group)) {
        kafka.create(&name, 1).await;
    }
    for group in &groups {
        let [retries, dead] = own_topics(group);
        let open = of_prefix(&topic)
            .in_group(group)
            .with_dead_letters(3, &dead);
        let open = open.with_retry_topic(&retries).with_backoff(&[10]);
        sessions.push(Session::answering(server.channel(), open, |_| {
            Answer::Backoff
        }));
    }
    let queue = kafka.create_queue(json!({})).await;
    let bystanders = [
        server.worker(of_prefix(&topic).in_group(&topic)).await,
        server.worker(of_prefix(&topic).at_earliest()).await,
        server.worker(of_prefix(&topic).in_queue(&queue)).await,
    ];
    let inspector = server
        .worker(
            of_topic("")
                .with(|open| open.topics = Some(matching(&format!("{topic}-.*-dead"))))
                .at_earliest(),
        )
        .await;
    kafka.fill(&topic, [0], 1).await;
    for [retries, dead] in groups.iter().map(|group| own_topics(group)) {
        holds(kafka, &dead, 1).await;
        for reader in groups.iter().chain([&topic]) {
            passes(kafka, reader, &retries, 2).await;
        }
        passes(kafka, &topic, &dead, 1).await;
    }
    for session in sessions {
        assert_eq!(session.close().await.attempts(), [(0, 0), (0, 1), (0, 2)]);
    }
    inspector.receives(2).await;
    // A deploy that names no dead-letter topic does not get the group's own dead letter again.
    let redeployed = of_prefix(&topic).in_group(&groups[0]).to_the_end();
    let redeployed = Session::start(server.channel(), redeployed, true);
    assert_eq!(redeployed.finish().await.record_ids(), []);

    // A dead letter that is copied back is a new record.
    let [_, dead] = own_topics(&groups[0]);
    let copied_back = json!({"headers": kafka.read(&dead).await[0]["headers"]});
    kafka.write(&topic, [copied_back], json!({})).await;
    for bystander in bystanders {
        bystander.notice("FOREIGN_RECORD").await;
        bystander.receives(2).await;
        let history = bystander.close().await;
        assert_eq!(
            history.record_ids(),
            [0, 1].map(|offset| (topic.clone(), 0, offset))
        );
        assert_eq!(history.notices("FOREIGN_RECORD").len(), 1);
    }
}
