//! Every client gets every record, and no group outlives its session.

use futures_util::future::join_all;
use serde_json::{Value, json};
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn a_hundred_clients_get_every_record_and_leave_no_group_however_they_end() {
    let (kafka, mut server, topic) = stage(2).await;
    let prefix = unique("cast");
    let proxy = Proxy::to(&[&server.address]).await;
    let start = async |how: &str, channel: &dyn Fn() -> _| {
        let open = of_topic(&topic).broadcast(&format!("{prefix}-{how}"));
        join_all((0..25).map(|_| Session::start(channel(), open.clone(), false).ready())).await
    };
    let closing = start("close", &|| server.channel()).await;
    let cancelling = start("cancel", &|| server.channel()).await;
    let silent = start("silent", &|| proxy.channel()).await;
    let staying = start("stay", &|| server.channel()).await;

    kafka.fill(&topic, 0..2, 50).await;
    let all = (0..2).flat_map(|partition| (0..50).map(move |offset| (partition, offset)));
    let all: Vec<_> = all
        .map(|(partition, offset)| (topic.clone(), partition, offset))
        .collect();
    for session in [&closing, &cancelling, &silent, &staying]
        .into_iter()
        .flatten()
    {
        let mut record_ids = session.receives(100).await.record_ids();
        record_ids.sort();
        assert_eq!(record_ids, all);
    }
    eventually("each has a group", async || {
        kafka.groups(&prefix).await.len() == 100
    })
    .await;
    let group = staying[0].history().opened().group_id.clone();
    eventually("its progress shows", async || {
        kafka.offsets(&group).await == [50, 50]
    })
    .await;
    assert!(server.list_groups(ids(&[&group])).await[0].broadcast);

    proxy.freeze();
    drop(cancelling);
    join_all(closing.iter().map(Session::close)).await;
    assert_eq!(kafka.groups(&format!("{prefix}-close")).await, [""; 0]);
    kafka.forgets(&format!("{prefix}-cancel")).await;
    kafka.forgets(&format!("{prefix}-silent")).await;
    assert_eq!(kafka.groups(&prefix).await.len(), 25);

    server.process.signal("TERM");
    assert!(server.process.exit().await.success());
    assert_eq!(
        staying[0].end().await.unwrap_err().code(),
        Code::Unavailable
    );
    assert_eq!(kafka.groups(&prefix).await, [""; 0]);
    assert!(!server.process.stderr().contains("left to the sweeper"));
}

#[tokio::test]
async fn under_load_a_dropped_client_and_a_killed_server_both_lose_their_groups() {
    let (kafka, mut server, topic) = stage(1).await;
    let prefix = unique("cast");
    let lookalike = format!("{prefix}-foreign-1696754926097-00c0ffee12345678.broadcast");
    let suffixed = format!("{prefix}-orders.broadcast");
    kafka.commit(&lookalike, &topic, 0, "").await;
    kafka
        .commit(&suffixed, &topic, 0, "topicwire/1 beat=1 broadcast")
        .await;
    let other = Server::start(kafka).await;
    let quiet = unique("topic");
    kafka.create(&quiet, 1).await;
    let idle = other
        .open(of_topic(&quiet).broadcast(&format!("{prefix}-idle")))
        .await;

    let open = |how| of_topic(&topic).broadcast(&format!("{prefix}-dead-{how}"));
    let dropped = other.open(open("client")).await;
    let orphaned = server.open(open("server")).await;
    let faults = async {
        let dead = format!("{prefix}-dead");
        eventually("both have groups", async || {
            kafka.groups(&dead).await.len() == 2
        })
        .await;
        dropped.receives(1000).await;
        drop(dropped);
        orphaned.receives(1000).await;
        server.restart("KILL", async {}).await;
    };
    let load = async {
        loop {
            kafka.fill(&topic, [0], 200).await;
        }
    };
    tokio::select! { () = faults => {}, () = load => {} }

    kafka.forgets(&format!("{prefix}-dead")).await;
    let idle = idle.history().opened().group_id.clone();
    assert_eq!(
        kafka.groups(&prefix).await,
        [lookalike, idle.clone(), suffixed]
    );
    assert!(!server.was_ever_deleted(&idle).await);
}

#[tokio::test]
async fn start_offsets_resume_a_broadcast_and_miss_nothing() {
    let (kafka, server, topic) = stage(1).await;
    let open = of_prefix(&topic).broadcast(&unique("cast"));
    kafka.fill(&topic, [0], 2).await;
    let first = server.open(open.clone()).await;
    kafka.fill(&topic, [0], 2).await;
    assert_eq!(first.receives(2).await.offsets(), [2, 3]);
    let mut resume = first.close().await.assigned();
    resume[0].offset = Some(4);

    let later = format!("{topic}-later");
    kafka.create(&later, 1).await;
    kafka.fill(&later, [0], 1).await;
    kafka.fill(&topic, [0], 1).await;
    let second = server
        .open(open.to_the_end().with(|open| open.start_offsets = resume))
        .await;
    let mut record_ids = second.finish().await.record_ids();
    record_ids.sort();
    assert_eq!(record_ids, [(topic, 0, 4), (later, 0, 0)]);
}

#[tokio::test]
async fn the_group_has_offsets_for_just_what_is_read_and_comes_back_if_deleted() {
    let (kafka, server, topic) = stage(3).await;
    let session = server
        .open(of_topic(&topic).broadcast(&unique("cast")))
        .await;
    let group = session.history().opened().group_id.clone();
    let holds = async |count| {
        eventually("the offsets follow", async || {
            kafka.offsets(&group).await.len() == count
        })
        .await;
    };
    holds(3).await;
    session
        .resubscribe(of_partitions(&topic, &[0, 1]))
        .await
        .unwrap();
    holds(2).await;

    let deleted = server.delete(deleting(ids(&[&group]))).await.unwrap();
    assert_eq!(deleted[0].0, Outcome::Deleted);
    // Commits for a busy partition must not keep the quiet one from being committed too.
    eventually("both offsets are back", async || {
        kafka.fill(&topic, [0], 1).await;
        kafka.offsets(&group).await.len() == 2
    })
    .await;
    assert_eq!(session.history().end.map(drop), None);
}

#[tokio::test]
async fn consume_resumes_its_broadcast_after_the_server_is_killed() {
    let (kafka, mut server, topic) = stage(1).await;
    let prefix = unique("cast");
    kafka.fill(&topic, [0], 2).await;
    let words = format!("consume --topic {topic} --broadcast {prefix} --limit 6 --format json");
    let mut client = Process::start(&mut server.cli(&words));
    eventually("it has a group", async || {
        kafka.groups(&prefix).await.len() == 1
    })
    .await;
    let orphan = kafka.groups(&prefix).await;
    kafka.fill(&topic, [0], 3).await;
    eventually("three are printed", async || client.stdout().len() == 3).await;
    server.restart("KILL", kafka.fill(&topic, [0], 3)).await;

    assert!(client.exit().await.success());
    let offset = |line: &String| serde_json::from_str::<Value>(line).unwrap()["offset"].take();
    assert_eq!(
        client.stdout().iter().map(offset).collect::<Value>(),
        json!([2, 3, 4, 5, 6, 7])
    );
    assert!(
        kafka
            .groups(&prefix)
            .await
            .iter()
            .all(|group| orphan.contains(group))
    );
}
