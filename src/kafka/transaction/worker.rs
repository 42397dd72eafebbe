//! The task behind [`super::Transactions`]: it writes, commits, and writes again after an abort.

use std::time::Duration;

use jiff::Timestamp;
use tokio::{sync::mpsc, time::Instant};

use super::{
    Generation, REQUEST_TIMEOUT, Request, Unit,
    ledger::Ledger,
    producer::TransactionalProducer,
    queue::{Placed, Refusals, count_fitting},
};
use crate::{
    kafka::{Error, Fault},
    model::{StoredOffset, TopicPartition},
};

/// A write begins no further unit after this long, so that its commit comes in good time.
const WRITE_TIME: Duration = Duration::from_secs(1);

pub struct Worker {
    producer: TransactionalProducer,
    ledger: Ledger,
    /// The open transaction does not have what the ledger has.
    must_write_again: bool,
    /// Writing the ledger's records again could commit them twice.
    unknown_outcome: Option<Error>,
}

impl Worker {
    pub fn new(producer: TransactionalProducer) -> Self {
        Self {
            producer,
            ledger: Ledger::default(),
            must_write_again: false,
            unknown_outcome: None,
        }
    }

    pub async fn run(mut self, mut requests: mpsc::Receiver<Request>) {
        while let Some(request) = requests.recv().await {
            let must_abort = match request {
                Request::Write(units, reply) => {
                    let (outcomes, must_abort) = self.write(units).await;
                    reply.send(outcomes).ok();
                    must_abort
                }
                Request::Keep(is_kept) => self.ledger.keep(&is_kept),
                Request::Commit(generation, offsets, reply) => {
                    let outcome = self.commit(&generation, &offsets).await;
                    let has_failed = outcome.is_err();
                    reply.send(outcome).ok();
                    has_failed
                }
                Request::Abort => {
                    self.ledger.on_ended();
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
        let deferred = || Err(Fault::Deferred.because("the link to Kafka has no room for it yet"));
        // Waiting here would hold up the commit of what is written already.
        if self.producer.throttled_until().is_some() {
            return (vec![deferred(); units.len()], false);
        }
        let sizes = Vec::from_iter(units.iter().map(Vec::len));
        let mut records = place(units);
        let mut refusals = Refusals::new();
        let written = self.write_some(&records, &mut refusals).await;
        let must_abort = written.is_err() || refusals.keys().any(|&unit| sizes[unit] > 1);
        let count = *written.as_ref().unwrap_or(&0);
        let first_deferred = records.get(count).map_or(sizes.len(), |placed| placed.unit);
        records.truncate(count);
        records.retain(|placed| !refusals.contains_key(&placed.unit));
        self.ledger.on_written(records);
        let outcome = |unit| match (refusals.remove(&unit), &written) {
            (Some(refusal), _) => Err(refusal),
            (_, Err(error)) if error.fault == Fault::UnknownTopic => Err(error.clone()),
            (_, Err(error)) => Err(Fault::Retriable.because(&error.message)),
            _ if unit < first_deferred => Ok(()),
            _ => deferred(),
        };
        ((0..sizes.len()).map(outcome).collect(), must_abort)
    }

    /// Writes the first units, for as long as the link carries them without delay. Returns how many
    /// records those have.
    async fn write_some(
        &mut self,
        records: &[Placed],
        refusals: &mut Refusals,
    ) -> Result<usize, Error> {
        self.write_again().await?;
        let began = Instant::now();
        let mut count = 0;
        while count < records.len() {
            let rest = &records[count..];
            let next = &rest[..count_fitting(rest, self.producer.round_bytes())];
            self.producer.append(next, refusals).await?;
            count += next.len();
            if began.elapsed() >= WRITE_TIME || self.producer.throttled_until().is_some() {
                break;
            }
        }
        Ok(count)
    }

    async fn write_again(&mut self) -> Result<(), Error> {
        if let Some(error) = &self.unknown_outcome {
            return Err(error.clone());
        } else if !std::mem::take(&mut self.must_write_again) {
            return Ok(());
        }
        let lost = |error: Error| Fault::TransactionLost.because(error.message);
        for records in self.ledger.kept() {
            let mut refusals = Refusals::new();
            let written = self.producer.append(records, &mut refusals).await;
            match (refusals.into_values().next(), written) {
                (Some(refusal), _) => return Err(lost(refusal)),
                (_, Err(error)) if error.fault == Fault::UnknownTopic => return Err(lost(error)),
                (_, written) => written?,
            }
        }
        Ok(())
    }

    async fn commit(
        &mut self,
        generation: &Generation,
        offsets: &[(TopicPartition, StoredOffset)],
    ) -> Result<(), Error> {
        self.write_again().await?;
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let outcome = self.producer.commit(generation, offsets, deadline).await;
        match &outcome {
            Ok(()) => self.ledger.on_ended(),
            Err(error) if error.fault == Fault::OutcomeUnknown => {
                self.unknown_outcome = Some(error.clone());
            }
            Err(_) => {}
        }
        outcome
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
