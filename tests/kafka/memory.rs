//! The instance's memory budget, and requests that are small on the wire and huge once decoded.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::{BufMut, Bytes};
use futures_util::{StreamExt, future::join_all, stream};
use prost::Message;
use serde_json::json;
use tonic::{
    Code, Status,
    codec::{Codec, EncodeBuf, Encoder},
};
use tonic_prost::{ProstCodec, ProstDecoder};

use crate::support::{v1::new_record::Value, *};

const MIB: usize = 1 << 20;
const USED: &str = "topicwire_memory_used_bytes";

/// Sends bytes as they are, so that the test need not hold what they decode to.
struct Raw<T>(ProstCodec<(), T>);

struct RawEncoder;

impl<T: Message + Default + 'static> Codec for Raw<T> {
    type Encode = Bytes;
    type Decode = T;
    type Encoder = RawEncoder;
    type Decoder = ProstDecoder<T>;

    fn encoder(&mut self) -> RawEncoder {
        RawEncoder
    }

    fn decoder(&mut self) -> Self::Decoder {
        self.0.decoder()
    }
}

impl Encoder for RawEncoder {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, item: Bytes, buffer: &mut EncodeBuf) -> Result<(), Status> {
        buffer.put(item);
        Ok(())
    }
}

/// Keeps the request stream open after `messages` if the method is Subscribe.
async fn call<T: Message + Default + 'static>(
    server: &Server,
    method: &str,
    messages: Vec<Vec<u8>>,
) -> Result<tonic::Streaming<T>, Status> {
    let mut client = tonic::client::Grpc::new(server.channel());
    client.ready().await.unwrap();
    let rest = stream::pending().take(usize::from(method.ends_with("Subscribe")));
    let request = tonic::Request::new(stream::iter(messages).map(Bytes::from).chain(rest));
    let path = format!("/topicwire.v1.{method}").parse().unwrap();
    let response = client
        .streaming(request, path, Raw(ProstCodec::default()))
        .await?;
    Ok(response.into_inner())
}

fn field(number: u32, content: Vec<u8>) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(number, &content, &mut encoded);
    encoded
}

fn empty_items(number: u32, count: usize) -> Vec<u8> {
    field(number, Vec::new()).repeat(count)
}

#[tokio::test]
async fn millions_of_empty_items_are_refused_before_they_are_decoded() {
    let (_, server, topic) = stage(1).await;
    let named = field(1, topic.clone().into());
    let many_headers = field(2, empty_items(5, 5000)).repeat(3000);
    for (method, message, name) in [
        (
            "ProducerService/Produce",
            [named.clone(), empty_items(2, 15 * MIB)].concat(),
            "records",
        ),
        (
            "ProducerService/Produce",
            [named, many_headers].concat(),
            "records.headers",
        ),
        (
            "GroupService/DeleteGroups",
            field(1, empty_items(1, 3 * MIB)),
            "groups.ids",
        ),
    ] {
        let status = call::<()>(&server, method, vec![message])
            .await
            .unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(
            status.message().starts_with(&format!("{name}: ")),
            "{status}"
        );
    }

    // A session survives such a command, as it does any that is refused.
    let open = request(Command::Open(of_topic(&topic)), "").encode_to_vec();
    let pause = [field(7, empty_items(1, 3 * MIB)), field(15, "flood".into())].concat();
    let next = request(resume(Vec::new()), "next").encode_to_vec();
    let events = call(
        &server,
        "ConsumerService/Subscribe",
        vec![open, pause, next],
    )
    .await;
    let reply = async |response: Result<v1::SubscribeResponse, _>| match response.unwrap().event? {
        Event::Reply(reply) => Some((
            reply.command_id,
            reply.problem.map(|problem| problem.reason),
        )),
        _ => None,
    };
    let replies: Vec<_> = events.unwrap().filter_map(reply).take(2).collect().await;
    let refused = Some("INVALID_ARGUMENT".into());
    assert_eq!(replies, [("flood".into(), refused), ("next".into(), None)]);
    let peak = server.process.peak_mebibytes();
    assert!(peak < 200, "{peak} MiB");
}

