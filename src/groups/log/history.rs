//! What a group's last commits and rebalances show of how it works. Does no I/O.

use std::collections::VecDeque;

/// A commit of the same offset this soon after another belongs to it.
const REPEAT_MS: i64 = 1000;
/// A commit that advances this many times as fast as those before it is a jump.
const JUMP_FACTOR: i64 = 3;
const KEPT_JUMPS: usize = 4;

/// Of one partition. Times are in milliseconds.
#[derive(Clone, Debug, Default)]
pub struct CommitHistory {
    pub last_ms: i64,
    /// When the offset was first committed.
    pub moved_ms: i64,
    gap_start_ms: i64,
    offset: i64,
    /// Between commits, newest first. Zero is unknown.
    gaps: [u32; 3],
    /// How far the last commits advanced, newest first. Zero is unknown.
    steps: [u32; 2],
    /// Counts down from the last commit that repeated its offset.
    repeats: u8,
    events: Option<Box<Events>>,
}

#[derive(Clone, Debug, Default)]
struct Events {
    jumps: VecDeque<Jump>,
    rewound_ms: Option<i64>,
}

/// A commit that went further than the group can have read at its pace.
#[derive(Clone, Copy, Debug)]
pub struct Jump {
    pub from: i64,
    /// How far it can have read.
    pub reach: i64,
    pub to: i64,
}

impl CommitHistory {
    pub fn new(time_ms: i64, offset: i64) -> Self {
        Self {
            last_ms: time_ms,
            moved_ms: time_ms,
            gap_start_ms: time_ms,
            offset,
            ..Self::default()
        }
    }

    /// `rebalanced_ms` is when the group's members last changed. A gap with such a change in it may
    /// be an outage that a restart ended, so it is not learnt.
    pub fn add(&mut self, time_ms: i64, offset: i64, rebalanced_ms: Option<i64>) {
        self.last_ms = time_ms;
        let step = offset.saturating_sub(self.offset);
        let gap = time_ms.saturating_sub(self.gap_start_ms).max(1);
        if step == 0 && gap < REPEAT_MS {
            return;
        } else if step != 0 {
            self.add_step(time_ms, step, gap);
            self.offset = offset;
            self.moved_ms = time_ms;
        }
        self.repeats = if step == 0 {
            3
        } else {
            self.repeats.saturating_sub(1)
        };
        if rebalanced_ms.is_none_or(|changed| changed <= self.gap_start_ms) && step >= 0 {
            self.gaps = [saturate(gap), self.gaps[0], self.gaps[1]];
        }
        self.gap_start_ms = time_ms;
    }

    fn add_step(&mut self, time_ms: i64, step: i64, gap: i64) {
        let usual = i64::from(self.steps[0].max(self.steps[1]));
        // A rebalance can take a commit back by a little.
        if step.saturating_neg() > 2 * usual {
            self.events.get_or_insert_default().rewound_ms = Some(time_ms);
        }
        let usual_gaps = self
            .interval_ms()
            .map_or(1, |interval| (gap / interval).max(1));
        let reach = (JUMP_FACTOR * usual).saturating_mul(usual_gaps);
        let is_jump = !self.steps.contains(&0) && step > reach;
        if is_jump {
            let jumps = &mut self.events.get_or_insert_default().jumps;
            jumps.truncate(KEPT_JUMPS - 1);
            let [reach, to] = [reach, step].map(|distance| self.offset.saturating_add(distance));
            jumps.push_front(Jump {
                from: self.offset,
                reach,
                to,
            });
        }
        if step > 0 {
            self.steps = [saturate(if is_jump { reach } else { step }), self.steps[0]];
        }
    }

    /// There was nothing to commit until now.
    pub fn restart_gap(&mut self, time_ms: i64) {
        self.gap_start_ms = time_ms;
    }

    /// The lower median of the last three gaps, so that one outage does not change it.
    pub fn interval_ms(&self) -> Option<i64> {
        let mut gaps = self.gaps;
        gaps.sort_unstable();
        let known = &gaps[gaps.partition_point(|&gap| gap == 0)..];
        Some(known[known.len().checked_sub(1)? / 2].into())
    }

    /// The first offset that each of the last commits covered, and that commit's time. There are
    /// none for a client that repeats its offsets, since that commits by the clock.
    pub fn last_moves(&self) -> impl Iterator<Item = (i64, i64)> + use<> {
        let [last, before] = self.steps.map(i64::from);
        let moves = [
            (last, self.moved_ms),
            (
                if before > 0 { last + before } else { 0 },
                self.moved_ms - i64::from(self.gaps[0]),
            ),
        ];
        let (offset, is_by_clock) = (self.offset, self.repeats > 0);
        let known = moves
            .into_iter()
            .filter(move |&(back, _)| back > 0 && !is_by_clock);
        known.map(move |(back, time_ms)| (offset.saturating_sub(back), time_ms))
    }

    pub fn jumps(&self) -> impl Iterator<Item = &Jump> {
        self.events.iter().flat_map(|events| &events.jumps)
    }

    pub fn rewound_ms(&self) -> Option<i64> {
        self.events.as_ref()?.rewound_ms
    }
}

fn saturate(number: i64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

/// When a group's members last changed, newest first. Zero is unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rebalances([i64; 4]);

impl Rebalances {
    pub fn add(&mut self, time_ms: i64) {
        self.0.rotate_right(1);
        self.0[0] = time_ms;
    }

    pub fn last_ms(self) -> Option<i64> {
        Some(self.0[0]).filter(|&millis| millis > 0)
    }

    /// Whether there were four after `since_ms`, and the next is not overdue.
    pub fn is_loop(self, since_ms: i64, now_ms: i64) -> bool {
        let [last, .., first] = self.0;
        first > since_ms.max(0) && now_ms - last <= last - first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(gaps_s: &[i64]) -> CommitHistory {
        let mut history = CommitHistory::new(0, 0);
        for gap in gaps_s {
            history.add(history.last_ms + gap * 1000, history.offset + 10, None);
        }
        history
    }

    #[test]
    fn one_outage_is_not_learnt_and_two_long_gaps_are() {
        let seconds = |gaps: &[i64]| after(gaps).interval_ms().map(|millis| millis / 1000);
        assert_eq!([seconds(&[]), seconds(&[300])], [None, Some(300)]);
        assert_eq!([seconds(&[5, 3000]), seconds(&[5, 5, 3000])], [Some(5); 2]);
        assert_eq!(seconds(&[5, 5, 300, 300]), Some(300));
    }

    #[test]
    fn neither_a_gap_with_a_restart_in_it_nor_a_doubled_commit_is_learnt() {
        let mut history = CommitHistory::new(0, 0);
        history.add(3_000_000, 10, Some(2_990_000));
        assert_eq!(history.interval_ms(), None);
        for cycle in 1..5 {
            for again in [0, 20] {
                history.add(
                    3_000_000 + cycle * 300_000 + again,
                    10 + cycle,
                    Some(2_990_000),
                );
            }
            assert_eq!(history.interval_ms(), Some(300_000));
        }
    }

    #[test]
    fn any_offsets_and_times_can_be_added() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut history = CommitHistory::default();
        for _ in 0..10_000 {
            let offset = rng.choice([i64::MIN, -1, 0, 1, 2, i64::MAX]).unwrap();
            history.add(rng.i64(0..1 << 50), offset, None);
            assert!(history.jumps().count() <= KEPT_JUMPS && history.last_moves().count() <= 2);
        }
    }
}
