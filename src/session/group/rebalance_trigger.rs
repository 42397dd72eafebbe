//! Gets new partitions assigned when a classic group's leader has not noticed them. Does no I/O.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use crate::model::TopicName;

const PATIENCE: Duration = Duration::from_secs(3);

/// The steps, in the order in which they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nudge {
    /// Leave and join. Most leaders look at the cluster in every rebalance.
    Rejoin,
    /// Subscribe to one more topic for a moment. Java's leader looks only when a member names a
    /// topic that it does not read itself. If it may not see that topic it throws, so this is for
    /// clusters without an authorizer.
    Widen,
    /// Say so, and leave it to the leader's own refresh.
    GiveUp,
}

/// Topics with new partitions that the group has not been seen to assign.
pub struct Unclaimed {
    pub topics: BTreeSet<TopicName>,
    pub next: Nudge,
    pub due: Instant,
}

impl Unclaimed {
    pub fn new(now: Instant, topics: BTreeSet<TopicName>) -> Self {
        Self {
            topics,
            next: Nudge::Rejoin,
            // Spread out, so that one member's nudge can spare the others theirs.
            due: now + PATIENCE.mul_f32(1.0 + fastrand::f32() / 2.0),
        }
    }

    /// The step that is due, if one is.
    pub fn step(&mut self, now: Instant, cluster_is_open: bool) -> Option<Nudge> {
        if now < self.due {
            return None;
        }
        self.due = now + PATIENCE;
        let (step, next) = match self.next {
            Nudge::Rejoin => (Nudge::Rejoin, Nudge::Widen),
            Nudge::Widen if cluster_is_open => (Nudge::Widen, Nudge::GiveUp),
            _ => (Nudge::GiveUp, Nudge::GiveUp),
        };
        self.next = next;
        Some(step)
    }
}
