//! The one producer that all Produce calls share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use rdkafka::{
    ClientContext,
    config::RDKafkaLogLevel,
    error::KafkaError,
    message::{DeliveryResult, Header, Message, OwnedHeaders},
    producer::{BaseRecord, Producer as _, ProducerContext, ThreadedProducer},
};
use tokio::{sync::oneshot, task::spawn_blocking};

use super::{Account, Error, Fault, Settings, ffi::Enrolled, settings::without_value};
use crate::{
    model::{NewRecord, Topic, TopicId, TopicName},
    sync::lock,
};

#[derive(Debug)]
pub enum Produced {
    /// An idempotent retry of a record that was stored already learns no offset.
    Written {
        partition: i32,
        offset: Option<i64>,
    },
    Failed {
        error: Error,
        maybe_written: bool,
    },
}

impl Produced {
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Written { .. } => None,
            Self::Failed { error, .. } => Some(error),
        }
    }
}

/// The outcomes of one call. They are sent when the last of its records lets go of it.
struct Call {
    outcomes: Mutex<Vec<Option<Produced>>>,
    reply: Option<oneshot::Sender<Vec<Option<Produced>>>>,
}

impl Drop for Call {
    fn drop(&mut self) {
        let outcomes = std::mem::take(&mut *lock(&self.outcomes));
        // The caller may have stopped waiting.
        self.reply.take().map(|reply| reply.send(outcomes));
    }
}

/// A call, and one record's place in it.
struct Ticket(Arc<Call>, usize);

impl Ticket {
    fn settle(self, outcome: Produced) {
        lock(&self.0.outcomes)[self.1] = Some(outcome);
    }
}

struct Reports;

impl ClientContext for Reports {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        tracing::debug!(target: "librdkafka", facility, line);
    }

    fn error(&self, error: KafkaError, line: &str) {
        tracing::debug!(target: "librdkafka", %error, line);
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = Box<Ticket>;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: Self::DeliveryOpaque) {
        let produced = match result {
            Ok(message) => Produced::Written {
                partition: message.partition(),
                offset: Some(message.offset()).filter(|&offset| offset >= 0),
            },
            Err((error, message)) => Produced::Failed {
                error: error.clone().into(),
                maybe_written: super::ffi::may_be_stored(message),
            },
        };
        ticket.settle(produced);
    }
}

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
        let (producer, (reply, answer)) = (self.clone(), oneshot::channel());
        let outcomes = Mutex::new(records.iter().map(|_| None).collect());
        let call = Arc::new(Call {
            outcomes,
            reply: Some(reply),
        });
        let queued = spawn_blocking(move || {
            let handle = producer.handle_for(&topic)?;
            handle
                .0
                .iter()
                .for_each(|it| enqueue(it, &topic, &records, &call));
            Ok::<_, Error>(handle)
        });
        let interrupted = || Fault::Passing.because("the producer was interrupted");
        let _keep_alive = queued.await.map_err(|_| interrupted())??;
        let unknown = || Produced::Failed {
            error: interrupted(),
            maybe_written: true,
        };
        let outcomes = answer.await.map_err(|_| interrupted())?;
        Ok(outcomes
            .into_iter()
            .map(|it| it.unwrap_or_else(unknown))
            .collect())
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
    let producer = account.producer().create_with_context(Reports);
    let producer = Enrolled::new(producer.map_err(without_value)?, account.bearers()?);
    Ok(Current {
        handle: Arc::new(Handle(Some(producer))),
        account,
        seen: HashMap::new(),
    })
}

fn enqueue(
    producer: &ThreadedProducer<Reports>,
    topic: &Topic,
    records: &[NewRecord],
    call: &Arc<Call>,
) {
    // Once the queue is full the rest fail too, or a later record could pass an earlier one.
    let mut full: Option<Error> = None;
    for (index, record) in records.iter().enumerate() {
        let ticket = Ticket(call.clone(), index);
        let mut message =
            BaseRecord::<[u8], [u8], _>::with_opaque_to(&topic.name, Box::new(ticket));
        message.key = record.key.as_deref();
        message.payload = record.value.as_deref();
        message.partition = record.partition;
        message.timestamp = record.timestamp_ms;
        message.headers = (!record.headers.is_empty()).then(|| {
            (record.headers.iter()).fold(OwnedHeaders::new(), |headers, header| {
                let (key, value) = (header.key.as_str(), header.value.as_deref());
                headers.insert(Header { key, value })
            })
        });
        let sent = match &full {
            Some(error) => Err((error.clone(), message)),
            None => (producer.send(message)).map_err(|(error, message)| (error.into(), message)),
        };
        if let Err((error, message)) = sent {
            if error.fault == Fault::QueueFull {
                full = Some(error.clone());
            }
            let maybe_written = false;
            let failed = Produced::Failed {
                error,
                maybe_written,
            };
            message.delivery_opaque.settle(failed);
        }
    }
}
