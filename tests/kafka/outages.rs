//! A broker that is late, slow or cut off, or that stops.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use futures_util::future::join_all;
use serde_json::json;
use tonic::Code;

use crate::{
    support::{
        v1::{Assignor, watch_topics_response::Event as Watched},
        *,
    },
    topics::next_change,
};

#[tokio::test]
async fn the_server_waits_for_kafka_and_says_so() {
    let mut kafka = Kafka::stopped(&[]).await;
    let server = Server::listening(&kafka, &[]).await;
    server.process.prints("waiting for Kafka").await;
    assert!(server.process.stderr().contains("Connection refused"));
    assert_eq!(
        (
            server.probe("/healthz").await,
            server.probe("/readyz").await
        ),
        (200, 503)
    );
    let mut topics = server.topics();
    let request = v1::ListTopicsRequest::default();
    let (opened, listed, produced) = tokio::join!(
        server.refusal(of_topic("orders")),
        topics.list_topics(request),
        server.produce("orders", vec![Default::default()]),
    );
    for status in [opened, listed.unwrap_err(), produced.unwrap_err()] {
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::Unavailable, "KAFKA_UNAVAILABLE")
        );
    }

    kafka.resume().await;
    server.ready().await;
    kafka.create("orders", 1).await;
    let session = server.open(of_topic("orders").in_group("group")).await;
    server
        .produce("orders", vec![Default::default()])
        .await
        .unwrap();
    session.receives(1).await;
}

#[tokio::test]
async fn sessions_and_watches_go_on_after_the_broker_is_killed() {
    let mut kafka = Kafka::start(&[]).await;
    let server = Server::start(&kafka).await;
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 3).await;
    let open = || of_topic("orders").at_earliest();
    let sessions = [
        server.worker(open()).await,
        server.worker(open().in_group("classic")).await,
        server
            .worker(open().in_group_by("modern", Assignor::Broker))
            .await,
        server
            .worker(of_partitions("orders", &[0]).in_group("manual"))
            .await,
    ];
    let closing = server.open(open().in_group("closing")).await;
    closing.receives(3).await;
    let request = v1::WatchTopicsRequest::default();
    let mut watch = server
        .topics()
        .watch_topics(request)
        .await
        .unwrap()
        .into_inner();
    assert!(matches!(
        next_change(&mut watch).await,
        Watched::Existing(_)
    ));
    assert!(matches!(next_change(&mut watch).await, Watched::Synced(_)));

    kafka.stop("KILL").await;
    // Its acks cannot be committed, so its Close must not end with OK, nor say Committed.
    closing.ack(1..=3).await;
    closing.send(Command::Close(v1::Close {}), "").await;
    // This one's group calls are pending when the broker returns.
    let late = Session::start(server.channel(), open().in_group("late"), true);
    assert!(matches!(next_change(&mut watch).await, Watched::Stale(_)));
    for session in &sessions {
        session.notice("KAFKA_UNAVAILABLE").await;
    }
    let status = closing.end().await.unwrap_err();
    assert_eq!(
        (status.code(), &*reason(&status)),
        (Code::Unavailable, "COMMIT_FAILED")
    );
    assert!(
        !closing
            .history()
            .has(|event| matches!(event, Event::Committed(_)))
    );
    assert_eq!(late.end().await.unwrap_err().code(), Code::Unavailable);

    kafka.resume().await;
    assert!(matches!(next_change(&mut watch).await, Watched::Synced(_)));
    kafka.fill("orders", [0], 3).await;
    for session in &sessions {
        let history = session
            .until("the last record", |open| open.offsets().contains(&5))
            .await;
        assert_eq!(
            BTreeSet::from_iter(history.offsets()),
            BTreeSet::from_iter(0..6)
        );
        assert!(history.notices("TOPIC_NOT_FOUND").is_empty());
    }
    for group in ["classic", "modern", "manual"] {
        eventually("the commit is at the end", async || {
            kafka.offsets(group).await == [6]
        })
        .await;
    }
    server
        .worker(open().in_group("late"))
        .await
        .receives(6)
        .await;
}

async fn has_topic(server: &Server, topic: &str) -> Result<bool, tonic::Status> {
    let request = v1::ListTopicsRequest {
        topics: Some(names(&[topic])),
        ..Default::default()
    };
    let listed = server.topics().list_topics(request).await?;
    Ok(!listed.into_inner().topics.is_empty())
}

/// An instance that knows only the relay's address, since the broker's is replaced in Metadata.
async fn behind_relay(
    kafka: &Kafka,
    mut edit_metadata: impl FnMut(&mut Vec<u8>) + Send + 'static,
) -> (Server, Proxy) {
    const METADATA: i16 = 3;
    let relay = Proxy::relay(&kafka.address).await;
    let [direct, relayed] = [&kafka.address, &relay.address].map(|address| {
        let (host, port) = address.split_once(':').unwrap();
        [host.as_bytes(), &port.parse::<i32>().unwrap().to_be_bytes()].concat()
    });
    relay.edit_replies(move |reply| {
        if reply.api_key == METADATA {
            let at = reply.body.windows(direct.len()).position(|it| it == direct);
            reply.body[at.unwrap()..][..direct.len()].copy_from_slice(&relayed);
            edit_metadata(reply.body);
        }
    });
    let server = Server::serving(&["--bootstrap-server", &relay.address]).await;
    server.ready().await;
    (server, relay)
}

