//! New topics, added partitions, and topics that are deleted or created again.

use std::time::Duration;

use rdkafka::{
    ClientConfig,
    consumer::{BaseConsumer, Consumer},
};
use serde_json::json;

use crate::support::{v1::Assignor, *};

fn matches(history: &History) -> Vec<(Vec<String>, Vec<String>)> {
    history.pick(|event| match event {
        Event::TopicsMatched(matched) => Some((matched.added.clone(), matched.removed.clone())),
        _ => None,
    })
}

#[tokio::test]
async fn a_pattern_that_matches_nothing_gets_a_new_topic_from_offset_0() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let prefix = unique("new");
    let groupless = server.open(of_prefix(&prefix)).await;
    let member = server
        .open(of_prefix(&prefix).in_group(&unique("group")).at_latest())
        .await;
    member.notice("START_NOT_STORED").await;

    let topic = format!("{prefix}-888");
    let decoy = format!("yu-{prefix}");
    for name in [&decoy, &topic] {
        kafka.create(name, 1).await;
        kafka.fill(name, [0], 10).await;
    }
    for session in [groupless, member] {
        let history = session.receives(10).await;
        assert_eq!(history.offsets(), Vec::from_iter(0..10));
        assert_eq!(
            matches(&history),
            [(vec![], vec![]), (vec![topic.clone()], vec![])]
        );
    }
}

#[tokio::test]
async fn a_new_topic_revokes_nothing_from_a_lone_cooperative_member() {
    for assignor in [Assignor::CooperativeSticky, Assignor::Broker] {
        let (kafka, server, topic) = stage(2).await;
        let open = of_prefix(&topic)
            .in_group_by(&unique("group"), assignor)
            .at_latest();
        let session = server.worker(open).await;
        let new = format!("{topic}-new");
        kafka.create(&new, 1).await;
        kafka.fill(&new, [0], 1).await;

        let history = session.receives(1).await;
        assert_eq!(history.record_ids(), [(new, 0, 0)]);
        assert!(!history.has(|event| matches!(event, Event::Revoking(_) | Event::Revoked(_))));
    }
}

#[tokio::test]
async fn a_topic_created_while_the_group_was_down_is_read_from_offset_0() {
    let (kafka, server, topic) = stage(1).await;
    let open = of_prefix(&topic).in_group(&unique("group")).at_latest();
    server.open(open.clone()).await.close().await;
    let new = format!("{topic}-new");
    kafka.create(&new, 1).await;
    kafka.fill(&new, [0], 3).await;

    let session = server.open(open).await;
    assert_eq!(session.receives(3).await.offsets(), [0, 1, 2]);
    let notice = session.notice("START_IGNORED").await;
    assert_eq!(notice.topic, new);
    assert!(notice.problem.unwrap().message.contains("backlog of 3"));
}

#[tokio::test]
async fn added_partitions_are_read_from_offset_0_under_every_assignor() {
    let (kafka, server, topic) = stage(1).await;
    let mut sessions = vec![server.open(of_topic(&topic)).await];
    for assignor in [
        Assignor::CooperativeSticky,
        Assignor::Range,
        Assignor::RoundRobin,
        Assignor::Broker,
    ] {
        let open = of_topic(&topic)
            .in_group_by(&unique("group"), assignor)
            .at_latest();
        sessions.push(server.worker(open).await);
    }
    kafka.grow(&topic, 3).await;
    kafka.fill(&topic, 1..3, 1).await;
    for session in sessions {
        let mut record_ids = session.receives(2).await.record_ids();
        record_ids.sort();
        assert_eq!(record_ids, [(topic.clone(), 1, 0), (topic.clone(), 2, 0)]);
    }
    assert!(
        !server.process.stderr().contains("joining again"),
        "a lone member needs no extra rebalance"
    );
}

/// Grows a topic from 2 to 4 partitions under a range group that a Java consumer leads.
async fn grow_behind_java(kafka: &Kafka, server: &Server, topic: &str, group: &str) -> Session {
    kafka.stabilizes_at(group, &[2]).await;
    let session = server.worker(of_topic(topic).in_group(group)).await;
    assert_eq!(session.history().opened().assignor(), Assignor::Range);
    kafka.grow(topic, 4).await;
    session
}

#[tokio::test]
async fn added_partitions_are_assigned_behind_a_java_leader() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    let native = kafka.join(&group, json!({"topic": topic})).await;
    let session = grow_behind_java(kafka, &server, &topic, &group).await;
    kafka.stabilizes_at(&group, &[2, 2]).await;
    assert!(
        session
            .owns(2)
            .await
            .assigned()
            .iter()
            .all(|start| start.topic == topic)
    );
    native.leave().await;
}

