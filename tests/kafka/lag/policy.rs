//! `--lag-policy`.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_rule_shows_everywhere_as_text_and_a_broken_file_leaves_it_in_force() {
    const OWNER: &str = "pay \"ments\" {{ x }}\u{1b}[2J";
    let rule = r#"name = "billing"
        group_pattern = "group.*"
        owner = "pay \"ments\" {{ x }}\u001b[2J"
        runbook = "https://example.com/billing"
        severity = "warning""#;
    let policy = LagPolicy::new(&format!("{rule}\n[[rule]]\ngroups = ['misspelt']"));
    let (kafka, server, topic, group) = monitored(1, &["--lag-policy", policy.path()]).await;
    let prometheus = Prometheus::scraping(&[&server], RULES).await;
    kafka.fill(&topic, [0], 5).await;
    kafka.commit(&group, &topic, 0, "").await;
    prometheus
        .fires(json!([["KafkaGroupStopped", group]]))
        .await;
    let alert = prometheus.alerts().await.remove(0);
    assert_eq!(
        [&alert["labels"]["owner"], &alert["labels"]["severity"]],
        [OWNER, "warning"]
    );
    assert_eq!(
        alert["annotations"]["runbook_url"],
        "https://example.com/billing"
    );
    let details = alert["annotations"]["details"].as_str().unwrap();
    assert!(
        details.ends_with(&format!("Next: topicwire lag --explain -- {group}"))
            && !details.contains('\u{1b}'),
        "{details}"
    );

    let run = async |words: &str| Process::run(&mut server.cli(words), b"").await.1;
    let table = run(&format!("lag -- {group}")).await.stderr();
    assert!(
        table.contains("Rule: billing") && !table.contains('\u{1b}'),
        "{table}"
    );
    let row: Value = serde_json::from_str(&run("lag --format json").await.stdout()[0]).unwrap();
    assert_eq!(
        [&row["rule"]["owner"], &row["cause"], &row["severity"]],
        [OWNER, "no-members", "warning"]
    );
    server
        .has_series(&["topicwire_lag_policy_unused_rules", "} 1"], 1)
        .await;
    server.process.prints(r#"rules=["line 8"]"#).await;
    let check = async || {
        let flags = [
            "check",
            "--bootstrap-server",
            &kafka.address,
            "--lag-policy",
            policy.path(),
        ];
        Process::run(
            topicwire()
                .args(flags)
                .args(["--topic", &topic, "--group", &group]),
            b"",
        )
        .await
    };
    assert!(
        check()
            .await
            .1
            .stderr()
            .contains(r#"rule "line 8" applies to no group"#)
    );

    policy.replace("group_pattern = 'group.*'\nmax_gap = 26");
    let mistake = format!("{}:4: max_gap: expected a duration", policy.path());
    server.process.prints(&mistake).await;
    let (is_valid, checked) = check().await;
    assert!(!is_valid && checked.stderr().contains(&mistake));
    assert_eq!(
        server
            .metric(r#"topicwire_settings_stale{settings="lag_policy"}"#)
            .await,
        1
    );
    assert_eq!(server.lag(&group).await.rule.unwrap().owner, OWNER);

    policy.replace(&format!("{rule}\nmute_until = 2999-01-01T00:00:00Z"));
    prometheus.fires(json!([])).await;
    let muted = server.lag(&group).await;
    assert!(muted.status() == LagStatus::Stopped && muted.rule.unwrap().mute_end_time.is_some());
}

#[tokio::test]
async fn a_required_topic_that_the_group_has_never_read_is_an_outage() {
    let required = unique("required");
    let policy = LagPolicy::new(&format!(
        "group_pattern = 'group.*'\nrequire_topics = ['{required}']"
    ));
    let (kafka, server, topic, group) = monitored(1, &["--lag-policy", policy.path()]).await;
    let _session = server.worker(of_topic(&topic).in_group(&group)).await;
    server
        .lag_when(&group, |lag| lag.explanation.contains(&required))
        .await;
    kafka.create(&required, 2).await;
    kafka.fill(&required, [1], 3).await;
    let lag = server.has_cause(&group, v1::LagCause::UnreadTopic).await;
    assert_eq!(
        (lag.status(), lag.severity()),
        (LagStatus::Stopped, v1::Severity::Critical)
    );
    assert_eq!(lag.worst_partition, listed(&required, &[1]).pop());
}

#[tokio::test]
async fn the_manuals_example_is_valid() {
    let manual = include_str!("../../../docs/lag.md");
    let example = manual
        .split_once("```toml\n")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    let policy = LagPolicy::new("");
    std::fs::write(policy.path(), example).unwrap();
    Server::with(Kafka::shared().await, &["--lag-policy", policy.path()]).await;
}
