//! A Go client that acks each record, directly and through nginx, while instances restart.

use crate::support::*;

async fn assert_each_order_is_acked_once(partitions: i32, flags: &str) {
    const ORDERS: usize = 200_000;
    let (kafka, server, topic) = stage(partitions).await;
    kafka.write_orders(&topic, 0..ORDERS).await;
    let mut worker = GoWorker::start(&server.address, &topic, flags).await;
    worker.works(ORDERS).await;
    assert!(worker.stop().await.into_iter().eq(0..ORDERS));
    assert_eq!(worker.logged("ended"), 0);
    assert_eq!(
        kafka.offsets(&topic).await.iter().sum::<i64>(),
        ORDERS as i64
    );
}

#[tokio::test]
async fn a_window_of_50_000_is_acked_record_by_record() {
    assert_each_order_is_acked_once(4, "-window 50000").await;
}

#[tokio::test]
async fn twenty_sessions_on_one_connection_ack_record_by_record() {
    assert_each_order_is_acked_once(20, "-window 50000 -sessions 20").await;
}

#[tokio::test]
async fn a_rolling_restart_behind_nginx_loses_and_repeats_nothing() {
    let (kafka, mut first, topic) = stage(6).await;
    let mut second = Server::start(kafka).await;
    let nginx = Nginx::start([&first, &second]).await;
    let mut worker = GoWorker::start(&nginx.address, &topic, "-sessions 4 -work 1ms -gzip").await;
    kafka.stabilizes_at(&topic, &[2, 2, 1, 1]).await;
    let mut written = 0;
    for server in [&mut first, &mut second] {
        assert!(!server.sessions().await.is_empty());
        kafka.write_orders(&topic, written..written + 10_000).await;
        written += 10_000;
        let mut ended = server.restart("TERM", async {}).await;
        assert!(ended.exit().await.success());
        server.ready().await;
        kafka.stabilizes_at(&topic, &[2, 2, 1, 1]).await;
    }
    worker.works(written).await;
    assert!(worker.stop().await.into_iter().eq(0..written));
    assert!(worker.logged("shutting down") >= 4);
}

#[tokio::test]
async fn an_idle_client_moves_while_another_session_is_still_draining() {
    let (kafka, mut first, topic) = stage(1).await;
    let second = Server::start(kafka).await;
    let busy = unique("busy");
    kafka.create(&busy, 1).await;
    kafka.fill(&busy, [0], 1).await;
    let open = of_topic(&busy).in_group(&busy);
    let draining = first
        .open(open.with(|open| open.drain_timeout = millis(20_000)))
        .await;
    draining.receives(1).await;
    let both = format!("{},{}", first.address, second.address);
    let mut worker = GoWorker::start(&both, &topic, "").await;
    eventually("it opens on the first", async || {
        first.sessions().await.len() == 2
    })
    .await;

    let signalled = std::time::Instant::now();
    first.process.signal("TERM");
    eventually("it opens on the second", async || {
        second.sessions().await.len() == 1
    })
    .await;
    println!("moved {:?} after SIGTERM", signalled.elapsed());
    kafka.write_orders(&topic, 0..5).await;
    worker.works(5).await;

    assert!(
        draining.history().revocations().is_empty(),
        "the drain is over"
    );
    draining.ack([1]).await;
    assert_eq!(reason(&draining.end().await.unwrap_err()), "SHUTTING_DOWN");
    assert!(first.process.exit().await.success());
    assert_eq!(kafka.offsets(&busy).await, [1]);
    assert!(worker.stop().await.into_iter().eq(0..5));
}