#[tokio::test]
async fn a_throttle_or_a_slow_link_is_no_outage() {
    /// More than twice the time limit of a listing.
    const THROTTLE_MS: u32 = 7000;
    let kafka = Kafka::shared().await;
    // A listing must be much larger than what sets a connection up.
    let prefix = unique("topic") + &"-".repeat(200);
    (kafka.ask(json!({"op": "create-many", "prefix": prefix, "count": 20}))).await;
    let lists_it = async |server: &Server| {
        assert!(has_topic(server, &format!("{prefix}0")).await.unwrap());
        assert!(!server.process.stderr().contains("waiting for Kafka"));
    };
    let throttled = async {
        let throttle = Arc::new(AtomicU32::new(0));
        let next = throttle.clone();
        let edit = move |body: &mut Vec<u8>| {
            body[1..5].copy_from_slice(&next.swap(0, Relaxed).to_be_bytes())
        };
        let (server, _relay) = behind_relay(kafka, edit).await;
        throttle.store(THROTTLE_MS, Relaxed);
        lists_it(&server).await;
        assert_eq!(throttle.load(Relaxed), 0);
        lists_it(&server).await;
    };
    let slow = async {
        let largest = Arc::new(AtomicU32::new(0));
        let seen = largest.clone();
        let measure = move |body: &mut Vec<u8>| _ = seen.fetch_max(body.len() as u32, Relaxed);
        let (server, relay) = behind_relay(kafka, measure).await;
        relay.set(LinkState {
            bytes_per_second: Some(largest.load(Relaxed) / 4),
            ..LinkState::default()
        });
        lists_it(&server).await;
    };
    tokio::join!(throttled, slow);
}

/// Opens again when it is told to, as a library does, until the group has committed `count` records.
async fn works_until(kafka: &Kafka, server: &Server, first: Session, group: &str, count: i64) {
    let work = async {
        let mut session = first;
        loop {
            assert_eq!(session.end().await.unwrap_err().code(), Code::Unavailable);
            let open = of_topic("orders").in_group(group).at_earliest();
            session = Session::start(server.channel(), open, true);
        }
    };
    let what = format!("{group} has committed {count} records");
    tokio::select! {
        () = work => {}
        () = eventually(&what, async || kafka.offsets(group).await == [count]) => {}
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_leader_that_loses_the_controller_is_left_though_it_still_answers() {
    let mut kafka = Kafka::stopped_cluster(&[
        "broker.heartbeat.interval.ms=500",
        "broker.session.timeout.ms=6000",
    ])
    .await;
    let addresses = [(); 3].map(|()| format!("127.0.0.1:{}", free_port()));
    for (node, address) in kafka.nodes.iter_mut().zip(&addresses) {
        node.listen("CLIENTS", "PLAINTEXT", address, address);
    }
    kafka.add_gates().await;
    kafka.resume().await;
    let create = json!({"op": "create", "topic": "orders", "brokers": [1, 2, 3], "partitions": 1});
    kafka.ask(create).await;
    let flags = [
        "--bootstrap-server",
        &addresses[0],
        "-X",
        "metadata.max.age.ms=500",
    ];
    let server = Server::serving(&flags).await;
    server.ready().await;
    let produce = async || server.produce("orders", vec![Default::default()]).await;
    produce().await.unwrap();
    let reader = server.worker(of_prefix("orders").at_earliest()).await;
    // Each is in another partition of the offsets log, so node 1 coordinates at least one.
    let groups = ["group-0", "group-1", "group-2", "group-3"];
    let open = |group| server.worker(of_topic("orders").in_group(group).at_earliest());
    let members = join_all(groups.map(open)).await;
    for member in &members {
        member.receives(1).await;
        member.commit().await;
    }

    kafka.isolate(Some(1));
    eventually("the leader is replaced", async || {
        let replicas = kafka
            .ask(json!({"op": "replicas", "topic": "orders"}))
            .await;
        replicas["leader"].as_i64() > Some(1)
    })
    .await;
    kafka.fill("orders", [0], 2).await;
    kafka.create("orders-new", 1).await;
    kafka.fill("orders-new", [0], 1).await;
    reader.receives(4).await;
    server.process.prints("outdated metadata").await;
    assert_eq!(produce().await.unwrap()[0].offset, Some(3));
    let go_on = |(member, group)| works_until(&kafka, &server, member, group, 4);
    join_all(members.into_iter().zip(groups).map(go_on)).await;

    let late = Server::serving(&["--bootstrap-server", &addresses[0]]).await;
    eventually("a new instance finds the new topic", async || {
        has_topic(&late, "orders-new").await.is_ok_and(|has| has)
    })
    .await;
    late.process.prints("outdated metadata").await;
    let open = |number| {
        of_topic("orders")
            .in_group(&format!("late-{number}"))
            .at_earliest()
    };
    for session in join_all((0..4).map(|number| late.worker(open(number)))).await {
        session.receives(4).await;
        session.close().await;
    }

    // With only the former leader left, its metadata is refused for a while, and then taken.
    for node in &mut kafka.nodes[1..] {
        node.stop("KILL").await;
    }
    reader.notice("KAFKA_UNAVAILABLE").await;
    eventually("the former leader is believed", async || {
        has_topic(&server, "orders").await.is_ok()
    })
    .await;
    assert!(has_topic(&server, "orders-new").await.unwrap());
    assert_eq!(reader.history().revocations(), [false; 0]);
}
