//! Looks up where a Seek leads, and refuses an offset that is outside its log.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::Seek;
use crate::{
    groups::{offsets_at, retry_until},
    kafka::{Admin, Fault},
    model::{Isolation, OffsetSpec, Problem, Reason, TopicPartition},
};

/// The client's later commands wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(4);

/// An offset for each of `partitions`.
pub async fn locate(
    admin: &Admin,
    seek: &Seek,
    partitions: &[TopicPartition],
    isolation: Isolation,
) -> Result<BTreeMap<TopicPartition, i64>, Problem> {
    let at = |offset_spec, isolation| {
        retry_until(Instant::now() + PATIENCE, move |deadline| async move {
            let found = offsets_at(admin, partitions, offset_spec, isolation, deadline).await?;
            match partitions.iter().find(|it| !found.contains_key(it)) {
                Some(silent) => {
                    Err(Fault::Retriable.because(format!("no leader answers for {silent}")))
                }
                None => Ok(found),
            }
        })
    };
    let offsets = match seek {
        _ if partitions.is_empty() => return Ok(BTreeMap::new()),
        Seek::OffsetSpec(offset_spec, _) => return at(*offset_spec, isolation).await,
        Seek::Offsets(offsets) => offsets,
    };
    let (firsts, ends) = tokio::try_join!(
        at(OffsetSpec::Earliest, isolation),
        at(OffsetSpec::Latest, Isolation::ReadUncommitted)
    )?;
    let bounds = firsts.into_values().zip(ends.into_values());
    (offsets.iter().zip(bounds))
        .map(|((partition, resume), (first, end))| match resume.offset {
            offset if (first..=end).contains(&offset) => Ok((partition.clone(), offset)),
            offset => Err(Reason::OffsetOutOfRange.because(format!(
                "offset {offset} is outside {partition}, which runs from {first} to {end}"
            ))),
        })
        .collect()
}
