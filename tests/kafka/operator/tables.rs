//! `groups reset --from-file` on what three releases of Kafka's tools print.

use serde_json::Value;

use crate::support::*;

#[tokio::test]
async fn every_table_of_kafkas_tools_gives_its_offsets() {
    let (kafka, server, topic) = stage(2).await;
    // Wider than the tools' columns, and with what looks like a row in it.
    let group = unique("a group 1 2 whose id is rather long ");
    kafka.fill(&topic, [0, 1], 7).await;
    let open = of_topic(&topic).in_group(&group).at_earliest();
    server.worker(open.to_the_end()).await.finish().await;
    eventually("it has left", async || kafka.has_no_members(&group).await).await;
    for (version, groups_tool, offsets_tool) in [
        (
            "4.4.0",
            "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
            "org.apache.kafka.tools.GetOffsetShell --bootstrap-server",
        ),
        (
            "3.9.1",
            "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
            "org.apache.kafka.tools.GetOffsetShell --bootstrap-server",
        ),
        (
            "2.8.2",
            "kafka.admin.ConsumerGroupCommand",
            "kafka.tools.GetOffsetShell --broker-list",
        ),
    ] {
        let of_group =
            |flags| format!(r#"{groups_tool} --bootstrap-server "$1" --group "$2" {flags}"#);
        for (words, offset) in [
            (of_group("--describe"), 7),
            (of_group("--describe --offsets --verbose"), 7),
            (
                of_group("--reset-offsets --all-topics --shift-by -2 --dry-run"),
                5,
            ),
            (format!(r#"{offsets_tool} "$1" --topic {topic}"#), 7),
        ] {
            let script = format!(
                r#"java -XX:TieredStopAtLevel=1 -cp "$(KAFKA_VERSION={version} deploy/local/kafka.sh libs)/*" {words} 2>&1"#
            );
            let printed = Process::output(bash(&script).args([&kafka.address, &group]))
                .await
                .unwrap();
            let mut restore = server.cli("groups reset --from-file - --format json");
            let (succeeded, plan) = Process::run(restore.arg(&group), printed.as_bytes()).await;
            assert!(succeeded, "{version} {words}: {}\n{printed}", plan.stderr());
            let rows = plan
                .stdout()
                .into_iter()
                .map(|line| serde_json::from_str::<Value>(&line).unwrap());
            assert_eq!(
                Vec::from_iter(rows.map(|row| row["new_offset"].clone())),
                [offset; 2],
                "{printed}"
            );
        }
    }
}
