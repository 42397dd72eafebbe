//! One session's transactions, on a task that takes its requests in order.
//!
//! What was written since the last commit is kept. So a transaction that fails is aborted and
//! written again, and so is one from which something must be taken out.
//!
//! Invariant: a commit has exactly the units whose write succeeded, and that were not withdrawn.

mod append;
mod batch;
mod producer;

use std::{sync::Arc, time::Duration};

use append::{Placed, Refusals};
use jiff::Timestamp;
pub use producer::Generation;
use producer::TransactionalProducer;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Client, Error, Fault};
use crate::model::{NewRecord, StoredOffset, Topic, TopicPartition};

/// Well within the transaction's own timeout.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// A session has one write or commit under way. The rest are its waits and aborts.
const WAITING_REQUESTS: usize = 1024;

/// Records that are written together or not at all.
pub type Unit = Vec<(Arc<Topic>, NewRecord)>;

enum Request {
    Write(Vec<Unit>, oneshot::Sender<Vec<Result<(), Error>>>),
    Withdraw(Vec<bool>),
    Commit(
        Generation,
        Vec<(TopicPartition, StoredOffset)>,
        oneshot::Sender<Result<(), Error>>,
    ),
    Abort,
    Wait(oneshot::Sender<()>),
}

/// Each method queues its request at once, whenever its future is polled.
pub struct Transactions {
    requests: mpsc::Sender<Request>,
    task: AbortOnDropHandle<()>,
}

impl Transactions {
    pub async fn start(
        client: &Client,
        transactional_id: String,
        group: String,
        deadline: Instant,
    ) -> Result<Self, Error> {
        client.settings().check_writable()?;
        let mut producer =
            TransactionalProducer::new(client.with_own_connections(), transactional_id, group);
        producer.epoch(deadline).await?;
        let (requests, receiver) = mpsc::channel(WAITING_REQUESTS);
        let worker = Worker {
            producer,
            writes: Vec::new(),
            must_write_again: false,
        };
        let task = AbortOnDropHandle::new(tokio::spawn(worker.run(receiver)));
        Ok(Self { requests, task })
    }

    /// One outcome for each unit.
    pub fn write(&self, units: Vec<Unit>) -> impl Future<Output = Vec<Result<(), Error>>> + use<> {
        let count = units.len();
        let answer = self.ask(|reply| Request::Write(units, reply));
        async move { answer.await.unwrap_or_else(|_| vec![Err(stopped()); count]) }
    }

    /// Takes out the units of the last write that are not to be kept.
    pub fn keep_only(&self, is_kept: Vec<bool>) {
        if is_kept.contains(&false) {
            self.send(Request::Withdraw(is_kept));
        }
    }

    pub fn commit(
        &self,
        generation: Generation,
        offsets: Vec<(TopicPartition, StoredOffset)>,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let answer = self.ask(|reply| Request::Commit(generation, offsets, reply));
        async {
            answer
                .await
                .unwrap_or_else(|_| Err(Fault::OutcomeUnknown.because(stopped().message)))
        }
    }

    /// Drops all that was written since the last commit.
    pub fn abort(&self) {
        self.send(Request::Abort);
    }

    /// Completes once every earlier request has ended.
    pub fn wait(&self) -> impl Future<Output = ()> + use<> {
        let answer = self.ask(Request::Wait);
        async { answer.await.unwrap_or(()) }
    }

    /// An open transaction would hold up the next owner and all readers until it timed out.
    pub async fn close(&self) {
        self.abort();
        timeout(CLOSE_TIMEOUT, self.wait()).await.ok();
    }

    fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.send(request(reply));
        answer
    }

    /// Nothing may be committed after a request that was dropped.
    fn send(&self, request: Request) {
        if self.requests.try_send(request).is_err() {
            self.task.abort();
        }
    }
}

fn stopped() -> Error {
    Fault::Retriable.because("the session's producer has stopped")
}

struct Worker {
    producer: TransactionalProducer,
    /// Since the last commit.
    writes: Vec<Vec<Placed>>,
    /// The open transaction does not have them.
    must_write_again: bool,
}

