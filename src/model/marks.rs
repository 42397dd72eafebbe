//! What a partition's owner tells the next one about records past the commit.

use std::ops::RangeInclusive;

use itertools::Itertools;

/// Together they stay well inside the 4,096 bytes that a broker allows a commit's metadata.
const SUSPECT_SPANS: usize = 16;
const ATTEMPT_SPANS: usize = 32;

pub type Offsets = RangeInclusive<i64>;

/// Both lists ascend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// Records that were out when a stream broke.
    pub suspects: Vec<Offsets>,
    /// Failed attempts.
    pub attempts: Vec<(Offsets, u32)>,
}

impl Marks {
    pub fn is_empty(&self) -> bool {
        self.suspects.is_empty() && self.attempts.is_empty()
    }

    pub fn is_suspect(&self, offset: i64) -> bool {
        self.suspects.iter().any(|span| span.contains(&offset))
    }

    pub fn attempts_of(&self, offset: i64) -> u32 {
        let found = (self.attempts.iter()).find(|(span, _)| span.contains(&offset));
        found.map_or(0, |&(_, count)| count)
    }

    /// Adds what `earlier` says of `from` and later offsets.
    pub fn carry_on(&mut self, earlier: &Self, from: i64) {
        let rest = |span: &Offsets| {
            Some(from.max(*span.start())..=*span.end()).filter(|rest| !rest.is_empty())
        };
        (self.suspects).extend(earlier.suspects.iter().filter_map(rest));
        let attempts = earlier.attempts.iter();
        (self.attempts).extend(attempts.filter_map(|(span, count)| Some((rest(span)?, *count))));
    }

    /// Shortens the lists, erring on the safe side: more suspects, and fewer attempts.
    pub fn bounded(mut self) -> Self {
        self.attempts.truncate(ATTEMPT_SPANS);
        let gap = |&at: &usize| {
            self.suspects[at]
                .start()
                .abs_diff(*self.suspects[at - 1].end())
        };
        let widest = (1..self.suspects.len()).k_largest_by_key(SUSPECT_SPANS - 1, gap);
        let cuts = widest.chain([0, self.suspects.len()]).sorted().dedup();
        let join = |(from, to): (usize, usize)| {
            *self.suspects[from].start()..=*self.suspects[to - 1].end()
        };
        let suspects = cuts.tuple_windows().map(join).collect();
        Self { suspects, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounding_drops_no_suspect_and_raises_no_count() {
        let offsets = || (0..100).map(|it| it * it * 2);
        let all = Marks {
            suspects: offsets().map(|it| it..=it).collect(),
            attempts: offsets().map(|it| (it..=it, 3)).collect(),
        };
        let few = all.clone().bounded();
        assert_eq!((few.suspects.len(), few.attempts.len()), (16, 32));
        assert!(offsets().all(|it| few.is_suspect(it)));
        assert!(
            !few.is_suspect(99 * 99 * 2 - 1),
            "the widest gap was closed"
        );
        assert!((0..20_000).all(|it| few.attempts_of(it) <= all.attempts_of(it)));
        assert_eq!(few.attempts_of(0), 3);
        assert_eq!(Marks::default().bounded(), Marks::default());
    }
}
