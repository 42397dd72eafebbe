//! The one producer that all Produce calls share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use rdkafka::{client::Client, producer::Producer as _};
use tokio::{sync::oneshot, task::spawn_blocking};

use super::{
    Account, Error, Fault, Produced, Settings,
    ffi::{Destination, Enrolled},
    reports::Reports,
    settings::without_value,
};
use crate::{
    model::{NewRecord, Topic, TopicId, TopicName},
    sync::lock,
};

/// A handle that is destroyed off the runtime's workers, whoever lets go of it last.
struct Handle(Option<Enrolled<Reports>>);

impl Drop for Handle {
    fn drop(&mut self) {
        let producer = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(producer));
        }
    }
}

struct Current {
    handle: Arc<Handle>,
    account: Arc<Account>,
    /// Each topic as it was when this handle first wrote to it.
    seen: HashMap<TopicName, (Option<TopicId>, i32)>,
}

#[derive(Clone)]
pub struct Producer {
    settings: Settings,
    current: Arc<Mutex<Option<Current>>>,
}

impl Producer {
    /// It connects with the first record.
    pub fn new(settings: Settings) -> Self {
        let current = Arc::default();
        Self { settings, current }
    }

    /// One outcome for each record, in order.
    pub async fn produce(
        &self,
        topic: Topic,
        records: Vec<NewRecord>,
    ) -> Result<Vec<Produced>, Error> {
        if records.is_empty() {
            return Ok(Vec::new());
        }
        let (producer, (reply, answer)) = (self.clone(), oneshot::channel());
        let queued = spawn_blocking(move || {
            let handle = producer.handle_for(&topic)?;
            if let Some(it) = &handle.0 {
                enqueue(it.client(), &topic, &records, reply)?;
            }
            Ok::<_, Error>(handle)
        });
        let interrupted = || Fault::Passing.because("the producer was interrupted");
        let _keep_alive = queued.await.map_err(|_| interrupted())??;
        answer.await.map_err(|_| interrupted())
    }

    /// librdkafka would go on for minutes with a topic's old partitions and leader epochs, so a
    /// change takes a new handle. Calls under way finish on the old one.
    fn handle_for(&self, topic: &Topic) -> Result<Arc<Handle>, Error> {
        // Bounds what librdkafka remembers where topics come and go.
        const TOPICS_PER_HANDLE: usize = 10_000;
        let shape = (topic.id, topic.partition_count);
        let mut slot = lock(&self.current);
        let sound = slot.take().filter(|current| {
            let broken = |p: &Enrolled<_>| p.client().fatal_error().is_some();
            current
                .seen
                .get(&topic.name)
                .is_none_or(|&seen| seen == shape)
                && !current.account.is_replaced()
                && current.seen.len() < TOPICS_PER_HANDLE
                && !current.handle.0.iter().any(broken)
        });
        let current = slot.insert(sound.map_or_else(|| connect(&self.settings), Ok)?);
        current.seen.insert(topic.name.clone(), shape);
        Ok(current.handle.clone())
    }
}

fn connect(settings: &Settings) -> Result<Current, Error> {
    settings.check_writable()?;
    let account = settings.account();
    let producer = account.producer().create_with_context(Reports::default());
    let producer = Enrolled::new(producer.map_err(without_value)?, account.bearers()?);
    Ok(Current {
        handle: Arc::new(Handle(Some(producer))),
        account,
        seen: HashMap::new(),
    })
}

fn enqueue(
    producer: &Client<Reports>,
    topic: &Topic,
    records: &[NewRecord],
    reply: oneshot::Sender<Vec<Produced>>,
) -> Result<(), Error> {
    let (destination, reports) = (Destination::new(producer, &topic.name)?, producer.context());
    // Once the queue is full the rest fail too, or a later record could pass an earlier one.
    let mut full: Option<Error> = None;
    for (ticket, record) in (reports.expect(records.len(), reply)..).zip(records) {
        let sent = (full.clone()).map_or_else(|| destination.send(record, ticket), Err);
        if let Err(error) = sent {
            if error.fault == Fault::QueueFull {
                full = Some(error.clone());
            }
            let failed = Produced::Failed {
                error,
                maybe_written: false,
            };
            reports.settle(ticket, failed);
        }
    }
    Ok(())
}
