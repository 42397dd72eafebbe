//! The librdkafka producers that all calls share: one for each way of batching.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rdkafka::{client::Client, producer::Producer as _};
use tokio::{sync::oneshot, task::spawn_blocking};

use super::{Produced, reports::Reports};
use crate::{
    background,
    kafka::{
        Error, Fault, KafkaConfig, Settings,
        ffi::{Destination, RegisteredProducer},
        settings::{Batching, without_value},
    },
    model::{NewRecord, Topic, TopicId, TopicName},
};

/// Bounds what librdkafka remembers where topics come and go.
const TOPICS_PER_HANDLE: usize = 10_000;
/// Each refused batch costs a producer epoch. Those have 15 bits, and a broker fences a producer
/// whose epoch wraps.
const FAILURES_PER_HANDLE: usize = 10_000;

/// A handle that is destroyed off the runtime's workers, whoever lets go of it last.
struct Handle {
    producer: Option<RegisteredProducer<Reports>>,
    failures: AtomicUsize,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let producer = self.producer.take();
        drop(background::run_detached(move || drop(producer)));
    }
}

struct Current {
    handle: Arc<Handle>,
    kafka_config: Arc<KafkaConfig>,
    /// The brokers that it began at, if it was made to avoid an outdated one.
    began_at: Option<String>,
    /// Each topic as it was when this handle first wrote to it.
    seen: HashMap<TopicName, (Option<TopicId>, i32)>,
}

#[derive(Clone)]
pub struct Clients {
    settings: Settings,
    current: Arc<Mutex<HashMap<Batching, Current>>>,
}

impl Clients {
    /// Each connects with its first record.
    pub fn new(settings: Settings) -> Self {
        let current = Arc::default();
        Self { settings, current }
    }

    /// Sends the records at `indexes`, and gives one outcome for each, in order.
    pub async fn send(
        &self,
        batching: Batching,
        topic: &Topic,
        records: &Arc<[NewRecord]>,
        indexes: &[usize],
    ) -> Result<Vec<Produced>, Error> {
        if indexes.is_empty() {
            return Ok(Vec::new());
        }
        let (reply, answer) = oneshot::channel();
        let clients = self.clone();
        let topic = topic.clone();
        let records = records.clone();
        let indexes = indexes.to_vec();
        let queued = spawn_blocking(move || {
            let handle = clients.handle_for(batching, &topic)?;
            if let Some(producer) = &handle.producer {
                enqueue(producer.client(), &topic, &records, &indexes, reply)?;
            }
            Ok::<_, Error>(handle)
        });
        let interrupted = || Fault::Retriable.because("the producer was interrupted");
        let handle = queued.await.map_err(|_| interrupted())??;
        let outcomes = answer.await.map_err(|_| interrupted())?;
        let failures = outcomes.iter().filter_map(Produced::error).count();
        handle.failures.fetch_add(failures, Relaxed);
        Ok(outcomes)
    }

    /// librdkafka would go on for minutes with a topic's old partitions and leader epochs, so a
    /// change takes a new handle. Calls under way finish on the old one.
    fn handle_for(&self, batching: Batching, topic: &Topic) -> Result<Arc<Handle>, Error> {
        let shape = (topic.id, topic.partition_count);
        let mut all = self.current.lock();
        let usable = all.remove(&batching).filter(|current| {
            let broken =
                |producer: &RegisteredProducer<_>| producer.client().fatal_error().is_some();
            current
                .seen
                .get(&topic.name)
                .is_none_or(|&seen| seen == shape)
                && !current.kafka_config.is_replaced()
                && current.began_at == current.kafka_config.current_brokers()
                && current.seen.len() < TOPICS_PER_HANDLE
                && current.handle.failures.load(Relaxed) < FAILURES_PER_HANDLE
                && !current.handle.producer.iter().any(broken)
        });
        let mut current = usable.map_or_else(|| connect(&self.settings, batching), Ok)?;
        current.seen.insert(topic.name.clone(), shape);
        let handle = current.handle.clone();
        all.insert(batching, current);
        Ok(handle)
    }
}

fn connect(settings: &Settings, batching: Batching) -> Result<Current, Error> {
    settings.check_writable()?;
    let kafka_config = settings.kafka_config();
    let began_at = kafka_config.current_brokers();
    let producer = kafka_config
        .producer(batching)
        .create_with_context(Reports::default());
    let producer = RegisteredProducer::new(
        producer.map_err(without_value)?,
        kafka_config.token_registry()?,
    );
    Ok(Current {
        handle: Arc::new(Handle {
            producer: Some(producer),
            failures: 0.into(),
        }),
        kafka_config,
        began_at,
        seen: HashMap::new(),
    })
}

fn enqueue(
    producer: &Client<Reports>,
    topic: &Topic,
    records: &Arc<[NewRecord]>,
    indexes: &[usize],
    reply: oneshot::Sender<Vec<Produced>>,
) -> Result<(), Error> {
    let destination = Destination::new(producer, &topic.name)?;
    let reports = producer.context();
    // Once the queue is full the rest fail too, or a later record could pass an earlier one.
    let mut full: Option<Error> = None;
    let first_id = reports.expect(indexes.len(), reply);
    let mut sends = destination.send(records, indexes, first_id);
    for id in first_id..first_id + indexes.len() {
        if let Some(error) = full.clone().or_else(|| sends.next()?.err()) {
            if error.fault == Fault::QueueFull {
                full = Some(error.clone());
            }
            reports.settle(id, Produced::refused(error));
        }
    }
    Ok(())
}
