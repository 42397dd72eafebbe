//! Reads dead-letter topics, writes an operator's dead letter, and replays dead letters.

mod replay;
mod route;
mod selection;

use std::{collections::BTreeMap, ops::Range, sync::Arc};

pub use route::Route;
use selection::Selected;
pub use selection::Selection;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::{ADMIN_TIMEOUT, Groups, all_offsets_at, topics};
use crate::{
    kafka::{Producer, Readers},
    model::{
        FailedRecord, Isolation, NewRecord, OffsetSpec, Problem, Reason, Topic, TopicName,
        TopicPartition, dead_letter, limits,
    },
};

const ISOLATION: Isolation = Isolation::ReadCommitted;

type Ranges = BTreeMap<TopicPartition, Range<i64>>;

#[derive(Clone)]
pub struct DeadLetters {
    groups: Groups,
    readers: Readers,
    producer: Producer,
    permits: Arc<Semaphore>,
}

impl DeadLetters {
    pub fn new(groups: Groups, readers: Readers, producer: Producer) -> Self {
        let permits = Arc::new(Semaphore::new(limits::DEAD_LETTER_SCANS));
        Self {
            groups,
            readers,
            producer,
            permits,
        }
    }

    /// Hold it for as long as a listing or a replay runs.
    pub fn acquire_permit(&self) -> Result<OwnedSemaphorePermit, Problem> {
        self.permits.clone().try_acquire_owned().map_err(|_| {
            Reason::TooManyWatches.because(format!(
                "this instance has its limit of {} listings and replays of dead letters",
                limits::DEAD_LETTER_SCANS
            ))
        })
    }

    pub async fn topic(&self, name: &TopicName) -> Result<Topic, Problem> {
        let catalog = topics(&self.groups.watcher, Instant::now() + ADMIN_TIMEOUT).await?;
        catalog
            .require(&TopicPartition::new(name.clone(), 0))
            .cloned()
    }

    pub async fn add(
        &self,
        topic: Topic,
        group: &str,
        failed: &FailedRecord,
    ) -> Result<(), Problem> {
        let copy = dead_letter::write(failed, Some(group), &topic.name);
        self.write(topic, vec![copy], Reason::DeadLetterFailed)
            .await
    }

    async fn write(
        &self,
        topic: Topic,
        records: Vec<NewRecord>,
        reason: Reason,
    ) -> Result<(), Problem> {
        let name = topic.name.clone();
        let outcomes = match self.producer.check_keeps_copies(&topic).await {
            Ok(()) => self.producer.produce_compressing(topic, records).await,
            Err(error) => Err(error),
        };
        let error = outcomes.map_or_else(Some, |outcomes| {
            outcomes.iter().find_map(|one| one.error().cloned())
        });
        error.map_or(Ok(()), |error| {
            Err(reason.because(format!("topic {name} did not store a record: {error}")))
        })
    }

    async fn ranges(
        &self,
        topic: &Topic,
        start: OffsetSpec,
        end: OffsetSpec,
    ) -> Result<Ranges, Problem> {
        let partitions = &Vec::from_iter(topic.partitions());
        let (admin, deadline) = (&self.groups.admin, Instant::now() + ADMIN_TIMEOUT);
        let find =
            |offset_spec| all_offsets_at(admin, partitions, offset_spec, ISOLATION, deadline);
        let (starts, ends) = tokio::try_join!(find(start), find(end))?;
        let range = |name: &TopicPartition| (name.clone(), starts[name].offset..ends[name].offset);
        Ok(partitions.iter().map(range).collect())
    }
}
