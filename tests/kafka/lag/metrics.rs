//! `/metrics`, as a real Prometheus reads it with our rules and our dashboard's queries.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_stall_fires_one_alert_across_replicas_which_outlives_them_and_then_clears() {
    let policy = LagPolicy::new("group_pattern = '.*-retrying'\nowner = 'payments'");
    let flags = ["--cluster-name", "test", "--lag-policy", policy.path()];
    let (kafka, mut server, topic, prefix) = monitored(1, &flags).await;
    let group = format!("{prefix} \"quoted\\\" {{x}}\n\u{1b}[2J");
    let flags = [
        "--lag-interval",
        "200ms",
        "--cluster-name",
        "test",
        "--lag-groups",
        &format!("(?s){prefix}.*"),
    ];
    let mut second = Server::with(kafka, &flags).await;
    let host = Server::start(kafka).await;
    let prometheus = Prometheus::scraping(&[&server, &second], RULES).await;
    let mut released = Vec::new();
    for release in ["20bd545", "b7a6468"] {
        let rules = format!("tests/released/stored/{release}/alerts.yml");
        released.push(Prometheus::scraping(&[&server, &second], &rules).await);
    }
    kafka.fill(&topic, [0], 5).await;
    let hung = host.open(of_topic(&topic).in_group(&group)).await;
    let stalled = json!([["KafkaGroupStalled", group]]);
    prometheus.fires(stalled.clone()).await;
    for prometheus in released {
        prometheus.fires(stalled.clone()).await;
    }
    let details = prometheus.alerts().await.remove(0)["annotations"]["details"].take();
    assert_eq!(
        details,
        format!("Cause: not_moving. Worst partition: {topic}:0. Next: topicwire lag")
    );

    server.lag(&group).await;
    let dead = unique("dead");
    kafka.create(&dead, 1).await;
    let open = of_topic(&topic).in_group(&format!("{prefix}-retrying"));
    let retrying = server
        .open(open.with_dead_letters(2, &dead).with_backoff(&[3_600_000]))
        .await;
    retrying.receives(5).await;
    retrying.nack([1], |nack| nack.dead_letter = true).await;
    retrying.nack(2..=5, |_| {}).await;
    let dashboard = std::fs::read(repository().join("deploy/grafana/topicwire.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m");
        assert!(
            query.contains(r#"cluster_name=~"$cluster""#),
            "{query} mixes clusters"
        );
        let query = query
            .replace("$cluster", "test")
            .replace("$group", "(?s).*");
        eventually(&query, async || !prometheus.query(&query).await.is_empty()).await;
    }
    let page = server.metrics().await;
    let (passed, promtool) =
        Process::run(tool("promtool").args(["check", "metrics"]), page.as_bytes()).await;
    assert!(passed, "{}", promtool.stderr());

    retrying.close().await;
    server
        .delete(deleting(ids(&[&format!("{prefix}-retrying")])))
        .await
        .unwrap();
    let of_retrying = r#"{__name__=~"ALERTS|topicwire_group_status", group=~".*-retrying"}"#;
    eventually("it is forgotten", async || {
        prometheus.query(of_retrying).await.is_empty()
    })
    .await;
    second.process.signal("KILL");
    second.process.exit().await;
    let meanwhile = async {
        eventually("no instance is up", async || {
            prometheus.query("up == 0").await.len() == 2
        })
        .await;
        let is_held = async || {
            prometheus
                .query("count_over_time(topicwire:group_undecided[1m]) > 2")
                .await
                .len()
                == 1
        };
        eventually("the alert is held", is_held).await;
        assert_eq!(
            prometheus
                .query(r#"ALERTS{alertstate="firing"}"#)
                .await
                .len(),
            1
        );
    };
    server.restart("KILL", meanwhile).await;
    hung.ack(1..=5).await;
    prometheus.fires(json!([])).await;
}

#[tokio::test]
async fn the_servers_own_figures_count_what_it_did() {
    let (kafka, server, topic, group) = monitored(1, &["--sweep", "GROUP-old=1s"]).await;
    kafka.fill(&topic, [0], 5).await;
    kafka.commit(&format!("{group}-old"), &topic, 0, "").await;
    let session = server.open(of_topic(&topic).in_group(&group)).await;
    session.receives(5).await;
    session.ack([1, 2]).await;
    session.commit().await;
    server.describe("no-such-group").await.unwrap_err();
    server.refusal(of_prefix("(")).await;
    for line in [
        "topicwire_sessions 1",
        "topicwire_unacked_records 3",
        "topicwire_delivered_records_total 5",
        r#"topicwire_commits_total{outcome="stored"} 1"#,
        r#"topicwire_rebalances_total{step="assigned"} 1"#,
        r#"topicwire_swept_groups_total{kind="rule"} 1"#,
        r#"_count{rpc_method="topicwire.v1.GroupService/DescribeGroup",rpc_response_status_code="NOT_FOUND"} 1"#,
        r#"_count{rpc_method="topicwire.v1.ConsumerService/Subscribe",rpc_response_status_code="INVALID_ARGUMENT"} 1"#,
        &format!(
            r#"kafka_consumergroup_group_lag{{cluster_name="default",group="{group}",topic="{topic}",partition="0"}} 3"#
        ),
    ] {
        eventually(line, async || {
            server
                .metrics()
                .await
                .lines()
                .any(|other| other.ends_with(line))
        })
        .await;
    }
    let manual = std::fs::read_to_string(repository().join("docs/metrics.md")).unwrap();
    for line in server
        .metrics()
        .await
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "))
    {
        let name = line.split(' ').next().unwrap();
        assert!(
            manual.contains(&format!("`{name}`")),
            "docs/metrics.md lacks {name}"
        );
    }
}

#[tokio::test]
async fn past_the_limit_only_totals_stay_and_series_go_with_their_groups() {
    let (kafka, server, topic, group) = monitored(1, &["--max-lag-series", "100"]).await;
    kafka.commit(&group, &topic, 0, "").await;
    server
        .has_series(&["kafka_consumergroup_group_lag{"], 1)
        .await;
    let baseline = server.series(&["cluster_name"]).await.len();

    let many = format!("{group}-");
    kafka.create_idle_groups(&many, &topic, 500).await;
    server
        .has_series(&["kafka_consumergroup_group_sum_lag"], 501)
        .await;
    assert_eq!(server.series(&["partition="]).await, [""; 0]);
    assert_eq!(
        server
            .series(&["topicwire_lag_dropped_series", "} 2007"])
            .await
            .len(),
        1
    );
    server.process.prints("--max-lag-series").await;

    kafka
        .ask(json!({"op": "delete-groups", "prefix": many}))
        .await;
    server.has_series(&["cluster_name"], baseline).await;
}
