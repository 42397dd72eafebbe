//! Looks up the bounds of partitions' logs, and the offsets at a time.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::Admin;
use crate::{
    kafka::{Error, Fault},
    model::{FetchPosition, Isolation, OffsetSpec, TopicPartition},
};

/// A partition whose leader did not answer is left out.
type Found<T> = Result<BTreeMap<TopicPartition, T>, Error>;

impl Admin {
    /// A time after the last record means the end.
    pub async fn offsets_at(
        &self,
        partitions: &[TopicPartition],
        offset_spec: OffsetSpec,
        isolation: Isolation,
        deadline: Instant,
    ) -> Found<FetchPosition> {
        let list = |offset_spec| self.offsets(partitions, offset_spec, isolation, deadline);
        // The ends come first: a record that arrives between the two calls must not be skipped.
        let ends = match offset_spec {
            OffsetSpec::Time(_) => list(OffsetSpec::Latest).await?,
            _ => BTreeMap::new(),
        };
        let or_end = |(partition, offset): (_, Option<_>)| {
            let offset = offset.or_else(|| *ends.get(&partition)?)?;
            Some((partition, offset))
        };
        let found = list(offset_spec).await?;
        Ok(found.into_iter().filter_map(or_end).collect())
    }

    pub async fn watermarks(
        &self,
        partitions: &[TopicPartition],
        deadline: Instant,
    ) -> Found<Watermarks> {
        Watermarks::collect(|spec, isolation| {
            self.offsets_at(partitions, spec, isolation, deadline)
        })
        .await
    }
}

/// Fails as retriable if one of `partitions` was left out.
pub fn require_all<T>(partitions: &[TopicPartition], found: Found<T>) -> Found<T> {
    let found = found?;
    match partitions.iter().find(|name| !found.contains_key(name)) {
        Some(silent) => Err(Fault::Retriable.because(format!("no leader answers for {silent}"))),
        None => Ok(found),
    }
}

/// The bounds of a partition's log.
#[derive(Clone, Copy, Debug)]
pub struct Watermarks {
    pub log_start_offset: i64,
    /// The end, before any open transaction.
    pub last_stable_offset: i64,
    pub high_watermark: i64,
    /// Of the leader that gave the high watermark.
    pub leader_epoch: Option<i32>,
}

impl Watermarks {
    /// For an offset within the log.
    pub fn position(&self, offset: i64) -> FetchPosition {
        FetchPosition {
            offset,
            leader_epoch: self.leader_epoch,
        }
    }

    /// Where a consumer with this isolation level finds the end.
    pub fn end(&self, isolation: Isolation) -> i64 {
        match isolation {
            Isolation::ReadCommitted => self.last_stable_offset,
            Isolation::ReadUncommitted => self.high_watermark,
        }
    }

    /// Leaves out a partition that is missing from any answer of `list`.
    pub async fn collect<F: Future<Output = Found<FetchPosition>>>(
        list: impl Fn(OffsetSpec, Isolation) -> F,
    ) -> Found<Self> {
        let (starts, stable_ends, ends) = tokio::try_join!(
            list(OffsetSpec::Earliest, Isolation::ReadUncommitted),
            list(OffsetSpec::Latest, Isolation::ReadCommitted),
            list(OffsetSpec::Latest, Isolation::ReadUncommitted),
        )?;
        let combine = |(partition, start): (TopicPartition, FetchPosition)| {
            // The three answers are from slightly different moments.
            let (end, stable_end) = ends.get(&partition).zip(stable_ends.get(&partition))?;
            let high_watermark = start.offset.max(end.offset);
            let watermarks = Self {
                log_start_offset: start.offset,
                last_stable_offset: stable_end.offset.clamp(start.offset, high_watermark),
                high_watermark,
                leader_epoch: end.leader_epoch,
            };
            Some((partition, watermarks))
        };
        Ok(starts.into_iter().filter_map(combine).collect())
    }
}
