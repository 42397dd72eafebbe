//! The operator's sweep rules.

use serde_json::json;

use crate::support::*;

/// Leaves a group behind and sees it swept, so that any other has had time to fall due.
async fn canary(kafka: &Kafka, topic: &str, id: &str) {
    kafka.commit(id, topic, 3, "").await;
    kafka.forgets(id).await;
}

#[tokio::test]
async fn replicas_sweep_idle_groups_and_never_one_that_is_in_use() {
    let (kafka, _, topic) = stage(1).await;
    let prefix = unique("group");
    let id = |name: &str| format!("{prefix}-{name}");
    let native = |settings| json!({"topic": topic, "settings": settings});
    let _classic = kafka
        .join(&id("classic"), native(json!({"enable.auto.commit": false})))
        .await;
    let quiet = json!({"enable.auto.commit": false, "group.protocol": "consumer"});
    let _modern = kafka.join(&id("kip848"), native(quiet)).await;
    let mut repeating = native(json!({"auto.commit.interval.ms": 200}));
    repeating["partition"] = 0.into();
    let manual = kafka.join(&id("manual"), repeating).await;
    kafka.commit(&id("excepted"), &topic, 0, "").await;
    kafka
        .commit(&format!("not-{prefix}-x"), &topic, 0, "")
        .await;
    for group in [id("classic"), id("kip848")] {
        kafka.stabilizes_at(&group, &[1]).await;
    }
    eventually("it commits", async || {
        kafka.offsets(&id("manual")).await == [0]
    })
    .await;

    let rule = format!("{prefix}-.*=6s");
    let exception = format!("{prefix}-excepted=7d");
    let flags = ["--sweep", &rule, "--sweep", &exception];
    let instances = [
        Server::with(kafka, &flags).await,
        Server::with(kafka, &flags).await,
    ];
    canary(kafka, &topic, &id("dead")).await;

    let groups = instances[0].list_groups(prefixed(&prefix)).await;
    let told: Vec<_> = groups
        .iter()
        .map(|group| (group.group_id.clone(), group.state(), &group.sweep_rule))
        .collect();
    let stable = v1::GroupState::Stable;
    let empty = v1::GroupState::Empty;
    let expected = [
        (id("classic"), stable, &rule),
        (id("excepted"), empty, &exception),
        (id("kip848"), stable, &rule),
        (id("manual"), empty, &rule),
    ];
    assert_eq!(told, expected);
    assert_eq!(kafka.groups(&format!("not-{prefix}")).await.len(), 1);
    let logs = instances
        .each_ref()
        .map(|instance| instance.process.stderr())
        .concat();
    let backup = json!({"group_id": id("dead"), "committed": [{"topic": topic, "partition": 0, "offset": 3}]});
    assert!(logs.contains(&format!("offsets={backup}")), "{logs}");
    assert!(
        !logs.contains(&id("manual")) && !logs.contains("WARN"),
        "{logs}"
    );

    manual.leave().await;
    kafka.forgets(&id("manual")).await;
}

#[tokio::test]
async fn a_dry_run_only_says_what_it_would_sweep() {
    let (kafka, _, topic) = stage(1).await;
    let prefix = unique("group");
    let server = Server::with(
        kafka,
        &["--sweep", &format!("{prefix}.*=1s"), "--sweep-dry-run"],
    )
    .await;
    for name in ["first", "second"] {
        let group = format!("{prefix}-{name}");
        kafka.commit(&group, &topic, 0, "").await;
        server
            .process
            .prints(&format!("would sweep a group group={group:?}"))
            .await;
    }
    assert_eq!(server.process.stderr().matches("would sweep").count(), 2);
    assert_eq!(kafka.groups(&prefix).await.len(), 2);
}

#[tokio::test]
async fn a_member_that_came_and_went_counts_as_activity() {
    let (kafka, server, topic) = stage(1).await;
    let prefix = unique("group");
    kafka.create_idle_groups(&prefix, &topic, 2).await;
    let idle_for_a_while = async || {
        let request = v1::DeleteGroupsRequest {
            min_idle: millis(3000),
            dry_run: true,
            ..deleting(prefixed(&prefix))
        };
        server
            .delete(request)
            .await
            .unwrap()
            .iter()
            .all(|result| result.0 == Outcome::WouldDelete)
    };
    eventually("both are idle", idle_for_a_while).await;

    let visited = format!("{prefix}1");
    let subscription = json!({"topic": topic, "settings": {"enable.auto.commit": false}});
    let visitor = kafka.join(&visited, subscription).await;
    kafka.stabilizes_at(&visited, &[1]).await;
    let still_there = std::time::SystemTime::now();
    visitor.leave().await;
    eventually("it has left", async || kafka.has_no_members(&visited).await).await;
    let times = async || {
        let groups = server.list_groups(prefixed(&prefix)).await.into_iter();
        Vec::from_iter(groups.map(|group| group.last_active_time.map(|time| time.seconds)))
    };
    let since = prost_types::Timestamp::from(still_there).seconds;
    eventually("the visit shows", async || times().await[1] >= Some(since)).await;
    assert!(times().await[0] < Some(since));
}
