//! Connections and streams that are silent, compressed, cancelled, or full of tiny frames.

use std::time::Duration;

use futures_util::{future::join_all, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tonic::{Code, codec::CompressionEncoding};

use crate::support::{
    v1::{
        consumer_service_client::ConsumerServiceClient, new_record::Value,
        producer_service_client::ProducerServiceClient,
    },
    *,
};

async fn is_closed_by_the_server(mut socket: TcpStream) -> bool {
    timeout(WAIT_TIMEOUT, socket.read_to_end(&mut Vec::new()))
        .await
        .is_ok()
}

#[tokio::test]
async fn silent_connections_are_closed_and_keep_nobody_out() {
    let kafka = Kafka::shared().await;
    let topic = unique("topic");
    kafka.create(&topic, 1).await;
    let server = Server::under("ulimit -n 512", &["--bootstrap-server", &kafka.address]).await;
    server.ready().await;
    let session = server.worker(of_topic(&topic).in_group(&topic)).await;
    let silent = async |address: &String, index: usize| {
        let mut socket = TcpStream::connect(address).await.unwrap();
        // Some stop in the middle of their first words.
        socket
            .write_all(&b"PRI * HTT"[..index % 2 * 9])
            .await
            .unwrap();
        is_closed_by_the_server(socket).await
    };
    let flood = [&server.address, &server.http_address]
        .map(|address| join_all((0..250).map(move |index| silent(address, index))));
    let others = async {
        server
            .process
            .prints("closing connections that send nothing")
            .await;
        assert_eq!(server.probe("/readyz").await, 200);
        server
            .open(of_topic(&topic).in_group(&unique("group")))
            .await;
    };
    let (closed, ()) = tokio::join!(join_all(flood), others);
    assert_eq!(closed.concat(), [true; 500]);
    kafka.fill(&topic, [0], 1).await;
    session.receives(1).await;
}

#[tokio::test]
async fn compressed_requests_work_up_to_the_limit_after_decompression() {
    let (kafka, server, topic) = stage(1).await;
    for encoding in [CompressionEncoding::Gzip, CompressionEncoding::Deflate] {
        let produce = async |records: usize| {
            let record = v1::NewRecord {
                value: Some(Value::ValueText("x".repeat(100_000))),
                ..Default::default()
            };
            let request = v1::ProduceRequest {
                encode: None,
                topic: topic.clone(),
                records: vec![record; records],
            };
            let client = ProducerServiceClient::new(server.channel());
            client.send_compressed(encoding).produce(request).await
        };
        assert_eq!(produce(25).await.unwrap().get_ref().results.len(), 25);
        assert_eq!(produce(400).await.unwrap_err().code(), Code::OutOfRange);
        let mut topics = server.topics().send_compressed(encoding);
        topics
            .list_topics(v1::ListTopicsRequest::default())
            .await
            .unwrap();
    }
    assert_eq!(kafka.read(&topic).await.len(), 50);
}

/// A slow client's session is in the middle of a batch when its acks and its cancel arrive.
#[tokio::test]
async fn acks_that_arrive_just_before_a_cancel_are_committed() {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..20_000).await;
    for _ in 0..5 {
        let group = unique("group");
        let proxy = Proxy::to(&[&server.address]).await;
        let open = of_topic(&topic)
            .in_group(&group)
            .windowed(|window| window.max_records = 2000);
        let session = Session::start(proxy.channel(), open, false);
        session.receives(2000).await;
        proxy.freeze();
        let before = proxy.affected_count();
        for id in 1..=1000 {
            let ack = v1::Ack {
                ids: vec![id],
                through: 0,
                produce: Vec::new(),
            };
            session.send(Command::Ack(ack), "").await;
        }
        session.flushed().await;
        eventually("the acks are held", async || {
            proxy.affected_count() > before
        })
        .await;
        // tonic drops what it has not yet written when a call is cancelled.
        tokio::time::sleep(Duration::from_millis(100)).await;
        drop(session);
        tokio::task::yield_now().await;
        proxy.set(LinkState::default());
        eventually("the session has left", async || {
            kafka.has_no_members(&group).await
        })
        .await;
        assert_eq!(kafka.offsets(&group).await, [1000]);
    }
    assert!(!server.process.stderr().contains("EVENTS_UNREAD"));
}

#[tokio::test]
async fn cancelling_many_calls_at_once_does_not_end_the_connection() {
    let (kafka, server, topic) = stage(1).await;
    let proxy = Proxy::to(&[&server.address]).await;
    let channel = proxy.channel();
    let session = Session::start(channel.clone(), of_topic(&topic), true)
        .ready()
        .await;
    proxy.freeze();
    let cancelled = async |_| {
        let mut client = ConsumerServiceClient::new(channel.clone());
        let open = request(Command::Open(of_topic(&topic)), "");
        let call = client.subscribe(stream::iter([open]));
        assert!(timeout(Duration::from_millis(200), call).await.is_err());
    };
    join_all((0..200).map(cancelled)).await;
    let answered = session.ask(pause(Vec::new()));
    proxy.set(LinkState::default());
    answered.await.unwrap();
    session.ask(resume(Vec::new())).await.unwrap();
    kafka.fill(&topic, [0], 1).await;
    session.receives(1).await;
}
