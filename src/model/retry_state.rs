//! What a commit's metadata tells the partition's next owner about records past the offset.

use std::ops::RangeInclusive;

use itertools::Itertools;

/// Together they stay well inside the 4,096 bytes that a broker allows a commit's metadata.
const MAX_IN_FLIGHT_RANGES: usize = 16;
const MAX_ATTEMPT_RANGES: usize = 32;

pub type OffsetRange = RangeInclusive<i64>;

/// Both lists ascend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RetryState {
    /// Records that were in flight when a stream broke.
    pub in_flight_at_disconnect: Vec<OffsetRange>,
    /// Failed attempts.
    pub attempts: Vec<(OffsetRange, u32)>,
}

impl RetryState {
    pub fn is_empty(&self) -> bool {
        self.in_flight_at_disconnect.is_empty() && self.attempts.is_empty()
    }

    pub fn was_in_flight_at_disconnect(&self, offset: i64) -> bool {
        self.in_flight_at_disconnect
            .iter()
            .any(|range| range.contains(&offset))
    }

    pub fn attempts_of(&self, offset: i64) -> u32 {
        let found = (self.attempts.iter()).find(|(range, _)| range.contains(&offset));
        found.map_or(0, |&(_, count)| count)
    }

    /// Adds what `earlier` says of `from` and later offsets.
    pub fn extend_from(&mut self, earlier: &Self, from: i64) {
        let rest = |range: &OffsetRange| {
            Some(from.max(*range.start())..=*range.end()).filter(|rest| !rest.is_empty())
        };
        (self.in_flight_at_disconnect)
            .extend(earlier.in_flight_at_disconnect.iter().filter_map(rest));
        let attempts = earlier.attempts.iter();
        (self.attempts).extend(attempts.filter_map(|(range, count)| Some((rest(range)?, *count))));
    }

    /// Shortens the lists, erring on the safe side: more records in flight, and fewer attempts.
    pub fn bounded(mut self) -> Self {
        self.attempts.truncate(MAX_ATTEMPT_RANGES);
        let ranges = &self.in_flight_at_disconnect;
        let gap = |&at: &usize| ranges[at].start().abs_diff(*ranges[at - 1].end());
        let widest = (1..ranges.len()).k_largest_by_key(MAX_IN_FLIGHT_RANGES - 1, gap);
        let cuts = widest.chain([0, ranges.len()]).sorted().dedup();
        let join = |(from, to): (usize, usize)| *ranges[from].start()..=*ranges[to - 1].end();
        self.in_flight_at_disconnect = cuts.tuple_windows().map(join).collect();
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounding_drops_no_suspect_and_raises_no_count() {
        let offsets = || (0..100).map(|index| index * index * 2);
        let all = RetryState {
            in_flight_at_disconnect: offsets().map(|offset| offset..=offset).collect(),
            attempts: offsets().map(|offset| (offset..=offset, 3)).collect(),
        };
        let few = all.clone().bounded();
        assert_eq!(
            (few.in_flight_at_disconnect.len(), few.attempts.len()),
            (16, 32)
        );
        assert!(offsets().all(|offset| few.was_in_flight_at_disconnect(offset)));
        assert!(
            !few.was_in_flight_at_disconnect(99 * 99 * 2 - 1),
            "the widest gap was closed"
        );
        assert!((0..20_000).all(|offset| few.attempts_of(offset) <= all.attempts_of(offset)));
        assert_eq!(few.attempts_of(0), 3);
        assert_eq!(RetryState::default().bounded(), RetryState::default());
    }
}
