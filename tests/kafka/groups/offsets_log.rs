//! WatchOffsetsLog.

use serde_json::{Value, json};
use tonic::Code;

use crate::{support::*, versions::assert_log_agrees};

#[tokio::test]
async fn every_version_decodes_and_unknown_forms_do_not_stop_the_stream() {
    let kafka = Kafka::start(&[
        "offsets.topic.num.partitions=1",
        "log.initial.task.delay.ms=0",
        "log.retention.check.interval.ms=200",
    ])
    .await;
    let server = Server::start(&kafka).await;
    server.locate("any").await.unwrap();
    // Kafka lets a client of this name write to its internal topics.
    let write = async |records: Value| {
        let records = records.as_array().unwrap().clone();
        kafka
            .write(
                "__consumer_offsets",
                records,
                json!({"client.id": "__admin_client", "enable.idempotence": false}),
            )
            .await;
    };
    write(kafka.ask(json!({"op": "versions", "group": "old"})).await).await;
    assert_eq!(assert_log_agrees(&kafka, &server).await, 10);

    let commit_key = |kind: u8| base64([&[0, kind][..], b"\0\x03odd\0\x01t\0\0\0\0"].concat());
    let legacy = [&[0; 9][..], b"\x2a\0\0", &[0; 8]].concat();
    write(json!([
        {"key": commit_key(1), "value": base64(b"\0\x05future")},
        {"key": base64(b"\0\x63\0\x03odd")},
        {"key": base64(b"\x01"), "value": base64(b"")},
        {"key": commit_key(0), "value": base64(legacy)},
    ]))
    .await;
    let told = server
        .log(None)
        .await
        .unwrap()
        .into_iter()
        .skip(10)
        .map(|log| match log.entry.unwrap() {
            Entry::Undecoded(odd) => {
                json!([
                    log.group_id,
                    odd.record_type,
                    odd.value.map(|log| log.len())
                ])
            }
            Entry::OffsetCommit(commit) => json!([log.group_id, commit.offset]),
            other => panic!("{other:?}"),
        });
    assert_eq!(
        told.collect::<Value>(),
        json!([["odd", 1, 8], ["odd", 99, null], ["", -1, 0], ["odd", 42]])
    );

    // A partition that is empty above zero.
    let settings = json!({"cleanup.policy": "delete", "retention.ms": 1});
    kafka
        .ask(json!({"op": "configure", "topic": "__consumer_offsets", "settings": settings}))
        .await;
    eventually("it is empty", async || {
        server.log(None).await.is_ok_and(|log| log.is_empty())
    })
    .await;
}

#[tokio::test]
async fn a_kip_848_groups_life_is_told_as_it_happens() {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    let request = v1::WatchOffsetsLogRequest {
        groups: ids(&[&group]),
        ..Default::default()
    };
    let mut log = server
        .groups()
        .watch_offsets_log(request)
        .await
        .unwrap()
        .into_inner();
    let mut comes = async |is_it: &dyn Fn(&Entry) -> bool| loop {
        let logged = next_logged(&mut log).await.unwrap().unwrap();
        assert_eq!(logged.group_id, group);
        if let Some(entry) = logged.entry.filter(is_it) {
            return entry;
        }
    };

    let settings = json!({"group.protocol": "consumer", "client.id": "worker"});
    let member = kafka
        .join(&group, json!({"topic": topic, "settings": settings}))
        .await;
    comes(&|entry| matches!(entry, Entry::GroupMetadata(entry) if entry.protocol() == v1::GroupProtocol::Consumer)).await;
    let holding =
        comes(&|entry| matches!(entry, Entry::MemberChanged(entry) if entry.partitions.len() == 2))
            .await;
    let described = server.describe(&group).await.unwrap().members.remove(0);
    assert_eq!(
        (&*described.client_id, &described.partitions),
        ("worker", &listed(&topic, &[0, 1]))
    );
    assert_eq!(holding, Entry::MemberChanged(described.clone()));

    kafka.fill(&topic, [0], 1).await;
    eventually("it has read", async || member.seen().await.len() == 1).await;
    member.leave().await;
    comes(&|entry| matches!(entry, Entry::OffsetCommit(entry) if entry.offset() == 1)).await;
    comes(&|entry| *entry == Entry::MemberLeft(described.member_id.clone())).await;
    server.delete(deleting(ids(&[&group]))).await.unwrap();
    comes(&|entry| *entry == Entry::OffsetDeleted(listed(&topic, &[0]).remove(0))).await;
    comes(&|entry| *entry == Entry::MetadataDeleted(v1::GroupProtocol::Consumer.into())).await;
}

#[tokio::test]
async fn watches_are_bounded_give_their_places_back_and_end_at_shutdown() {
    let (_, server, _) = stage(1).await;
    let request = v1::WatchOffsetsLogRequest {
        groups: ids(&["nobody"]),
        ..Default::default()
    };
    let watch = async || server.groups().watch_offsets_log(request.clone()).await;
    let mut watches = Vec::new();
    for _ in 0..32 {
        watches.push(watch().await.unwrap().into_inner());
    }
    assert_eq!(
        refused(watch().await),
        (Code::ResourceExhausted, "TOO_MANY_WATCHES".into())
    );
    watches.truncate(1);
    eventually("there is room again", async || watch().await.is_ok()).await;
    server.process.signal("TERM");
    assert_eq!(
        refused(next_logged(&mut watches[0]).await).1,
        "SHUTTING_DOWN"
    );
}
