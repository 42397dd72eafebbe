//! Turns a position into offsets.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::{
    kafka::{Admin, Error},
    model::{Isolation, Partition, Position},
};

/// A time after the last record means the end. A partition whose leader did not answer is left out.
pub async fn offsets_at(
    admin: &Admin,
    partitions: &[Partition],
    position: Position,
    isolation: Isolation,
    deadline: Instant,
) -> Result<BTreeMap<Partition, i64>, Error> {
    // The ends come first: a record that arrives between the two calls must not be skipped.
    let ends = match position {
        Position::Time(_) => {
            (admin.offsets(partitions, Position::Latest, isolation, deadline)).await?
        }
        _ => BTreeMap::new(),
    };
    let found = (admin.offsets(partitions, position, isolation, deadline)).await?;
    let or_end = |(partition, offset): (Partition, Option<i64>)| {
        let offset = offset.or_else(|| *ends.get(&partition)?)?;
        Some((partition, offset))
    };
    Ok(found.into_iter().filter_map(or_end).collect())
}
