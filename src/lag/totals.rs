//! Sums up some or all of a group's partitions, and says in a sentence how it is doing.

use std::time::Duration;

use super::{
    Row, Status,
    report::{GroupLag, LastKnown},
};
use crate::model::{Filter, format_duration};

pub struct Totals<'a> {
    pub rows: Vec<&'a Row>,
    pub status: Status,
    pub last_known: LastKnown,
    pub lag: Option<i64>,
    pub unknown_partitions: usize,
    pub max_time_lag: Option<Duration>,
    /// Offsets a second, consumed and produced.
    pub rates: Option<(f64, f64)>,
}

impl<'a> Totals<'a> {
    pub fn of(group: &'a GroupLag, topics: Option<&Filter>) -> Self {
        let is_wanted =
            |row: &&Row| topics.is_none_or(|topics| topics.matches(&row.reading.partition.topic));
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
                status: counted().filter_map(|row| row.last_known.status).max(),
                time_lag: counted().filter_map(|row| row.last_known.time_lag).max(),
            },
            lag: rows
                .iter()
                .filter_map(|row| row.lag())
                .reduce(i64::saturating_add),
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

    fn counted(&self) -> impl Iterator<Item = &'a Row> {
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

    pub fn explanation(&self) -> String {
        let affected: Vec<_> = self
            .counted()
            .filter(|row| row.status == self.status)
            .collect();
        let Some(worst) = affected
            .iter()
            .max_by_key(|row| (row.reading.log.is_err(), row.unread()))
        else {
            return "It has no offsets for a topic that it reads.".into();
        };
        let location = match (&worst.reading.partition, affected.len() - 1) {
            (partition, 0) => partition.to_string(),
            (partition, more) => format!("{partition} and {more} more"),
        };
        let sum =
            |of: fn(&Row) -> Option<i64>| affected.iter().filter_map(|row| of(row)).sum::<i64>();
        let oldest = affected.iter().filter_map(|row| row.time_lag).max();
        let age = oldest
            .map(|age| format!(", the oldest for {}", format_duration(age)))
            .unwrap_or_default();
        let waiting = format!("{} unread{age}", sum(Row::unread));
        match self.status {
            Status::Ok if oldest == Some(Duration::ZERO) => "It is caught up.".into(),
            Status::Ok if self.time_to_catch_up().is_some() => {
                format!("It is catching up, with {waiting}.")
            }
            Status::Ok => format!("It is keeping pace, with {waiting}."),
            Status::Unknown => match &worst.reading.log {
                Err(problem) => format!("Its lag on {location} is unknown: {problem}."),
                Ok(_) if worst.last_known.status.is_none() => {
                    format!("One offset of {location} cannot be read, and may be only a marker.")
                }
                Ok(_) => format!("It has {waiting}, and has not been watched for long enough."),
            },
            Status::Abandoned => "It was left behind, and is due to be swept.".into(),
            Status::FallingBehind => {
                format!("Records arrive faster than it reads them on {location}: {waiting}.")
            }
            Status::Rewound => format!("Its offsets for {location} were moved back: {waiting}."),
            Status::Stopped => {
                format!("It has no members, and is not moving on {location}: {waiting}.")
            }
            Status::Stalled => format!("It is running, but not moving on {location}: {waiting}."),
            Status::DataLost => match sum(Row::expired) {
                0 => format!(
                    "Retention removed records of {location} before it read them, and it has moved on."
                ),
                count => {
                    format!("Retention removed {count} offsets of {location} before it read them.")
                }
            },
        }
    }
}
