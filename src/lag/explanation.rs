//! Says in a sentence how a group is doing.

use std::time::Duration;

use super::{Row, Status, Totals, status::Cause};
use crate::model::format_duration;

/// Names the worst of some partitions.
fn location(worst: &Row, count: usize) -> String {
    match (&worst.reading.partition, count - 1) {
        (partition, 0) => partition.to_string(),
        (partition, more) => format!("{partition} and {more} more"),
    }
}

fn backlog(rows: &[&Row]) -> String {
    let unread = rows
        .iter()
        .filter_map(|row| row.unread())
        .fold(0, i64::saturating_add);
    match rows.iter().filter_map(|row| row.time_lag).max() {
        Some(age) => format!("{unread} unread, the oldest for {}", format_duration(age)),
        None => format!("{unread} unread"),
    }
}

impl Totals<'_> {
    pub fn explanation(&self) -> String {
        self.by_cause().unwrap_or_else(|| self.by_status())
    }

    /// Unset where the status says as much.
    fn by_cause(&self) -> Option<String> {
        let (worst, diagnosis) = self.worst().filter(|(row, _)| row.reading.log.is_ok())?;
        let alike =
            (self.rows.iter().copied()).filter(|row| row.last_known.diagnosis == Some(diagnosis));
        let alike = Vec::from_iter(alike);
        let (location, waiting) = (location(worst, alike.len()), backlog(&alike));
        let topic = &worst.reading.partition.topic;
        Some(match diagnosis.cause {
            Cause::HangingTransaction => {
                let producer =
                    worst
                        .transaction
                        .as_ref()
                        .map_or("an unknown producer".into(), |open| {
                            let id = open
                                .transactional_id
                                .as_ref()
                                .map(|id| format!(", with the transactional id {id:?},"));
                            format!("producer {}{}", open.producer_id, id.unwrap_or_default())
                        });
                let offset = worst.reading.log.as_ref().ok()?.last_stable_offset;
                format!(
                    "A transaction of {producer} is still open, and blocks {location} at offset {offset}: {waiting}."
                )
            }
            Cause::RebalanceLoop => format!(
                "It rebalances again and again, and is not moving on {location}: {waiting}. Its work may outlast max.poll.interval.ms."
            ),
            Cause::StuckPartition => {
                format!("It is moving on other partitions, but not on {location}: {waiting}.")
            }
            Cause::CircuitOpen => format!(
                "Most of its records fail, so its circuit breaker is open on {location}: {waiting}."
            ),
            Cause::UnreadTopic => format!("No member reads topic {topic}: {waiting}."),
            Cause::NoCommits => {
                format!("It has never committed, so nothing shows whether it reads {location}.")
            }
            Cause::DeadLetters => {
                let share = self.dead_share?;
                format!(
                    "It has dead-lettered {} of its last {} records, on {location}.",
                    share.dead, share.settled
                )
            }
            Cause::Rewind => format!("Its offsets for {location} were moved back: {waiting}."),
            Cause::LongJob if self.status == Status::Ok => {
                format!("It is busy with a long job on {location}: {waiting}.")
            }
            Cause::WaitingRetries if self.status == Status::Ok => {
                format!(
                    "It waits for {} scheduled retries on {location}.",
                    self.waiting_retries()
                )
            }
            Cause::Paused if self.status == Status::Ok => {
                let pause = worst.reading.pause.as_ref()?.pause.as_ref()?;
                format!(
                    "It was paused on {location} {}. It has {waiting}.",
                    pause.describe()
                )
            }
            Cause::BetweenRuns if self.status == Status::Ok => {
                format!("It is between runs, with {waiting}.")
            }
            _ => return None,
        })
    }

    fn by_status(&self) -> String {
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
        let location = location(worst, affected.len());
        let sum =
            |of: fn(&Row) -> Option<i64>| affected.iter().filter_map(|row| of(row)).sum::<i64>();
        let oldest = affected.iter().filter_map(|row| row.time_lag).max();
        let waiting = backlog(&affected);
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
