//! The examples of docs/services.md and docs/spring.md, each installed outside the checkout.

use std::{path::Path, process::Command};

use serde_json::{Value, json};
use tokio::{net::TcpStream, sync::OnceCell};

use crate::{security::pki::Folder, support::*};

/// Its status and its body.
async fn fetch(address: &str, path: &str) -> Option<(u16, String)> {
    TcpStream::connect(address).await.ok()?;
    let response = get(address, path).await;
    let body = response.split_once("\r\n\r\n")?.1.to_owned();
    Some((response.split(' ').nth(1)?.parse().ok()?, body))
}

async fn answers(address: &str, path: &str, status: u16) {
    let has_status = async || fetch(address, path).await.is_some_and(|it| it.0 == status);
    eventually(&format!("{path} answers {status}"), has_status).await;
}

/// It runs in `folder`, where it keeps its files.
fn start_in(folder: &Folder, program: &[&Path], server: &Server) -> Process {
    let mut command = Command::new(program[0]);
    command.args(&program[1..]).current_dir(folder.path(""));
    Process::start(command.env("TOPICWIRE_SERVER", &server.address))
}

#[tokio::test]
async fn fastapi_is_ready_only_while_it_consumes_and_its_own_tests_pass() {
    let kafka = Kafka::shared().await;
    kafka.create("prices", 1).await;
    let price = text_record(0, "tea", r#"{"product": "tea", "amount": 2.5}"#);
    kafka.write("prices", [price], json!({})).await;
    let mut server = Server::start(kafka).await;
    let (folder, upstream) = (Language::Python.folder().await, server.address.clone());
    let command = |words: &str| {
        let mut command = bash(&format!("exec ../.venv/bin/{words}"));
        command
            .current_dir(folder.join("fastapi"))
            .env("TOPICWIRE_SERVER", &upstream);
        command
    };
    let report = Process::output(&mut command("pytest -p no:cacheprovider"))
        .await
        .unwrap();
    assert!(report.contains("2 passed"), "{report}");

    let port = free_port();
    let address = format!("127.0.0.1:{port}");
    let mut service = Process::start(&mut command(&format!("uvicorn service:app --port {port}")));
    answers(&address, "/ready", 200).await;
    assert_eq!(
        fetch(&address, "/prices/tea").await,
        Some((200, "2.5".into()))
    );
    server
        .restart("KILL", answers(&address, "/ready", 503))
        .await;
    answers(&address, "/ready", 200).await;
    service.signal("TERM");
    service.exit().await;
    assert!(service.stderr().contains("Application shutdown complete"));
    server.has_no_sessions().await;
}

#[tokio::test]
async fn the_sink_has_each_row_once_through_kills() {
    const COUNT: usize = 6000;
    let kafka = Kafka::shared().await;
    kafka.create("payments", 3).await;
    let server = Server::start(kafka).await;
    let (folder, sink) = (Folder::new(), Language::Go.folder().await.join("bin/sink"));
    for round in 0..3 {
        let records = (round * COUNT / 3..(round + 1) * COUNT / 3)
            .map(|it| text_record(it as i32 % 3, &it.to_string(), "paid"));
        kafka.write("payments", records, json!({})).await;
        let mut process = start_in(&folder, &[&sink], &server);
        process.prints("stored").await;
        if round == 2 {
            let total = async || kafka.offsets("ledger").await.iter().sum::<i64>() == COUNT as i64;
            eventually("all are committed", total).await;
        }
        process.signal("KILL");
        process.exit().await;
    }
    let query = "import sqlite3; print(*sqlite3.connect('payments.db').execute(\
                 'SELECT count(*), count(DISTINCT key) FROM payments').fetchone())";
    let counts = Process::output(
        Command::new("python3")
            .args(["-c", query])
            .current_dir(folder.path("")),
    )
    .await;
    assert_eq!(counts.unwrap().trim(), format!("{COUNT} {COUNT}"));
}

#[tokio::test]
async fn the_cache_is_complete_when_it_first_answers() {
    let kafka = Kafka::shared().await;
    let server = Server::start(kafka).await;
    let address = format!("127.0.0.1:{}", free_port());
    let mut command = Language::Go.command("cache").await;
    command
        .env("TOPICWIRE_SERVER", &server.address)
        .env("LISTEN", &address);
    assert!(
        Process::output(&mut command)
            .await
            .unwrap_err()
            .contains("TOPIC_NOT_FOUND")
    );

    kafka.create("flags", 4).await;
    let mut records = Vec::from_iter(
        (0..20_000).map(|it| text_record(it % 4, &(it % 100).to_string(), it.to_string())),
    );
    records.push(text_record(0, "0", ""));
    records[20_000]["value"] = Value::Null;
    kafka.write("flags", records, json!({})).await;
    let _cache = Process::start(&mut command);
    answers(&address, "/ready", 200).await;
    for key in 96..100 {
        let latest = (19_900 + key).to_string();
        assert_eq!(
            fetch(&address, &format!("/flags/{key}")).await,
            Some((200, latest))
        );
    }
    assert_eq!(fetch(&address, "/flags/0").await.unwrap().0, 404);
}

#[tokio::test]
async fn the_aggregate_counts_each_record_once_through_a_rebalance_and_a_kill() {
    let kafka = Kafka::shared().await;
    kafka.create("clicks", 2).await;
    let server = Server::start(kafka).await;
    let script = Language::TypeScript
        .folder()
        .await
        .join("build/aggregate.js");
    let folder = Folder::new();
    let start = || start_in(&folder, &[Path::new("node"), &script], &server);
    let stored = || {
        let read = |partition| std::fs::read(folder.path(&format!("clicks-{partition}.json")));
        let totals = (0..2)
            .flat_map(read)
            .map(|it| serde_json::from_slice::<Value>(&it).unwrap());
        Vec::from_iter(totals.map(|it| it["count"].as_u64().unwrap()))
    };
    let commits = async |count| {
        eventually("all are committed", async || {
            kafka.offsets("totals").await == [count; 2]
        })
        .await
    };
    let mut first = start();
    kafka.fill("clicks", 0..2, 10).await;
    commits(10).await;
    assert_eq!(stored(), [0; 0]);
    let mut second = start();
    kafka.stabilizes_at("totals", &[1, 1]).await;
    assert_eq!(stored(), [10]);

    kafka.fill("clicks", 0..2, 5).await;
    commits(15).await;
    first.signal("KILL");
    first.exit().await;
    eventually("the second has counted both", async || {
        second.line_count() == 20
    })
    .await;
    second.signal("TERM");
    assert!(second.exit().await.success());
    assert_eq!(stored(), [15, 15]);
}

async fn spring(boot: u8, class: &str, server: &Server, properties: &str) -> Process {
    static FOLDER: OnceCell<String> = OnceCell::const_new();
    let folder = FOLDER
        .get_or_init(|| build("tests/clients/install.sh spring".into()))
        .await;
    let mut command = Command::new("java");
    command.current_dir(format!("{}/{boot}", folder.trim()));
    // The JVM starts sooner without its optimizing compiler.
    command.args([
        "-XX:TieredStopAtLevel=1",
        "-cp",
        "target/classes:target/dependency/*",
        class,
    ]);
    command.args(properties.split(' ').map(|it| format!("--{it}")));
    Process::start(command.env("TOPICWIRE_SERVER", &server.address))
}

#[tokio::test]
async fn spring_boot_3_and_4_get_a_new_topics_first_record_and_leave_no_group() {
    const PROBE: &str = "/actuator/health/readiness";
    let kafka = Kafka::start(&[]).await;
    kafka.create("settings", 1).await;
    let mut server = Server::start(&kafka).await;
    for boot in [3, 4] {
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let mut shop = spring(
            boot,
            "example.Shop",
            &server,
            &format!("server.port={port}"),
        )
        .await;
        answers(&address, PROBE, 200).await;
        server.restart("TERM", answers(&address, PROBE, 503)).await;
        answers(&address, PROBE, 200).await;
        let topic = format!("orders.{boot}");
        kafka.create(&topic, 1).await;
        let order = text_record(0, "k", r#"{"product": "tea", "quantity": 2, "gift": true}"#);
        kafka.write(&topic, [order], json!({})).await;
        shop.prints(&format!(
            "shipping Order[product=tea, quantity=2] of {topic}"
        ))
        .await;
        kafka
            .write("settings", [text_record(0, "k", &topic)], json!({}))
            .await;
        shop.prints(&format!("setting {topic}")).await;
        eventually("the broadcast has a group", async || {
            kafka.groups("shop").await.len() == 1
        })
        .await;
        shop.signal("TERM");
        shop.exit().await;
        assert_eq!(kafka.groups("sh").await, ["shipping"]);
        assert!(kafka.has_no_members("shipping").await);
    }
    assert_eq!(kafka.offsets("shipping").await, [1, 1]);
}

#[tokio::test]
async fn spring_stops_its_listeners_before_its_beans_and_refuses_one_that_would_ack_early() {
    let (kafka, server, topic) = stage(1).await;
    let (booked, files) = (format!("{topic}.booked"), Folder::new());
    kafka.create(&booked, 1).await;
    let write = async |value: &str| {
        kafka
            .write(&topic, [text_record(0, "k", value)], json!({}))
            .await
    };
    write("before the stored offset").await;
    write("not JSON").await;
    let hold = files.write("hold", "");
    let properties = format!(
        "spring.main.web-application-type=none spring.jackson.property-naming-strategy=SNAKE_CASE \
         topic={topic} hold={hold} topicwire.drain-timeout=20s"
    );
    let mut ledger = spring(3, "conformance.Ledger", &server, &properties).await;
    eventually("it is a dead letter", async || {
        kafka.offsets(&topic).await == [2]
    })
    .await;
    let letters = kafka.read(&format!("{topic}.dead")).await;
    assert_eq!(
        Vec::from_iter(
            letters
                .iter()
                .map(|it| [origin(it, "offset"), origin(it, "attempts")])
        ),
        [["1", "1"]]
    );
    write(r#"{"account_id": "a7", "amount": 5}"#).await;
    ledger.prints("> began").await;
    ledger.signal("TERM");
    ledger.prints("> closing").await;
    std::fs::remove_file(hold).unwrap();
    ledger.exit().await;
    let lines = ledger.stdout();
    assert_eq!(
        Vec::from_iter(lines.iter().filter_map(|line| line.strip_prefix("> "))),
        [
            "began [Payment[accountId=a7, amount=5]]",
            "closing",
            "committed",
            "revoked false",
            "the database has closed"
        ]
    );
    assert_eq!(kafka.offsets(&topic).await, [3]);
    assert_eq!(kafka.read(&booked).await[0]["value"], base64("a7"));

    for (profile, fault) in [
        ("future", "later(java.lang.String): it must return void"),
        ("final", "it must not be final"),
    ] {
        let properties = format!("{properties} spring.profiles.active={profile}");
        let mut refused = spring(4, "conformance.Ledger", &server, &properties).await;
        refused.prints(fault).await;
        assert!(!refused.exit().await.success());
    }
}

#[test]
fn the_guides_show_code_that_the_examples_have() {
    let words = |text: &str| text.split_whitespace().collect::<String>();
    let read = |path: &str| std::fs::read_to_string(repository().join(path)).unwrap();
    let excerpt =
        regex::Regex::new(r"(?s)\]\(\.\./(examples/[^)]+)\)[^\n]*:\n\n```\w+\n(.*?)```").unwrap();
    let guides = read("docs/services.md") + &read("docs/spring.md");
    for (_, [path, code]) in excerpt.captures_iter(&guides).map(|it| it.extract()) {
        assert!(
            words(&read(path)).contains(&words(code)),
            "{path} lacks:\n{code}"
        );
    }
    assert_eq!(excerpt.find_iter(&guides).count(), 7);
}
