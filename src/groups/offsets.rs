//! Looks up offsets in partitions' logs, with ListOffsets.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::{
    kafka::{Admin, Error},
    model::{FetchPosition, Isolation, OffsetSpec, TopicPartition},
};

/// A time after the last record means the end. A partition whose leader did not answer is left out.
pub async fn offsets_at(
    admin: &Admin,
    partitions: &[TopicPartition],
    offset_spec: OffsetSpec,
    isolation: Isolation,
    deadline: Instant,
) -> Result<BTreeMap<TopicPartition, FetchPosition>, Error> {
    // The ends come first: a record that arrives between the two calls must not be skipped.
    let ends = match offset_spec {
        OffsetSpec::Time(_) => {
            (admin.offsets(partitions, OffsetSpec::Latest, isolation, deadline)).await?
        }
        _ => BTreeMap::new(),
    };
    let found = (admin.offsets(partitions, offset_spec, isolation, deadline)).await?;
    let or_end = |(partition, offset): (TopicPartition, Option<FetchPosition>)| {
        let offset = offset.or_else(|| *ends.get(&partition)?)?;
        Some((partition, offset))
    };
    Ok(found.into_iter().filter_map(or_end).collect())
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
}

pub async fn watermarks(
    admin: &Admin,
    partitions: &[TopicPartition],
    deadline: Instant,
) -> Result<BTreeMap<TopicPartition, Watermarks>, Error> {
    watermarks_from(|offset_spec, isolation| {
        offsets_at(admin, partitions, offset_spec, isolation, deadline)
    })
    .await
}

/// Leaves out a partition that is missing from any answer of `list`.
pub async fn watermarks_from<
    F: Future<Output = Result<BTreeMap<TopicPartition, FetchPosition>, Error>>,
>(
    list: impl Fn(OffsetSpec, Isolation) -> F,
) -> Result<BTreeMap<TopicPartition, Watermarks>, Error> {
    let (starts, stable_ends, ends) = tokio::try_join!(
        list(OffsetSpec::Earliest, Isolation::ReadUncommitted),
        list(OffsetSpec::Latest, Isolation::ReadCommitted),
        list(OffsetSpec::Latest, Isolation::ReadUncommitted),
    )?;
    let combine = |(partition, start): (TopicPartition, FetchPosition)| {
        // The three answers are from slightly different moments.
        let end = ends.get(&partition)?;
        let high_watermark = start.offset.max(end.offset);
        let watermarks = Watermarks {
            log_start_offset: start.offset,
            last_stable_offset: stable_ends
                .get(&partition)?
                .offset
                .clamp(start.offset, high_watermark),
            high_watermark,
            leader_epoch: end.leader_epoch,
        };
        Some((partition, watermarks))
    };
    Ok(starts.into_iter().filter_map(combine).collect())
}
