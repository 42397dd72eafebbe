//! Damaged logs and replies give a clear error, and never a crash or a skip.

use std::{fs::File, os::unix::fs::FileExt};

use futures_util::future::join_all;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::support::*;

/// Overwrites part of the second of four batches on the broker's disk. Expects this notice.
async fn waits_at_the_damage(place: u64, bytes: &[u8], (reason, words): (&str, &str)) {
    let (kafka, server, topic) = stage(2).await;
    let path = kafka.nodes[0].segment(&topic);
    let write_batch = async || {
        let records = vec![json!({"partition": 0, "size": 1000}); 10];
        kafka
            .write(&topic, records, json!({"linger.ms": 60_000}))
            .await;
    };
    write_batch().await;
    let second = path.metadata().unwrap().len();
    for _ in 0..3 {
        write_batch().await;
    }
    let segment = File::options().write(true).open(&path).unwrap();
    segment.write_all_at(bytes, second + place).unwrap();

    let group = unique("group");
    let session = server.worker(of_topic(&topic).in_group(&group)).await;
    let notice = session.notice(reason).await;
    let message = notice.problem.unwrap().message;
    assert!(
        notice.partition == Some(0) && message.contains(words),
        "{message}"
    );
    kafka.fill(&topic, [1], 2).await;
    session.receives(12).await;
    session.commit().await;
    assert_eq!(kafka.offsets(&group).await, [10, 2]);

    // The broker itself cannot find the very next batch after some kinds of damage.
    let seek = v1::Seek {
        offsets: vec![offset_in(&topic, 0, 30)],
        ..Default::default()
    };
    session.ask(Command::Seek(seek)).await.unwrap();
    session.receives(22).await;
    assert!(
        session.close().await.offsets()[12..]
            .iter()
            .copied()
            .eq(30..40)
    );
    assert!(server.process.peak_mebibytes() < 100);
    kafka.delete(&topic).await;
}

#[tokio::test]
async fn a_damaged_batch_holds_only_its_partition_until_a_seek_passes_it() {
    let unreadable = |words| ("RECORD_UNREADABLE", words);
    let far = (1_i64 << 40).to_be_bytes();
    let huge = i32::MAX.to_be_bytes();
    join_all([
        waits_at_the_damage(5000, b"x", unreadable("CRC")),
        waits_at_the_damage(16, &[9], unreadable("")),
        waits_at_the_damage(0, &far, unreadable("beyond the end")),
        waits_at_the_damage(8, &huge, ("FETCH_FAILED", "no records")),
    ])
    .await;
}

/// What `topicwire check` prints about a port that answers the first request so, given its
/// correlation id.
async fn verdict_on(reply: fn([u8; 4]) -> Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let serve = async {
        loop {
            let (mut socket, _) = listener.accept().await.unwrap();
            let mut request = [0; 1024];
            if socket.read(&mut request).await.is_ok() {
                let correlation_id = request[8..12].try_into().unwrap();
                socket.write_all(&reply(correlation_id)).await.ok();
            }
        }
    };
    let mut check = Process::start(topicwire().args(["check", "--bootstrap-server", &address]));
    tokio::select! {
        () = serve => unreachable!(),
        status = check.exit() => assert_eq!(status.code(), Some(1)),
    }
    let printed = check.stderr() + &check.stdout().concat();
    assert!(printed.contains(&address), "{printed}");
    printed
}

fn frame(claimed: u32, correlation_id: [u8; 4], body: &[u8]) -> Vec<u8> {
    [&claimed.to_be_bytes(), &correlation_id, body].concat()
}

#[tokio::test]
async fn a_port_that_is_not_a_sound_broker_is_named_with_the_cause() {
    let verdicts = join_all([
        verdict_on(|_| b"HTTP/1.1 400 Bad Request\r\n\r\n".into()),
        verdict_on(|id| frame(0x7fff_ffff, id, b"")),
        verdict_on(|id| frame(100, id, b"\0\0")),
        // No error, and a list of 268 million APIs.
        verdict_on(|id| frame(10, id, b"\0\0\xff\xff\xff\x7f")),
    ]);
    let causes = [
        "it begins with \"HTTP/1.1\"",
        "not Kafka's",
        "connection was closed",
        "malformed",
    ];
    for (printed, cause) in verdicts.await.iter().zip(causes) {
        assert!(printed.contains(cause), "{cause}: {printed}");
    }
}
