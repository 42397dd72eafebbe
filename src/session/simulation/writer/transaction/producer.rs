//! A transactional producer and the brokers that answer it, with their faults.

use std::time::Duration;

use tokio::{task::yield_now, time::Instant};

use super::queue::{Placed, Refusals};
use crate::{
    kafka::{Error, Fault},
    model::{Generation, StoredOffset, TopicPartition},
    session::simulation::{
        cluster::{Cluster, Shared, is_too_large},
        consumer_group::{ConsumerGroup, Stage, Transaction},
    },
};

pub struct TransactionalProducer {
    cluster: Shared<Cluster>,
    group: Shared<ConsumerGroup>,
    session: usize,
    has_epoch: bool,
    has_written: bool,
    throttled_until: Option<std::time::Instant>,
}

/// Fails with `fault` if the schedule says so.
fn fail(cluster: &mut Cluster, fault: Fault, name: &'static str, one_in: u32) -> Result<(), Error> {
    if cluster.strikes(name, one_in) {
        return Err(fault.because(name));
    }
    Ok(())
}

/// The session's open transaction. The coordinator fences a producer whose transaction has timed out.
fn open<'a>(
    cluster: &mut Cluster,
    group: &'a mut ConsumerGroup,
    session: usize,
) -> Result<&'a mut Transaction, Error> {
    let transaction = group.transactions.entry(session).or_default();
    if transaction.stage == Stage::Aborted {
        cluster.happened.insert("a transaction that timed out");
        return Err(Fault::Retriable.because("the producer is fenced"));
    }
    assert_eq!(transaction.stage, Stage::Open);
    Ok(transaction)
}

impl TransactionalProducer {
    pub fn new(cluster: Shared<Cluster>, group: Shared<ConsumerGroup>, session: usize) -> Self {
        Self {
            cluster,
            group,
            session,
            has_epoch: true,
            has_written: false,
            throttled_until: None,
        }
    }

    pub fn has_written(&self) -> bool {
        self.has_written
    }

    pub fn abandon(&mut self) {
        self.has_epoch = false;
        self.has_written = false;
    }

    pub fn throttled_until(&self) -> Option<std::time::Instant> {
        (self.throttled_until).filter(|&until| self.cluster.borrow().now() < until)
    }

    pub fn round_bytes(&self) -> usize {
        self.cluster.borrow_mut().rng.usize(1..6)
    }

    /// A new epoch aborts the transaction that the last one left open.
    pub async fn epoch(&mut self, _: Instant) -> Result<(), Error> {
        if !self.has_epoch {
            yield_now().await;
            let cluster = &mut *self.cluster.borrow_mut();
            fail(cluster, Fault::Retriable, "an abort that fails", 10)?;
            self.group.borrow_mut().transactions.remove(&self.session);
            self.has_epoch = true;
        }
        Ok(())
    }

    pub async fn append(
        &mut self,
        records: &[Placed],
        refusals: &mut Refusals,
    ) -> Result<(), Error> {
        self.epoch(Instant::now()).await?;
        yield_now().await;
        let (cluster, group) = (
            &mut *self.cluster.borrow_mut(),
            &mut *self.group.borrow_mut(),
        );
        let transaction = open(cluster, group, self.session)?;
        self.has_written = true;
        for placed in records {
            if cluster.current(&placed.partition).is_none() {
                cluster.happened.insert("a write to a deleted topic");
                return Err(Fault::UnknownTopic.because("the topic is gone"));
            } else if is_too_large(&placed.record) {
                cluster.happened.insert("an output that is too large");
                refusals.insert(placed.unit, Fault::TooLarge.because("it is too large"));
            } else if !refusals.contains_key(&placed.unit) {
                fail(cluster, Fault::Retriable, "a write that is not stored", 50)?;
                (transaction.writes).push((placed.partition.clone(), placed.record.clone()));
            }
        }
        if cluster.strikes("a throttle", 8) {
            self.throttled_until = Some(cluster.now() + Duration::from_millis(700));
        }
        fail(
            cluster,
            Fault::Retriable,
            "an error after a stored write",
            15,
        )
    }

    pub async fn commit(
        &mut self,
        generation: &Generation,
        offsets: &[(TopicPartition, StoredOffset)],
        deadline: Instant,
    ) -> Result<(), Error> {
        self.epoch(deadline).await?;
        yield_now().await;
        self.add_offsets(generation, offsets)?;
        yield_now().await;
        self.end_transaction()?;
        self.has_written = false;
        yield_now().await;
        Ok(())
    }

    fn add_offsets(
        &self,
        generation: &Generation,
        offsets: &[(TopicPartition, StoredOffset)],
    ) -> Result<(), Error> {
        let (cluster, group) = (
            &mut *self.cluster.borrow_mut(),
            &mut *self.group.borrow_mut(),
        );
        let offsets = offsets.to_vec();
        group.check_commit(cluster, generation, &offsets)?;
        let transaction = open(cluster, group, self.session)?;
        transaction.offsets.extend(offsets);
        fail(
            cluster,
            Fault::Retriable,
            "a commit whose answer was lost",
            15,
        )?;
        fail(cluster, Fault::Retriable, "a refused EndTxn", 15)?;
        transaction.stage = Stage::Ending;
        Ok(())
    }

    fn end_transaction(&self) -> Result<(), Error> {
        let (cluster, group) = (
            &mut *self.cluster.borrow_mut(),
            &mut *self.group.borrow_mut(),
        );
        fail(cluster, Fault::OutcomeUnknown, "an EndTxn that is held", 40)?;
        group.finish_transaction(cluster, self.session);
        group.transactions.remove(&self.session);
        fail(
            cluster,
            Fault::OutcomeUnknown,
            "an error after a stored EndTxn",
            40,
        )
    }
}
