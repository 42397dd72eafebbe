//! How one partition's commit has moved over its samples. No I/O.

use std::collections::VecDeque;

use itertools::Itertools;

/// Ten intervals. Less history than this shows neither a stall nor its absence.
pub const STALL_SAMPLES: u32 = 11;
/// How long a loss or a rewind shows after it was seen.
pub const EVENT_SAMPLES: usize = 12;
/// A trend covers the commits of this many samples, and at least [`LEAST_MOVES`] commits.
const TREND_SAMPLES: u32 = 24;
const LEAST_MOVES: usize = 6;
/// Growth below this many offsets, or below a tenth of what was produced, is keeping pace.
const LEAST_GROWTH: i64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Certainty {
    Yes,
    No,
    /// One offset is in question, and it may be a transaction's marker.
    Perhaps,
}

/// A partition at one sample. Samples that Kafka did not answer are left out.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Wraps, and only differences count.
    pub at_ms: u32,
    /// The commit, or without one the first offset that the log had when we first looked.
    pub position: i64,
    /// How far the group can read.
    pub end: i64,
    /// A record is there to be read.
    pub waiting: Certainty,
    /// Retention has passed unread records.
    pub lost: Certainty,
    /// Its session expects the commit to stay for now.
    pub is_busy: bool,
}

impl Sample {
    fn backlog(&self) -> i64 {
        match self.waiting {
            Certainty::No => 0,
            _ => self.end - self.position,
        }
    }
}

/// A sample just after a commit. Between two commits the backlog always grows.
#[derive(Clone, Copy)]
struct Move {
    number: u32,
    end: i64,
    backlog: i64,
}

#[derive(Clone, Default)]
pub struct Trend {
    /// The newest is last.
    samples: VecDeque<Sample>,
    moves: VecDeque<Move>,
    pub count: u32,
    /// At how many samples in a row a record has waited at this position.
    pub stuck: u32,
    pub was_caught_up: bool,
}

impl Trend {
    pub fn add(&mut self, sample: Sample) {
        self.count = self.count.saturating_add(1);
        let before = self
            .samples
            .back()
            .map_or(sample.position, |last| last.position);
        self.stuck = match sample.waiting == Certainty::No || sample.is_busy {
            true => 0,
            false if sample.position == before => self.stuck.saturating_add(1),
            false => 1,
        };
        self.was_caught_up |= sample.waiting == Certainty::No;
        if sample.position < before {
            self.moves.clear();
        } else if sample.position > before {
            let is_old = |oldest: &Move| self.count - oldest.number >= TREND_SAMPLES;
            while self.moves.len() >= LEAST_MOVES && self.moves.front().is_some_and(is_old) {
                self.moves.pop_front();
            }
            self.moves.push_back(Move {
                number: self.count,
                end: sample.end,
                backlog: sample.backlog(),
            });
        }
        if self.samples.len() == EVENT_SAMPLES {
            self.samples.pop_front();
        }
        self.samples
            .reserve_exact(EVENT_SAMPLES - self.samples.len());
        self.samples.push_back(sample);
    }

    /// The newest is 0.
    pub fn back(&self, samples: usize) -> Option<&Sample> {
        self.samples.iter().nth_back(samples)
    }

    /// It may have been stuck before we looked.
    pub fn is_stuck_from_the_start(&self) -> bool {
        self.stuck == self.count
    }

    /// A marker that a record followed later must not count as that record's wait.
    pub fn is_wait_certain(&self) -> bool {
        let since = self.back(self.stuck.clamp(1, STALL_SAMPLES) as usize - 1);
        since.is_some_and(|sample| sample.waiting == Certainty::Yes)
    }

    pub fn has_lost(&self) -> bool {
        self.samples
            .iter()
            .any(|sample| sample.lost == Certainty::Yes)
    }

    pub fn is_rewound(&self) -> bool {
        let now = self.back(0).map(|now| now.position);
        self.samples
            .iter()
            .any(|sample| Some(sample.position) > now)
    }

    pub fn has_moved_lately(&self) -> bool {
        (self.moves.back()).is_some_and(|last| self.count - last.number < STALL_SAMPLES)
    }

    /// Whether there is too little to tell if a backlog is growing.
    pub fn is_too_short(&self) -> bool {
        let has_grown =
            self.back(0).map(|now| now.end) > self.samples.front().map(|first| first.end);
        self.count < STALL_SAMPLES || self.moves.len() < 3 && has_grown
    }

    pub fn is_falling_behind(&self) -> bool {
        let count = self.moves.len();
        let typical = |third: usize| {
            let part = self.moves.range(count * third / 3..count * (third + 1) / 3);
            let middle = part.len() / 2;
            part.sorted_by_key(|after| after.backlog).nth(middle)
        };
        let (Some(early), Some(middle), Some(late)) = (typical(0), typical(1), typical(2)) else {
            return false;
        };
        // Each step must do its share, or one burst that is being worked off would count.
        let grows = |from: &Move, to: &Move| {
            to.backlog - from.backlog >= ((to.end - from.end) / 10).max(LEAST_GROWTH / 2)
        };
        self.count >= STALL_SAMPLES && grows(early, middle) && grows(middle, late)
    }

    /// Offsets a second that were consumed and produced, over the span of a stall.
    pub fn rates(&self) -> Option<(f64, f64)> {
        let recent = self
            .samples
            .range(self.samples.len().saturating_sub(STALL_SAMPLES as usize)..);
        let first = recent.clone().next()?;
        let last = self.samples.back()?;
        let seconds = f64::from(last.at_ms.wrapping_sub(first.at_ms)) / 1000.0;
        let steps = recent.tuple_windows();
        let consumed: f64 = steps
            .map(|(a, b)| b.position.saturating_sub(a.position).max(0) as f64)
            .sum();
        let produced = (last.end - first.end).max(0);
        (seconds > 0.0).then(|| (consumed / seconds, produced as f64 / seconds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trend(samples: impl IntoIterator<Item = (i64, i64, Certainty)>) -> Trend {
        let mut trend = Trend::default();
        for (number, (position, end, waiting)) in (0_u32..).zip(samples) {
            let at_ms = (number * 10_000).wrapping_sub(25_000);
            trend.add(Sample {
                at_ms,
                position,
                end,
                waiting,
                lost: Certainty::No,
                is_busy: false,
            });
        }
        trend
    }

    #[test]
    fn rates_span_the_history_and_ignore_a_rewind() {
        let samples = [(0, 0), (100, 300), (0, 600), (200, 900)];
        let samples = samples.map(|(position, end)| (position, end, Certainty::Yes));
        assert_eq!(trend(samples).rates(), Some((10.0, 30.0)));
    }

    #[test]
    fn a_wait_counts_only_from_when_the_offset_was_known_to_be_a_record() {
        let after = |known| {
            trend(
                [(10, 11, Certainty::Perhaps); 20]
                    .into_iter()
                    .chain([(10, 12, Certainty::Yes)].repeat(known)),
            )
        };
        assert_eq!(
            [0, 10, 11].map(|known| after(known).is_wait_certain()),
            [false, false, true]
        );
    }
}
