//! Reads the words `suspect` and `attempts`, which stored commits may have in place of a progress map.

use std::ops::Range;

use crate::model::{Disconnects, ProgressMap, RetryState};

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
