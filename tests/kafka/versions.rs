//! Each supported Kafka: the main job runs, and what we say of groups is what Kafka's tools say.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn kafka_4_4() {
    works_on("", &["classic", "consumer"]).await;
}

#[tokio::test]
async fn kafka_3_9() {
    works_on("3.9.1", &["classic"]).await;
}

#[tokio::test]
async fn kafka_2_8() {
    works_on("2.8.2", &["classic"]).await;
}

async fn works_on(version: &'static str, protocols: &[&str]) {
    let kafka = Kafka::of_version(version, &[]).await;
    let server = Server::start(&kafka).await;
    kafka.create("test1", 2).await;
    does_the_main_job(&kafka, &server).await;
    if !version.is_empty() {
        let refusal = server.refusal(of_topic("test1").in_queue("jobs")).await;
        assert!(refusal.message().contains("needs Kafka 4.2"), "{refusal}");
    }

    for protocol in protocols {
        for instance in ["static", ""] {
            let mut settings = json!({"group.protocol": protocol, "enable.auto.commit": false});
            if !instance.is_empty() {
                settings["group.instance.id"] = instance.into();
                kafka.commit(protocol, "test1", 1, &"m".repeat(200)).await;
            }
            kafka
                .join(protocol, json!({"topic": "test1", "settings": settings}))
                .await;
        }
        kafka.stabilizes_at(protocol, &[1, 1]).await;
    }
    kafka.create_idle_groups("memberless", "test1", 2).await;
    for commits in [true, false] {
        kafka
            .end(
                kafka
                    .begin_commit("memberless0", "test1", 1 + i64::from(commits))
                    .await,
                commits,
            )
            .await;
    }
    let doomed = v1::DeleteGroupsRequest {
        min_idle: millis(1),
        ..deleting(ids(&["memberless1"]))
    };
    assert_eq!(server.delete(doomed).await.unwrap()[0].0, Outcome::Deleted);
    let rewind = v1::ResetOffsetsRequest {
        shift_by: Some(-1),
        ..resetting("sessions")
    };
    assert!(
        server
            .reset(rewind)
            .await
            .unwrap()
            .iter()
            .all(|change| change.problem.is_none())
    );

    assert_descriptions_agree(&kafka, &server, protocols.len() + 2).await;
    assert_lag_agrees(&kafka, &server).await;
    assert!(assert_log_agrees(&kafka, &server).await > 10);
    copies_in_a_transaction(&kafka, &server).await;
    creates_topics(&kafka, &server).await;
}

async fn creates_topics(kafka: &Kafka, server: &Server) {
    server.run("topics create failing").await.unwrap();
    kafka.fill("failing", [0], 1).await;
    let open = of_topic("failing").in_group("failer");
    let open = open
        .with_retry_topic("waiting")
        .with_dead_letters(2, "dead");
    let session = Session::answering(server.channel(), open, |_| Answer::Backoff);
    let retry = session.receives(2).await.records.remove(1);
    assert_eq!(retry.0.0, "waiting");
    eventually("it is a dead letter", async || {
        kafka.read("dead").await.len() == 1
    })
    .await;
}

async fn copies_in_a_transaction(kafka: &Kafka, server: &Server) {
    for topic in ["input", "output"] {
        kafka.create(topic, 1).await;
    }
    kafka
        .write(
            "input",
            (0..3).map(|number| json!({"headers": [["order", base64(number.to_string())]]})),
            json!({}),
        )
        .await;
    let open = of_topic("input")
        .in_group("copier")
        .transactional()
        .to_the_end();
    let answer =
        |record: &v1::ConsumedRecord| ack_with(vec![record.id], "output", vec![copy_of(record)]);
    shuffling(server.channel(), open, std::future::pending(), answer)
        .await
        .unwrap();
    assert_eq!(kafka.order_numbers("output").await.len(), 3);
    assert_eq!(kafka.offsets("copier").await, [3]);
}

async fn does_the_main_job(kafka: &Kafka, server: &Server) {
    let open = of_prefix("test").at_latest();
    let sessions = [
        server.worker(open.clone().in_group("sessions")).await,
        server.worker(open.clone().broadcast("cast")).await,
        server.worker(open).await,
    ];
    kafka.create("test888", 1).await;
    let produced = server
        .produce("test888", vec![v1::NewRecord::default(); 3])
        .await
        .unwrap();
    assert_eq!(produced[2].offset, Some(2));
    for session in &sessions {
        assert_eq!(session.receives(3).await.offsets(), [0, 1, 2]);
    }
    kafka.grow("test888", 2).await;
    kafka.fill("test888", [1], 1).await;
    for session in &sessions {
        assert_eq!(
            session.receives(4).await.record_ids()[3],
            ("test888".into(), 1, 0)
        );
        session.close().await;
    }
    assert_eq!(kafka.offsets("sessions").await, [0, 0, 3, 1]);
    assert_eq!(kafka.groups("").await, ["sessions"]);
}

