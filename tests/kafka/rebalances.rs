//! Groups with several members.

use std::{cell::Cell, collections::BTreeSet};

use futures_util::future::join_all;
use serde_json::json;
use tonic::Code;

use crate::support::{v1::Assignor, *};

const ASSIGNORS: [Assignor; 4] = [
    Assignor::CooperativeSticky,
    Assignor::Range,
    Assignor::RoundRobin,
    Assignor::Broker,
];

fn every_record_id(topic: &str, partitions: i32, count: i64) -> Vec<RecordId> {
    let record_ids =
        |partition| (0..count).map(move |offset| (topic.to_owned(), partition, offset));
    (0..partitions).flat_map(record_ids).collect()
}

fn together(histories: &[History]) -> Vec<RecordId> {
    let mut record_ids: Vec<_> = histories.iter().flat_map(History::record_ids).collect();
    record_ids.sort();
    record_ids
}

#[tokio::test]
async fn range_and_round_robin_share_as_kafkas_do() {
    let (kafka, server, topic) = stage(3).await;
    kafka.create(&format!("{topic}-b"), 3).await;
    for (assignor, name, shares) in [
        (Assignor::Range, "range", [4, 2]),
        (Assignor::RoundRobin, "roundrobin", [3, 3]),
    ] {
        let group = unique("group");
        let first = server
            .worker(of_prefix(&topic).in_group_by(&group, assignor))
            .await;
        let second = server.worker(of_prefix(&topic).in_group(&group)).await;
        assert_eq!(second.history().opened().assignor(), assignor);
        kafka.stabilizes_at(&group, &shares).await;
        assert_eq!(kafka.describe(&group).await["assignor"], name);
        eventually("the sessions agree with Kafka", async || {
            let held = [&first, &second].map(|record| record.history().owned().len());
            held == shares || held == [shares[1], shares[0]]
        })
        .await;
    }
}

#[tokio::test]
async fn sticky_survivors_keep_their_partitions() {
    let (kafka, server, topic) = stage(6).await;
    let group = unique("group");
    let sessions =
        join_all([(); 3].map(|()| server.worker(of_topic(&topic).in_group(&group)))).await;
    kafka.stabilizes_at(&group, &[2, 2, 2]).await;
    let before = join_all(sessions.iter().map(|session| session.owns(2))).await;
    sessions[2].close().await;
    for (session, before) in sessions[..2].iter().zip(before) {
        let after = session.owns(3).await;
        assert!(after.owned().is_superset(&before.owned()));
        assert_eq!(after.revocations(), before.revocations());
    }
}

#[tokio::test]
async fn a_rebalance_waits_for_acks_and_repeats_nothing() {
    for assignor in ASSIGNORS {
        let (kafka, server, topic) = stage(2).await;
        let group = unique("group");
        kafka.fill(&topic, 0..2, 500).await;
        let open = of_topic(&topic)
            .in_group_by(&group, assignor)
            .windowed(|session| session.max_records = 1000);
        let first = server.open(open.clone()).await;
        first.receives(1000).await;
        let second = Session::start(server.channel(), open, true);
        assert!(first.revoking().await.revocations().is_empty());
        first.ack(1..=1000).await;

        let moved = second.owns(1).await.assigned();
        assert_eq!(moved[0].offset, Some(500), "{assignor:?}");
        first
            .until("it has one", |window| window.owned().len() == 1)
            .await;
        kafka.fill(&topic, 0..2, 1).await;
        let histories = [first.receives(1001).await, second.receives(1).await];
        assert_eq!(
            together(&histories),
            every_record_id(&topic, 2, 501),
            "{assignor:?}"
        );
        assert_eq!(histories[0].revocations(), [false]);
    }
}

#[tokio::test]
async fn the_partitions_that_stay_keep_flowing_while_others_drain() {
    let (kafka, server, topic) = stage(2).await;
    let open = of_topic(&topic)
        .in_group(&unique("group"))
        .with(|history| history.drain_timeout = millis(20_000));
    kafka.fill(&topic, 0..2, 1).await;
    let first = server.open(open.clone()).await;
    first.receives(2).await;
    let _second = server.open(open).await;
    first.revoking().await;
    kafka.fill(&topic, 0..2, 1).await;
    assert!(first.receives(3).await.revocations().is_empty());
}

