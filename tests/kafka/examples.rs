//! The programs in `examples/`, started as their README says.

use std::fs::read_to_string;

use futures_util::future::join_all;
use itertools::Itertools;
use strum::IntoEnumIterator;
use tokio::sync::OnceCell;

use crate::support::*;

async fn start(example: &str, server: &Server) -> Process {
    static BUILT: OnceCell<String> = OnceCell::const_new();
    BUILT
        .get_or_init(|| build("make --silent -C examples".into()))
        .await;
    let mut command = bash(r#"exec examples/run.sh "$1""#);
    Process::start(
        command
            .arg(example)
            .env("TOPICWIRE_SERVER", &server.address),
    )
}

#[test]
fn each_worker_has_at_most_15_lines_beside_its_imports_and_the_readme_shows_one() {
    let imports = regex::Regex::new(r"(?m)^(import \([^)]*\)|import .*|package .*)").unwrap();
    for path in [
        "python/worker.py",
        "go/main.go",
        "java/src/main/java/Worker.java",
        "typescript/worker.ts",
    ] {
        let text = read_to_string(repository().join("examples").join(path)).unwrap();
        let text = imports.replace_all(&text, "");
        let count = text.lines().filter(|line| !line.is_empty()).count();
        assert!((5..=15).contains(&count), "{path}: {count}");
    }
    let worker = include_str!("../../examples/python/worker.py");
    assert!(include_str!("../../README.md").contains(worker.split_once("\n\n\n").unwrap().1));
}

#[tokio::test]
async fn the_workers_share_a_group_from_the_checkout_and_from_outside_it() {
    // The examples' names are fixed.
    let kafka = Kafka::start(&[]).await;
    kafka.create("orders", 8).await;
    let server = Server::start(&kafka).await;
    let names = Vec::from_iter(Language::iter().map(|language| language.to_string()));
    let mut workers = join_all(names.iter().map(|name| start(name, &server))).await;
    for language in Language::iter() {
        let mut command = language.command("worker").await;
        workers.push(Process::start(
            command.env("TOPICWIRE_SERVER", &server.address),
        ));
    }
    kafka.stabilizes_at("billing", &[1; 8]).await;
    kafka.fill("orders", 0..8, 10).await;
    eventually("each has its ten", async || {
        workers.iter().all(|worker| worker.line_count() == 10)
    })
    .await;
    for (worker, language) in workers.iter_mut().zip(Language::iter().cycle()) {
        worker.signal("TERM");
        assert_eq!(
            worker.exit().await.code(),
            Some(language.clean_exit_code()),
            "{language}"
        );
    }
    assert_eq!(
        workers.iter().flat_map(Process::stdout).unique().count(),
        80
    );
    assert_eq!(kafka.offsets("billing").await, [10; 8]);
    assert!(kafka.has_no_members("billing").await);
}

#[tokio::test]
async fn the_listener_hears_a_topic_that_was_created_while_the_server_was_away() {
    let (kafka, mut server, _) = stage(1).await;
    let [old, new] = ["settings"; 2].map(unique);
    let write = async |topic| {
        kafka.create(topic, 1).await;
        kafka.fill(topic, [0], 1).await;
    };
    write(&old).await;
    let mut listener = start("listener", &server).await;
    listener.prints(&old).await;
    server.restart("TERM", write(&new)).await;
    listener.prints(&new).await;
    listener.signal("TERM");
    assert!(listener.exit().await.success());
    assert_eq!(
        listener.stdout(),
        [old, new].map(|topic| format!("{topic} 0 0"))
    );
}

#[tokio::test]
async fn the_alerter_fires_for_a_stopped_group_and_resolves() {
    let (kafka, _, topic) = stage(1).await;
    kafka.fill(&topic, [0], 5).await;
    kafka.commit(&topic, &topic, 1, "").await;
    let server = Server::with(kafka, &["--lag-interval", "200ms", "--lag-groups", &topic]).await;
    let alerter = start("alerter", &server).await;
    alerter
        .prints(&format!("FIRING '{topic}' It has no members"))
        .await;
    kafka.commit(&topic, &topic, 5, "").await;
    alerter.prints(&format!("RESOLVED '{topic}'")).await;
}
