//! Looks up where a Seek leads, and refuses an offset that is outside its log.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::{
    groups::{all_offsets_at, all_watermarks},
    kafka::{Admin, Watermarks},
    model::{FetchPosition, Isolation, Problem, Reason, TopicPartition},
    session::api::Seek,
};

/// The client's later commands wait meanwhile.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);

/// An offset for each of `partitions`.
pub async fn resolve_seek(
    admin: &Admin,
    seek: &Seek,
    partitions: &[TopicPartition],
    isolation: Isolation,
) -> Result<BTreeMap<TopicPartition, FetchPosition>, Problem> {
    let deadline = Instant::now() + LOOKUP_TIMEOUT;
    let offsets = match *seek {
        _ if partitions.is_empty() => return Ok(BTreeMap::new()),
        Seek::OffsetSpec(offset_spec, _) => {
            return all_offsets_at(admin, partitions, offset_spec, isolation, deadline).await;
        }
        Seek::Offsets(ref offsets) => offsets,
    };
    let check = |(partition, log): (TopicPartition, Watermarks)| {
        let position = offsets[&partition].position;
        let offset = position.offset;
        if !(log.log_start_offset..=log.high_watermark).contains(&offset) {
            return Err(Reason::OffsetOutOfRange.because(format!(
                "offset {offset} is outside {partition}, which runs from {} to {}",
                log.log_start_offset, log.high_watermark
            )));
        }
        Ok((partition, position.or_epoch(log.leader_epoch)))
    };
    all_watermarks(admin, partitions, deadline)
        .await?
        .into_iter()
        .map(check)
        .collect()
}