#[tokio::test]
async fn acks_from_before_a_partition_was_regained_move_nothing() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let other = unique("topic");
    kafka.create(&other, 1).await;
    kafka.fill(&topic, [0], 5).await;
    let open = |topic| of_topic(topic).in_group_by(&group, Assignor::Range);
    let session = server
        .open(open(&topic).with(|open| open.drain_timeout = millis(0)))
        .await;
    session.receives(5).await;
    // Under range, any new member takes everything away for a moment.
    let _second = server.worker(open(&other)).await;
    assert_eq!(session.receives(10).await.offsets()[5..], [0, 1, 2, 3, 4]);

    session.ack([1, 2, 3, 4, 5, 6, 7]).await;
    session.commit().await;
    assert_eq!(kafka.commits(&group).await[&(topic.clone(), 0)].0, 2);
    kafka.fill(&topic, [0], 1).await;
    assert_eq!(session.receives(11).await.offsets()[10..], [5]);
}

#[tokio::test]
async fn more_members_than_workers_are_all_served_on_two_replicas() {
    let (kafka, one, topic) = stage(8).await;
    let two = Server::start(kafka).await;
    let group = unique("group");
    let balancer = Proxy::to(&[&one.address, &two.address]).await;
    let open = of_topic(&topic)
        .in_group(&group)
        .with(|open| open.client_id = "till\n7".into());
    let sessions = [(); 8].map(|()| Session::start(balancer.channel(), open.clone(), true));
    kafka.stabilizes_at(&group, &[1; 8]).await;
    kafka.fill(&topic, 0..8, 3).await;
    let histories = join_all(sessions.iter().map(|session| session.receives(3))).await;
    assert_eq!(together(&histories), every_record_id(&topic, 8, 3));

    let description = kafka.describe(&group).await["members"].to_string();
    for opened in histories.iter().map(History::opened) {
        assert!(description.contains(&format!("till_7.{}.{}", opened.replica, opened.session_id)));
    }
    assert_eq!(
        (one.sessions().await.len(), two.sessions().await.len()),
        (4, 4)
    );
}

#[tokio::test]
async fn three_sessions_that_stop_at_the_end_read_everything_between_them() {
    for assignor in ASSIGNORS {
        let (kafka, server, topic) = stage(6).await;
        let group = unique("group");
        kafka.fill(&topic, 0..6, 3000).await;
        let open = of_topic(&topic).in_group_by(&group, assignor).to_the_end();
        let sessions = [(); 3].map(|()| Session::start(server.channel(), open.clone(), true));
        let histories = join_all(sessions.iter().map(Session::finish)).await;
        assert!(
            together(&histories) == every_record_id(&topic, 6, 3000),
            "{assignor:?}"
        );
        assert_eq!(kafka.offsets(&group).await, [3000; 6]);
    }
}

#[tokio::test]
async fn a_member_with_no_partition_is_ready_and_catches_up() {
    for assignor in ASSIGNORS {
        let (_, server, topic) = stage(1).await;
        let open = of_topic(&topic).in_group_by(&unique("group"), assignor);
        let _owner = server.worker(open.clone()).await;
        let spare = server.worker(open.to_the_end()).await;
        assert!(
            spare
                .finish()
                .await
                .has(|event| matches!(event, Event::CaughtUp(_)))
        );
    }
}

#[tokio::test]
async fn an_assignor_that_the_group_cannot_share_is_named_with_the_groups() {
    let (kafka, server, topic) = stage(1).await;
    let ranged = unique("group");
    let sticky = unique("group");
    let _member = server
        .worker(of_topic(&topic).in_group_by(&ranged, Assignor::Range))
        .await;
    let settings = json!({"partition.assignment.strategy": "org.apache.kafka.clients.consumer.StickyAssignor"});
    let native = kafka
        .join(&sticky, json!({"topic": topic, "settings": settings}))
        .await;
    kafka.stabilizes_at(&sticky, &[1]).await;
    for (open, names) in [
        (
            of_topic(&topic).in_group_by(&ranged, Assignor::RoundRobin),
            ["\"range\"", "roundrobin"],
        ),
        (
            of_topic(&topic).in_group(&sticky),
            ["\"sticky\"", "cooperative-sticky"],
        ),
    ] {
        let status = server.refusal(open).await;
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::FailedPrecondition, "ASSIGNOR_CONFLICT")
        );
        assert!(
            names.iter().all(|name| status.message().contains(name)),
            "{status}"
        );
    }
    native.leave().await;
}