#[tokio::test]
async fn large_acks_behind_a_slow_seek_wait_in_bounded_memory() {
    let kafka = Kafka::start(&[]).await;
    kafka.create("orders", 1).await;
    kafka.fill("orders", [0], 1).await;
    let server = Server::start(&kafka).await;
    let open = of_topic("orders").at_earliest();
    let session = server
        .open(open.with(|block| block.ack_mode = v1::AckMode::Manual.into()))
        .await;
    session.receives(1).await;
    kafka.nodes[0].signal("STOP");
    let seek = v1::Seek {
        position: at(v1::position::At::Earliest(true)),
        all: true,
        ..Default::default()
    };
    // Each waits four seconds for the broker.
    for _ in 0..4 {
        session.send(Command::Seek(seek.clone()), "slow").await;
    }
    for _ in 0..12 {
        let ids = vec![1; 4 * MIB];
        session
            .send(
                Command::Ack(v1::Ack {
                    ids,
                    through: 0,
                    produce: Vec::new(),
                }),
                "",
            )
            .await;
    }
    session.ack([1]).await;
    kafka.nodes[0].signal("CONT");
    let peak = server.process.peak_mebibytes();
    assert!(peak < 250, "{peak} MiB");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_flood_of_produce_calls_and_sessions_that_never_ack_stay_within_twice_the_budget() {
    let kafka = Kafka::shared().await;
    let [backlog, sink, live] = ["backlog", "sink", "live"].map(unique);
    for topic in [&backlog, &sink, &live] {
        kafka.create(topic, 1).await;
    }
    let records = vec![json!({"size": 16 << 10}); 16 << 10];
    kafka.write(&backlog, records, json!({})).await;
    let server = Server::with(kafka, &["--memory-budget", "256MiB"]).await;
    assert_eq!(
        server.metric("topicwire_memory_budget_bytes").await,
        256 << 20
    );

    let hold = async |_| {
        let open = of_topic(&backlog).in_group(&unique("group"));
        let open = open.windowed(|open| (open.max_records, open.max_bytes) = (1_000_000, 1 << 30));
        let session = server
            .open(open.with(|window| window.retry = Some(Default::default())))
            .await;
        session.notice("MEMORY_BUDGET_FULL").await;
        session
    };
    let holders = join_all((0..5).map(hold)).await;
    assert!(server.metric(USED).await > 90 << 20);

    let record = v1::NewRecord {
        value: Some(Value::ValueBytes(vec![7; 30 << 10].into())),
        ..Default::default()
    };
    let is_over = AtomicBool::new(false);
    let flood = async {
        let calls = (0..50).map(|_| server.produce(&sink, vec![record.clone(); 1024]));
        let outcomes = join_all(calls).await;
        is_over.store(true, Relaxed);
        outcomes
    };
    let healthy = async {
        let session = server.worker(of_topic(&live).in_group(&live)).await;
        for count in 1.. {
            server.produce(&live, vec![record.clone()]).await.unwrap();
            session.receives(count).await;
            if is_over.load(Relaxed) {
                break;
            }
        }
    };
    let (outcomes, ()) = tokio::join!(flood, healthy);
    let refusals = Vec::from_iter(outcomes.iter().filter_map(|outcome| outcome.as_ref().err()));
    for status in &refusals {
        assert_eq!(
            (status.code(), &*reason(status)),
            (Code::ResourceExhausted, "MEMORY_BUDGET_FULL")
        );
    }
    assert!((1..50).contains(&refusals.len()));
    let peak = server.process.peak_mebibytes();
    println!(
        "{} calls were refused; the peak was {peak} MiB",
        refusals.len()
    );
    assert!(peak < 512, "{peak} MiB");

    // A session that was slowed goes on as it acks.
    let count = holders[0].history().records.len();
    holders[0].ack(1..=count as u64).await;
    holders[0].receives(count + 100).await;
    drop(holders);
    eventually("the memory is given back", async || {
        server.metric(USED).await < 1 << 20
    })
    .await;
    kafka.delete(&backlog).await;
    kafka.delete(&sink).await;
}

#[tokio::test]
async fn a_full_budget_refuses_watches_and_sessions_but_not_the_operator() {
    let (kafka, _, topic) = stage(1).await;
    let server = Server::with(kafka, &["--memory-budget", "16MiB"]).await;
    let mut client = server.topics();
    let mut watches = Vec::new();
    let status = loop {
        let topics = Some(names(&[&topic]));
        match client.watch_topics(v1::WatchTopicsRequest { topics }).await {
            Ok(watch) => watches.push(watch),
            Err(status) => break status,
        }
        assert!(watches.len() < 100);
    };
    // The instance's own readers hold some of the budget for a moment, so a few sessions may fit.
    let mut sessions = Vec::new();
    let refusal = loop {
        let session = Session::start(server.channel(), of_topic(&topic).in_group(&topic), false);
        let has_answer = |history: &History| history.end.is_some() || !history.events.is_empty();
        match session.until("an answer", has_answer).await.end {
            Some(end) => break end.unwrap_err(),
            None => sessions.push(session),
        }
        assert!(sessions.len() < 100);
    };
    for status in [status, refusal] {
        assert_eq!(
            (status.code(), &*reason(&status)),
            (Code::ResourceExhausted, "MEMORY_BUDGET_FULL")
        );
    }
    assert_eq!(server.sessions().await.len(), sessions.len());
    drop((watches, sessions));
    eventually("the memory is given back", async || {
        server.metric(USED).await == 0
    })
    .await;
    server.open(of_topic(&topic).in_group(&topic)).await;
}

#[tokio::test]
async fn sessions_and_their_records_take_no_more_than_the_budget_counts() {
    const RECORDS: usize = 100_000;
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    // On a shared broker, other tests' topics and groups would take memory too.
    let kafka = Kafka::start(&[]).await;
    kafka.create("news", 1).await;
    kafka.fill("news", [0], RECORDS).await;
    // Each worker thread has a stack and a heap of its own.
    let threads = [("TOKIO_WORKER_THREADS", "2")];
    let flags = ["--bootstrap-server", &kafka.address, "--lag-interval", "0"];
    let server = Server::serving_in(&threads, &flags).await;
    server.ready().await;
    let open_idle = async |count, open: v1::Open| -> Vec<_> {
        let sessions = stream::iter(0..count).map(|_| server.open(open.clone()));
        sessions.buffer_unordered(10).collect().await
    };
    let usage = async || {
        (
            server.metric(USED).await,
            server.process.heap_and_stack_bytes(),
        )
    };
    let check = |what: &str, before: (u64, u64), after: (u64, u64)| {
        let (counted, taken) = (after.0 - before.0, after.1 - before.1);
        assert!(
            taken <= counted,
            "{what} take {taken} bytes, and count as {counted}"
        );
    };

    let mut sessions = Vec::new();
    let broadcast = of_topic("news").broadcast("cast");
    for (what, open) in [
        ("groupless sessions", of_topic("news")),
        ("broadcasts", broadcast),
    ] {
        sessions.extend(open_idle(100, open.clone()).await);
        let before = usage().await;
        sessions.extend(open_idle(300, open).await);
        check(what, before, usage().await);
    }

    let before = usage().await;
    let open = of_topic("news").at_earliest().with(|open| {
        open.ack_mode = v1::AckMode::Manual.into();
        open.retry = Some(Default::default());
    });
    let holder = server
        .open(open.windowed(|window| window.max_records = RECORDS as u32))
        .await;
    holder.receives(RECORDS).await;
    check("records in flight", before, usage().await);
}
