//! Sums up some or all of a group's partitions.

use std::time::Duration;

use super::{
    Row, Status,
    dead_letters::DeadShare,
    report::{GroupLag, LastKnown},
    status::Diagnosis,
};
use crate::model::Filter;

pub struct Totals<'a> {
    pub rows: Vec<&'a Row>,
    pub status: Status,
    pub last_known: LastKnown,
    pub lag: Option<i64>,
    pub dead_share: Option<DeadShare>,
    pub unknown_partitions: usize,
    pub max_time_lag: Option<Duration>,
    /// Offsets a second, consumed and produced.
    pub rates: Option<(f64, f64)>,
}

impl<'a> Totals<'a> {
    pub fn of(group: &'a GroupLag, topics: Option<&Filter>) -> Self {
        Self::of_rows(group, |row| {
            topics.is_none_or(|topics| topics.matches(&row.reading.partition.topic))
        })
    }

    pub fn of_rows(group: &'a GroupLag, is_wanted: impl Fn(&&Row) -> bool) -> Self {
        let rows: Vec<_> = group.rows.iter().filter(is_wanted).collect();
        let counted = || rows.iter().filter(|row| !row.is_ignored);
        let if_none_counts = rows
            .iter()
            .map(|row| row.status)
            .min()
            .unwrap_or(Status::Unknown);
        let all_rates: Option<Vec<_>> = counted().map(|row| row.rates).collect();
        Self {
            status: counted()
                .map(|row| row.status)
                .max()
                .unwrap_or(if_none_counts),
            last_known: LastKnown {
                status: (counted().filter_map(|row| row.last_known.status).max())
                    .or(Some(if_none_counts)
                        .filter(|&status| status == Status::Ok && counted().next().is_none())),
                diagnosis: rows.iter().filter_map(|row| row.last_known.diagnosis).max(),
                time_lag: counted().filter_map(|row| row.last_known.time_lag).max(),
            },
            lag: rows
                .iter()
                .filter_map(|row| row.lag())
                .reduce(i64::saturating_add),
            dead_share: group.dead_share,
            unknown_partitions: rows.iter().filter(|row| row.lag().is_none()).count(),
            // Zero for the partitions that are known would pass for "caught up".
            max_time_lag: (counted().filter_map(|row| row.time_lag).max()).filter(|time_lag| {
                !time_lag.is_zero() || counted().all(|row| row.time_lag.is_some())
            }),
            rates: all_rates
                .and_then(|rates| rates.into_iter().reduce(|a, b| (a.0 + b.0, a.1 + b.1))),
            rows,
        }
    }

    pub(super) fn counted(&self) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().copied().filter(|row| !row.is_ignored)
    }

    pub fn waiting_retries(&self) -> i64 {
        self.rows
            .iter()
            .map(|row| row.reading.progress().waiting)
            .sum()
    }

    /// In milliseconds since 1970.
    pub fn next_retry_ms(&self) -> Option<i64> {
        (self
            .rows
            .iter()
            .filter_map(|row| row.reading.progress().next_due_ms))
        .min()
    }

    /// Unset unless it is behind, and gains by more than the noise of a steady pace.
    pub fn time_to_catch_up(&self) -> Option<Duration> {
        let (consumed, produced) = self.rates.filter(|(out, into)| *out > into * 1.05)?;
        let behind = self
            .counted()
            .filter(|row| row.time_lag != Some(Duration::ZERO));
        let unread: i64 = behind.filter_map(Row::unread).sum();
        let seconds = unread as f64 / (consumed - produced);
        Duration::try_from_secs_f64(seconds)
            .ok()
            .filter(|_| unread > 0)
    }

    /// The partition with the gravest diagnosis.
    pub fn worst(&self) -> Option<(&'a Row, Diagnosis)> {
        let rows = self.rows.iter().rev();
        let diagnosed = rows.filter_map(|&row| Some((row, row.last_known.diagnosis?)));
        diagnosed.max_by_key(|&(row, diagnosis)| (diagnosis, row.unread()))
    }

    /// Whether alerts can go by it.
    pub fn is_judged(&self) -> bool {
        (self.last_known.status).is_some_and(|status| status != Status::Unknown)
    }
}