async fn replace_native_members_and_back(settings: serde_json::Value) {
    let (kafka, server, topic) = stage(4).await;
    let group = unique("group");
    let done = Cell::new(false);
    let written = Cell::new(0);
    let load = async {
        while !done.get() {
            kafka.fill(&topic, 0..4, 20).await;
            written.set(written.get() + 20);
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    let native = async || {
        kafka
            .join(&group, json!({"topic": topic, "settings": settings}))
            .await
    };
    let swaps = async {
        let mut seen = BTreeSet::new();
        let mut sessions = Vec::new();
        let natives = [native().await, native().await];
        kafka.stabilizes_at(&group, &[2, 2]).await;
        for member in natives {
            eventually("it has worked", async || !member.seen().await.is_empty()).await;
            sessions.push(server.worker(of_topic(&topic).in_group(&group)).await);
            seen.extend(member.leave().await);
            sessions.last().unwrap().receives(1).await;
        }
        let mut natives = Vec::new();
        for session in sessions {
            natives.push(native().await);
            seen.extend(session.close().await.record_ids());
            let last = natives.last().unwrap();
            eventually("it has worked", async || !last.seen().await.is_empty()).await;
        }
        done.set(true);
        (seen, natives)
    };
    let ((), (mut seen, natives)) = tokio::join!(load, swaps);
    eventually("all is committed", async || {
        kafka.offsets(&group).await == [written.get(); 4]
    })
    .await;
    for member in natives {
        seen.extend(member.leave().await);
    }
    assert!(Vec::from_iter(seen) == every_record_id(&topic, 4, written.get()));
}

#[tokio::test]
async fn sessions_replace_classic_java_members_under_load_and_back() {
    replace_native_members_and_back(json!({"heartbeat.interval.ms": 300})).await;
}

#[tokio::test]
async fn sessions_replace_cooperative_java_members_under_load_and_back() {
    let assignor = "org.apache.kafka.clients.consumer.CooperativeStickyAssignor";
    let settings = json!({"heartbeat.interval.ms": 300, "partition.assignment.strategy": assignor});
    replace_native_members_and_back(settings).await;
}

#[tokio::test]
async fn sessions_replace_kip_848_java_members_under_load_and_back() {
    replace_native_members_and_back(json!({"group.protocol": "consumer"})).await;
}

#[tokio::test]
async fn a_session_without_an_assignor_opens_during_a_rebalance_of_its_neighbours() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    kafka.fill(&topic, [0, 1], 1).await;
    let open = of_topic(&topic).in_group_by(&group, v1::Assignor::Range);
    let open = open.with(|open| open.drain_timeout = millis(20_000));
    // It holds the rebalance up until it acks.
    let slow = server.open(open.clone()).await;
    slow.receives(2).await;
    let _second = Session::start(server.channel(), open, true);
    slow.revoking().await;

    let unset = Session::start(server.channel(), of_topic(&topic).in_group(&group), true);
    let history = unset.until("Opened", |open| !open.events.is_empty()).await;
    assert_eq!(history.opened().assignor(), v1::Assignor::Range);
    assert!(
        slow.history().revocations().is_empty(),
        "the rebalance is over"
    );
}

/// Kafka answers no commit of a member whose join is waiting for a slow one.
#[tokio::test]
async fn a_close_commits_although_another_members_drain_holds_up_the_rebalance() {
    let (kafka, server, topic) = stage(4).await;
    let group = unique("group");
    let open = of_topic(&topic).in_group_by(&group, v1::Assignor::CooperativeSticky);
    let open = open.with(|history| history.drain_timeout = millis(12_000));
    let closing = server.open(open.clone()).await;
    closing.owns(4).await;
    let other = unique("other");
    kafka.create(&other, 2).await;
    let of_other = open.with(|open| open.topics = Some(names(&[&other])));
    let slow = server.open(of_other.clone()).await;
    kafka.fill(&topic, [0], 3).await;
    kafka.fill(&other, [0, 1], 1).await;
    closing.receives(3).await;
    slow.receives(2).await;

    let _taker = Session::start(server.channel(), of_other.clone(), true);
    slow.revoking().await;
    let _late = Session::start(server.channel(), of_other, true);
    eventually("the others wait in their joins", async || {
        kafka.describe(&group).await["state"] == "PreparingRebalance"
    })
    .await;
    // Its next heartbeat, within half a second, makes it join too.
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    closing.ack(1..=3).await;
    assert_eq!(closing.close().await.revocations(), [false]);
    assert_eq!(kafka.commits(&group).await[&(topic, 0)].0, 3);
}
