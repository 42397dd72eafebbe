//! What the order of acks costs: in speed, and in the bytes of a commit's metadata.

use crate::{
    backlog::{Acks, Backlog, Content},
    drain::{Rounds, large},
    earlier_build,
    figures::{figure, heading},
    support::*,
};

const ROUNDS: usize = 7;

pub async fn run(kafka: &Kafka) {
    let server = Server::start(kafka).await;
    let earlier = earlier_build(kafka, &[]).await;
    let backlog = Backlog::new(kafka, 6, 3_000_000, Content::Plain(100)).await;
    backlog
        .by_topicwire(&server, large(), Acks::EachBatch)
        .await;
    for (name, window) in [("the default", v1::Window::default()), ("50,000", large())] {
        heading(&format!("Acks with a window of {name}, millions a second"));
        for (order, acks) in [("in order", Acks::EachBatch), ("at random", Acks::AtRandom)] {
            let [mut now, mut before] = <[Rounds; 2]>::default();
            for _ in 0..ROUNDS {
                now.add(&backlog, &server, window, acks).await;
                if let Some(earlier) = &earlier {
                    before.add(&backlog, earlier, window, acks).await;
                }
            }
            now.report(order);
            if earlier.is_some() {
                before.report("baseline: the earlier build");
            }
        }
    }
    backlog.delete().await;
    commit_bytes(kafka, &server).await;
}

async fn commit_bytes(kafka: &Kafka, server: &Server) {
    use Answer::*;
    heading("The metadata of one partition's commit, bytes");
    let topic = unique("bench");
    kafka.create(&topic, 1).await;
    kafka.write_orders(&topic, 0..100_000).await;
    type Policy = fn(i64) -> Answer;
    let cases: [(&str, u64, Policy); 5] = [
        ("baseline: acks in order", 100_000, |_| Ack),
        ("one record unacked among 100,000", 100_000, |at| {
            if at == 0 { Withhold } else { Ack }
        }),
        ("half of 500 unacked, at random", 500, |at| {
            if is_one_in(2, at) { Withhold } else { Ack }
        }),
        ("a tenth of 5,000 waiting, at random", 5000, |at| {
            if is_one_in(10, at) { Backoff } else { Ack }
        }),
        ("half of 20,000 unacked, at random", 20_000, |at| {
            if is_one_in(2, at) { Withhold } else { Ack }
        }),
    ];
    for (what, count, policy) in cases {
        let group = unique("group");
        let open = of_topic(&topic).in_group(&group).with_backoff(&[3_600_000]);
        let open = open
            .windowed(|window| window.max_records = count as u32)
            .with(|open| {
                open.limit = count;
                open.drain_timeout = millis(2000);
            });
        let session = Session::answering(server.channel(), open, move |record| {
            policy(record.offset())
        });
        assert_eq!(session.finish().await.notices("PROGRESS_NOT_STORED"), []);
        let (_, metadata) = kafka.commits(&group).await.into_values().next().unwrap();
        figure(what, vec![metadata.len() as f64]);
    }
}
