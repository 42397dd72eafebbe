//! A session's transactions: the product's worker and ledger, on top of a simulated producer.

#[allow(clippy::duplicate_mod)]
#[path = "../../../../kafka/transaction/ledger.rs"]
mod ledger;
mod producer;
mod queue;
#[allow(clippy::duplicate_mod)]
#[path = "../../../../kafka/transaction/worker.rs"]
mod worker;

use std::time::Duration;

use futures_util::{FutureExt, future::LocalBoxFuture};
use producer::TransactionalProducer;
use tokio::sync::{mpsc, oneshot};
use worker::Worker;

use crate::{
    kafka::{Error, Unit},
    model::Generation,
    session::simulation::{
        cluster::{Cluster, Shared},
        consumer_group::{ConsumerGroup, Offsets},
    },
};

/// The worker passes deadlines to its producer, and the simulated one ignores them.
const REQUEST_TIMEOUT: Duration = Duration::ZERO;

enum Request {
    Write(Vec<Unit>, oneshot::Sender<Vec<Result<(), Error>>>),
    Keep(Vec<bool>),
    Commit(Generation, Offsets, oneshot::Sender<Result<(), Error>>),
    Abort,
    Wait(oneshot::Sender<()>),
}

/// As in the product, each method queues its request at once.
#[derive(Clone)]
pub struct Transactions(mpsc::Sender<Request>);

impl Transactions {
    /// Also returns the worker, which moves on only when the schedule polls it.
    pub fn start(
        cluster: Shared<Cluster>,
        group: Shared<ConsumerGroup>,
        session: usize,
    ) -> (Self, LocalBoxFuture<'static, ()>) {
        let (requests, receiver) = mpsc::channel(1024);
        let worker = Worker::new(TransactionalProducer::new(cluster, group, session));
        (Self(requests), worker.run(receiver).boxed_local())
    }

    pub fn write(&self, units: Vec<Unit>) -> LocalBoxFuture<'static, Vec<Result<(), Error>>> {
        self.ask(|reply| Request::Write(units, reply))
    }

    pub fn keep_only(&self, is_kept: Vec<bool>) {
        self.send(Request::Keep(is_kept));
    }

    pub fn commit(
        &self,
        generation: Generation,
        offsets: Offsets,
    ) -> LocalBoxFuture<'static, Result<(), Error>> {
        self.ask(|reply| Request::Commit(generation, offsets, reply))
    }

    pub fn abort(&self) {
        self.send(Request::Abort);
    }

    pub fn wait(&self) -> LocalBoxFuture<'static, ()> {
        self.ask(Request::Wait)
    }

    fn ask<T: 'static>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> Request,
    ) -> LocalBoxFuture<'static, T> {
        let (reply, answer) = oneshot::channel();
        self.send(request(reply));
        answer.map(Result::unwrap).boxed_local()
    }

    fn send(&self, request: Request) {
        self.0.try_send(request).unwrap();
    }
}
