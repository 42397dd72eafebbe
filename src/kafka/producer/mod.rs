//! Writes records for all callers, so that one caller's bad record fails no other record.
//!
//! A broker refuses a whole batch for one record, and librdkafka neither splits a batch nor keeps
//! callers apart. So batches are sized for the topic, and records that its settings forbid are
//! never sent. If a batch is refused all the same, its records are tried again one by one.
//!
//! Invariant: a record is never written after a later one of its call and partition.

mod clients;
mod reports;
mod topic_config;

use std::{collections::HashSet, sync::Arc, time::Duration};

use clients::Clients;
use itertools::Itertools;
use jiff::Timestamp;
pub use reports::Produced;
use tokio::{sync::Semaphore, time::Instant};
use topic_config::{TopicConfig, TopicConfigs};

use super::{Admin, Error, Fault, Settings, settings::Batching};
use crate::{
    backoff::Backoff,
    model::{
        NewRecord, Topic, config_command,
        limits::{MIB, SMALL_RECORD_BYTES},
    },
};

const SMALL_CALL_BYTES: usize = 16 * 1024;
/// How much of large failed records librdkafka may compress at once, into buffers that the memory
/// budget does not count. A larger write goes alone.
const COPIED_BYTES: usize = 16 * MIB;
/// How long a call waits for a broker that throttles it with an error.
const THROTTLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Producer {
    settings: Settings,
    clients: Clients,
    configs: Arc<TopicConfigs>,
    /// One permit for each of [`COPIED_BYTES`].
    copies: Arc<Semaphore>,
}

impl Producer {
    pub fn new(settings: Settings, admin: Admin) -> Self {
        Self {
            clients: Clients::new(settings.clone()),
            configs: Arc::new(TopicConfigs::new(admin)),
            copies: Arc::new(Semaphore::new(COPIED_BYTES)),
            settings,
        }
    }

    /// One outcome for each record, in order.
    pub async fn produce(
        &self,
        topic: Topic,
        records: Vec<NewRecord>,
    ) -> Result<Vec<Produced>, Error> {
        self.write(&topic, &records.into()).await
    }

    /// Like [`Producer::produce`], but a record that is too large is compressed and written last.
    /// A topic's limit applies after compression, so its records can be far larger than that.
    pub async fn produce_compressing(
        &self,
        topic: Topic,
        records: Vec<NewRecord>,
    ) -> Result<Vec<Produced>, Error> {
        let sizes = records.iter().map(NewRecord::payload_bytes);
        let large: usize = sizes.filter(|&bytes| bytes > SMALL_RECORD_BYTES).sum();
        let _turn = self
            .copies
            .acquire_many(large.min(COPIED_BYTES) as u32)
            .await;
        let records: Arc<[NewRecord]> = records.into();
        let mut outcomes = self.write(&topic, &records).await?;
        let is_too_large = |&index: &usize| {
            match outcomes[index].error().map(|error| error.fault) {
                Some(Fault::TooLarge) => true,
                // The usual producer's queue may be smaller than this one record.
                Some(Fault::QueueFull) => records[index].payload_bytes() > COPIED_BYTES,
                _ => false,
            }
        };
        let too_large = Vec::from_iter((0..records.len()).filter(is_too_large));
        let batching = Batching::SingleCompressed;
        self.retry(batching, &topic, &records, &too_large, &mut outcomes)
            .await;
        Ok(outcomes)
    }

    /// Refuses a compacted topic for retries and dead letters, of which many may share a key.
    pub async fn check_keeps_copies(&self, topic: &Topic) -> Result<(), Error> {
        if self.configs.recent(topic).await.is_compacted
            && self.configs.fresh(topic).await.is_compacted
        {
            return Err(Fault::Refused.because(format!(
                "it is compacted, which would delete records that share a key; to mend it: {}",
                config_command(&topic.name, "cleanup.policy=delete")
            )));
        }
        Ok(())
    }

    async fn write(
        &self,
        topic: &Topic,
        records: &Arc<[NewRecord]>,
    ) -> Result<Vec<Produced>, Error> {
        let (config, refusals) = self.check(topic, records).await;
        let allowed = Vec::from_iter((0..records.len()).filter(|&index| refusals[index].is_none()));
        let batching = config.batching();
        let mut sent = self
            .clients
            .send(batching, topic, records, &allowed)
            .await?
            .into_iter();
        let outcome =
            |refusal: Option<Error>| refusal.map(Produced::refused).or_else(|| sent.next());
        let mut outcomes = Vec::from_iter(refusals.into_iter().filter_map(outcome));
        (self.outlast_throttle(batching, topic, records, &mut outcomes)).await;

        let refused = batch_refusals(batching, records, &outcomes);
        if !refused.is_empty() {
            self.configs.note_refused_batch(topic).await;
            let retriable = not_overtaken(&refused, &outcomes);
            self.retry(Batching::Single, topic, records, &retriable, &mut outcomes)
                .await;
        }
        Ok(outcomes)
    }

