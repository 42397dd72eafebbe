//! A session takes its predecessor's place, with what the client says of it. `clients` tries the
//! libraries, and the simulation the many orders in which things can happen.

use futures_util::future::join_all;
use serde_json::json;
use tonic::Code;

use crate::{
    fetching::truncation::{assert_resumed_at, cut, write_around_a_cut},
    support::{
        v1::{Assignor, position::At},
        *,
    },
};

const ASSIGNORS: [Assignor; 4] = [
    Assignor::CooperativeSticky,
    Assignor::Range,
    Assignor::RoundRobin,
    Assignor::Broker,
];

fn first(open: &v1::Open) -> v1::Open {
    open.clone().taking_over(v1::Takeover::default())
}

/// A session that has this many records, and can be taken over.
async fn holding(server: &Server, open: &v1::Open, count: usize) -> (Session, History) {
    let session = server.open(first(open)).await;
    session.receives(count).await;
    session.commit().await;
    let history = session.history();
    (session, history)
}

async fn epoch(server: &Server, kafka: &Kafka, group: &str) -> serde_json::Value {
    let log = server.log(ids(&[group])).await.unwrap().into_iter();
    let mut generations = log.filter_map(|logged| match logged.entry {
        Some(Entry::GroupMetadata(group)) => Some(group.generation),
        _ => None,
    });
    json!([
        generations.next_back(),
        kafka.describe(group).await["epoch"]
    ])
}

#[tokio::test]
async fn a_successor_sends_neither_what_was_acked_nor_what_is_held() {
    let (kafka, successor, topic) = stage(1).await;
    kafka.fill(&topic, [0], 6).await;
    join_all(ASSIGNORS.map(async |assignor| {
        let group = unique("group");
        let open = of_topic(&topic).in_group_by(&group, assignor);
        let frozen = Server::start(kafka).await;
        let (old, history) = holding(&frozen, &open, 6).await;
        let before = epoch(&successor, kafka, &group).await;
        frozen.process.signal("STOP");
        // The frozen instance finds these when it wakes. One would commit what is still held.
        old.send(plain_ack((1..=6).collect()), "").await;

        let takeover = history.takeover(&[1, 4], &[2]);
        let new = successor.open(open.taking_over(takeover)).await;
        let history = new.receives(3).await;
        assert_eq!(history.offsets(), [2, 4, 5]);
        assert_eq!(history.records[0].1.id, 7);
        new.commit().await;
        assert_eq!(kafka.offsets(&group).await, [1]);

        frozen.process.signal("CONT");
        assert_eq!(old.end().await.unwrap_err().code(), Code::Unavailable);
        assert_eq!(kafka.offsets(&group).await, [1]);
        new.ack([2, 7, 8, 9]).await;
        new.commit().await;
        assert_eq!(kafka.offsets(&group).await, [6]);
        assert_eq!(epoch(&successor, kafka, &group).await, before);
        assert_eq!(new.close().await.revocations(), [false]);
        assert!(kafka.has_no_members(&group).await);
    }))
    .await;
}

#[tokio::test]
async fn a_close_that_follows_the_takeover_at_once_commits_its_acks() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 3).await;
    let open = of_topic(&topic).in_group(&topic);
    let (old, history) = holding(&server, &open, 3).await;
    drop(old);
    let open = open.taking_over(history.takeover(&[1, 2], &[3]));
    let new = Session::start(server.channel(), open, false);
    new.send(Command::Close(v1::Close {}), "").await;
    new.revoking().await;
    new.send(plain_ack(vec![3]), "").await;
    assert_eq!(new.finish().await.records, []);
    // The last ack may be in the progress map.
    assert!(kafka.offsets(&topic).await[0] >= 2);
    let next = server
        .open(of_topic(&topic).in_group(&topic).to_the_end())
        .await;
    assert_eq!(next.finish().await.records, []);
}

#[tokio::test]
async fn a_list_from_before_a_seek_a_reset_or_another_owner_skips_nothing() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 4).await;
    join_all(["seek", "reset", "owner"].map(async |between| {
        let group = unique("group");
        // With a chosen id the group keeps the place, so only the commit can tell.
        let open = of_topic(&topic).in_group(&group).with_instance_id("worker");
        let (old, history) = holding(&server, &open, 4).await;
        let stale = history.takeover(&[1, 2, 3], &[4]);
        match between {
            "seek" => {
                let seek = v1::Seek {
                    offsets: vec![offset_in(&topic, 0, 0)],
                    ..Default::default()
                };
                old.ask(Command::Seek(seek)).await.unwrap();
            }
            "reset" => {
                old.ack(1..=4).await;
                old.close().await;
                eventually("it has expired", async || {
                    kafka.has_no_members(&group).await
                })
                .await;
                let request = v1::ResetOffsetsRequest {
                    position: at(At::Earliest(true)),
                    ..resetting(&group)
                };
                server.reset(request).await.unwrap();
            }
            _ => drop(holding(&server, &open, 4).await),
        }
        let new = server.open(open.taking_over(stale)).await;
        let history = new.receives(4).await;
        assert_eq!(history.offsets(), [0, 1, 2, 3], "{between}");
        assert_eq!(history.revocations(), [true], "{between}");
    }))
    .await;
}