/// These columns of the tool's tables.
async fn table(kafka: &Kafka, words: &str, columns: &[&str]) -> BTreeSet<Vec<String>> {
    let mut rows = BTreeSet::new();
    let mut heading = String::new();
    for line in kafka
        .groups_tool(words)
        .await
        .into_iter()
        .filter(|line| !line.trim().is_empty())
    {
        if line.starts_with("GROUP") {
            heading = line;
            continue;
        }
        let cell = |name: &&str| {
            let start = heading
                .find(name)
                .unwrap_or_else(|| panic!("{name}: {heading}"));
            let cell = line
                .get(start..)
                .unwrap_or_default()
                .split(' ')
                .next()
                .unwrap();
            cell.trim_start_matches('-').to_owned()
        };
        rows.insert(columns.iter().map(cell).collect());
    }
    rows
}

async fn assert_descriptions_agree(kafka: &Kafka, server: &Server, count: usize) {
    let mut states = BTreeSet::new();
    let mut members = BTreeSet::new();
    let mut offsets = BTreeSet::new();
    for listed in server.list_groups(None).await {
        let id = &listed.group_id;
        let described = server.describe(&listed.group_id).await.unwrap();
        let summary = described.group.unwrap();
        assert_eq!(
            (summary.state, summary.protocol),
            (listed.state, listed.protocol)
        );
        assert_eq!(
            listed.protocol() == v1::GroupProtocol::Consumer,
            id == "consumer"
        );
        states.insert(vec![
            id.clone(),
            format!("{:?}", listed.state()),
            described.assignor,
        ]);
        members.extend(described.members.into_iter().map(|member| {
            let held = member
                .partitions
                .iter()
                .map(|partition| format!("{}:{}", partition.topic, partition.partition()));
            vec![
                id.clone(),
                member.member_id,
                member.instance_id,
                member.host,
                member.client_id,
                held.collect(),
            ]
        }));
        offsets.extend(described.committed.into_iter().map(|offset| {
            vec![
                id.clone(),
                offset.topic.clone(),
                offset.partition().to_string(),
                offset.offset().to_string(),
            ]
        }));
    }
    assert_eq!(states.len(), count);
    let all = "--describe --all-groups";
    let of_states = format!("{all} --state");
    let of_members = format!("{all} --members --verbose");
    let (listed, their_states, their_members, mut their_offsets) = tokio::join!(
        kafka.groups_tool("--list"),
        table(
            kafka,
            &of_states,
            &["GROUP", "STATE", "ASSIGNMENT-STRATEGY"]
        ),
        table(
            kafka,
            &of_members,
            &[
                "GROUP",
                "CONSUMER-ID",
                "GROUP-INSTANCE-ID",
                "HOST",
                "CLIENT-ID",
                "CURRENT-ASSIGNMENT"
            ]
        ),
        table(
            kafka,
            all,
            &["GROUP", "TOPIC", "PARTITION", "CURRENT-OFFSET"]
        ),
    );
    their_offsets.retain(|row| !row[3].is_empty());
    assert_eq!(
        BTreeSet::from_iter(&listed),
        states.iter().map(|row| &row[0]).collect()
    );
    assert_eq!(
        (states, members, offsets),
        (their_states, their_members, their_offsets)
    );
}

