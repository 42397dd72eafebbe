//! rdkafka's own clients, as baselines.

use std::time::Duration;

use rdkafka::{
    ClientConfig, Message, bindings,
    consumer::{BaseConsumer, Consumer},
    message::{BorrowedMessage, ToBytes},
    producer::{BaseRecord, DefaultProducerContext, ThreadedProducer},
};

use crate::support::*;

pub fn native_producer(
    kafka: &Kafka,
    settings: &[(&str, &str)],
) -> ThreadedProducer<DefaultProducerContext> {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &kafka.address)
        .set("enable.idempotence", "true");
    config
        .set("linger.ms", "1")
        .set("socket.nagle.disable", "true");
    for (key, value) in settings {
        config.set(*key, *value);
    }
    config.create().unwrap()
}

pub fn native_consumer(kafka: &Kafka, topic: &str) -> BaseConsumer {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &kafka.address)
        .set("group.id", unique("native"));
    config
        .set("auto.offset.reset", "earliest")
        .set("socket.nagle.disable", "true");
    config
        .set("check.crcs", "true")
        .set("fetch.queue.backoff.ms", "10");
    let consumer: BaseConsumer = config.create().unwrap();
    consumer.subscribe(&[topic]).unwrap();
    consumer
}

/// A poll also returns nothing after a rebalance.
pub fn receive(consumer: &BaseConsumer) -> BorrowedMessage<'_> {
    (0..10)
        .find_map(|_| consumer.poll(WAIT_TIMEOUT))
        .unwrap()
        .unwrap()
}

/// Waits for room in the producer's queue.
pub fn send<K: ToBytes + ?Sized>(
    producer: &ThreadedProducer<DefaultProducerContext>,
    mut record: BaseRecord<K, [u8]>,
) {
    while let Err((_, refused)) = producer.send(record) {
        std::thread::sleep(Duration::from_millis(1));
        record = refused;
    }
}

/// Gives `each` the partition, offset and value size of `count` records. It takes them from
/// librdkafka in batches, which is the fastest way and which the rdkafka crate does not offer.
#[allow(unsafe_code)]
pub fn receive_in_batches(
    consumer: &BaseConsumer,
    mut count: usize,
    mut each: impl FnMut(i32, i64, usize),
) {
    // The crate's poll serves the rebalance.
    let first = receive(consumer);
    each(first.partition(), first.offset(), first.payload_len());
    count -= 1;
    let mut messages = [std::ptr::null_mut(); 10_000];
    // SAFETY: the consumer outlives the queue, and each message is destroyed once, after its use.
    unsafe {
        let queue = bindings::rd_kafka_queue_get_consumer(consumer.client().native_ptr());
        while count > 0 {
            let most = count.min(messages.len());
            let taken =
                bindings::rd_kafka_consume_batch_queue(queue, 1000, messages.as_mut_ptr(), most);
            for &message in &messages[..taken.try_into().unwrap()] {
                each((*message).partition, (*message).offset, (*message).len);
                bindings::rd_kafka_message_destroy(message);
                count -= 1;
            }
        }
        bindings::rd_kafka_queue_destroy(queue);
    }
}
