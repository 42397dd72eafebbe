//! How fast an instance connects to Kafka when all its sessions open at once.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::{
    figures::{figure, heading, report, verdict},
    support::*,
};

pub async fn run() {
    heading("1,000 sessions, each in a group, open at once");
    let (kafka, proxy) = Kafka::behind_proxy().await;
    kafka.create("orders", 1).await;
    for (what, flags) in [
        (
            "baseline: with no limit",
            &["--kafka-connection-rate", "0"][..],
        ),
        ("by default", &[]),
    ] {
        let server =
            Server::serving(&[&["--bootstrap-server", &proxy.address], flags].concat()).await;
        server.ready().await;
        let began = Instant::now();
        let opened =
            join_all((0..1000).map(|_| server.open(of_topic("orders").in_group(&unique("group")))));
        let mut counts = Vec::new();
        let count = async {
            let mut ticks = tokio::time::interval(Duration::from_millis(100));
            loop {
                ticks.tick().await;
                counts.push(proxy.accepted_count());
            }
        };
        tokio::select! {
            _ = opened => {}
            () = count => {}
        }
        report(
            &format!("{what}, until all have their partition"),
            vec![began.elapsed()],
        );
        let most = counts
            .windows(11)
            .map(|second| second[10] - second[0])
            .max()
            .unwrap();
        let most = figure("  the most new connections in a second", vec![most as f64]);
        if flags.is_empty() {
            verdict("of MSK's limit for IAM (1)", most / 100.0, |ratio| {
                ratio <= 1.0
            });
        }
    }
}
