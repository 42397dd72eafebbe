//! Batches in partition order beside unordered ones, through each client library.

use strum::IntoEnumIterator;

use crate::{
    backlog::{Backlog, Content},
    figures::{figure, heading, verdict},
    support::*,
    worker::Job,
};

const PARTITIONS: usize = 8;
const ROUNDS: usize = 5;
/// Handlers that wait need some seconds for this many, in any language.
const COUNT_WITH_WORK: usize = 500_000;

pub async fn run(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    let backlog = Backlog::new(kafka, PARTITIONS, 3_000_000, Content::Keyed(100)).await;
    for language in Language::iter() {
        let count_without_work = match language {
            Language::Python | Language::TypeScript => 1_000_000,
            Language::Go | Language::Java => backlog.count,
        };
        for (what, handlers, work_ms, count) in [
            ("one handler and no work", "1", "0", count_without_work),
            ("four handlers that wait 2 ms", "4", "2", COUNT_WITH_WORK),
        ] {
            heading(&format!("{language:?}, {what}, thousands a second"));
            let rate = async |order: &str| {
                let mut command = language.command("speed").await;
                command.envs([
                    ("BATCH_ORDER", order),
                    ("BATCH_HANDLERS", handlers),
                    ("BATCH_WORK_MS", work_ms),
                ]);
                let job = Job {
                    count,
                    ..backlog.job("batches", &server.address)
                };
                job.time(command, &unique("group")).await.0.rate
            };
            // They take turns, so that a change in the machine's load strikes both alike.
            let [mut ordered, mut unordered] = <[Vec<_>; 2]>::default();
            for _ in 0..ROUNDS {
                ordered.push(rate("partition").await);
                unordered.push(rate("none").await);
            }
            let ratio = figure("batches in partition order", ordered)
                / figure("baseline: unordered batches", unordered);
            verdict("of the unordered rate (0.9)", ratio, |ratio| ratio >= 0.9);
        }
    }
    backlog.delete().await;
}
