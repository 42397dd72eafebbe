//! Each client library with an empty handler, beside a loop over its stubs and a Kafka client.

use strum::IntoEnumIterator;

use crate::{
    backlog::{Backlog, Content},
    figures::{figure, heading, verdict},
    support::*,
};

pub async fn run(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    let backlog = Backlog::new(kafka, 6, 3_000_000, Content::Keyed(100)).await;
    for language in Language::iter() {
        heading(&format!(
            "{language:?}, with records of 100 B, thousands a second"
        ));
        let (count, usual) = match language {
            Language::Python => (1_000_000, "confluent-kafka"),
            Language::Go => (backlog.count, "franz-go"),
            Language::Java => (backlog.count, "kafka-clients, in a warm JVM"),
            Language::TypeScript => (500_000, "KafkaJS"),
        };
        let rate = async |mode: &str, address: &str| {
            let mut command = language.command("speed").await;
            command.args([
                mode,
                address,
                &backlog.topic,
                &unique("group"),
                &count.to_string(),
            ]);
            let (succeeded, process) = Process::run(&mut command, b"").await;
            assert!(succeeded);
            count as f64 / process.stdout()[0].parse::<f64>().unwrap() / 1e3
        };
        let [mut library, mut stubs, mut native] = <[Vec<_>; 3]>::default();
        for _ in 0..3 {
            library.push(rate("library", &server.address).await);
            stubs.push(rate("stubs", &server.address).await);
            native.push(match language {
                Language::Java => backlog.by_java().await * 1e3,
                _ => rate("native", &kafka.address).await,
            });
        }
        let ratio =
            figure("the library", library) / figure("baseline: a loop over its stubs", stubs);
        figure(usual, native);
        verdict("of the loop's rate (0.5)", ratio, |ratio| ratio >= 0.5);
    }
    backlog.delete().await;
}
