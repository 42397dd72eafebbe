//! Groupless sessions share one fetch, and cannot tell.

use futures_util::future::join_all;
use serde_json::json;
use tonic::Code;

use crate::support::{v1::position::At, *};

const QUIET: [&str; 2] = ["--lag-interval", "0"];

async fn all_share(server: &Server) {
    eventually("no session has a reader of its own", async || {
        server.metric("topicwire_own_readers").await == 0
    })
    .await;
}

#[tokio::test]
async fn two_hundred_listeners_cost_no_thread_and_one_fetch() {
    // On the shared broker, other tests' lag monitors would fetch these broadcasts' unread records.
    let kafka = Kafka::start(&[]).await;
    let topic = unique("topic");
    kafka.create(&topic, 2).await;
    let server = Server::with(&kafka, &QUIET).await;
    let open = |index: usize| match index % 2 {
        0 => of_topic(&topic),
        _ => of_prefix(&topic).broadcast(&topic),
    };
    let groupless = join_all((0..200).map(|index| server.worker(open(index)))).await;
    let records = (0..20).map(|index| json!({"partition": index % 2, "size": 10_000}));
    kafka.write(&topic, records, json!({})).await;
    for session in &groupless {
        assert_eq!(session.receives(20).await.records.len(), 20);
    }
    let fetched = kafka.bytes_out(&topic).await;
    assert!((200_000..250_000).contains(&fetched), "{fetched} bytes");
    assert!(server.process.threads_and_descriptors().0 < 120);

    let new = format!("{topic}-new");
    kafka.create(&new, 1).await;
    kafka
        .write(&new, [json!({"size": 10_000})], json!({}))
        .await;
    for session in groupless.iter().skip(1).step_by(2) {
        session.receives(21).await;
    }
    assert!(kafka.bytes_out(&new).await < 20_000);
    join_all(groupless.iter().map(Session::close)).await;
    assert!(kafka.groups(&topic).await.is_empty());
}

#[tokio::test]
async fn a_listener_that_starts_early_falls_behind_or_seeks_misses_and_repeats_nothing() {
    let (kafka, _, topic) = stage(1).await;
    let server = Server::with(
        kafka,
        &[QUIET, ["--shared-buffer-bytes", "2000000"]].concat(),
    )
    .await;
    let write = async |count| {
        kafka
            .write(&topic, vec![json!({"size": 1000}); count], json!({}))
            .await
    };
    write(1000).await;
    let healthy = server.worker(of_topic(&topic)).await;
    let manual = of_topic(&topic).with(|open| open.set_ack_mode(v1::AckMode::Manual));
    let slow = server.open(manual).await;
    let early = server.worker(of_topic(&topic).at_earliest()).await;
    early.receives(1000).await;
    all_share(&server).await;
    assert_eq!(server.handovers().await, (0, 1));

    for round in 1..=8 {
        write(1000).await;
        healthy.receives(round * 1000).await;
    }
    assert_eq!(slow.history().records.len(), 500);
    while slow.history().records.len() < 8000 {
        let count = slow.history().records.len();
        slow.ack(1..=count as u64).await;
        slow.receives(count + 1).await;
    }
    all_share(&server).await;
    let (to_own, to_shared) = server.handovers().await;
    assert!(
        to_own >= 1 && to_shared == to_own + 1,
        "{to_own} {to_shared}"
    );
    slow.ack(1..=8000).await;

    let back = v1::Seek {
        position: at(At::Earliest(true)),
        all: true,
        ..Default::default()
    };
    healthy.ask(Command::Seek(back)).await.unwrap();
    healthy.receives(17_000).await;
    all_share(&server).await;
    write(1).await;
    assert_eq!(
        slow.receives(8001).await.offsets(),
        Vec::from_iter(1000..9001)
    );
    assert_eq!(
        early.receives(9001).await.offsets(),
        Vec::from_iter(0..9001)
    );
    assert_eq!(
        healthy.receives(17_001).await.offsets(),
        Vec::from_iter((1000..9000).chain(0..9001))
    );
}

#[tokio::test]
async fn sessions_at_each_isolation_level_see_their_own_log() {
    let (kafka, server, topic) = stage(1).await;
    let strict = server.worker(of_topic(&topic)).await;
    let eager = server
        .worker(of_topic(&topic).with(|open| open.read_uncommitted = true))
        .await;
    let transaction = kafka.begin(&topic, 2).await;
    eager.receives(2).await;
    kafka.end(transaction, false).await;
    let [(_, last)] = kafka.write(&topic, [json!({"size": 8})], json!({})).await[..] else {
        panic!()
    };
    assert_eq!(strict.receives(1).await.offsets(), [last]);
    assert_eq!(eager.receives(3).await.offsets(), [0, 1, last]);
}

/// With 400 open files there is room for 8 readers of groupless sessions' own, or 6 members.
async fn small_buffer_server(kafka: &Kafka) -> Server {
    let server = Server::under(
        "ulimit -Sn 100 && ulimit -Hn 400",
        &["--bootstrap-server", &kafka.address],
    )
    .await;
    server.ready().await;
    server
}

#[tokio::test]
async fn sessions_are_refused_before_open_files_run_out() {
    let (kafka, _, topic) = stage(1).await;
    let server = small_buffer_server(kafka).await;
    let mut members = Vec::new();
    let refusal = loop {
        let session = Session::start(
            server.channel(),
            of_topic(&topic).in_group(&unique("group")),
            true,
        );
        match session
            .until("it opens or ends", |history| {
                !history.owned().is_empty() || history.end.is_some()
            })
            .await
            .end
        {
            Some(end) => break end.unwrap_err(),
            None => members.push(session),
        }
    };
    assert!(
        refusal.code() == Code::ResourceExhausted && refusal.message().contains("400 open files"),
        "{refusal}"
    );
    assert!(members.len() > 2);
    kafka.fill(&topic, [0], 1).await;
    join_all(members.iter().map(|member| member.receives(1))).await;
}

#[tokio::test]
async fn stalled_listeners_give_up_their_readers_to_one_that_reads() {
    let (kafka, _, topic) = stage(1).await;
    kafka
        .write(&topic, vec![json!({"size": 1000}); 3000], json!({}))
        .await;
    let server = small_buffer_server(kafka).await;
    let stalling = of_topic(&topic)
        .at_earliest()
        .with(|open| open.set_ack_mode(v1::AckMode::Manual));
    let stalled = join_all((0..8).map(|_| server.open(stalling.clone()))).await;
    join_all(stalled.iter().map(|session| session.receives(500))).await;
    assert_eq!(server.metric("topicwire_own_readers").await, 8);
    server
        .worker(of_topic(&topic).at_earliest())
        .await
        .receives(3000)
        .await;
    while stalled[0].history().records.len() < 3000 {
        let count = stalled[0].history().records.len();
        stalled[0].ack(1..=count as u64).await;
        stalled[0].receives(count + 1).await;
    }
    assert_eq!(stalled[0].history().offsets(), Vec::from_iter(0..3000));
}