impl Worker {
    async fn run(mut self, mut requests: mpsc::Receiver<Request>) {
        while let Some(request) = requests.recv().await {
            let must_abort = match request {
                Request::Write(units, reply) => {
                    let (outcomes, must_abort) = self.write(units).await;
                    reply.send(outcomes).ok();
                    must_abort
                }
                Request::Withdraw(is_kept) => self.writes.last_mut().is_some_and(|last| {
                    let count = last.len();
                    last.retain(|placed| is_kept[placed.unit]);
                    last.len() < count
                }),
                Request::Commit(generation, offsets, reply) => {
                    let outcome = self.commit(&generation, &offsets).await;
                    let has_failed = outcome.is_err();
                    reply.send(outcome).ok();
                    has_failed
                }
                Request::Abort => {
                    self.writes.clear();
                    self.producer.has_written()
                }
                Request::Wait(reply) => {
                    reply.send(()).ok();
                    false
                }
            };
            if must_abort {
                self.must_write_again = true;
                self.producer.abandon();
                self.producer
                    .epoch(Instant::now() + REQUEST_TIMEOUT)
                    .await
                    .ok();
            }
        }
    }

    /// Also says whether the transaction may hold a record of a unit that failed.
    async fn write(&mut self, units: Vec<Unit>) -> (Vec<Result<(), Error>>, bool) {
        let sizes = Vec::from_iter(units.iter().map(Vec::len));
        let mut records = place(units);
        let mut refusals = Refusals::new();
        let written = match self.write_again().await {
            Ok(()) => {
                (self.producer)
                    .append(&records, &mut refusals, Instant::now() + REQUEST_TIMEOUT)
                    .await
            }
            failed => failed,
        };
        let written = written.map_err(|error| Fault::Retriable.because(error.message));
        let must_abort = written.is_err() || refusals.keys().any(|&unit| sizes[unit] > 1);
        records.retain(|placed| written.is_ok() && !refusals.contains_key(&placed.unit));
        self.writes.retain(|earlier| !earlier.is_empty());
        self.writes.push(records);
        let outcome = |unit| refusals.remove(&unit).map_or(written.clone(), Err);
        ((0..sizes.len()).map(outcome).collect(), must_abort)
    }

    async fn write_again(&mut self) -> Result<(), Error> {
        if !std::mem::take(&mut self.must_write_again) {
            return Ok(());
        }
        let lost = |error: Error| Fault::TransactionLost.because(error.message);
        for records in &self.writes {
            let mut refusals = Refusals::new();
            let written = (self.producer)
                .append(records, &mut refusals, Instant::now() + REQUEST_TIMEOUT)
                .await;
            refusals
                .into_values()
                .next()
                .map_or(Ok(()), |error| Err(lost(error)))?;
            written.map_err(|error| {
                if error.fault == Fault::UnknownTopic {
                    lost(error)
                } else {
                    error
                }
            })?;
        }
        Ok(())
    }

    async fn commit(
        &mut self,
        generation: &Generation,
        offsets: &[(TopicPartition, StoredOffset)],
    ) -> Result<(), Error> {
        self.write_again().await?;
        (self.producer)
            .commit(generation, offsets, Instant::now() + REQUEST_TIMEOUT)
            .await?;
        self.writes.clear();
        Ok(())
    }
}

/// A key goes where Java's producer would send it. Records without one stay together.
fn place(units: Vec<Unit>) -> Vec<Placed> {
    let now_ms = Timestamp::now().as_millisecond();
    let any = fastrand::i32(0..);
    let records = (units.into_iter().enumerate())
        .flat_map(|(unit, records)| records.into_iter().map(move |record| (unit, record)));
    let placed = records.map(|(unit, (topic, mut record))| {
        let hash = (record.key.as_ref())
            .map(|key| murmur2::murmur2(key, murmur2::KAFKA_SEED).cast_signed() & i32::MAX);
        let index =
            (record.partition).unwrap_or(hash.unwrap_or(any) % topic.partition_count.max(1));
        record.timestamp_ms.get_or_insert(now_ms);
        let partition = TopicPartition::new(topic.name.clone(), index);
        Placed {
            unit,
            partition,
            record,
        }
    });
    placed.collect()
}
