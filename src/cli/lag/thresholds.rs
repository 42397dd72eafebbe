//! The exit code of `topicwire lag`, for scripts and deploy gates. Unknown is not a pass.

use std::{process::ExitCode, time::Duration};

use super::format::{age, span};
use crate::{api::v1, cli::output::remark};

/// In the order in which they prevail.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Failure {
    Unknown,
    Above,
}

/// `None` is a pass.
pub fn exit_code(
    groups: &[v1::GroupLag],
    max_lag: Option<i64>,
    max_time_lag: Option<Duration>,
) -> Option<ExitCode> {
    if max_lag.is_none() && max_time_lag.is_none() {
        return groups
            .iter()
            .any(|group| group.problem.is_some())
            .then_some(ExitCode::FAILURE);
    }
    let mut failures = Vec::new();
    if groups.is_empty() {
        failures.push((Failure::Unknown, "no group matches".to_owned()));
    }
    for group in groups {
        let of_lag = max_lag.and_then(|most| check_lag(group, most));
        let of_time = max_time_lag.and_then(|most| check_time(group, most));
        let named = |(failure, what)| (failure, format!("group {:?} has {what}", group.group_id));
        failures.extend(of_lag.into_iter().chain(of_time).map(named));
    }
    failures.iter().for_each(|(_, why)| remark(why));
    Some(ExitCode::from(match failures.into_iter().max()?.0 {
        Failure::Above => 3,
        Failure::Unknown => 4,
    }))
}

fn check_lag(group: &v1::GroupLag, most: i64) -> Option<(Failure, String)> {
    let counted = group
        .partitions
        .iter()
        .filter(|partition| !partition.ignored);
    let lag = counted
        .filter_map(|partition| partition.lag)
        .fold(0, i64::saturating_add);
    // An empty partition has no lag, with or without a commit.
    let is_known = |lag: &v1::PartitionLag| lag.lag.is_some() || lag.unread == Some(0);
    if lag > most {
        Some((Failure::Above, format!("a lag of {lag}, above {most}")))
    } else {
        unknown(group, "lag", is_known)
    }
}

fn check_time(group: &v1::GroupLag, most: Duration) -> Option<(Failure, String)> {
    if span(group.max_time_lag) > Some(most) {
        let what = format!("a time lag of {}, above {most:?}", age(group.max_time_lag));
        Some((Failure::Above, what))
    } else {
        unknown(group, "time lag", |partition| {
            partition.ignored || partition.time_lag.is_some()
        })
    }
}

fn unknown(
    group: &v1::GroupLag,
    what: &str,
    is_known: impl Fn(&v1::PartitionLag) -> bool,
) -> Option<(Failure, String)> {
    let location = match group
        .partitions
        .iter()
        .find(|partition| !is_known(partition))
    {
        Some(partition) => format!(" on {}:{}", partition.topic, partition.partition()),
        None if group.partitions.is_empty() => String::new(),
        None => return None,
    };
    Some((Failure::Unknown, format!("an unknown {what}{location}")))
}
