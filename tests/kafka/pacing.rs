//! Many sessions that open at once, as after a restart.

use std::time::Instant;

use futures_util::future::join_all;
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn sessions_that_open_at_once_connect_no_faster_than_the_rate() {
    const RATE: usize = 4;
    let (kafka, proxy) = Kafka::behind_proxy().await;
    kafka.create("orders", 1).await;
    let flags = [
        "--bootstrap-server",
        &proxy.address,
        "--kafka-connection-rate",
        &RATE.to_string(),
    ];
    let began = Instant::now();
    let server = Server::serving(&flags).await;
    let open = |number| server.open(of_topic("orders").in_group(&format!("group-{number}")));
    let _sessions = join_all((0..100).map(open)).await;
    // A slow machine only lowers the rate.
    let allowed = (began.elapsed().as_secs_f64() + 1.0) * RATE as f64;
    let count = proxy.accepted_count();
    assert!(
        count > RATE && count as f64 <= allowed,
        "{count} of {allowed}"
    );
}

#[tokio::test]
async fn clients_that_connect_at_once_all_wait_to_be_accepted() {
    let (_, server, _) = stage(1).await;
    server.process.signal("STOP");
    let connected = join_all((0..500).map(|_| TcpStream::connect(&server.address)));
    let sockets = tokio::time::timeout(WAIT_TIMEOUT, connected).await.unwrap();
    assert!(sockets.iter().all(Result::is_ok));
}