    /// Why the topic would refuse each record. No record is refused by settings that are old.
    async fn check(
        &self,
        topic: &Topic,
        records: &[NewRecord],
    ) -> (TopicConfig, Vec<Option<Error>>) {
        let compresses = self.settings.kafka_config().codec().is_some();
        let check = |config: TopicConfig| {
            let now_ms = Timestamp::now().as_millisecond();
            let refusal = |record| config.check(&topic.name, record, compresses, now_ms).err();
            (config, Vec::from_iter(records.iter().map(refusal)))
        };
        // Records that overtake a refused batch cannot be put right, and large calls span batches.
        let bytes: usize = records.iter().map(NewRecord::payload_bytes).sum();
        let config = match bytes > SMALL_CALL_BYTES {
            true => self.configs.fresh(topic).await,
            false => self.configs.recent(topic).await,
        };
        match check(config) {
            (_, refusals) if refusals.iter().any(Option::is_some) => {
                check(self.configs.fresh(topic).await)
            }
            checked => checked,
        }
    }

    async fn retry(
        &self,
        batching: Batching,
        topic: &Topic,
        records: &Arc<[NewRecord]>,
        indexes: &[usize],
        outcomes: &mut [Produced],
    ) {
        (self.send_again(batching, topic, records, indexes, outcomes)).await;
        (self.outlast_throttle(batching, topic, records, outcomes)).await;
    }

    /// Resends throttled records, which librdkafka does not retry. A record fails as retriable if it
    /// is still throttled at the end, or if a later record of its partition may have been written.
    async fn outlast_throttle(
        &self,
        batching: Batching,
        topic: &Topic,
        records: &Arc<[NewRecord]>,
        outcomes: &mut [Produced],
    ) {
        let deadline = Instant::now() + THROTTLE_TIMEOUT;
        let is_throttled = |outcome: &Produced| outcome.error().is_some_and(Error::throttles_write);
        if !outcomes.iter().any(is_throttled) {
            return;
        }
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
        // The first attempt sends nothing, so that a delay comes before the first resend.
        let attempts = backoff.retry_with(
            (&mut *outcomes, Vec::new()),
            || deadline,
            |()| true,
            |(outcomes, due)| async move {
                if !due.is_empty() {
                    (self.send_again(batching, topic, records, &due, outcomes)).await;
                }
                let throttled = Vec::from_iter(outcomes.iter().positions(is_throttled));
                let due = not_overtaken(&throttled, outcomes);
                let finished = due.is_empty().then_some(()).ok_or(());
                ((outcomes, due), finished)
            },
        );
        attempts.await.ok();
        for outcome in outcomes {
            if let Produced::Failed { error, .. } = outcome
                && error.throttles_write()
            {
                error.fault = Fault::Retriable;
            }
        }
    }

    /// A record that cannot be sent again keeps its outcome.
    async fn send_again(
        &self,
        batching: Batching,
        topic: &Topic,
        records: &Arc<[NewRecord]>,
        indexes: &[usize],
        outcomes: &mut [Produced],
    ) {
        // Each goes to the partition that it had, which is where its order was checked.
        let pin = |&index: &usize| NewRecord {
            partition: outcomes[index].partition().or(records[index].partition),
            ..records[index].clone()
        };
        let pinned = indexes.iter().map(pin).collect();
        let all = Vec::from_iter(0..indexes.len());
        let retried = self.clients.send(batching, topic, &pinned, &all).await;
        for (&index, outcome) in indexes.iter().zip(retried.into_iter().flatten()) {
            outcomes[index] = outcome;
        }
    }
}

/// The records that a broker refused, and that may have shared their batch with the culprit.
fn batch_refusals(batching: Batching, records: &[NewRecord], outcomes: &[Produced]) -> Vec<usize> {
    let may_share_batch = |&index: &usize| match &outcomes[index] {
        Produced::Failed {
            error,
            maybe_written: false,
            partition: Some(_),
        } => {
            matches!(
                error.fault,
                Fault::TooLarge | Fault::Refused | Fault::Corrupt
            ) && records[index].payload_bytes() < batching.max_bytes()
        }
        _ => false,
    };
    (0..records.len()).filter(may_share_batch).collect()
}

/// Those of `indexes` that no later record of their partition may have been written ahead of.
fn not_overtaken(indexes: &[usize], outcomes: &[Produced]) -> Vec<usize> {
    let mut written = HashSet::new();
    let mut free = Vec::new();
    for (index, outcome) in outcomes.iter().enumerate().rev() {
        if !matches!(
            outcome,
            Produced::Failed {
                maybe_written: false,
                ..
            }
        ) {
            written.insert(outcome.partition());
        } else if !written.contains(&outcome.partition()) && indexes.binary_search(&index).is_ok() {
            free.push(index);
        }
    }
    free.reverse();
    free
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_record_is_not_retried_behind_a_later_one_of_its_partition() {
        let failed = |partition, maybe_written| Produced::Failed {
            error: Fault::Refused.because(""),
            maybe_written,
            partition: Some(partition),
        };
        let written = |partition| Produced::Written {
            partition,
            offset: None,
        };
        let outcomes = [
            failed(0, false),
            failed(1, false),
            failed(2, false),
            written(0),
            failed(2, true),
            failed(0, false),
        ];
        assert_eq!(not_overtaken(&[0, 1, 2, 5], &outcomes), [1, 5]);
    }
}
