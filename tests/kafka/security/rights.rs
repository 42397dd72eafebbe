//! An account that Kafka's ACLs hold short.

use super::{
    cluster::{Secured, check, serve_from},
    pki::Folder,
};
use crate::support::*;

#[tokio::test]
async fn lag_offsets_need_only_describe_and_check_names_what_else_is_missing() {
    let secured = Secured::shared().await;
    let files = Folder::new();
    let user = unique("watcher");
    let kafka = &secured.kafka;
    let topic = unique(&user);
    let group = unique(&user);
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 5).await;
    kafka.commit(&group, &topic, 2, "").await;
    secured.allow(&user, "describe", "topic", &topic).await;
    secured.allow(&user, "describe", "group", &group).await;
    let properties = secured.mtls_file(&secured.authority.issue(&user));
    let server = serve_from(&files, &properties).await;
    let lag = server.lag(&group).await;
    assert_eq!((lag.total_lag, lag.max_time_lag), (Some(3), None));
    assert_eq!(
        reason(&server.refusal(of_topic(&topic)).await),
        "KAFKA_DENIED"
    );

    let (code, printed) = check(&properties, &["--broadcast", &user]).await;
    let result = |feature: &str| {
        printed
            .lines()
            .find(|line| line.starts_with(feature))
            .unwrap()
            .rsplit("  ")
            .next()
            .unwrap()
    };
    assert_eq!(code, 3, "{printed}");
    for (feature, expected) in [
        ("listing topics, and lag", "ok on 1"),
        ("describing groups, and lag", "ok on 1"),
        ("consuming, and time lag", &format!("MISSING on {topic}")),
        ("Produce", &format!("MISSING on {topic}")),
        ("deleting and sweeping", &format!("MISSING on {group}")),
        ("broadcasts", &format!("MISSING on {user}")),
        ("the offsets log", "MISSING on __consumer_offsets"),
    ] {
        assert_eq!(result(feature), expected, "{printed}");
    }
    assert!(
        !check(&properties, &["--read-only"])
            .await
            .1
            .contains("Produce")
    );

    secured.allow_as_documented(&user).await;
    let (code, printed) = check(&properties, &["--broadcast", &user, "--group", &group]).await;
    assert!(code == 0 && !printed.contains("none checked"), "{printed}");
}

#[tokio::test]
async fn least_privilege_acls_cause_no_denials() {
    let secured = Secured::shared().await;
    let kafka = &secured.kafka;
    let user = unique("least");
    let topic = unique(&user);
    let group = unique(&user);
    let prefix = format!("{user}*");
    for (kind, name) in [
        ("topic", &*prefix),
        ("group", &prefix),
        ("topic", "__consumer_offsets"),
    ] {
        secured.allow(&user, "Read", kind, name).await;
    }
    kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], 3).await;
    let files = Folder::new();
    let server = serve_from(&files, &secured.mtls_file(&secured.authority.issue(&user))).await;
    server.ready().await;
    server
        .worker(of_topic(&topic).at_earliest())
        .await
        .receives(3)
        .await;
    let open = of_topic(&topic)
        .in_group(&group)
        .with(|open| open.limit = 2);
    server.worker(open).await.finish().await;
    server
        .lag_when(&group, |lag| lag.max_time_lag.is_some())
        .await;

    // One denial is asked for, which shows that the broker logs them.
    server.describe("forbidden").await.unwrap_err();
    let denial = format!("User:{user} is Denied");
    eventually("it is logged", async || {
        kafka.nodes[0].log().contains(&denial)
    })
    .await;
    for line in kafka.nodes[0]
        .log()
        .lines()
        .filter(|line| line.contains(&denial))
    {
        assert!(line.contains("Group:LITERAL:forbidden"), "{line}");
    }
}

#[tokio::test]
async fn a_queue_and_a_transaction_name_the_acl_that_they_lack() {
    let secured = Secured::shared().await;
    let kafka = &secured.kafka;
    let user = unique("worker");
    let [topic, group, queue] = [(); 3].map(|()| unique(&user));
    for kind in ["topic", "group"] {
        secured
            .allow(&user, "Read", kind, &format!("{user}*"))
            .await;
    }
    kafka.create(&topic, 1).await;
    kafka.write_orders(&topic, 0..1).await;
    let files = Folder::new();
    let server = serve_from(&files, &secured.mtls_file(&secured.authority.issue(&user))).await;
    server.ready().await;
    let queued = (of_topic(&topic).in_queue(&queue)).with(|open| open.read_uncommitted = true);
    let transactional = of_topic(&topic).in_group(&group).transactional();
    for (open, right) in [(&queued, "DescribeConfigs"), (&transactional, "topicwire-")] {
        let refusal = server.refusal(open.clone()).await;
        assert!(
            reason(&refusal) == "KAFKA_DENIED" && refusal.message().contains(right),
            "{refusal}"
        );
    }

    (secured.allow(&user, "Describe_Configs", "group", &queue)).await;
    let refusal = server.refusal(queued.clone()).await;
    let settings = "--add-config share.auto.offset.reset=earliest";
    assert!(
        reason(&refusal) == "QUEUE_UNFIT" && refusal.message().ends_with(settings),
        "{refusal}"
    );

    secured.allow_as_documented(&user).await;
    server.open(queued).await.close().await;
    let session = server.open(transactional).await;
    let record = copy_of(&session.receives(1).await.records[0].1);
    session
        .send(ack_with(vec![1], &topic, vec![record]), "")
        .await;
    session.commit().await;
    assert_eq!(kafka.order_numbers(&topic).await, [0, 0]);
}
