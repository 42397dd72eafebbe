//! What every kind of member shares with its session: its settings, its partitions and its failures.
//!
//! Invariant: a partition counts as owned from the moment that the session hears of it until the
//! session has released it, or has heard that it is lost.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    kafka::{Error, Fault, settings::MemberSettings},
    model::{AssignedPartition, Assignor, TopicName, TopicPartition},
};

pub const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(250);
/// A coordinator that moves or loads its groups fails for less than this.
const DELAY_WORTH_A_NOTICE: Duration = Duration::from_secs(10);
const NOTICE_INTERVAL: Duration = Duration::from_secs(60);

pub type Partitions = BTreeSet<AssignedPartition>;
/// It gives 0 for a topic that is missing.
pub type PartitionCounts = Arc<dyn Fn(&str) -> i32 + Send + Sync>;

#[derive(Clone)]
pub struct MemberConfig {
    /// Unset in a share group.
    pub assignor: Option<Assignor>,
    /// Set for a static member.
    pub instance_id: Option<String>,
    pub settings: MemberSettings,
}

/// The static member whose place a new one takes.
#[derive(Clone, Debug, Default)]
pub struct Predecessor {
    pub member_id: String,
    /// Of its subscription. Unset while a rebalance hides that.
    pub topics_hash: Option<u64>,
    /// The client may still be working on these.
    pub partitions: BTreeSet<TopicPartition>,
}

#[derive(Debug)]
pub enum MemberEvent {
    /// The whole assignment. The partitions that it leaves out stay with the member until it releases
    /// them, unless it has `lost` all that it had.
    Assignment { partitions: Partitions, lost: bool },
    /// Requests have failed for some time, and the member goes on trying.
    Delayed(Error),
}

pub struct Standing {
    pub config: MemberConfig,
    pub topics: BTreeSet<TopicName>,
    assigned: Partitions,
    /// The assignment that the session last heard of.
    taken: Partitions,
    /// The session may still be reading or draining these.
    owned: Partitions,
    has_new_assignment: bool,
    /// The session has yet to hear that.
    pub was_lost: bool,
    /// Set while requests fail.
    next_notice: Option<Instant>,
    delay: Option<Error>,
    failure: Option<Error>,
    /// The member sends nothing more, except to leave.
    pub has_failed: bool,
}

impl Standing {
    pub fn new(config: MemberConfig) -> Self {
        Self {
            config,
            topics: BTreeSet::new(),
            assigned: Partitions::new(),
            taken: Partitions::new(),
            owned: Partitions::new(),
            has_new_assignment: false,
            was_lost: false,
            next_notice: None,
            delay: None,
            failure: None,
            has_failed: false,
        }
    }

    pub fn is_static(&self) -> bool {
        self.config.instance_id.is_some()
    }

    pub fn assigned(&self) -> &Partitions {
        &self.assigned
    }

    /// What the group must take to be this member's.
    pub fn claimed(&self) -> impl Iterator<Item = &AssignedPartition> {
        self.owned.union(&self.assigned)
    }

    pub fn is_draining(&self) -> bool {
        !self.owned.is_subset(&self.assigned)
    }

    pub fn assign(&mut self, partitions: Partitions) {
        self.assigned = partitions;
        self.has_new_assignment = true;
    }

    pub fn lose(&mut self) {
        self.assign(Partitions::new());
        self.owned.clear();
        self.was_lost = true;
    }

    /// Returns whether that has freed any partition.
    pub fn release(&mut self) -> bool {
        let count = self.owned.len();
        self.owned.retain(|it| self.taken.contains(it));
        self.owned.len() < count
    }

    pub fn fail(&mut self, error: Error) {
        self.failure = Some(error);
        self.has_failed = true;
    }

    /// For a static member that the coordinator no longer knows. If it joined again, it could fence
    /// a session that has since taken its place.
    pub fn lose_place(&mut self, error: Error) {
        self.lose();
        self.fail(match error.fault {
            Fault::InstanceIdTaken => error.fault.because(format!(
                "another session has taken the instance id {:?}",
                self.config.instance_id.as_deref().unwrap_or_default()
            )),
            _ => Fault::Fatal.because(format!(
                "the session has lost its place in the group; open again: {error}"
            )),
        });
    }

    pub fn on_success(&mut self) {
        self.next_notice = None;
    }

    /// For a request that will be repeated. Returns whether the session is told.
    pub fn on_setback(&mut self, now: Instant, error: Error) -> bool {
        tracing::debug!(cause = error.message, "a group request failed");
        let due = self.next_notice.get_or_insert(now + DELAY_WORTH_A_NOTICE);
        let is_due = now >= *due;
        if is_due {
            *due = now + NOTICE_INTERVAL;
            self.delay = Some(error);
        }
        is_due
    }

    pub fn has_event(&self) -> bool {
        self.has_new_assignment || self.delay.is_some() || self.failure.is_some()
    }

    /// An error is final. It comes before the loss that it causes, so that the session ends with it.
    pub fn poll(&mut self) -> Result<Option<MemberEvent>, Error> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        } else if !std::mem::take(&mut self.has_new_assignment) {
            return Ok(self.delay.take().map(MemberEvent::Delayed));
        }
        self.taken = self.assigned.clone();
        self.owned.extend(self.taken.iter().cloned());
        Ok(Some(MemberEvent::Assignment {
            partitions: self.taken.clone(),
            lost: std::mem::take(&mut self.was_lost),
        }))
    }
}
