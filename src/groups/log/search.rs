//! Searches a group's part of the offsets log, from its end backwards.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::{Decoded, LogEntry, decode, head, partitions, reader};
use crate::{
    groups::retry::all_watermarks,
    kafka::{Admin, FetchMode, Readers},
    model::{Isolation, Problem, offsets_partition},
};

/// The offsets that the first look covers. Each further one covers `GROWTH` times as many.
const FIRST_SPAN: i64 = 256;
const GROWTH: i64 = 4;

/// For each of `keys`, the last value that `pick` finds in the group's entries, if there is one.
pub async fn find_last<K: Ord, V>(
    admin: &Admin,
    readers: &Readers,
    group: &str,
    mut keys: BTreeSet<K>,
    pick: impl Fn(LogEntry) -> Option<(K, V)>,
    deadline: Instant,
) -> Result<BTreeMap<K, V>, Problem> {
    let count = partitions(admin, deadline).await?.len() as i32;
    let log = [reader::partition(offsets_partition(group, count))];
    let bounds = all_watermarks(admin, &log, deadline).await?[&log[0]];
    let (mut end, mut span) = (bounds.high_watermark, FIRST_SPAN);
    let mut found = BTreeMap::new();
    while !keys.is_empty() && end > bounds.log_start_offset {
        let start = (end - span).max(bounds.log_start_offset);
        let range = BTreeMap::from([(log[0].clone(), start..end)]);
        // An open transaction must not hide the records after it.
        let mut scan = readers.scan(FetchMode::Backlog, Isolation::ReadUncommitted, &range);
        while let Some(records) = scan.next().await? {
            for (_, record) in records {
                let key = (record.key()).filter(|key| head(key).1.as_deref() == Some(group));
                if let Some(Decoded::Entry(entry)) = key.and_then(|key| decode(key, record.value()))
                {
                    found.extend(pick(entry).filter(|(key, _)| keys.contains(key)));
                }
            }
        }
        keys.retain(|key| !found.contains_key(key));
        (end, span) = (start, span.saturating_mul(GROWTH));
    }
    Ok(found)
}
