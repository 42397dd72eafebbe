//! Gets new partitions assigned when a classic group's leader has not noticed them. Does no I/O.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use crate::model::TopicName;

const STEP_DELAY: Duration = Duration::from_secs(3);

/// The steps, in the order in which they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Join again. Most leaders look at the cluster in every rebalance.
    Rejoin,
    /// Subscribe to one more topic for a moment. Java's leader looks only when a member names a
    /// topic that it does not read itself. If it may not see that topic it throws, so this is for
    /// clusters without an authorizer.
    AddTopic,
    /// Say so, and leave it to the leader's own refresh.
    GiveUp,
}

/// Topics with new partitions that the group has not been seen to assign.
pub struct RebalanceTrigger {
    pub topics: BTreeSet<TopicName>,
    pub next: Step,
    pub due: Instant,
}

impl RebalanceTrigger {
    pub fn new(now: Instant, topics: BTreeSet<TopicName>) -> Self {
        Self {
            topics,
            next: Step::Rejoin,
            // Spread out, so that one member's rebalance can make the others' unnecessary.
            due: now + STEP_DELAY.mul_f32(1.0 + fastrand::f32() / 2.0),
        }
    }

    /// For a member that has taken another's place, while the group's leader may have been away.
    pub fn at_once(now: Instant, topics: BTreeSet<TopicName>) -> Self {
        Self {
            due: now,
            ..Self::new(now, topics)
        }
    }

    /// The step that is due, if one is.
    pub fn step(&mut self, now: Instant, has_no_authorizer: bool) -> Option<Step> {
        if now < self.due {
            return None;
        }
        self.due = now + STEP_DELAY;
        let (step, next) = match self.next {
            Step::Rejoin => (Step::Rejoin, Step::AddTopic),
            Step::AddTopic if has_no_authorizer => (Step::AddTopic, Step::GiveUp),
            _ => (Step::GiveUp, Step::GiveUp),
        };
        self.next = next;
        Some(step)
    }
}
