//! Turns a position into offsets.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::{
    kafka::{Admin, Error},
    model::{Isolation, OffsetSpec, TopicPartition},
};

/// A time after the last record means the end. A partition whose leader did not answer is left out.
pub async fn offsets_at(
    admin: &Admin,
    partitions: &[TopicPartition],
    offset_spec: OffsetSpec,
    isolation: Isolation,
    deadline: Instant,
) -> Result<BTreeMap<TopicPartition, i64>, Error> {
    // The ends come first: a record that arrives between the two calls must not be skipped.
    let ends = match offset_spec {
        OffsetSpec::Time(_) => {
            (admin.offsets(partitions, OffsetSpec::Latest, isolation, deadline)).await?
        }
        _ => BTreeMap::new(),
    };
    let found = (admin.offsets(partitions, offset_spec, isolation, deadline)).await?;
    let or_end = |(partition, offset): (TopicPartition, Option<i64>)| {
        let offset = offset.or_else(|| *ends.get(&partition)?)?;
        Some((partition, offset))
    };
    Ok(found.into_iter().filter_map(or_end).collect())
}
