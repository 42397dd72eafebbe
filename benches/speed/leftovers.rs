//! Deleting leftover groups: thousands in one call, and by the sweeper.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::{figures::verdict, heading, report, support::*};

const GROUPS: usize = 5000;
const ROUNDS: usize = 3;

pub async fn run(kafka: &Kafka) {
    heading("Deleting 5,000 leftover groups");
    let server = Server::start(kafka).await;
    let topic = unique("bench");
    kafka.create(&topic, 1).await;
    let mut ours = Vec::new();
    let mut javas = Vec::new();
    for _ in 0..ROUNDS {
        for (times, is_ours) in [(&mut ours, true), (&mut javas, false)] {
            let prefix = unique("leftover");
            kafka.create_idle_groups(&prefix, &topic, GROUPS).await;
            let began = Instant::now();
            if is_ours {
                let request = v1::DeleteGroupsRequest {
                    min_idle: millis(1),
                    ..deleting(prefixed(&prefix))
                };
                assert_eq!(server.delete(request).await.unwrap().len(), GROUPS);
            } else {
                assert_eq!(
                    kafka
                        .ask(json!({"op": "delete-groups", "prefix": prefix}))
                        .await,
                    GROUPS
                );
            }
            times.push(began.elapsed());
            assert_eq!(kafka.groups(&prefix).await, [""; 0]);
        }
    }
    let ours = report("topicwire, checking idleness and logging offsets", ours);
    let javas = report("baseline: Java's admin client, which does neither", javas);
    verdict(
        "times Java's time (3)",
        ours.div_duration_f64(javas),
        |ratio| ratio <= 3.0,
    );
    sweeps(kafka, &topic).await;
}

async fn sweeps(kafka: &Kafka, topic: &str) {
    const IDLE: Duration = Duration::from_secs(5);
    heading("Until the sweeper has deleted a group");
    let _sweeper = Server::with(kafka, &["--sweep", "ruled.*=5s"]).await;
    let ruled = async |round: u64| {
        sleep(Duration::from_millis(1300 * round)).await;
        let group = unique("ruled");
        let began = Instant::now();
        kafka.commit(&group, topic, 0, "").await;
        kafka.forgets(&group).await;
        began.elapsed() - IDLE
    };
    let orphaned = async |round: u64| {
        let doomed = Server::start(kafka).await;
        let prefix = unique("cast");
        let session = doomed.open(of_topic(topic).broadcast(&prefix)).await;
        session.commit().await;
        // Each dies at another point between two looks of the sweeper.
        sleep(Duration::from_secs(6 * round)).await;
        doomed.process.signal("KILL");
        let began = Instant::now();
        kafka.forgets(&prefix).await;
        began.elapsed()
    };
    report(
        "by a rule, from falling due",
        join_all((0..5).map(ruled)).await,
    );
    report(
        "a broadcast, from kill -9 of its instance",
        join_all((0..5).map(orphaned)).await,
    );
}
