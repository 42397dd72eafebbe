//! `topicwire groups`.

use serde_json::{Value, json};

use crate::support::*;

async fn run(server: &Server, words: &str, input: &str) -> (bool, Process) {
    Process::run(
        &mut server.cli(&format!("groups {words}")),
        input.as_bytes(),
    )
    .await
}

async fn objects(server: &Server, words: &str) -> Vec<Value> {
    let (succeeded, process) = run(server, &format!("{words} --format json"), "").await;
    assert!(succeeded, "{words}");
    Vec::from_iter(
        process
            .stdout()
            .iter()
            .map(|line| serde_json::from_str(line).unwrap()),
    )
}

/// A group with no members, at offsets 5 and 3 of a topic's two partitions.
async fn finished_group() -> (&'static Kafka, Server, String, String) {
    let (kafka, server, topic) = stage(2).await;
    let group = unique("group");
    kafka.fill(&topic, [0], 5).await;
    kafka.fill(&topic, [1], 3).await;
    server
        .worker(of_topic(&topic).in_group(&group).to_the_end())
        .await
        .finish()
        .await;
    eventually("it has left", async || kafka.has_no_members(&group).await).await;
    (kafka, server, topic, group)
}

#[tokio::test]
async fn nothing_is_destroyed_without_execute() {
    let (kafka, server, topic, group) = finished_group().await;
    let mut before = vec![5, 3];
    for (words, after) in [
        (format!("reset {group} --shift-by -1"), vec![4, 2]),
        (
            format!("reset {group} --to 1 --topic {topic} --partition 0"),
            vec![1, 2],
        ),
        (format!("reset --group {group} --to 4"), vec![4, 3]),
        (format!("reset {group} --to 1h"), vec![0, 0]),
        (format!("delete-offsets {group} --topic {topic}"), vec![]),
        (
            format!("reset {group} --to latest --topic {topic}"),
            vec![5, 3],
        ),
        (format!("delete --pattern {group}.* --min-idle 0s"), vec![]),
    ] {
        let (succeeded, plan) = run(&server, &words, "").await;
        assert!(
            succeeded && plan.stdout().len() > 1 && plan.stderr().contains("--execute"),
            "{words}"
        );
        assert_eq!(kafka.offsets(&group).await, before);
        assert!(
            run(&server, &format!("{words} --execute"), "").await.0,
            "{words}"
        );
        assert_eq!(kafka.offsets(&group).await, after);
        before = after;
    }
    for failing in [
        "delete --execute",
        &format!("delete {group} --execute"),
        &format!("describe {group}"),
    ] {
        assert!(!run(&server, failing, "").await.0, "{failing}");
    }
}

#[tokio::test]
async fn a_deleted_group_is_restored_from_the_log_from_json_and_from_kafkas_csv() {
    let (kafka, server, _, group) = finished_group().await;
    let described = objects(&server, &format!("describe {group}")).await[0].to_string();
    let export =
        format!("--reset-offsets --group {group} --all-topics --to-current --dry-run --export");
    let exported = kafka.groups_tool(&export).await.join("\n");
    let delete = async || {
        assert_eq!(
            objects(&server, &format!("delete {group} --execute")).await[0]["outcome"],
            "deleted"
        );
        assert_eq!(kafka.groups(&group).await, [""; 0]);
    };
    delete().await;
    server.process.prints("deleting a group").await;

    for (file, name) in [
        (server.process.stderr(), ""),
        (described, ""),
        (exported, &format!(" {group}")),
    ] {
        let (succeeded, _) = run(
            &server,
            &format!("reset --from-file - --execute{name}"),
            &file,
        )
        .await;
        assert!(succeeded, "{file}");
        assert_eq!(kafka.offsets(&group).await, [5, 3]);
        delete().await;
    }
}

#[tokio::test]
async fn list_locate_and_log_tell_of_a_group_and_keep_its_id_as_text() {
    let (kafka, server, topic) = stage(1).await;
    let prefix = unique("group");
    let group = format!("{prefix}\u{1b}[2J\n\"");
    kafka.commit(&group, &topic, 4, "note\u{7}").await;
    let list = format!("list --pattern (?s){prefix}.*");
    let log = format!("log {group} --stop-at-end");
    let locate = format!("locate {group}");
    let describe = format!("describe {group}");

    let listed = objects(&server, &list).await.remove(0);
    assert_eq!(
        (&listed["group_id"], &listed["state"]),
        (&json!(group), &json!("empty"))
    );
    eventually("the log shows it", async || {
        !objects(&server, &log).await.is_empty()
    })
    .await;
    let commit = objects(&server, &log).await.pop().unwrap();
    assert_eq!(
        (&commit["event"], &commit["entry"]["metadata"]),
        (&json!("offset-commit"), &json!("note\u{7}"))
    );
    assert_eq!(
        objects(&server, &locate).await[0]["offsets_partition"],
        commit["log_partition"]
    );

    for words in [list, log, locate, describe, format!("delete {group}")] {
        let table = run(&server, &words, "").await.1.stdout().concat();
        assert!(
            table.contains(r"\u{1b}[2J\n") && !table.contains(char::is_control),
            "{table}"
        );
    }
}
