//! When a failed record is retried, and where it waits.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;

use crate::model::{TopicName, limits};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DEFAULT_DELAY: Duration = Duration::from_secs(30);
/// Without a backoff, a retry topic's partitions are shared among at most this many delays.
const MAX_DELAY_CLASSES: usize = 12;

#[derive(Clone, Debug, Default)]
pub struct Retries {
    pub schedule: RetrySchedule,
    /// Where this session writes its retries. It also reads the other retry topics of its group.
    pub topic: Option<TopicName>,
}

/// `RetryPolicy.backoff`. It has no jitter, so records that fail together stay in order.
#[derive(Clone, Debug, Default)]
pub struct RetrySchedule(pub Arc<[Duration]>);

impl RetrySchedule {
    pub fn default_delay(failures: u32) -> Duration {
        let factor = 2_u32.saturating_pow(failures.saturating_sub(1));
        (FIRST_DELAY.saturating_mul(factor)).min(LONGEST_DEFAULT_DELAY)
    }

    pub fn delay(&self, failures: u32) -> Duration {
        let step = self.0.iter().take(failures as usize).next_back();
        step.copied().unwrap_or(Self::default_delay(failures))
    }

    /// How long a record waits in all before its last attempt.
    pub fn total(&self, attempts: u32) -> Duration {
        // Every schedule has reached its last step by then.
        let growing = attempts.min(limits::BACKOFF_STEPS as u32);
        let first: Duration = (1..growing).map(|failures| self.delay(failures)).sum();
        first.saturating_add(self.delay(growing).saturating_mul(attempts - growing))
    }

    pub fn longest(&self) -> Duration {
        (self.0.iter().copied().max()).unwrap_or(LONGEST_DEFAULT_DELAY)
    }

    /// The different delays, in ascending order.
    pub fn steps(&self) -> Vec<Duration> {
        self.0.iter().copied().sorted().dedup().collect()
    }

    /// The longest delay of each class, for a retry topic with this many partitions. Each class has
    /// partitions of its own, so that short delays do not wait behind long ones.
    pub fn classes(&self, partition_count: i32) -> DelayClasses {
        let partition_count = partition_count.max(1) as usize;
        let mut bounds = self.steps();
        if bounds.is_empty() {
            let count = partition_count.min(MAX_DELAY_CLASSES);
            let range = limits::NACK_DELAY.div_duration_f64(FIRST_DELAY);
            let bound = |class| FIRST_DELAY.mul_f64(range.powf(class as f64 / count as f64));
            bounds = (1..=count).map(bound).collect();
        }
        bounds.truncate(partition_count);
        DelayClasses {
            bounds,
            partition_count,
        }
    }
}

pub struct DelayClasses {
    bounds: Vec<Duration>,
    partition_count: usize,
}

impl DelayClasses {
    /// Records from different `origin` partitions are spread over those of their class.
    pub fn partition_for(&self, delay: Duration, origin: i32) -> i32 {
        let classes = self.bounds.len();
        let class = (self.bounds.partition_point(|&bound| bound < delay)).min(classes - 1);
        let share = (self.partition_count - class).div_ceil(classes);
        (class + classes * (origin.unsigned_abs() as usize % share)) as i32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(seconds: &[u64]) -> RetrySchedule {
        RetrySchedule(seconds.iter().copied().map(Duration::from_secs).collect())
    }

    #[test]
    fn the_last_step_repeats_and_the_default_doubles() {
        let millis = |steps| [1, 2, 3, 40].map(|count| schedule(steps).delay(count).as_millis());
        assert_eq!(millis(&[5, 1]), [5000, 1000, 1000, 1000]);
        assert_eq!(millis(&[]), [100, 200, 400, 30_000]);
    }

    #[test]
    fn each_step_has_partitions_of_its_own() {
        let classes = schedule(&[60, 1, 60, 300]).classes(7);
        let used = |seconds| {
            let of = |origin| classes.partition_for(Duration::from_secs(seconds), origin);
            Vec::from_iter((0..9).map(of).unique())
        };
        assert_eq!([used(1), used(60)], [vec![0, 3, 6], vec![1, 4]]);
        assert_eq!([used(300), used(301)], [[2, 5]; 2]);
    }

    #[test]
    fn any_delay_has_a_partition() {
        for (steps, count) in [&[][..], &[1, 2, 3]].into_iter().cartesian_product(1..30) {
            let classes = schedule(steps).classes(count);
            let delays = [Duration::ZERO, Duration::from_secs(2), limits::NACK_DELAY];
            let used = delays.map(|delay| classes.partition_for(delay, 5));
            assert!(used.iter().all(|partition| (0..count).contains(partition)));
            assert_eq!(used[0] == used[2], count == 1);
        }
    }
}