#[tokio::test]
async fn a_java_leader_is_left_alone_where_rights_are_checked() {
    let kafka = Kafka::start(&AUTHORIZER).await;
    let server = Server::start(&kafka).await;
    kafka.create("orders", 2).await;
    let _native = kafka.join("group", json!({"topic": "orders"})).await;
    let session = grow_behind_java(&kafka, &server, "orders", "group").await;
    assert_eq!(
        session.notice("PARTITIONS_UNASSIGNED").await.topic,
        "orders"
    );
    assert!(!server.process.stderr().contains("prompting the leader"));
}

#[tokio::test]
async fn added_partitions_are_assigned_behind_a_librdkafka_leader() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    let leader: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", &kafka.address)
        .set("group.id", &group)
        .set("heartbeat.interval.ms", "300")
        .create()
        .unwrap();
    leader.subscribe(&[&topic]).unwrap();
    let stabilizes_at = async |shares: &[usize]| {
        eventually("the group settles", async || {
            leader.poll(Duration::ZERO);
            kafka.shares(&group).await == shares
        })
        .await;
    };
    stabilizes_at(&[2]).await;
    let session = Session::start(server.channel(), of_topic(&topic).in_group(&group), true);
    stabilizes_at(&[1, 1]).await;
    kafka.grow(&topic, 4).await;
    stabilizes_at(&[2, 2]).await;
    session.owns(2).await;
}

#[tokio::test]
async fn a_topic_that_is_deleted_and_created_again_is_read_from_its_first_record() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let mut sessions = Vec::new();
    for open in [
        of_topic(&topic),
        of_partitions(&topic, &[0])
            .in_group(&unique("group"))
            .at_latest(),
        of_topic(&topic).in_group(&group).at_latest(),
        of_topic(&topic).in_group_by(&unique("group"), Assignor::Range),
        of_topic(&topic).in_group_by(&unique("group"), Assignor::Broker),
    ] {
        sessions.push(server.worker(open).await);
    }
    kafka.fill(&topic, [0], 5).await;
    for session in &sessions {
        session.receives(5).await;
    }

    kafka.delete(&topic).await;
    for session in &sessions {
        assert_eq!(session.owns(0).await.revocations(), [true]);
        session.notice("TOPIC_NOT_FOUND").await;
    }
    let id = kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 8).await;
    for session in &sessions {
        let history = session.receives(13).await;
        assert_eq!(history.offsets(), Vec::from_iter((0..5).chain(0..8)));
        assert_eq!(history.assigned().pop().unwrap().topic_id, id);
        session.notice("TOPIC_RECREATED").await;
    }
    sessions[2].commit().await;
    assert_eq!(kafka.offsets(&group).await, [8]);
}

#[tokio::test]
async fn a_name_reused_between_two_looks_is_in_both_lists() {
    let (kafka, server, topic) = stage(2).await;
    kafka.fill(&topic, [0], 5).await;
    let sessions = [
        server.worker(of_topic(&topic).at_earliest()).await,
        server
            .worker(of_topic(&topic).in_group(&unique("group")))
            .await,
    ];
    for session in &sessions {
        session.receives(5).await;
    }

    server.process.signal("STOP");
    kafka.delete(&topic).await;
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 8).await;
    server.process.signal("CONT");
    for session in &sessions {
        // Until the change is noticed, the old position may be read in the new topic.
        let all = Vec::from_iter(0..8);
        let history = session
            .until("all 8", |history| history.offsets()[5..].ends_with(&all))
            .await;
        assert_eq!(
            matches(&history)[1],
            (vec![topic.clone()], vec![topic.clone()])
        );
        assert!(history.revocations()[0]);
        assert_eq!(history.notices("TOPIC_RECREATED")[0].topic, topic);
    }
}

#[tokio::test]
async fn a_late_commit_for_the_old_topic_does_not_skip_the_new_ones_records() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 5).await;
    server
        .worker(of_topic(&topic).in_group(&group).to_the_end())
        .await
        .finish()
        .await;
    let (offset, metadata) = kafka.commits(&group).await.pop_first().unwrap().1;

    kafka.delete(&topic).await;
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 8).await;
    kafka.commit(&group, &topic, offset, &metadata).await;

    let session = server.open(of_topic(&topic).in_group(&group)).await;
    assert_eq!(session.receives(8).await.offsets(), Vec::from_iter(0..8));
    assert_eq!(session.notice("TOPIC_RECREATED").await.offset, Some(0));
}

