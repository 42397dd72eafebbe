//! The callbacks for assigned and revoked partitions.

use super::service::Service;
use crate::{security::pki::Folder, support::*};

pub async fn a_partition_waits_for_its_callbacks(language: Language) {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, 0..2, 5).await;
    kafka.commit(&topic, &topic, 5, "").await;
    let files = Folder::new();
    files.write("fail_assigned", "");
    files.write("offset_0", "3");
    let arguments = format!("group={topic} callbacks");
    let service = Service::with_files(language, &server.address, &topic, &arguments, files).await;
    service.ask("catch_up").await;
    service.prints_times("assigned 0@5,1@0", 2).await;
    let status = service.has_status("the database is down").await;
    assert!(status.starts_with("ready=false running=true"), "{status}");
    assert_eq!(service.lines("began "), [""; 0]);
    service.remove("fail_assigned");
    service.prints("caught up").await;
    assert_eq!(service.lines("handled 0 "), ["3", "4"]);
    assert_eq!(service.lines("handled 1 ").len(), 5);
    assert!(service.ask("status").await.starts_with("ready=true"));

    // The callback waits for the running handler, and the partition for the callback.
    service.files.write("hold_handler", "");
    service.files.write("hold_revoked", "");
    kafka.fill(&topic, [1], 1).await;
    service.prints("began 1 5 -").await;
    let other = server.open(of_topic(&topic).in_group(&topic)).await;
    service.remove("hold_handler");
    eventually("one is revoked", async || {
        !service.lines("revoked ").is_empty()
    })
    .await;
    let moved: i32 = service.lines("revoked ")[0].parse().unwrap();
    eventually("the last record is committed", async || {
        kafka.offsets(&topic).await == [5, 6]
    })
    .await;
    assert_eq!(
        server
            .sessions()
            .await
            .iter()
            .map(|it| it.partitions.len())
            .max(),
        Some(2)
    );
    assert!(other.history().owned().is_empty());
    service.remove("hold_revoked");
    assert_eq!(other.owns(1).await.owned(), [(topic.clone(), moved)].into());

    service.files.write("fail_revoked", "");
    let answer = service.ask("stop").await;
    assert!(
        answer.starts_with("failed") && answer.contains("the database is down"),
        "{answer}"
    );
    assert_eq!(
        service.lines("revoked "),
        [moved, 1 - moved].map(|it| it.to_string())
    );
    assert_eq!(service.lines("lost "), [""; 0]);
}

pub async fn a_takeover_keeps_partitions_and_a_lapse_loses_them(language: Language) {
    let (kafka, first, topic) = stage(1).await;
    let second = Server::start(kafka).await;
    let balancer = Proxy::to(&[&first.address, &second.address]).await;
    kafka.fill(&topic, [0], 2).await;
    let files = Folder::new();
    files.write("offset_0", "0");
    let arguments = format!("group={topic} callbacks");
    let service = Service::with_files(language, &balancer.address, &topic, &arguments, files).await;
    service.catches_up().await;
    let (leaving, mut staying) = match first.sessions().await.len() {
        0 => (second, first),
        _ => (first, second),
    };
    leaving.process.signal("TERM");
    eventually("it has moved", async || staying.sessions().await.len() == 1).await;
    kafka.fill(&topic, [0], 1).await;
    service.catches_up().await;
    assert_eq!(service.callbacks(), ["assigned 0@0"]);
    assert_eq!(service.lines("handled 0 "), ["0", "1", "2"]);

    service.files.write("offset_0", "2");
    let lapse = async {
        service.prints("lost 0").await;
        assert!(
            service
                .ask("status")
                .await
                .starts_with("ready=false running=true partitions= ")
        );
    };
    staying.restart("KILL", lapse).await;
    service.catches_up().await;
    assert_eq!(service.ask("stop").await, "ok");
    assert_eq!(
        service.callbacks(),
        ["assigned 0@0", "lost 0", "assigned 0@3", "revoked 0"]
    );
    assert_eq!(service.lines("handled 0 "), ["0", "1", "2", "2"]);
}
