//! A pool of workers on one partition, with `one_per_key`.

use std::{
    cell::RefCell,
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    figures::{heading, report, verdict},
    support::{
        v1::{consumed_record::Key, consumer_service_client::ConsumerServiceClient},
        *,
    },
};

const ROUNDS: usize = 3;
const KEYS: u32 = 1000;
const WORK: Duration = Duration::from_millis(5);
const RECORDS_PER_WORKER: usize = 500;

pub async fn run(kafka: &Kafka) {
    heading("1,000 records of one partition, with 5 ms of work each");
    let server = Server::start(kafka).await;
    let mut random = fastrand::Rng::with_seed(1);
    let mut alone = Vec::new();
    let mut pooled = Vec::new();
    for _ in 0..ROUNDS {
        alone.push(round(kafka, &server, 1, &mut random).await);
        pooled.push(round(kafka, &server, 64, &mut random).await);
    }
    let pooled = report("64 workers", pooled);
    let alone = report("baseline: one worker", alone);
    let times = alone.div_duration_f64(pooled);
    verdict("times as fast (40)", times, |ratio| ratio >= 40.0);
}

/// From the first record to the last ack, for each 1,000 records.
async fn round(
    kafka: &Kafka,
    server: &Server,
    workers: usize,
    random: &mut fastrand::Rng,
) -> Duration {
    let topic = unique("bench");
    let group = unique("group");
    let count = workers * RECORDS_PER_WORKER;
    kafka.create(&topic, 1).await;
    let keys = Vec::from_iter((0..count).map(|_| random.u32(..KEYS).to_string()));
    let records = keys
        .iter()
        .map(|key| json!({"key": base64(key), "size": 100}));
    kafka.write(&topic, records, json!({})).await;
    // Each key's offsets that are not finished yet.
    let mut due = HashMap::<_, VecDeque<_>>::new();
    for (offset, key) in (0..).zip(keys) {
        due.entry(key).or_default().push_back(offset);
    }
    let due = RefCell::new(due);

    let open = of_topic(&topic).in_group(&group).to_the_end();
    let open = open.with(|open| (open.one_per_key, open.text) = (true, true));
    let (requests, outbound) = mpsc::channel(1024);
    requests
        .send(request(Command::Open(open), ""))
        .await
        .unwrap();
    let mut client = ConsumerServiceClient::new(server.channel());
    let events = client
        .subscribe(ReceiverStream::new(outbound))
        .await
        .unwrap();
    let mut began = None;
    let records = events
        .into_inner()
        .flat_map(|response| match response.unwrap().event.unwrap() {
            Event::Batch(batch) => {
                began.get_or_insert_with(Instant::now);
                stream::iter(batch.records)
            }
            _ => stream::iter(Vec::new()),
        });
    let work = async |record: v1::ConsumedRecord| {
        let Some(Key::KeyText(key)) = &record.key else {
            panic!("a record lost its key");
        };
        assert_eq!(
            due.borrow()[key].front(),
            record.offset.as_ref(),
            "out of order"
        );
        tokio::time::sleep(WORK).await;
        due.borrow_mut().get_mut(key).unwrap().pop_front();
        let ack = v1::Ack {
            ids: vec![record.id],
            through: 0,
            produce: Vec::new(),
        };
        requests.send(request(Command::Ack(ack), "")).await.unwrap();
        Instant::now()
    };
    let finished = records
        .map(work)
        .buffer_unordered(workers)
        .collect::<Vec<_>>()
        .await;
    assert!(due.borrow().values().all(VecDeque::is_empty));
    assert_eq!(kafka.offsets(&group).await, [count as i64]);
    (*finished.last().unwrap() - began.unwrap()) * 1000 / count as u32
}