#[tokio::test]
async fn a_list_from_another_topic_or_group_skips_nothing() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 3).await;
    let open = of_topic(&topic).in_group(&topic);
    let (_old, history) = holding(&server, &open, 3).await;
    let takeover = history.takeover(&[1, 2, 3], &[]);
    let gets_all = async |open: v1::Open| {
        let session = server.open(open.taking_over(takeover.clone())).await;
        assert_eq!(session.receives(3).await.offsets(), [0, 1, 2]);
    };
    gets_all(of_topic(&topic).in_group(&unique("group"))).await;
    let other = unique("topic");
    kafka.create(&other, 1).await;
    kafka.fill(&other, [0], 3).await;
    kafka.delete(&topic).await;
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 3).await;
    gets_all(open).await;
    gets_all(of_topic(&other).in_group(&topic)).await;
}

#[tokio::test]
async fn a_list_from_before_a_truncation_skips_nothing() {
    let mut kafka = Kafka::start(&[]).await;
    let size = write_around_a_cut(&kafka, "orders", 5, 10).await;
    // The group keeps the place while the broker restarts.
    let mut server = Server::with(&kafka, &["-X", "session.timeout.ms=120000"]).await;
    let opens = ["ahead", "behind"].map(|group| of_topic("orders").in_group(group));
    let (ahead, _) = holding(&server, &opens[0], 15).await;
    let (_behind, history) = holding(&server, &opens[1], 15).await;
    // One client's receipts have a position beyond the cut, and the other has only acks there.
    ahead.ack(1..=15).await;
    let counts_them = |it: &Event| matches!(it, Event::Checkpoint(it) if it.acked_count > 0);
    let counted = ahead.until("a Checkpoint", |it| it.has(counts_them)).await;
    let acked = Vec::from_iter(1..=14);
    let lists = [counted.takeover(&[], &[]), history.takeover(&acked, &[15])];
    let meanwhile = async {
        cut(&mut kafka, "orders", size).await;
        kafka.write_orders("orders", 100..120).await;
    };
    server.restart("KILL", meanwhile).await;
    server.ready().await;

    for (open, takeover) in opens.into_iter().zip(lists) {
        let is_ahead = takeover.acked_ids.is_empty();
        let session = server.open(open.taking_over(takeover)).await;
        let history = session.receives(20).await;
        assert_eq!(history.as_native(), kafka.read("orders").await[5..]);
        if is_ahead {
            assert_resumed_at(&history, 5);
        }
    }
}

#[tokio::test]
async fn a_list_that_no_session_can_have_written_is_refused() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 3).await;
    let open = of_topic(&topic).in_group(&topic);
    let (owner, history) = holding(&server, &open, 3).await;
    let sound = history.takeover(&[], &[]);
    let with_receipts = |receipts: &[u8]| v1::Takeover {
        receipts: receipts.to_vec().into(),
        ..sound.clone()
    };
    for takeover in [
        history.takeover(&[4], &[]),
        history.takeover(&[], &[0]),
        with_receipts(b"\xff\xff"),
        with_receipts(&sound.receipts[..sound.receipts.len() - 1]),
    ] {
        let status = server.refusal(open.clone().taking_over(takeover)).await;
        assert_eq!(status.code(), Code::InvalidArgument, "{status}");
        assert!(status.message().contains("open.takeover"), "{status}");
    }
    owner.ack(1..=3).await;
    owner.close().await;
    assert_eq!(kafka.offsets(&topic).await, [3]);
}

