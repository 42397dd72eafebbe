//! The programs in `examples/`, started as their README says.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::OnceCell;

use crate::support::*;

async fn start(example: &str, server: &Server, name: &str) -> Process {
    static BUILT: OnceCell<()> = OnceCell::const_new();
    let build = || {
        assert!(
            bash("make --silent -C examples")
                .status()
                .unwrap()
                .success()
        )
    };
    BUILT
        .get_or_init(async || tokio::task::spawn_blocking(build).await.unwrap())
        .await;
    let mut command = bash(r#"exec examples/run.sh "$1""#);
    command
        .arg(example)
        .env("TOPICWIRE_SERVER", &server.address);
    Process::start(
        command
            .env("PATTERN", format!("{name}.*"))
            .env("GROUP", name),
    )
}

fn lines(topic: &str, record_ids: Vec<(i32, i64)>) -> Vec<String> {
    record_ids
        .iter()
        .map(|(partition, offset)| format!("{topic} {partition} {offset}"))
        .collect()
}

#[tokio::test]
async fn four_workers_share_a_group_through_restarts_and_lose_nothing() {
    let (kafka, mut server, topic) = stage(8).await;
    let languages = ["python", "go", "java", "typescript"];
    let mut workers = join_all(languages.map(|language| start(language, &server, &topic))).await;
    let mut written = BTreeSet::new();
    let mut write = async |count: usize| {
        let value = |index| if index % 25 == 0 { "flaky" } else { "fine" };
        let record = |index: usize| json!({"partition": index % 8, "key": base64((index % 40).to_string()), "value": base64(value(index))});
        written.extend(lines(
            &topic,
            kafka.write(&topic, (0..count).map(record), json!({})).await,
        ));
        written.clone()
    };
    for signal in ["TERM", "KILL"] {
        kafka.stabilizes_at(&topic, &[2; 4]).await;
        let before = Vec::from_iter(workers.iter().map(|worker| worker.stdout().len()));
        write(3200).await;
        let all_work = async || {
            workers
                .iter()
                .zip(&before)
                .all(|(worker, &before)| worker.stdout().len() > before + 20)
        };
        eventually("each is at work", all_work).await;
        assert!(server.metric("topicwire_nacked_records_total").await > 0);
        server.restart(signal, async {}).await;
    }
    kafka.stabilizes_at(&topic, &[2; 4]).await;
    let written = write(800).await;
    let done = async || {
        workers
            .iter()
            .flat_map(Process::stdout)
            .collect::<BTreeSet<_>>()
            == written
    };
    eventually("every record is worked", done).await;

    workers.iter().for_each(|worker| worker.signal("TERM"));
    for (worker, language) in workers.iter_mut().zip(languages) {
        // The JVM reports the signal, even after its hooks have run.
        let expected = if language == "java" { 143 } else { 0 };
        assert_eq!(worker.exit().await.code(), Some(expected), "{language}");
    }
    assert_eq!(kafka.offsets(&topic).await, [900; 8]);
    assert!(kafka.has_no_members(&topic).await);
}

#[tokio::test]
async fn the_listener_hears_what_was_written_while_the_server_was_away() {
    let (kafka, mut server, topic) = stage(1).await;
    let mut listener = start("listener", &server, &topic).await;
    listener.prints("listening to 1").await;
    kafka.fill(&topic, [0], 1).await;
    listener.prints(&format!("{topic} 0 0")).await;
    let new = format!("{topic}-new");
    let meanwhile = async {
        kafka.create(&new, 1).await;
        kafka.fill(&topic, [0], 1).await;
        kafka.fill(&new, [0], 1).await;
    };
    server.restart("TERM", meanwhile).await;
    eventually("it has all three", async || listener.stdout().len() >= 3).await;
    listener.signal("TERM");
    assert!(listener.exit().await.success());
    let mut heard = listener.stdout();
    heard.sort();
    assert_eq!(
        heard,
        [
            lines(&topic, vec![(0, 0), (0, 1)]),
            lines(&new, vec![(0, 0)])
        ]
        .concat()
    );
}

#[tokio::test]
async fn the_alerter_fires_for_a_stopped_group_and_resolves() {
    let (kafka, _, topic) = stage(1).await;
    kafka.fill(&topic, [0], 5).await;
    kafka.commit(&topic, &topic, 1, "").await;
    let server = Server::with(kafka, &["--lag-interval", "200ms", "--lag-groups", &topic]).await;
    let alerter = start("alerter", &server, &topic).await;
    alerter
        .prints(&format!("FIRING '{topic}' It has no members"))
        .await;
    kafka.commit(&topic, &topic, 5, "").await;
    alerter.prints(&format!("RESOLVED '{topic}'")).await;
}