async fn assert_lag_agrees(kafka: &Kafka, server: &Server) {
    kafka.fill("test1", 0..2, 3).await;
    let groups = kafka.groups("").await;
    let lags = server
        .lags(ids(&Vec::from_iter(groups.iter().map(String::as_str))))
        .await;
    let number = |number: Option<i64>| number.map(|number| number.to_string()).unwrap_or_default();
    let mut ours = BTreeSet::new();
    for (group, row) in lags.iter().flat_map(|group| {
        group
            .partitions
            .iter()
            .map(move |partition| (group, partition))
    }) {
        // The tool has no row for a partition that is neither committed nor assigned.
        if row.committed_offset.is_some() || !row.member_id.is_empty() {
            let numbers = [
                Some(row.partition().into()),
                row.committed_offset,
                row.log_end_offset,
                row.lag,
            ];
            let texts = [
                &group.group_id,
                &row.topic,
                &row.member_id,
                &row.host,
                &row.client_id,
            ];
            ours.insert(
                [
                    Vec::from(texts.map(String::clone)),
                    numbers.map(number).into(),
                ]
                .concat(),
            );
        }
    }
    let columns = [
        "GROUP",
        "TOPIC",
        "CONSUMER-ID",
        "HOST",
        "CLIENT-ID",
        "PARTITION",
        "CURRENT-OFFSET",
        "LOG-END-OFFSET",
        "LAG",
    ];
    assert_eq!(
        ours,
        table(kafka, "--describe --all-groups", &columns).await
    );
    server
        .lag_when("classic", |number| seconds(number.max_time_lag) > Some(0.0))
        .await;
}

/// Returns how many records Kafka's formatters printed.
pub async fn assert_log_agrees(kafka: &Kafka, server: &Server) -> usize {
    let theirs = kafka.ask(json!({"op": "log"})).await;
    let mut theirs: Vec<_> = theirs
        .as_array()
        .unwrap()
        .iter()
        .map(as_formatted)
        .collect();
    let mut ours: Vec<_> = server
        .log(None)
        .await
        .unwrap()
        .into_iter()
        .filter_map(as_decoded)
        .collect();
    for records in [&mut ours, &mut theirs] {
        records.sort_by_key(|record| (record[0].as_i64(), record[1].as_i64()));
    }
    assert_eq!(ours, theirs);
    theirs.len()
}

fn as_formatted(record: &Value) -> Value {
    let key = &record[2]["key"]["data"];
    let value = &record[2]["value"]["data"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let known = |value: &Value| value.as_i64().filter(|&described| described >= 0);
    let member = |(time, held): (&Value, &Value)| {
        json!([
            time["memberId"],
            text(&time["groupInstanceId"]),
            time["clientId"],
            time["clientHost"],
            held
        ])
    };
    let entry = match (key.get("topic"), value.get("members")) {
        (Some(topic), _) if value.is_null() => json!([topic, key["partition"]]),
        (Some(topic), _) => json!([
            topic,
            key["partition"],
            value["offset"],
            known(&value["leaderEpoch"]),
            value["metadata"],
            value["commitTimestamp"],
            known(&value["expireTimestamp"]),
        ]),
        (None, None) => Value::Null,
        (None, Some(members)) => {
            let members = members
                .as_array()
                .unwrap()
                .iter()
                .zip(record[3].as_array().unwrap());
            let members: Value = members.map(member).collect();
            json!([
                value["protocolType"],
                value["generation"],
                text(&value["protocol"]),
                text(&value["leader"]),
                members
            ])
        }
    };
    json!([record[0], record[1], key["group"], entry])
}

/// `None` for the records of KIP-848, for which Kafka has no formatter.
fn as_decoded(logged: v1::WatchOffsetsLogResponse) -> Option<Value> {
    let classic = i32::from(v1::GroupProtocol::Classic);
    let millis = |time: Option<prost_types::Timestamp>| {
        time.map(|partition| partition.seconds * 1000 + i64::from(partition.nanos) / 1_000_000)
    };
    let member = |member: v1::Member| {
        let held: Value = member
            .partitions
            .iter()
            .map(|partition| format!("{}:{}", partition.topic, partition.partition()))
            .collect();
        json!([
            member.member_id,
            member.instance_id,
            member.client_id,
            member.host,
            held
        ])
    };
    let entry = match logged.entry? {
        Entry::OffsetDeleted(commit) => json!([commit.topic, commit.partition]),
        Entry::OffsetCommit(group) => json!([
            group.topic,
            group.partition,
            group.offset,
            group.leader_epoch,
            group.metadata,
            millis(group.commit_time),
            millis(group.expire_time),
        ]),
        Entry::MetadataDeleted(protocol) if protocol == classic => Value::Null,
        Entry::GroupMetadata(group) if group.protocol == classic => {
            let members: Value = group.members.into_iter().map(member).collect();
            json!([
                group.protocol_type,
                group.generation,
                group.assignor,
                group.leader_id,
                members
            ])
        }
        _ => return None,
    };
    Some(json!([
        logged.log_partition,
        logged.log_offset,
        logged.group_id,
        entry
    ]))
}
