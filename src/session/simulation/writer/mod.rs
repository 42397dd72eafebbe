//! A session's writer, on top of the simulated cluster.
//!
//! The files that decide what is written again are the product's own. They are compiled a second time
//! here, where the names that they import from `super` lead to the model instead of the network.
//! Each `yield_now` is a point at which the schedule can make anything else happen.

#[allow(clippy::duplicate_mod)]
#[path = "../../writer/outputs.rs"]
mod outputs;
mod transaction;

use std::marker::PhantomData;

use tokio::task::yield_now;
pub use transaction::Transactions;

use super::cluster::{Cluster, DEAD_LETTERS, RETRIES, Shared, is_too_large};
use crate::{
    kafka::{Error, Fault, Produced, Unit},
    model::{NewRecord, Output, Topic, TopicPartition, dead_letter, retry_record},
    session::state::{Destination, FailedRecord, ForwardOutcome},
};

type Outcomes = Vec<Result<(), Error>>;

#[derive(Clone)]
pub struct Writer<'a> {
    services: Services,
    pub transactions: Option<Transactions>,
    /// The real writer borrows its services.
    lifetime: PhantomData<&'a ()>,
}

#[derive(Clone)]
struct Services {
    producer: Producer,
}

/// The producer for writes outside a transaction.
#[derive(Clone)]
struct Producer(Shared<Cluster>);

impl Producer {
    async fn produce(&self, topic: Topic, records: Vec<NewRecord>) -> Result<Vec<Produced>, Error> {
        yield_now().await;
        if self.0.borrow_mut().strikes("a full producer", 20) {
            return Err(Fault::QueueFull.because("the queue is full"));
        }
        let produced = Vec::from_iter(records.iter().map(|record| self.send(&topic, record)));
        yield_now().await;
        Ok(produced)
    }

    fn send(&self, topic: &Topic, record: &NewRecord) -> Produced {
        let cluster = &mut *self.0.borrow_mut();
        let key = record.key.as_ref().map_or(0, |key| key[0]);
        let partition = (record.partition).unwrap_or(i32::from(key) % topic.partition_count);
        let failed = |fault: Fault| Produced::Failed {
            error: fault.because("the write failed"),
            maybe_written: fault == Fault::Retriable,
            partition: Some(partition),
        };
        if !cluster.topics.contains_key(&topic.name) {
            cluster.happened.insert("a write to a deleted topic");
            return failed(Fault::UnknownTopic);
        } else if is_too_large(record) {
            cluster.happened.insert("an output that is too large");
            return failed(Fault::TooLarge);
        } else if cluster.strikes("a write that is not stored", 10) {
            return failed(Fault::Retriable);
        }
        let fact = cluster.publish(&TopicPartition::new(topic.name.clone(), partition), record);
        cluster.history.steps.push(vec![fact]);
        if cluster.strikes("an error after a stored write", 10) {
            return failed(Fault::Retriable);
        }
        Produced::Written {
            partition,
            offset: None,
        }
    }
}

impl Writer<'_> {
    pub fn new(cluster: Shared<Cluster>, transactions: Option<Transactions>) -> Self {
        Self {
            services: Services {
                producer: Producer(cluster),
            },
            transactions,
            lifetime: PhantomData,
        }
    }

    /// Finds each output's topic. A list that names a deleted topic becomes an empty unit.
    async fn resolve(&self, lists: Vec<Vec<Output>>) -> (Vec<Unit>, Outcomes) {
        yield_now().await;
        let cluster = self.services.producer.0.borrow();
        let find = |output: Output| {
            let topic = cluster.topics.get(&output.topic)?;
            Some((topic.clone().into(), output.record))
        };
        let resolve = |list: Vec<_>| match list.into_iter().map(find).collect() {
            Some(unit) => (unit, Ok(())),
            None => (Unit::new(), Err(Fault::UnknownTopic.because("it is gone"))),
        };
        lists.into_iter().map(resolve).unzip()
    }

    async fn transact(&self, transactions: &Transactions, lists: Vec<Vec<Output>>) -> Outcomes {
        let (units, found) = self.resolve(lists).await;
        let written = transactions.write(units).await;
        // Kafka fails the whole write for one deleted topic, so the other units are tried again.
        let retriable = |error: Error| match error.fault {
            Fault::UnknownTopic => Fault::Retriable.because(error.message),
            _ => error,
        };
        let outcome =
            |(found, written): (Result<_, _>, Result<_, _>)| found.and(written.map_err(retriable));
        found.into_iter().zip(written).map(outcome).collect()
    }

    /// Writes dead letters or retries, and returns one outcome for each.
    pub async fn forward(self, to: Destination, records: Vec<FailedRecord>) -> Vec<ForwardOutcome> {
        let (topic, write): (_, fn(_, _, _) -> _) = match to {
            Destination::DeadLetters => (DEAD_LETTERS, dead_letter::write),
            Destination::Retries => (RETRIES, retry_record::write),
        };
        let copy = |failed| {
            vec![Output {
                encode: None,
                topic: topic.into(),
                record: write(failed, Some("group"), topic),
            }]
        };
        let copies = records.iter().map(copy).collect();
        let outcomes = if let Some(transactions) = &self.transactions {
            self.transact(transactions, copies).await
        } else {
            let (units, mut outcomes) = self.resolve(copies).await;
            for (unit, outcome) in units.iter().zip(&mut outcomes) {
                if let Some((topic, copy)) = unit.first() {
                    let produced = self.services.producer.send(topic, copy);
                    *outcome = produced.error().cloned().map_or(Ok(()), Err);
                }
            }
            yield_now().await;
            outcomes
        };
        let outcome = |outcome: Result<(), Error>| match outcome {
            Ok(()) => ForwardOutcome::Stored,
            Err(error) if error.fault == Fault::Deferred => ForwardOutcome::Deferred,
            Err(error) => ForwardOutcome::Failed(error.message),
        };
        outcomes.into_iter().map(outcome).collect()
    }
}
