//! The calls that are not sessions.

use super::service::Service;
use crate::support::*;

pub async fn one_client_outlives_its_servers(language: Language) {
    let (kafka, mut server, topic) = stage(1).await;
    let [created, gone, grown, new, reused] =
        ["created", "gone", "grown", "new", "reused"].map(|name| format!("{topic}.{name}"));
    for name in [&gone, &grown, &reused] {
        kafka.create(name, 1).await;
    }
    let service = Service::start(language, &server.address, &topic, "").await;
    service.ask(&format!("watch {topic}[.].*")).await;
    service.prints("topic synced  0").await;
    assert_eq!(service.ask(&format!("create {created}")).await, "3");
    assert!(
        service
            .ask(&format!("create {created}"))
            .await
            .starts_with("failed: TOPIC_EXISTS")
    );
    service.prints(&format!("topic created {created} 3")).await;
    assert_eq!(service.ask(&format!("produce {topic}")).await, "0");

    let meanwhile = async {
        service
            .process
            .prints("the watch of topics has ended")
            .await;
        // It is answered only after the restart.
        service.process.write_line(&format!("produce {topic}"));
        kafka.delete(&gone).await;
        kafka.grow(&grown, 2).await;
        kafka.delete(&reused).await;
        kafka.create(&reused, 4).await;
        kafka.create(&new, 1).await;
    };
    server.restart("TERM", meanwhile).await;
    service.prints("= 1").await;
    service.prints(&format!("topic deleted {gone} 1")).await;
    let changes = [
        format!("changed {grown} 2"),
        format!("created {new} 1"),
        format!("deleted {reused} 1"),
        format!("created {reused} 4"),
        format!("deleted {gone} 1"),
    ];
    let existing = [&gone, &grown, &reused].map(|name| format!("existing {name} 1"));
    assert_eq!(service.lines("topic ")[..3], existing);
    assert_eq!(service.lines("topic ")[5..], changes);

    service.ask("close").await;
    let groups = ["a", "b"].map(|name| format!("{topic}{name}"));
    for group in &groups {
        kafka.commit(group, &topic, 1, "").await;
    }
    assert_eq!(service.ask(&format!("lag {}", groups[0])).await, "1");
    assert_eq!(
        service.ask(&format!("groups {topic}.*")).await,
        groups.join(",")
    );
    let deleted = v1::delete_groups_response::Outcome::Deleted as i32;
    assert_eq!(
        service.ask(&format!("delete {}", groups[0])).await,
        deleted.to_string()
    );
    assert_eq!(kafka.groups(&topic).await, groups[1..]);
}
