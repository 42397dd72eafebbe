//! One session's transactions, on a task that takes its requests in order.
//!
//! What was written since the last commit is kept. So a transaction that fails is aborted and
//! written again, and so is one from which something must be taken out.
//!
//! Invariants:
//! - A commit has exactly the units that the session has kept since the last commit or abort.
//! - Nothing is written or committed after a commit whose outcome is unknown.

mod append;
mod batch;
mod ledger;
mod pace;
mod producer;
mod queue;
mod worker;

use std::{sync::Arc, time::Duration};

use crate::model::Generation;
use producer::TransactionalProducer;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use worker::Worker;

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
    Keep(Vec<bool>),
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
        let worker = Worker::new(producer);
        let task = AbortOnDropHandle::new(tokio::spawn(worker.run(receiver)));
        Ok(Self { requests, task })
    }

    /// One outcome for each unit. Those that the link has no room for are [`Fault::Deferred`].
    /// [`Transactions::keep_only`] must come before the next write or commit.
    pub fn write(&self, units: Vec<Unit>) -> impl Future<Output = Vec<Result<(), Error>>> + use<> {
        let count = units.len();
        let answer = self.ask(|reply| Request::Write(units, reply));
        async move { answer.await.unwrap_or_else(|_| vec![Err(stopped()); count]) }
    }

    /// Says which units of the last write are to be committed.
    pub fn keep_only(&self, is_kept: Vec<bool>) {
        self.send(Request::Keep(is_kept));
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

    /// Drops all that was kept since the last commit. A write that is under way can still be kept.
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
