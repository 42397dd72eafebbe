//! The handle on a running consumer.

use super::service::Service;
use crate::support::*;

pub async fn the_handle_tells_the_truth_and_obeys(language: Language) {
    let (kafka, mut server, topic) = stage(2).await;
    kafka.fill(&topic, [0], 3).await;
    let address = server.address.clone();
    let mut started = None;
    let without_server = async {
        let service = Service::start(language, &address, &topic, &format!("group={topic}")).await;
        service.files.write("hold_handler", "");
        let status = service.has_status(&address).await;
        assert!(
            status.starts_with("ready=false running=true partitions= topics= "),
            "{status}"
        );
        service.ask("catch_up").await;
        started = Some(service);
    };
    server.restart("TERM", without_server).await;
    let service = started.unwrap();
    let ready = format!("ready=true running=true partitions=0,1 topics={topic} error=-");
    service.has_status(&ready).await;
    assert_eq!(service.lines("topics "), [&*topic]);

    // Every record has been delivered, but that is not enough.
    eventually("all are sent", async || {
        server.sessions().await[0].delivered_records >= 2
    })
    .await;
    service.prints("began 0 0 -").await;
    service.ask("pause").await;
    service.remove("hold_handler");
    eventually("the running call is committed", async || {
        kafka.offsets(&topic).await == [1, 0]
    })
    .await;
    server
        .restart("KILL", async {
            service.has_status("ready=false").await;
        })
        .await;
    service.has_status(&ready).await;
    // A later command has been through the server, and the pause still holds.
    assert_eq!(service.ask(&format!("lag {topic}")).await, "2");
    assert_eq!(
        (
            service.lines("began ").len(),
            service.lines("caught up").len()
        ),
        (1, 0)
    );

    service.ask("resume").await;
    service.prints("caught up").await;
    assert_eq!(kafka.offsets(&topic).await, [3, 0]);
    kafka.fill(&topic, [1], 1).await;
    service.catches_up().await;
    assert_eq!(service.lines("handled "), ["0 0", "0 1", "0 2", "1 0"]);

    service.ask("pause").await;
    kafka.fill(&topic, [1], 1).await;
    service.ask("catch_up").await;
    assert_eq!(service.ask("stop").await, "ok");
    service
        .process
        .prints("stopped before it had caught up")
        .await;
    assert!(
        service
            .ask("status")
            .await
            .starts_with("ready=false running=false partitions= ")
    );
    assert_eq!(kafka.offsets(&topic).await, [3, 1]);
    assert!(kafka.has_no_members(&topic).await);
}

pub async fn a_groupless_consumer_resumes_and_its_calls_have_spans(language: Language) {
    const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
    const SPAN: &str = "b7ad6b7169203331";
    let (kafka, prefix) = (Kafka::shared().await, unique("topic"));
    let mut server = Server::start(kafka).await;
    let service = Service::start(language, &server.address, &format!("{prefix}.*"), "otel").await;
    service.prints("notice PATTERN_MATCHES_NOTHING").await;
    service.process.prints("matches no topic").await;
    service.has_status("ready=true").await;
    let write = async |topic: &str| {
        let mut record = text_record(0, "k", "v");
        record["headers"] =
            serde_json::json!([["traceparent", base64(format!("00-{TRACE}-{SPAN}-01"))]]);
        kafka.write(topic, [record], serde_json::json!({})).await;
    };
    let [old, new] = ["a", "b"].map(|suffix| format!("{prefix}{suffix}"));
    kafka.create(&old, 1).await;
    write(&old).await;
    service.catches_up().await;
    let meanwhile = async {
        kafka.create(&new, 1).await;
        write(&old).await;
        write(&new).await;
    };
    server.restart("TERM", meanwhile).await;
    service.catches_up().await;
    let mut began = service.lines("began ");
    began.sort();
    assert_eq!(began, [0, 0, 1].map(|offset| format!("0 {offset} {TRACE}")));
    assert_eq!(
        service.lines("topics "),
        ["", &old, &format!("{old},{new}")]
    );
    assert_eq!(kafka.groups(&prefix).await, [""; 0]);

    service.files.write("fail_handler", "");
    write(&new).await;
    service.prints_times(&format!("began 0 1 {TRACE}"), 3).await;
    service.ask("stop").await;
    let calls = service.lines("began ").len();
    let spans = format!("process {old} consumer {SPAN} true; process {new} consumer {SPAN} false");
    assert_eq!(
        service.ask("telemetry").await,
        format!("messaging.process.duration s {calls}; {spans}")
    );
}

pub async fn a_consumer_that_gives_up_says_so(language: Language) {
    let address = format!("127.0.0.1:{}", free_port());
    let service = Service::start(language, &address, "any", "group=any impatient").await;
    service.ask("catch_up").await;
    let status = service.has_status("ready=false running=false").await;
    assert!(status.contains(&address), "{status}");
    service
        .process
        .prints("the consumer has failed, and does not try again")
        .await;
    service.process.prints("not caught up").await;
    for command in ["stop", "produce any"] {
        let answer = service.ask(command).await;
        assert!(
            answer.to_uppercase().starts_with("FAILED: UNAVAILABLE"),
            "{answer}"
        );
    }
}

/// A consumer without a group has no lease, and only gRPC's pings tell it.
#[tokio::test]
async fn a_python_consumer_without_a_group_notices_a_frozen_server() {
    let (_, server, topic) = stage(1).await;
    let service = Service::start(Language::Python, &server.address, &topic, "").await;
    service.has_status("ready=true").await;
    server.process.signal("STOP");
    let frozen_at = std::time::Instant::now();
    service.has_status("ready=false").await;
    // By default gRPC's core waits a whole minute for a ping's answer.
    assert!(frozen_at.elapsed().as_secs() < 55);
    server.process.signal("CONT");
    service.has_status("ready=true").await;
}
