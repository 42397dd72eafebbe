//! Resolves `Open.end` and `Open.last`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use rangemap::RangeSet;
use tokio::time::Instant;

use crate::{
    kafka::{self, Admin, FetchMode, Readers, Watermarks},
    model::{FetchPosition, Isolation, OffsetSpec, Reason, TopicPartition},
    session::api::{End, Notice},
};

/// A client's clock may be this far ahead of ours when it means "now".
const CLOCK_SKEW_MS: i64 = 5_000;
/// Each further look back is this much longer.
const GROWTH: i64 = 4;

type Logs = BTreeMap<TopicPartition, Watermarks>;

/// Never beyond what can be read now. Leaves out a partition whose leader did not answer.
pub async fn end_offsets(
    admin: &Admin,
    end: Option<&End>,
    logs: &Logs,
    isolation: Isolation,
    deadline: Instant,
) -> Result<BTreeMap<TopicPartition, i64>, kafka::Error> {
    let found = match end {
        Some(&End::At(offset_spec)) => {
            let partitions = Vec::from_iter(logs.keys().cloned());
            (admin.offsets_at(&partitions, offset_spec, isolation, deadline)).await?
        }
        _ => BTreeMap::new(),
    };
    let end_of = |(partition, log): (&TopicPartition, &Watermarks)| {
        let asked = match end {
            Some(End::At(_)) => Some(found.get(partition)?.offset),
            Some(End::Offsets(offsets)) => offsets.get(partition).map(|end| end.position.offset),
            None => None,
        };
        Some((
            partition.clone(),
            log.end(isolation).min(asked.unwrap_or(i64::MAX)),
        ))
    };
    Ok(logs.iter().filter_map(end_of).collect())
}

/// A batch job must not take a session that stopped short for one that reached its end.
pub fn end_notice(end: &End, logs: &Logs, isolation: Isolation) -> Option<Notice> {
    match end {
        &End::At(OffsetSpec::Time(millis)) => {
            let message =
                "`end` is in the future, so the session stops at the partitions' present ends";
            (millis > Timestamp::now().as_millisecond() + CLOCK_SKEW_MS)
                .then(|| Notice::general(Reason::EndNotInLog.because(message)))
        }
        End::At(_) => None,
        End::Offsets(offsets) => {
            let mut short = offsets.iter().filter_map(|(partition, end)| {
                let present = logs.get(partition)?.end(isolation);
                (present < end.position.offset).then_some((partition, present, end.position.offset))
            });
            let (partition, present, asked) = short.next()?;
            let others = match short.count() {
                0 => String::new(),
                count => format!("; {count} more stop short too"),
            };
            let problem = Reason::EndNotInLog.because(format!(
                "{partition} stops at its present end of {present}, short of {asked}{others}"
            ));
            Some(Notice::on_partition(partition, Some(present), problem))
        }
    }
}

/// Where the last `count` records before each end begin. It reads them, since transaction markers,
/// aborted records and compaction leave offsets that hold none.
pub async fn last_records(
    readers: &Readers,
    count: usize,
    ends: &BTreeMap<TopicPartition, i64>,
    logs: &Logs,
    isolation: Isolation,
) -> Result<BTreeMap<TopicPartition, FetchPosition>, kafka::Error> {
    let mut starts = BTreeMap::new();
    // For each, how many are still to be found, and before which offset.
    let mut open =
        BTreeMap::from_iter(ends.iter().map(|(name, &end)| (name.clone(), (count, end))));
    let mut span = count as i64 + 1;
    while !open.is_empty() {
        let ranges = BTreeMap::from_iter(open.iter().map(|(name, &(_, end))| {
            let first = logs[name].log_start_offset;
            (
                name.clone(),
                end.saturating_sub(span).max(first)..end.max(first),
            )
        }));
        let mut found = BTreeMap::<_, LastOffsets>::new();
        let mut scan = readers.scan(FetchMode::Backlog, isolation, &ranges);
        while let Some(records) = scan.next().await? {
            for (name, record) in records {
                let missing = open[&name].0;
                (found.entry(name).or_default()).push(record.position.offset, missing);
            }
        }
        for (name, range) in ranges {
            let offsets = found.remove(&name).unwrap_or_default();
            let (missing, log) = (open[&name].0 - offsets.count, logs[&name]);
            if missing > 0 && range.start > log.log_start_offset {
                open.insert(name, (missing, range.start));
                continue;
            }
            let first = offsets.first().filter(|_| missing == 0);
            open.remove(&name);
            starts.insert(name, log.position(first.unwrap_or(range.start)));
        }
        span = span.saturating_mul(GROWTH);
    }
    Ok(starts)
}

/// As runs, so that a log without gaps takes no memory for each record.
#[derive(Default)]
struct LastOffsets {
    runs: RangeSet<i64>,
    count: usize,
}

impl LastOffsets {
    fn first(&self) -> Option<i64> {
        self.runs.first().map(|run| run.start)
    }

    fn push(&mut self, offset: i64, most: usize) {
        self.runs.insert(offset..offset + 1);
        match self.first().filter(|_| self.count == most) {
            Some(first) => self.runs.remove(first..first + 1),
            None => self.count += 1,
        }
    }
}