#[tokio::test]
async fn a_successor_aborts_the_open_transaction_and_repeats_its_records() {
    let (kafka, successor, topic) = stage(1).await;
    let output = unique("output");
    kafka.create(&output, 1).await;
    kafka.write_orders(&topic, 0..3).await;
    let open = of_topic(&topic).in_group(&topic).transactional();
    let doomed = Server::start(kafka).await;
    let (old, History { records, .. }) = holding(&doomed, &open, 3).await;
    let copy = |id, index: usize| ack_with(vec![id], &output, vec![copy_of(&records[index].1)]);
    old.ask(copy(1, 0)).await.unwrap();
    old.commit().await;
    old.ask(copy(2, 1)).await.unwrap();
    doomed.process.signal("KILL");

    let takeover = old.history().takeover(&[], &[3]);
    let new = Session::start(successor.channel(), open.taking_over(takeover), false);
    // Order 3 comes last, whether or not the old session has committed order 1.
    kafka.write_orders(&topic, 3..4).await;
    let history = (new.until("order 3", |it| it.offsets().contains(&3))).await;
    assert!(history.offsets() == [1, 3] || history.offsets() == [3]);
    new.ask(copy(3, 2)).await.unwrap();
    for (_, record) in &history.records {
        let ack = ack_with(vec![record.id], &output, vec![copy_of(record)]);
        new.ask(ack).await.unwrap();
    }
    let history = new.close().await;
    assert_eq!(history.notices("TRANSACTION_OPEN"), []);
    let mut copied = kafka.order_numbers(&output).await;
    copied.sort_unstable();
    assert_eq!(copied, [0, 1, 2, 3]);
}

#[tokio::test]
async fn a_broken_stream_keeps_its_place_for_the_lease_and_a_close_does_not() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 1).await;
    join_all(
        [Assignor::CooperativeSticky, Assignor::Broker].map(async |assignor| {
            let group = unique("group");
            let open = of_topic(&topic).in_group_by(&group, assignor);
            let (owner, history) = holding(&server, &open, 1).await;
            let lease = history.opened().lease.unwrap().try_into().unwrap();
            let heir = server.open(first(&open)).await;
            kafka.stabilizes_at(&group, &[1, 0]).await;
            // The broker's assignor may have moved the partition, once its drain ran out.
            let (owner, heir) = match heir.history().records.is_empty() {
                true => (owner, heir),
                false => (heir, owner),
            };
            let (began, known) = (std::time::Instant::now(), heir.history().records.len());
            drop(owner);
            heir.receives(known + 1).await;
            assert!(began.elapsed() >= lease);
            heir.ack([known as u64 + 1]).await;
            heir.close().await;
            assert!(kafka.has_no_members(&group).await);
        }),
    )
    .await;
}

#[tokio::test]
async fn an_instance_that_has_lost_kafka_asks_its_client_to_move() {
    let (kafka, relay) = Kafka::behind_proxy().await;
    kafka.create("orders", 1).await;
    let server = Server::behind(&relay).await;
    let opens = [Assignor::CooperativeSticky, Assignor::Broker]
        .map(|assignor| first(&of_topic("orders").in_group_by(&unique("group"), assignor)));
    let sessions = join_all(opens.map(|open| server.open(open))).await;
    relay.freeze();
    for session in sessions {
        let is_move = |event: &Event| matches!(event, Event::Move(_));
        session.until("Move", |it| it.has(is_move)).await;
    }
}

#[tokio::test]
async fn a_stopping_instance_waits_for_outputs_before_it_asks_its_client_to_move() {
    let (kafka, relay) = Kafka::behind_proxy().await;
    kafka.create("orders", 1).await;
    kafka.create("copies", 1).await;
    kafka.write_orders("orders", 0..2).await;
    let server = Server::behind(&relay).await;
    let open = of_topic("orders").in_group(&unique("group"));
    let (session, history) = holding(&server, &open, 2).await;
    relay.set(LinkState {
        holds_replies: true,
        ..Default::default()
    });
    let outputs = vec![copy_of(&history.records[0].1)];
    session.send(ack_with(vec![1], "copies", outputs), "").await;
    // Its Reply shows that the ack has arrived.
    let extend = Command::Extend(v1::Extend { ids: vec![2] });
    session.ask(extend).await.unwrap();
    let began = std::time::Instant::now();
    server.process.signal("TERM");
    let is_move = |event: &Event| matches!(event, Event::Move(_));
    session.until("Move", |it| it.has(is_move)).await;
    assert!(began.elapsed().as_secs() >= 2, "{:?}", began.elapsed());
}

#[tokio::test]
async fn the_later_of_two_sessions_with_one_instance_id_stays() {
    let (kafka, server, topic) = stage(1).await;
    kafka.fill(&topic, [0], 1).await;
    join_all(ASSIGNORS.map(async |assignor| {
        let group = unique("group");
        let open = (of_topic(&topic).in_group_by(&group, assignor)).with_instance_id("worker");
        let earlier = server.open(open.clone()).await;
        let later = server.open(open).await;
        let status = earlier.end().await.unwrap_err();
        assert_eq!(reason(&status), "INSTANCE_ID_TAKEN", "{status}");
        later.receives(1).await;
        later.ack([1]).await;
        later.close().await;
        assert_eq!(kafka.offsets(&group).await, [1]);
        assert!(!kafka.has_no_members(&group).await);
    }))
    .await;
}
