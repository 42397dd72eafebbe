//! Deleting thousands of leftover groups in one call.

use std::time::Instant;

use serde_json::json;

use crate::{heading, report, support::*};

const GROUPS: usize = 5000;
const ROUNDS: usize = 3;

pub async fn run(kafka: &Kafka) {
    heading("Deleting 5,000 leftover groups");
    let (server, topic) = (Server::start(kafka).await, unique("bench"));
    kafka.create(&topic, 1).await;
    let (mut ours, mut javas) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        for (times, is_ours) in [(&mut ours, true), (&mut javas, false)] {
            let prefix = unique("leftover");
            kafka.litter(&prefix, &topic, GROUPS).await;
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
    report("topicwire, checking idleness and logging offsets", ours);
    report("baseline: Java's admin client, which does neither", javas);
}
