//! The words `suspect` and `attempts`, which are all that a release without the progress map reads
//! and writes of records above the commit.

use std::ops::Range;

use itertools::Itertools;

use crate::model::{Disconnects, ProgressMap, RetryState};

const MAX_SUSPECT_RANGES: usize = 16;
const MAX_ATTEMPT_RANGES: usize = 32;

/// Each names its lowest ranges.
pub fn words(map: &ProgressMap) -> impl Iterator<Item = String> {
    let suspects = ranges(map, |state| state.disconnects != Disconnects::None);
    let suspects = suspects
        .map(|(range, _)| range)
        .take(MAX_SUSPECT_RANGES)
        .join(",");
    let attempts = ranges(map, |state| state.attempts).take(MAX_ATTEMPT_RANGES);
    let attempts = attempts
        .map(|(range, count)| format!("{range}:{count}"))
        .join(",");
    let words = [("suspect", suspects), ("attempts", attempts)].into_iter();
    words.filter_map(|(name, list)| (!list.is_empty()).then(|| format!("{name}={list}")))
}

/// The longest ranges that have one `value`, other than the default.
fn ranges<T: Default + PartialEq>(
    map: &ProgressMap,
    value: fn(&RetryState) -> T,
) -> impl Iterator<Item = (String, T)> {
    let join = |left: (Range<i64>, T), right: (Range<i64>, T)| match left.0.end == right.0.start
        && left.1 == right.1
    {
        true => Ok((left.0.start..right.0.end, left.1)),
        false => Err((left, right)),
    };
    (map.retries.iter())
        .map(move |(range, state)| (range.clone(), value(state)))
        .filter(|(_, value)| *value != T::default())
        .coalesce(join)
        .map(|(range, value)| ([range.start, range.end - 1].iter().dedup().join("-"), value))
}

pub fn read(suspects: &str, attempts: &str) -> ProgressMap {
    let mut map = ProgressMap::default();
    let suspects = suspects.split(',').filter_map(parse_range);
    let suspects = rangemap::RangeSet::from_iter(suspects);
    let state = |attempts, disconnects| RetryState {
        attempts,
        due_ms: None,
        disconnects,
    };
    let in_flight = |range: &Range<i64>| (range.clone(), state(0, Disconnects::One));
    map.retries.extend(suspects.iter().map(in_flight));
    let counted = |item: &str| {
        let (range, count) = item.split_once(':')?;
        Some((parse_range(range)?, count.parse().ok()?))
    };
    for (range, count) in attempts.split(',').filter_map(counted) {
        (map.retries).insert(range.clone(), state(count, Disconnects::One));
        let others = suspects.gaps(&range);
        (map.retries).extend(others.map(|range| (range, state(count, Disconnects::None))));
    }
    map
}

fn parse_range(text: &str) -> Option<Range<i64>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.parse().ok()?..last.parse::<i64>().ok()?.checked_add(1)?;
    (!range.is_empty()).then_some(range)
}
