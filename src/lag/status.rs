//! The status rules, a pure function of one partition's samples. `docs/lag.md` has them in a table.

use std::collections::VecDeque;

use itertools::Itertools;

/// Enough for a trend of a consumer that commits only every few samples.
pub const KEPT_SAMPLES: usize = 24;
/// Ten intervals. Less history than this shows neither a stall nor its absence.
pub const STALL_SAMPLES: usize = 11;
/// How long a loss or a rewind shows after it was seen.
const EVENT_SAMPLES: usize = 12;
/// Growth below this many offsets, or below a tenth of what was produced, is keeping pace.
const LEAST_GROWTH: i64 = 10;

/// From the least to the most urgent. The names are metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    Ok,
    Unknown,
    Abandoned,
    FallingBehind,
    Rewound,
    Stopped,
    Stalled,
    DataLost,
}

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
    /// The end, before any open transaction.
    pub last_stable_offset: i64,
    /// A record is there to be read.
    pub waiting: Certainty,
    /// Retention has passed unread records.
    pub lost: Certainty,
}

impl Sample {
    fn backlog(&self) -> i64 {
        match self.waiting {
            Certainty::No => 0,
            _ => self.last_stable_offset - self.position,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Fine,
    /// It is behind, and has not been watched for long enough.
    TooEarly,
    /// It turns on an offset that cannot be read.
    Doubtful,
    FallingBehind,
    Rewound,
    /// Stalled or stopped, which depends on its group.
    NotMoving,
    DataLost,
}

/// The newest point is last.
pub fn evaluate(samples: &VecDeque<Sample>) -> Finding {
    let Some(now) = samples.back() else {
        return Finding::TooEarly;
    };
    let recent = || samples.iter().rev().take(EVENT_SAMPLES);
    let is_stuck =
        |sample: &&Sample| sample.position == now.position && sample.waiting != Certainty::No;
    if recent().any(|sample| sample.lost == Certainty::Yes) {
        Finding::DataLost
    } else if samples.iter().rev().take_while(is_stuck).count() >= STALL_SAMPLES {
        // A marker that a record followed later must not count as that record's wait.
        let since = &samples[samples.len() - STALL_SAMPLES];
        if since.waiting == Certainty::Yes {
            Finding::NotMoving
        } else {
            Finding::Doubtful
        }
    } else if now.waiting == Certainty::No {
        if now.lost == Certainty::Perhaps {
            Finding::Doubtful
        } else {
            Finding::Fine
        }
    } else if recent().any(|sample| sample.position > now.position) {
        Finding::Rewound
    } else if samples.len() < STALL_SAMPLES {
        let was_caught_up = samples.iter().any(|sample| sample.waiting == Certainty::No);
        if was_caught_up {
            Finding::Fine
        } else {
            Finding::TooEarly
        }
    } else if is_falling_behind(samples) {
        Finding::FallingBehind
    } else {
        Finding::Fine
    }
}

/// Looks only just after commits, since the backlog between two commits always grows.
fn is_falling_behind(samples: &VecDeque<Sample>) -> bool {
    let pairs = samples.iter().tuple_windows();
    let moves: Vec<_> = pairs
        .filter(|(a, b)| b.position > a.position)
        .map(|(_, b)| b)
        .collect();
    let typical = |third: usize| {
        let part = &moves[moves.len() * third / 3..moves.len() * (third + 1) / 3];
        part.iter()
            .sorted_by_key(|sample| sample.backlog())
            .nth(part.len() / 2)
    };
    let (Some(early), Some(middle), Some(late)) = (typical(0), typical(1), typical(2)) else {
        return false;
    };
    // Each step must do its share, or one burst that is being worked off would count.
    let grows = |from: &Sample, to: &Sample| {
        let produced = to.last_stable_offset - from.last_stable_offset;
        to.backlog() - from.backlog() >= (produced / 10).max(LEAST_GROWTH / 2)
    };
    grows(early, middle) && grows(middle, late)
}

/// Offsets a second that were consumed and produced, over the span of a stall.
pub fn rates(samples: &VecDeque<Sample>) -> Option<(f64, f64)> {
    let recent = samples.range(samples.len().saturating_sub(STALL_SAMPLES)..);
    let first = recent.clone().next()?;
    let last = samples.back()?;
    let seconds = f64::from(last.at_ms.wrapping_sub(first.at_ms)) / 1000.0;
    let steps = recent.tuple_windows();
    let consumed: f64 = steps
        .map(|(a, b)| (b.position - a.position).max(0) as f64)
        .sum();
    let produced = (last.last_stable_offset - first.last_stable_offset).max(0);
    (seconds > 0.0).then(|| (consumed / seconds, produced as f64 / seconds))
}

#[cfg(test)]
mod tests {
    use super::{Finding::*, *};

    fn point(sample: i64, (position, last_stable_offset): (i64, i64)) -> Sample {
        Sample {
            at_ms: (sample as u32 * 10_000).wrapping_sub(25_000),
            position,
            last_stable_offset,
            waiting: if position < last_stable_offset {
                Certainty::Yes
            } else {
                Certainty::No
            },
            lost: Certainty::No,
        }
    }

    /// Each finding in turn with the sample at which it began, over 80 samples.
    fn story_with(script: impl Fn(i64) -> Sample) -> Vec<(i64, Finding)> {
        let mut samples = VecDeque::new();
        let findings = (0..80).map(|sample| {
            samples.push_back(script(sample));
            samples.drain(..samples.len().saturating_sub(KEPT_SAMPLES));
            (sample, evaluate(&samples))
        });
        findings.dedup_by(|a, b| a.1 == b.1).collect()
    }

    /// The script gives the commit and the end.
    fn findings(script: impl Fn(i64) -> (i64, i64)) -> Vec<(i64, Finding)> {
        story_with(|sample| point(sample, script(sample)))
    }

    #[test]
    fn a_stop_shows_within_twelve_samples_and_clears_at_the_first_commit() {
        let hangs = |t| (if (20..50).contains(&t) { 1900 } else { t * 100 }, t * 100);
        assert_eq!(findings(hangs), [(0, Fine), (30, NotMoving), (50, Fine)]);
    }

    #[test]
    fn a_pause_is_no_stop() {
        let pauses = |t| (if (20..29).contains(&t) { 1900 } else { t * 100 }, t * 100);
        assert_eq!(findings(pauses), [(0, Fine)]);
    }

    #[test]
    fn a_record_after_a_long_quiet_is_no_stall() {
        assert_eq!(
            findings(|t| (i64::from(t > 45), i64::from(t > 40))),
            [(0, Fine)]
        );
    }

    #[test]
    fn a_new_group_that_starts_behind_is_unknown_at_first() {
        assert_eq!(findings(|_| (0, 500)), [(0, TooEarly), (10, NotMoving)]);
        assert_eq!(
            findings(|t| (t * 100, 100_000)),
            [(0, TooEarly), (10, Fine)]
        );
    }

    #[test]
    fn a_steady_lag_is_keeping_pace_whatever_the_noise_or_the_commit_period() {
        for seed in 0..200 {
            let noise = |t| fastrand::Rng::with_seed(seed * 100 + t as u64).i64(0..500);
            let period = seed as i64 % 9 + 1;
            let steady = |t: i64| {
                (
                    (t - t % period) * 1000 - noise(t - t % period),
                    t * 1000 + 5000,
                )
            };
            assert_eq!(findings(steady), [(0, TooEarly), (10, Fine)], "{seed}");
        }
    }

    #[test]
    fn half_the_pace_is_falling_behind_despite_a_dip_or_rare_commits() {
        assert_eq!(
            findings(|t| (t * 500, t * 1000 + 1)),
            [(0, TooEarly), (10, FallingBehind)]
        );
        let dips = |t: i64| (t * 500 + (t + 5) / 10 * 600, t * 1000 + 1000);
        assert_eq!(findings(dips), [(0, TooEarly), (10, FallingBehind)]);
        let rare = |t: i64| ((t - t % 6) * 500, t * 1000 + 1);
        assert_eq!(findings(rare).last(), Some(&(18, FallingBehind)));
    }

    #[test]
    fn falling_behind_ends_once_the_group_gains() {
        let recovers = |t: i64| (t.min(30) * 500 + (t - 30).max(0) * 1200, t * 1000 + 1);
        let told = findings(recovers);
        assert!(
            matches!(told[1..], [(10, FallingBehind), (..=42, Fine)]),
            "{told:?}"
        );
    }

    #[test]
    fn a_burst_that_is_being_worked_off_is_fine() {
        let end = |t: i64| t * 100 + if t >= 20 { 50_000 } else { 0 };
        let burst = |t: i64| (end(t).min(t * 100 + (t - 20).max(0) * 1000), end(t));
        assert_eq!(findings(burst), [(0, Fine)]);
    }

    #[test]
    fn a_rewind_shows_for_a_while() {
        let replays = |t: i64| (if t < 20 { 9000 } else { (t - 20) * 100 }, 9000);
        assert_eq!(findings(replays), [(0, Fine), (20, Rewound), (31, Fine)]);
    }

    #[test]
    fn a_loss_shows_at_once_and_outlasts_the_jump_past_it() {
        let lost = |t| {
            if t == 5 {
                Certainty::Yes
            } else {
                Certainty::No
            }
        };
        let script = |t| Sample {
            lost: lost(t),
            ..point(t, (t, t))
        };
        assert_eq!(story_with(script), [(0, Fine), (5, DataLost), (17, Fine)]);
    }

    #[test]
    fn one_last_offset_counts_only_if_it_is_a_record() {
        let last = |waiting| {
            story_with(|t| Sample {
                waiting,
                ..point(t, (10, 11))
            })
            .pop()
            .unwrap()
            .1
        };
        assert_eq!(
            [Certainty::No, Certainty::Yes, Certainty::Perhaps].map(last),
            [Fine, NotMoving, Doubtful]
        );
    }

    #[test]
    fn rates_span_the_history_and_ignore_a_rewind() {
        let samples = [(0, 0), (100, 300), (0, 600), (200, 900)];
        let samples = (0..)
            .zip(samples)
            .map(|(t, other)| point(t, other))
            .collect();
        assert_eq!(rates(&samples), Some((10.0, 30.0)));
    }
}
