//! Streams that break with records in flight, and records that break them.

use crate::support::*;

async fn breaks_after(server: &Server, open: v1::Open, count: usize) -> History {
    let history = server.open(open).await.receives(count).await;
    server.has_no_sessions().await;
    history
}

#[tokio::test]
async fn a_pill_among_5000_records_is_the_only_dead_letter() {
    const MAX_ATTEMPTS: u32 = 2;
    const PILL: i64 = 3333;
    let (kafka, server, topic) = stage(1).await;
    let dead = unique("dead");
    kafka.create(&dead, 1).await;
    kafka.write_orders(&topic, 0..5000).await;
    let open = of_topic(&topic)
        .in_group(&topic)
        .with_dead_letters(MAX_ATTEMPTS, &dead);
    let open = open
        .windowed(|window| window.max_records = 5000)
        .to_the_end();
    // The worst case: the first two crashes come with every record in flight.
    for _ in 0..2 {
        assert_eq!(
            breaks_after(&server, open.clone(), 5000).await.isolated,
            [0; 0]
        );
    }
    let mortal = |record: &v1::ConsumedRecord| match record.offset() {
        PILL => Answer::Die,
        _ => Answer::Ack,
    };
    for crashes in 2.. {
        assert!(crashes <= MAX_ATTEMPTS + 7);
        let worker = Session::answering(server.channel(), open.clone(), mortal);
        let has_survived = worker.end().await.is_ok();
        let history = worker.history();
        assert_eq!(
            history.isolated.iter().sum::<usize>(),
            history.records.len()
        );
        assert!(
            history
                .attempts()
                .iter()
                .all(|&(offset, retries)| offset == PILL || retries == 0)
        );
        if has_survived {
            break;
        }
        server.has_no_sessions().await;
    }
    let letters = kafka.read(&dead).await;
    let letters = letters
        .iter()
        .map(|letter| [origin(letter, "offset"), origin(letter, "attempts")]);
    assert_eq!(
        Vec::from_iter(letters),
        [[PILL.to_string(), MAX_ATTEMPTS.to_string()]]
    );
    assert_eq!(kafka.offsets(&topic).await, [5000]);
}

#[tokio::test]
async fn after_one_break_what_was_in_flight_comes_first_and_all_at_once() {
    let (kafka, server, topic) = stage(4).await;
    kafka.write_orders(&topic, 0..40_000).await;
    let open = of_topic(&topic).in_group(&topic).with_retries(|_| {});
    let open = open.windowed(|window| window.max_records = 5000);
    let mut before = breaks_after(&server, open.clone(), 5000).await.record_ids();
    let successor = server.open(open).await.receives(5000).await;
    assert_eq!(successor.isolated, [0; 0]);
    assert!(successor.attempts().iter().all(|attempt| attempt.1 == 0));
    let mut after = successor.record_ids();
    before.sort();
    after.sort();
    assert!(before == after);
}

#[tokio::test]
async fn only_the_slow_records_among_those_acked_come_again() {
    let (kafka, server, topic) = stage(1).await;
    kafka.write_orders(&topic, 0..40_000).await;
    let open = of_topic(&topic).in_group(&topic).with_retries(|_| {});
    let slow_or_not = |record: &v1::ConsumedRecord| match record.offset() % 1000 {
        7 => Answer::Withhold,
        _ => Answer::Ack,
    };
    let first = Session::answering(server.channel(), open.clone(), slow_or_not);
    first.receives(40_000).await;
    first.ack([]).await;
    drop(first);
    server.has_no_sessions().await;
    let successor = server.worker(open.to_the_end()).await.finish().await;
    assert_eq!(
        successor.offsets(),
        Vec::from_iter((7..40_000).step_by(1000))
    );
    assert_eq!(kafka.offsets(&topic).await, [40_000]);
}

#[tokio::test]
async fn isolation_needs_two_breaks_and_a_retry_policy() {
    let (kafka, server, topic) = stage(1).await;
    let open = of_topic(&topic).in_group(&topic);
    kafka.fill(&topic, [0], 3).await;
    for open in [
        open.clone(),
        open.clone(),
        open.clone().with_retries(|_| {}),
    ] {
        assert_eq!(breaks_after(&server, open, 3).await.isolated, [0; 0]);
    }
    kafka.fill(&topic, [0], 2).await;
    let careful = server.open(open.with_retries(|_| {})).await;
    for id in 1..=3 {
        careful.receives(id).await;
        careful.commit().await;
        assert_eq!(careful.history().records.len(), id);
        careful.ack([id as u64]).await;
    }
    let history = careful.receives(5).await;
    assert_eq!(
        history.attempts(),
        [0, 1, 2, 3, 4].map(|offset| (offset, 0))
    );
    assert_eq!(history.isolated, [1; 3]);
}
