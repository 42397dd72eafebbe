//! Each client library with its default settings, beside its language's Kafka client.

use strum::IntoEnumIterator;

use crate::{
    backlog::{Backlog, Content},
    figures::{heading, verdict},
    link::{Link, ROUND_TRIP},
    support::*,
    worker::{Job, figures},
};

const ROUNDS: usize = 3;

/// Python's library and confluent-kafka, with the link before Kafka.
pub async fn distant_broker() {
    heading("Python, with a round trip of 30 ms to Kafka, thousands a second");
    let mut kafka = Kafka::stopped(&[]).await;
    let address = format!("127.0.0.1:{}", free_port());
    let link = Link::to(&address, ROUND_TRIP).await;
    kafka.nodes[0].listen("DISTANT", "PLAINTEXT", &address, &link.address);
    kafka.resume().await;
    let server = Server::serving(&["--bootstrap-server", &link.address]).await;
    server.ready().await;
    let backlog = Backlog::new(&kafka, 6, 2_000_000, Content::Realistic("lz4")).await;
    let (mut ours, mut native) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(
            backlog
                .job("library", &server.address)
                .by(Language::Python)
                .await,
        );
        native.push(
            backlog
                .job("native", &link.address)
                .by(Language::Python)
                .await,
        );
    }
    let ratio = figures("the library", ours).rate / figures("confluent-kafka", native).rate;
    verdict("of that client's rate (0.9)", ratio, |ratio| ratio >= 0.9);
}

pub async fn keyed_pool(kafka: &Kafka) {
    heading("Java, 256 handlers in key order that wait 1 ms, thousands a second");
    let server = Server::start(kafka).await;
    let backlog = Backlog::new(kafka, 6, 500_000, Content::Realistic("lz4")).await;
    let [mut ours, mut parallel, mut bare] = <[Vec<_>; 3]>::default();
    for _ in 0..ROUNDS {
        ours.push(
            backlog
                .job("pool", &server.address)
                .by(Language::Java)
                .await,
        );
        parallel.push(
            backlog
                .job("parallel", &kafka.address)
                .by_java_baseline()
                .await,
        );
        bare.push(
            backlog
                .job("threads", &kafka.address)
                .by_java_baseline()
                .await,
        );
    }
    let ratio = figures("the library", ours).rate / figures("Parallel Consumer", parallel).rate;
    figures("bare threads, with no records", bare);
    verdict("of Parallel Consumer's rate (2)", ratio, |ratio| {
        ratio >= 2.0
    });
    backlog.delete().await;
}

pub async fn run(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    let link = Link::to(&server.address, ROUND_TRIP).await;
    for language in Language::iter() {
        // KafkaJS cannot read lz4 without a plugin.
        let (count, codec, usual, target, cpu_target) = match language {
            Language::Python => (2_000_000, "lz4", "confluent-kafka", 0.7, Some(1.0)),
            Language::Go => (3_000_000, "lz4", "franz-go", 0.7, Some(0.6)),
            Language::Java => (3_000_000, "lz4", "kafka-clients", 0.5, Some(1.0)),
            Language::TypeScript => (2_000_000, "none", "KafkaJS", 2.5, None),
        };
        let backlog = Backlog::new(kafka, 6, count, Content::Realistic(codec)).await;
        heading(&format!(
            "{language:?}, realistic records, thousands a second"
        ));
        let [mut near, mut far, mut native] = <[Vec<_>; 3]>::default();
        for _ in 0..ROUNDS {
            near.push(backlog.job("library", &server.address).by(language).await);
            let distant = Job {
                count: 500_000,
                ..backlog.job("library", &link.address)
            };
            far.push(distant.by(language).await);
            let baseline = backlog.job("native", &kafka.address);
            native.push(match language {
                Language::Java => baseline.by_java_baseline().await,
                _ => baseline.by(language).await,
            });
        }
        let (ours, usual) = (figures("the library", near), figures(usual, native));
        let what = format!("of that client's rate ({target})");
        verdict(&what, ours.rate / usual.rate, |ratio| ratio >= target);
        if let Some(most) = cpu_target {
            let what = format!("of its CPU time ({most})");
            verdict(&what, ours.cpu / usual.cpu, |ratio| ratio <= most);
        }
        let far = figures(
            "the library, with a round trip of 30 ms to the instance",
            far,
        );
        verdict("thousands a second (154)", far.rate, |rate| rate >= 154.0);
        backlog.delete().await;
    }
}
