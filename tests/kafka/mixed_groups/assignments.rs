//! A session that leads gives each member what Java's range and round-robin assignors would.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use serde_json::{Value, from_value, json};

use super::{group::generation, kafkas_name, member::member_open, shared_stage};
use crate::support::{v1::Assignor, *};

const PARTITION_COUNTS: [i32; 4] = [7, 1, 5, 12];

/// Instance ids and topics. The first member leads, and does not read every topic. The instance
/// ids sort differently from the order of joining, and both before and after the member ids.
const MEMBERS: [(&str, &[usize]); 6] = [
    ("", &[0, 2]),
    ("zulu", &[0, 1, 2, 3]),
    ("", &[0, 1, 3]),
    ("alpha", &[2, 3]),
    ("", &[3]),
    ("kilo", &[0, 3]),
];

type Shares = BTreeMap<String, BTreeSet<(String, i32)>>;

#[tokio::test]
async fn range_and_round_robin_equal_javas() {
    let (kafka, server) = shared_stage().await;
    let topics = PARTITION_COUNTS.map(|_| unique("topic"));
    let counts = BTreeMap::from_iter(topics.iter().zip(PARTITION_COUNTS));
    join_all(
        counts
            .iter()
            .map(|(topic, &count)| kafka.create(topic, count)),
    )
    .await;
    join_all(
        [Assignor::Range, Assignor::RoundRobin].map(async |assignor| {
            let group = unique("group");
            let opens = MEMBERS.map(|(instance_id, read)| {
                let read = names(&Vec::from_iter(read.iter().map(|&at| &*topics[at])));
                let open = v1::Open::default().with(|open| open.topics = Some(read));
                member_open(open, &group, assignor, instance_id)
            });
            let leader = server.worker(opens[0].clone()).await;
            let followers =
                join_all(opens[1..].iter().map(|open| server.worker(open.clone()))).await;
            let sessions = Vec::from_iter([leader].into_iter().chain(followers));

            let mut last = generation(&server, &group).await;
            eventually("all have joined", async || {
                last = generation(&server, &group).await;
                last.members.len() == MEMBERS.len()
            })
            .await;
            assert!(last.leader_id.starts_with(&opens[0].client_id), "{last:?}");
            let members = opens.each_ref().map(|open| {
                let is_it = |member: &&v1::Member| member.client_id.starts_with(&open.client_id);
                let member = last.members.iter().find(is_it).unwrap();
                let topics = &open.topics.as_ref().unwrap().names;
                json!({"id": member.member_id, "instance": member.instance_id, "topics": topics})
            });
            let statics = members.iter().filter(|member| member["instance"] != "");
            assert_eq!(statics.count(), 3);
            let name = kafkas_name(assignor);
            let request =
                json!({"op": "assign", "assignor": name, "counts": counts, "members": members});
            let javas: Shares = from_value(kafka.ask(request).await).unwrap();

            let id = |member: &Value| member["id"].as_str().unwrap().to_owned();
            let mut ours = Shares::new();
            comes_true(async || {
                let owned = sessions.iter().map(|session| session.history().owned());
                ours = members.iter().map(id).zip(owned).collect();
                ours == javas
            })
            .await;
            assert_eq!(ours, javas, "{name}");
        }),
    )
    .await;
}
