//! Commits that a release made, opened by this build. A unit test in `src/groups/metadata` reads
//! every word of them.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use super::{
    localize, read,
    samples::{RECORDS, is_scattered, with_sample_filter},
    topic_of,
};
use crate::support::*;

/// A map's checksum covers its topic's id, which Kafka chooses. So the map gets the checksum for the
/// new topic, by a formula that must also give the sample's own.
fn reseal(metadata: &str, topic_id: &str) -> String {
    let word = |name| metadata.split(' ').find_map(|word| word.strip_prefix(name));
    let Some((offset, data)) = word("map=").and_then(|map| map.split_once(':')) else {
        return metadata.to_owned();
    };
    let offset = offset.parse::<i64>().unwrap().to_be_bytes();
    let deflated = &URL_SAFE_NO_PAD.decode(data).unwrap()[4..];
    let sealed = |id: &str| {
        let covered = [&URL_SAFE_NO_PAD.decode(id).unwrap()[..], &offset, deflated].concat();
        URL_SAFE_NO_PAD.encode([&crc32c::crc32c(&covered).to_be_bytes(), deflated].concat())
    };
    assert_eq!(sealed(word("topic=").unwrap()), data);
    metadata.replace(data, &sealed(topic_id))
}

/// Makes the sample of this name the commit of `group`.
pub async fn commit(kafka: &Kafka, name: &str, group: &str, (topic, topic_id): &(String, String)) {
    let samples = read("stored/b7a6468/commits.txt");
    let sample = (samples.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    let (offset, metadata) = sample.unwrap().split_once(' ').unwrap();
    let metadata = localize(&reseal(metadata, topic_id), topic, topic_id);
    (kafka.commit(group, topic, offset.parse().unwrap(), &metadata)).await;
}

/// A server, a topic like that of the samples, and a way to make a group of each sample.
async fn stage_with(flags: &[&str]) -> (Server, String, impl AsyncFn(&str) -> String + use<>) {
    let kafka = Kafka::shared().await;
    let topic = topic_of(kafka, RECORDS).await;
    let name = topic.0.clone();
    let group_of = async move |sample: &str| {
        let group = unique(sample);
        commit(kafka, sample, &group, &topic).await;
        group
    };
    (Server::with(kafka, flags).await, name, group_of)
}

#[tokio::test]
async fn a_progress_map_keeps_its_acks_attempts_and_suspects() {
    let (server, topic, group_of) = stage_with(&[]).await;
    let rest = async |sample| {
        let open = of_topic(&topic).in_group(&group_of(sample).await);
        let open = open.with_retries(|_| {}).to_the_end();
        server.worker(open).await.finish().await
    };
    for (sample, isolated) in [("ranges", 0), ("isolated", 3)] {
        let history = rest(sample).await;
        assert_eq!(history.attempts(), [(2, 2), (3, 0), (6, 0)]);
        assert_eq!(history.isolated.iter().sum::<usize>(), isolated);
    }
    let unacked = Vec::from_iter((0..RECORDS as i64).filter(|&offset| !is_scattered(offset)));
    assert_eq!(rest("scattered").await.offsets(), unacked);
}

#[tokio::test]
async fn a_pause_holds_until_it_is_resumed() {
    let (server, topic, group_of) = stage_with(&[]).await;
    for (sample, reason, whole_group) in [
        ("pause", "déménagement", true),
        ("partition-pause", "repair", false),
    ] {
        let group = group_of(sample).await;
        let described = server.describe(&group).await.unwrap().pauses.remove(0);
        let pause = described.pause.unwrap();
        assert_eq!(
            (&*pause.principal, &*pause.reason, pause.whole_group),
            ("anonymous", reason, whole_group)
        );
        let worker = server.worker(of_topic(&topic).in_group(&group)).await;
        worker.notice("PAUSED_BY_OPERATOR").await;
        worker.commit().await;
        assert_eq!(worker.history().offsets(), [0; 0]);
        let resume = format!("groups resume {group} --execute");
        server.run(&resume).await.unwrap();
        assert_eq!(worker.receives(1).await.offsets()[0], 2);
    }
    let open = of_topic(&topic).in_group(&group_of("resume").await);
    assert_eq!(server.worker(open).await.receives(1).await.offsets()[0], 2);
}

#[tokio::test]
async fn a_group_keeps_its_filter() {
    let registry = MockRegistry::start().await;
    let (server, topic, group_of) = stage_with(&["--schema-registry", &registry.url]).await;
    for (sample, decode) in [("filter", false), ("decoding-filter", true)] {
        let plain = of_topic(&topic).in_group(&group_of(sample).await);
        let filtered = |decode| with_sample_filter(plain.clone()).with(|open| open.decode = decode);
        for other in [plain.clone(), filtered(!decode)] {
            assert_eq!(reason(&server.refusal(other).await), "FILTER_CONFLICT");
        }
        let history = server.worker(filtered(decode)).await.close().await;
        assert_eq!(history.notices("NATIVE_CONSUMER"), []);
    }
}

#[tokio::test]
async fn a_commit_without_a_map_keeps_its_topic_id_attempts_and_suspects() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let (topic, topic_id) = topic_of(kafka, 10).await;
    let sample = read("stored/20bd545/commit-metadata.txt");
    let open = |group| {
        of_topic(&topic)
            .in_group(group)
            .with(|open| open.retry = Some(Default::default()))
    };

    // Offset 2 was nacked twice, and 3 to 4 were in flight when the stream broke.
    kafka
        .commit(
            &topic,
            &topic,
            2,
            &localize(sample.trim(), &topic, &topic_id),
        )
        .await;
    let session = server.open(open(&topic)).await;
    assert_eq!(
        session.receives(8).await.attempts()[..3],
        [(2, 2), (3, 0), (4, 0)]
    );
    // Those are the ones that a second break sends into isolation.
    drop(session);
    server.has_no_sessions().await;
    let session = server.worker(open(&topic)).await;
    assert_eq!(session.receives(8).await.isolated, [1; 3]);

    let other = unique("group");
    kafka.commit(&other, &topic, 2, sample.trim()).await;
    let session = server.open(open(&other)).await;
    assert_eq!(session.notice("TOPIC_RECREATED").await.offset, Some(0));
}

#[tokio::test]
async fn a_broadcasts_group_is_recognised_and_swept() {
    let (kafka, server, topic) = stage(1).await;
    let samples = read("stored/20bd545/broadcast.txt") + &read("stored/b7a6468/commits.txt");
    let samples = Vec::from_iter(samples.lines().filter(|line| line.starts_with("cache-")));
    assert_eq!(samples.len(), 2);
    let id = |sample: &str| sample.split(' ').next().unwrap().to_owned();
    for sample in &samples {
        let metadata = &sample[sample.find("topicwire/").unwrap()..];
        kafka.commit(&id(sample), &topic, 0, metadata).await;
        let described = server.describe(&id(sample)).await.unwrap();
        assert!(described.group.unwrap().broadcast);
    }
    for sample in samples {
        kafka.forgets(&id(sample)).await;
    }
}
