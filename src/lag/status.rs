//! The status rules, a pure function of one partition's samples. `docs/lag.md` has them in a table.

use std::collections::VecDeque;

use itertools::Itertools;

/// Enough for a trend of a consumer that commits only every few samples.
pub const KEPT_SAMPLES: usize = 24;
/// Ten intervals. Less history than this shows neither a stall nor its absence.
pub const STILL_SAMPLES: usize = 11;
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
pub enum Fact {
    Yes,
    No,
    /// One offset is in question, and it may be a transaction's marker.
    Perhaps,
}

/// A partition at one sample. Samples that Kafka did not answer are left out.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    /// Wraps, and only differences count.
    pub at_ms: u32,
    /// The commit, or without one the first offset that the log had when we first looked.
    pub position: i64,
    /// The end, before any open transaction.
    pub stable_end: i64,
    /// A record is there to be read.
    pub waiting: Fact,
    /// Retention has passed unread records.
    pub lost: Fact,
}

impl Point {
    fn backlog(&self) -> i64 {
        match self.waiting {
            Fact::No => 0,
            _ => self.stable_end - self.position,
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
    Still,
    DataLost,
}

/// The newest point is last.
pub fn judge(points: &VecDeque<Point>) -> Finding {
    let Some(now) = points.back() else {
        return Finding::TooEarly;
    };
    let recent = || points.iter().rev().take(EVENT_SAMPLES);
    let is_stuck = |it: &&Point| it.position == now.position && it.waiting != Fact::No;
    if recent().any(|it| it.lost == Fact::Yes) {
        Finding::DataLost
    } else if points.iter().rev().take_while(is_stuck).count() >= STILL_SAMPLES {
        // A marker that a record followed later must not count as that record's wait.
        let since = &points[points.len() - STILL_SAMPLES];
        if since.waiting == Fact::Yes {
            Finding::Still
        } else {
            Finding::Doubtful
        }
    } else if now.waiting == Fact::No {
        if now.lost == Fact::Perhaps {
            Finding::Doubtful
        } else {
            Finding::Fine
        }
    } else if recent().any(|it| it.position > now.position) {
        Finding::Rewound
    } else if points.len() < STILL_SAMPLES {
        let was_caught_up = points.iter().any(|it| it.waiting == Fact::No);
        if was_caught_up {
            Finding::Fine
        } else {
            Finding::TooEarly
        }
    } else if is_falling_behind(points) {
        Finding::FallingBehind
    } else {
        Finding::Fine
    }
}

/// Looks only just after commits, since the backlog between two commits always grows.
fn is_falling_behind(points: &VecDeque<Point>) -> bool {
    let pairs = points.iter().tuple_windows();
    let moves: Vec<_> = pairs
        .filter(|(a, b)| b.position > a.position)
        .map(|(_, b)| b)
        .collect();
    let typical = |third: usize| {
        let part = &moves[moves.len() * third / 3..moves.len() * (third + 1) / 3];
        part.iter()
            .sorted_by_key(|it| it.backlog())
            .nth(part.len() / 2)
    };
    let (Some(early), Some(middle), Some(late)) = (typical(0), typical(1), typical(2)) else {
        return false;
    };
    // Each step must do its share, or one burst that is being worked off would count.
    let grows = |from: &Point, to: &Point| {
        let produced = to.stable_end - from.stable_end;
        to.backlog() - from.backlog() >= (produced / 10).max(LEAST_GROWTH / 2)
    };
    grows(early, middle) && grows(middle, late)
}

/// Offsets a second that were consumed and produced, over the span of a stall.
pub fn rates(points: &VecDeque<Point>) -> Option<(f64, f64)> {
    let recent = points.range(points.len().saturating_sub(STILL_SAMPLES)..);
    let (first, last) = (recent.clone().next()?, points.back()?);
    let seconds = f64::from(last.at_ms.wrapping_sub(first.at_ms)) / 1000.0;
    let steps = recent.tuple_windows();
    let consumed: f64 = steps
        .map(|(a, b)| (b.position - a.position).max(0) as f64)
        .sum();
    let produced = (last.stable_end - first.stable_end).max(0);
    (seconds > 0.0).then(|| (consumed / seconds, produced as f64 / seconds))
}

#[cfg(test)]
mod tests {
    use super::{Finding::*, *};

    fn point(sample: i64, (position, stable_end): (i64, i64)) -> Point {
        Point {
            at_ms: (sample as u32 * 10_000).wrapping_sub(25_000),
            position,
            stable_end,
            waiting: if position < stable_end {
                Fact::Yes
            } else {
                Fact::No
            },
            lost: Fact::No,
        }
    }

    /// Each finding in turn with the sample at which it began, over 80 samples.
    fn story_with(script: impl Fn(i64) -> Point) -> Vec<(i64, Finding)> {
        let mut points = VecDeque::new();
        let findings = (0..80).map(|sample| {
            points.push_back(script(sample));
            points.drain(..points.len().saturating_sub(KEPT_SAMPLES));
            (sample, judge(&points))
        });
        findings.dedup_by(|a, b| a.1 == b.1).collect()
    }

    /// The script gives the commit and the end.
    fn story(script: impl Fn(i64) -> (i64, i64)) -> Vec<(i64, Finding)> {
        story_with(|sample| point(sample, script(sample)))
    }

    #[test]
    fn a_stop_shows_within_twelve_samples_and_clears_at_the_first_commit() {
        let hangs = |t| (if (20..50).contains(&t) { 1900 } else { t * 100 }, t * 100);
        assert_eq!(story(hangs), [(0, Fine), (30, Still), (50, Fine)]);
    }

    #[test]
    fn a_pause_is_no_stop() {
        let pauses = |t| (if (20..29).contains(&t) { 1900 } else { t * 100 }, t * 100);
        assert_eq!(story(pauses), [(0, Fine)]);
    }

    #[test]
    fn a_record_after_a_long_quiet_is_no_stall() {
        assert_eq!(
            story(|t| (i64::from(t > 45), i64::from(t > 40))),
            [(0, Fine)]
        );
    }

    #[test]
    fn a_new_group_that_starts_behind_is_unknown_at_first() {
        assert_eq!(story(|_| (0, 500)), [(0, TooEarly), (10, Still)]);
        assert_eq!(story(|t| (t * 100, 100_000)), [(0, TooEarly), (10, Fine)]);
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
            assert_eq!(story(steady), [(0, TooEarly), (10, Fine)], "{seed}");
        }
    }

    #[test]
    fn half_the_pace_is_falling_behind_despite_a_dip_or_rare_commits() {
        assert_eq!(
            story(|t| (t * 500, t * 1000 + 1)),
            [(0, TooEarly), (10, FallingBehind)]
        );
        let dips = |t: i64| (t * 500 + (t + 5) / 10 * 600, t * 1000 + 1000);
        assert_eq!(story(dips), [(0, TooEarly), (10, FallingBehind)]);
        let rare = |t: i64| ((t - t % 6) * 500, t * 1000 + 1);
        assert_eq!(story(rare).last(), Some(&(18, FallingBehind)));
    }

    #[test]
    fn falling_behind_ends_once_the_group_gains() {
        let recovers = |t: i64| (t.min(30) * 500 + (t - 30).max(0) * 1200, t * 1000 + 1);
        let told = story(recovers);
        assert!(
            matches!(told[1..], [(10, FallingBehind), (..=42, Fine)]),
            "{told:?}"
        );
    }

    #[test]
    fn a_burst_that_is_being_worked_off_is_fine() {
        let end = |t: i64| t * 100 + if t >= 20 { 50_000 } else { 0 };
        let burst = |t: i64| (end(t).min(t * 100 + (t - 20).max(0) * 1000), end(t));
        assert_eq!(story(burst), [(0, Fine)]);
    }

    #[test]
    fn a_rewind_shows_for_a_while() {
        let replays = |t: i64| (if t < 20 { 9000 } else { (t - 20) * 100 }, 9000);
        assert_eq!(story(replays), [(0, Fine), (20, Rewound), (31, Fine)]);
    }

    #[test]
    fn a_loss_shows_at_once_and_outlasts_the_jump_past_it() {
        let lost = |t| if t == 5 { Fact::Yes } else { Fact::No };
        let script = |t| Point {
            lost: lost(t),
            ..point(t, (t, t))
        };
        assert_eq!(story_with(script), [(0, Fine), (5, DataLost), (17, Fine)]);
    }

    #[test]
    fn one_last_offset_counts_only_if_it_is_a_record() {
        let last = |waiting| {
            story_with(|t| Point {
                waiting,
                ..point(t, (10, 11))
            })
            .pop()
            .unwrap()
            .1
        };
        assert_eq!(
            [Fact::No, Fact::Yes, Fact::Perhaps].map(last),
            [Fine, Still, Doubtful]
        );
    }

    #[test]
    fn rates_span_the_history_and_ignore_a_rewind() {
        let points = [(0, 0), (100, 300), (0, 600), (200, 900)];
        let points = (0..).zip(points).map(|(t, it)| point(t, it)).collect();
        assert_eq!(rates(&points), Some((10.0, 30.0)));
    }
}
