//! Listing, describing and locating.

use serde_json::json;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn a_list_is_sorted_filtered_and_paged_and_has_times() {
    let (kafka, server, topic) = stage(1).await;
    let prefix = unique("group");
    let before = jiff::Timestamp::now().as_second();
    kafka.create_idle_groups(&prefix, &topic, 5).await;
    let _member = server
        .open(of_topic(&topic).in_group(&format!("{prefix}2")))
        .await;

    let mut request = v1::ListGroupsRequest {
        groups: prefixed(&prefix),
        states: vec![v1::GroupState::Empty.into()],
        page_size: 3,
        ..Default::default()
    };
    let mut pages = Vec::new();
    for instance in [&server, &Server::start(kafka).await] {
        let page = instance
            .groups()
            .list_groups(request.clone())
            .await
            .unwrap()
            .into_inner();
        pages.push(
            Vec::from_iter(
                page.groups
                    .iter()
                    .map(|group| group.group_id.replace(&prefix, "")),
            )
            .concat(),
        );
        request.page_token = page.next_page_token;
    }
    assert_eq!(
        (&pages[..], &*request.page_token),
        (&["013".to_owned(), "4".to_owned()][..], "")
    );

    eventually("every group has its time", async || {
        let groups = server.list_groups(prefixed(&prefix)).await;
        groups.iter().all(|group| {
            group
                .last_active_time
                .is_some_and(|time| time.seconds >= before)
        })
    })
    .await;
}

#[tokio::test]
async fn groups_of_other_protocols_and_garbled_members_harm_nothing() {
    let (kafka, server, topic) = stage(1).await;
    let prefix = unique("group");
    let id = |name: &str| format!("{prefix}-{name}");
    kafka.commit(&id("sound"), &topic, 0, "").await;
    kafka
        .join_with_raw_assignment(&id("connect"), "connect", b"\0\x01anything", 600_000)
        .await;
    kafka
        .join_with_raw_assignment(&id("registry"), "sr", br#"{"version":1}"#, 600_000)
        .await;
    kafka
        .join_with_raw_assignment(&id("blank"), "consumer", b"", 600_000)
        .await;
    let garbled = [
        &b"\0"[..],
        b"\0\0\0",
        b"\0\0\0\0\0\x01\0\x05to",
        b"\0\0\x7f\xff\xff\xff",
    ];
    for (number, bytes) in garbled.iter().enumerate() {
        let group = id(&format!("garbled{number}"));
        kafka
            .join_with_raw_assignment(&group, "consumer", bytes, 600_000)
            .await;
        let described = server.describe(&group).await.unwrap();
        assert_eq!(described.group.unwrap().state(), v1::GroupState::Stable);
        assert_eq!(described.members[0].client_id, "impostor");
        assert_eq!(described.problems[0].reason, "MEMBER_UNREADABLE");
    }

    assert_eq!(server.list_groups(prefixed(&prefix)).await.len(), 6);
    let blank = server.describe(&id("blank")).await.unwrap();
    assert_eq!((blank.members.len(), blank.problems.len()), (1, 0));
    let connect = server.describe(&id("connect")).await.unwrap_err();
    assert_eq!(connect.code(), Code::NotFound);
    assert!(connect.message().contains("\"connect\""), "{connect}");

    let log = server.log(prefixed(&prefix)).await.unwrap();
    let with_a_member = log.iter().filter_map(|log| match &log.entry {
        Some(Entry::GroupMetadata(group)) => group.members.first(),
        _ => None,
    });
    assert_eq!(
        Vec::from_iter(with_a_member.map(|member| member.partitions.len())),
        [0; 7]
    );

    let named = ids(&[&id("connect"), &id("garbled0"), &id("sound")]);
    let outcomes = server.delete(deleting(named)).await.unwrap();
    let outcomes: Vec<_> = outcomes.iter().map(|outcome| outcome.0).collect();
    assert_eq!(
        outcomes,
        [Outcome::Failed, Outcome::InUse, Outcome::Deleted]
    );
}

#[tokio::test]
async fn locate_names_the_partition_where_a_groups_records_land() {
    let kafka = Kafka::start(&["offsets.topic.num.partitions=50"]).await;
    let server = Server::start(&kafka).await;
    kafka.create("orders", 1).await;
    for (group, partition) in [
        ("test-17", 13),
        ("my-group", 12),
        ("orders-service", 17),
        ("", 0),
        ("grüppe-é", 42),
        ("消费者组", 38),
        ("group-🚀", 35),
        ("😀", 49),
        ("polygenelubricants", 0),
        ("GydZG_", 0),
    ] {
        let expected = v1::LocateGroupResponse {
            offsets_partition: Some(partition),
            offsets_partition_count: 50,
            coordinator_id: Some(1),
            coordinator_address: kafka.address.clone(),
        };
        assert_eq!(server.locate(group).await.unwrap(), expected, "{group}");
        kafka.commit(group, "orders", 0, "").await;
    }
    let log = kafka.ask(json!({"op": "log"})).await;
    assert!(log.as_array().unwrap().len() >= 10);
    for record in log.as_array().unwrap() {
        let group = record[2]["key"]["data"]["group"].as_str().unwrap();
        assert_eq!(
            json!(server.locate(group).await.unwrap().offsets_partition),
            record[0]
        );
        assert!(
            server
                .log(ids(&[group]))
                .await
                .unwrap()
                .iter()
                .any(|log| log.group_id == group)
        );
    }
}

#[tokio::test]
async fn a_missing_group_is_not_found_and_bad_requests_change_nothing() {
    let (kafka, server, topic) = stage(1).await;
    let group = unique("group");
    let missing = unique("missing");
    kafka.commit(&group, &topic, 0, "").await;
    let forget = async |group: &str, topics| {
        let request = v1::DeleteOffsetsRequest {
            group_id: group.into(),
            topics,
            dry_run: false,
        };
        server.groups().delete_offsets(request).await
    };
    let to_latest = |group| v1::ResetOffsetsRequest {
        position: at(v1::position::At::Latest(true)),
        ..resetting(group)
    };
    for refusal in [
        refused(server.describe(&missing).await),
        refused(server.reset(to_latest(&missing)).await),
        refused(forget(&missing, Some(names(&[&topic]))).await),
    ] {
        assert_eq!(refusal, (Code::NotFound, "GROUP_NOT_FOUND".into()));
    }
    let only_exclusion = v1::GroupFilter {
        exclude_pattern: "x".into(),
        ..Default::default()
    };
    for refusal in [
        refused(server.delete(deleting(None)).await),
        refused(server.delete(deleting(ids(&[]))).await),
        refused(server.delete(deleting(ids(&[&group, ""]))).await),
        refused(server.delete(deleting(Some(only_exclusion))).await),
        refused(server.delete(deleting(prefixed("("))).await),
        refused(server.describe("").await),
        refused(server.describe("a\0b").await),
        refused(server.describe(&"g".repeat(40_000)).await),
        refused(server.reset(resetting(&group)).await),
        refused(
            server
                .reset(v1::ResetOffsetsRequest {
                    shift_by: Some(1),
                    ..to_latest(&group)
                })
                .await,
        ),
        refused(forget(&group, None).await),
        refused(forget(&group, Some(names(&[]))).await),
        refused(server.log(ids(&[])).await),
    ] {
        assert_eq!(refusal, (Code::InvalidArgument, "INVALID_ARGUMENT".into()));
    }
    assert_eq!(kafka.offsets(&group).await, [0]);
    assert_eq!(kafka.groups(&missing).await, [""; 0]);
}
