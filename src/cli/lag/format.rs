//! How lag is ordered and written for people.

use std::{cmp::Ordering, time::Duration};

use crate::{
    api::v1::{self, LagStatus},
    cli::output::{time, word},
};

pub fn status(status: LagStatus) -> String {
    word(status.as_str_name(), "LAG_STATUS_")
}

/// Empty if there is none.
pub fn cause(cause: v1::LagCause) -> String {
    match cause {
        v1::LagCause::Unspecified => String::new(),
        cause => word(cause.as_str_name(), "LAG_CAUSE_"),
    }
}

pub fn owner(group: &v1::GroupLag) -> &str {
    group.rule.as_ref().map_or("", |rule| &rule.owner)
}

/// The explanation, and what the policy and the server add to it.
pub fn details(group: &v1::GroupLag) -> String {
    let rule = group.rule.clone().unwrap_or_default();
    let muted = time(rule.mute_end_time)
        .map(|end| format!("{end:.0}"))
        .unwrap_or_default();
    let parts = [
        ("Rule", &rule.name),
        ("Muted until", &muted),
        ("Owner", &rule.owner),
        ("Runbook", &rule.runbook),
        ("Next", &group.next_command),
    ];
    let parts = parts.into_iter().filter(|part| !part.1.is_empty());
    parts.fold(group.explanation.clone(), |text, (name, value)| {
        format!("{text}  {name}: {value}")
    })
}

pub fn is_in_trouble(group: &v1::GroupLag) -> bool {
    group.severity() != v1::Severity::Unspecified
        || urgency(group.status()) > urgency(LagStatus::Unknown)
}

pub fn urgency(status: LagStatus) -> u8 {
    match status {
        LagStatus::Abandoned => 0,
        LagStatus::Ok => 1,
        LagStatus::Unspecified | LagStatus::Unknown => 2,
        LagStatus::FallingBehind => 3,
        LagStatus::Rewound => 4,
        LagStatus::Stopped => 5,
        LagStatus::Stalled => 6,
        LagStatus::DataLost => 7,
    }
}

pub fn worst_first(a: &v1::GroupLag, b: &v1::GroupLag) -> Ordering {
    let badness = |lag: &v1::GroupLag| {
        let seconds = span(lag.max_time_lag).map(|span| span.as_secs());
        (
            lag.severity(),
            urgency(lag.status()),
            seconds,
            lag.total_lag,
        )
    };
    badness(b)
        .cmp(&badness(a))
        .then_with(|| a.group_id.cmp(&b.group_id))
}

pub fn span(span: Option<prost_types::Duration>) -> Option<Duration> {
    span?.try_into().ok()
}

/// In its two largest units, and as one word.
pub fn age(age: Option<prost_types::Duration>) -> String {
    let Some(age) = span(age) else {
        return "-".into();
    };
    match age.as_secs() {
        0..10 if !age.is_zero() => format!("{:.1}s", age.as_secs_f64()),
        seconds @ 0..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

pub fn rate(rate: Option<f64>) -> String {
    match rate {
        None => "-".into(),
        Some(rate) if rate > 0.0 && rate < 10.0 => format!("{rate:.1}"),
        Some(rate) => format!("{rate:.0}"),
    }
}

/// With a plus if some partitions are missing from it.
pub fn total(group: &v1::GroupLag) -> String {
    let more = if group.unknown_partitions > 0 {
        "+"
    } else {
        ""
    };
    group
        .total_lag
        .map_or("-".into(), |lag| format!("{lag}{more}"))
}