#[tokio::test]
async fn resubscribe_keeps_the_place_of_partitions_in_both() {
    let (kafka, server, kept) = stage(1).await;
    let dropped = unique("topic");
    let added = unique("topic");
    for topic in [&dropped, &added] {
        kafka.create(topic, 1).await;
    }
    kafka.fill(&kept, [0], 2).await;
    kafka.fill(&added, [0], 1).await;
    let both =
        |other: &str| v1::Open::default().with(|open| open.topics = Some(names(&[&kept, other])));
    for open in [
        both(&dropped).at_earliest(),
        both(&dropped).in_group(&unique("group")),
    ] {
        let session = server.open(open).await;
        session.receives(2).await;
        session.resubscribe(both(&added)).await.unwrap();

        let history = session.receives(3).await;
        assert_eq!(history.record_ids()[2..], [(added.clone(), 0, 0)]);
        assert_eq!(
            history.owned(),
            [(kept.clone(), 0), (added.clone(), 0)].into()
        );
        assert_eq!(
            matches(&history)[1],
            (vec![added.clone()], vec![dropped.clone()])
        );
        assert_eq!(history.assigned().len(), 3);
    }
}

#[tokio::test]
async fn a_member_whose_filter_matches_nothing_leaves_and_comes_back() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let session = server.worker(of_topic(&topic).in_group(&group)).await;
    session
        .resubscribe(of_prefix(&unique("nothing")))
        .await
        .unwrap();
    eventually("it has left", async || kafka.has_no_members(&group).await).await;

    kafka.fill(&topic, [0], 2).await;
    session.resubscribe(of_topic(&topic)).await.unwrap();
    assert_eq!(session.receives(2).await.offsets(), [0, 1]);
}

#[tokio::test]
async fn production_defaults_create_no_topic_and_miss_no_record() {
    let defaults = [
        "group.initial.rebalance.delay.ms=3000",
        "auto.create.topics.enable=true",
    ];
    let kafka = Kafka::start(&defaults).await;
    let server = Server::start(&kafka).await;
    let open =
        of_prefix("late").with(|open| open.topics.as_mut().unwrap().names.push("absent".into()));
    let session = server.worker(open.in_group("group").at_latest()).await;
    let refused = server
        .produce("typo", vec![Default::default()])
        .await
        .unwrap_err();
    assert_eq!(reason(&refused), "TOPIC_NOT_FOUND");

    // Java's producer creates the topic by writing to it.
    kafka.fill("late1", [0], 3).await;
    assert_eq!(session.receives(3).await.offsets(), [0, 1, 2]);
    assert_eq!(kafka.names("topics").await, ["late1".to_owned()].into());

    // A close in the middle of the first join must leave no member behind.
    let brief = Session::start(server.channel(), of_topic("late1").in_group("brief"), false);
    eventually("it is joining", async || {
        !kafka.has_no_members("brief").await
    })
    .await;
    brief.close().await;
    assert!(kafka.has_no_members("brief").await);
}

/// librdkafka goes on in the new topic from its place in the old, often before the watcher looks.
#[tokio::test]
async fn a_topic_that_is_quickly_created_again_and_longer_gives_nothing_before_its_first_record() {
    let (kafka, server, topic) = stage(1).await;
    let session = server.worker(of_topic(&topic)).await;
    let mut expected = Vec::new();
    for length in 1..=12 {
        kafka.fill(&topic, [0], length).await;
        expected.extend(0..length as i64);
        assert_eq!(session.receives(expected.len()).await.offsets(), expected);
        kafka.delete(&topic).await;
        kafka.create(&topic, 1).await;
    }
}

#[tokio::test]
async fn a_topic_that_an_acl_hides_for_a_while_goes_on_from_its_position() {
    let kafka = Kafka::start(&AUTHORIZER).await;
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 5).await;
    let server = Server::start(&kafka).await;
    let open = of_prefix("ord").at_earliest();
    let opens = [
        open.clone(),
        open.clone().broadcast("cache"),
        open.in_group("billing"),
    ];
    let sessions = futures_util::future::join_all(opens.map(|open| server.worker(open))).await;
    for session in &sessions {
        session.receives(5).await;
    }
    kafka.deny("describe", "topic", "orders").await;
    for session in &sessions {
        session.owns(0).await;
    }
    kafka
        .ask(json!({"op": "forget-acls", "type": "topic", "name": "orders"}))
        .await;
    for session in &sessions {
        session.owns(1).await;
    }
    kafka.fill("orders", [0], 2).await;
    for session in &sessions {
        let history = session
            .until("offset 6", |history| history.offsets().contains(&6))
            .await;
        assert_eq!(history.offsets(), Vec::from_iter(0..7));
        assert_eq!(history.notices("TOPIC_RECREATED"), []);
    }
}
