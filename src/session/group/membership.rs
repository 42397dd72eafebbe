//! Connects a session to its group's member. It does no I/O: events come in, and [`GroupAction`]s go out.
//!
//! Invariants:
//! - The session's target assignment is never more than the coordinator has assigned.
//! - A revocation is completed only once its partitions are drained, and never by a closing
//!   session, which would be given partitions again.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::rebalance_trigger::{RebalanceTrigger, Step};
use crate::{
    backoff::Backoff,
    model::{
        AssignedPartition, Assignor, GroupDescription, GroupState, OFFSETS_TOPIC, Reason,
        TopicName, TopicPartition,
    },
    session::{
        api::Notice,
        state::SessionState,
        subscription::{Subscription, Update},
    },
};

const FIRST_CHECK_DELAY: Duration = Duration::from_millis(100);
const MAX_CHECK_DELAY: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq, Eq)]
pub enum GroupAction {
    Subscribe {
        topics: BTreeSet<TopicName>,
        /// A classic group must rebalance even if the topics are the same.
        has_grown: bool,
    },
    /// Let the rebalance go on.
    CompleteRevocation,
    /// Leave the group, and start a new member.
    ReplaceMember,
    /// Answer with [`Membership::on_check`].
    DescribeGroup {
        revision: u64,
        checks_authorizer: bool,
    },
}

/// The answer to [`GroupAction::DescribeGroup`].
pub struct GroupCheck {
    pub revision: u64,
    pub description: Option<GroupDescription>,
    pub has_no_authorizer: bool,
}

/// What every event is handled with.
pub struct Input<'a> {
    pub now: Instant,
    pub subscription: &'a Subscription,
    pub session: &'a mut SessionState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MemberState {
    /// No topic matches, so there is nothing to join for.
    Unsubscribed,
    Joining,
    Joined,
    /// Draining, to leave, since no topic matches any more.
    Leaving,
}

pub struct Membership {
    pub assignor: Assignor,
    state: MemberState,
    assigned: BTreeSet<AssignedPartition>,
    /// It takes a static member's place, and has yet to join.
    has_predecessor: bool,
    /// The group waits for these to be drained.
    revoking: Option<Vec<TopicPartition>>,
    trigger: Option<RebalanceTrigger>,
    /// The subscription has the extra topic of [`Step::AddTopic`].
    has_extra_topic: bool,
    /// Counts changes, so that a description from before one is ignored.
    revision: u64,
    /// Unset while a description is on its way.
    check_at: Option<Instant>,
    check_backoff: Backoff,
    actions: Vec<GroupAction>,
}

impl Membership {
    pub fn new(assignor: Assignor, has_predecessor: bool, now: Instant) -> Self {
        Self {
            assignor,
            state: MemberState::Unsubscribed,
            assigned: BTreeSet::new(),
            has_predecessor,
            revoking: None,
            trigger: None,
            has_extra_topic: false,
            revision: 0,
            check_at: Some(now),
            check_backoff: Backoff::new(FIRST_CHECK_DELAY, MAX_CHECK_DELAY),
            actions: Vec::new(),
        }
    }

    /// Whether the group uses the consumer protocol of KIP-848, and not the classic one.
    fn is_broker_assigned(&self) -> bool {
        self.assignor == Assignor::Broker
    }

    pub fn on_topics_changed(&mut self, input: &mut Input, update: &Update) {
        let topics = input.subscription.topics();
        match self.state {
            _ if input.session.is_closing() || !update.changed => {}
            MemberState::Unsubscribed => self.join(input.now, topics),
            MemberState::Leaving => {}
            _ if topics.is_empty() => {
                self.state = MemberState::Leaving;
                self.assigned.clear();
            }
            _ => {
                self.subscribe(topics, !update.grown.is_empty());
                // The broker sees new partitions by itself, but a classic group's leader may not.
                if !self.is_broker_assigned() && !update.grown.is_empty() {
                    let earlier = self
                        .trigger
                        .take()
                        .into_iter()
                        .flat_map(|trigger| trigger.topics);
                    let topics = earlier.chain(update.grown.clone()).collect();
                    self.trigger = Some(RebalanceTrigger::new(input.now, topics));
                }
            }
        }
        self.set_target(input, |partition| update.deleted.contains(&partition.topic));
    }

    pub fn on_assignment(
        &mut self,
        input: &mut Input,
        partitions: BTreeSet<AssignedPartition>,
        lost: bool,
    ) {
        if self.state != MemberState::Leaving {
            self.state = MemberState::Joined;
            if !self.assigned.is_subset(&partitions) {
                self.revoking = Some(input.session.owned().cloned().collect());
            }
            self.assigned = partitions;
        }
        self.set_target(input, |_| lost);
    }

    /// Does all that is due, and returns the actions since the last call.
    pub fn step(&mut self, input: &mut Input) -> Vec<GroupAction> {
        let is_drained = |partitions: &mut Vec<_>| {
            !partitions
                .iter()
                .any(|partition| input.session.is_draining(partition))
        };
        match self.state {
            _ if input.session.is_closing() => {}
            MemberState::Leaving if input.session.owned().next().is_none() => {
                self.state = MemberState::Unsubscribed;
                self.revoking = None;
                self.actions.push(GroupAction::ReplaceMember);
                self.join(input.now, input.subscription.topics());
            }
            MemberState::Leaving => {}
            _ if self.revoking.take_if(is_drained).is_some() => {
                self.actions.push(GroupAction::CompleteRevocation)
            }
            _ => {}
        }
        if self.state == MemberState::Unsubscribed {
            input.session.on_group_stable(input.now);
        }
        if self
            .next_deadline(input.session)
            .is_some_and(|due| input.now >= due)
        {
            self.check_at = None;
            self.actions.push(GroupAction::DescribeGroup {
                revision: self.revision,
                checks_authorizer: (self.trigger.as_ref())
                    .is_some_and(|trigger| trigger.next == Step::AddTopic),
            });
        }
        std::mem::take(&mut self.actions)
    }

    /// When to describe the group next, if anything depends on it.
    pub fn next_deadline(&self, session: &SessionState) -> Option<Instant> {
        let earliest = self.check_at.filter(|_| !session.is_closing())?;
        match self.state {
            // A member that the coordinator gives nothing hears of no assignment.
            MemberState::Joining if self.is_broker_assigned() => Some(earliest),
            MemberState::Joined if session.is_at_the_end() || self.has_extra_topic => {
                Some(earliest)
            }
            MemberState::Joined => Some(self.trigger.as_ref()?.due.max(earliest)),
            _ => None,
        }
    }

    pub fn on_check(&mut self, input: &mut Input, check: GroupCheck, member_id: &str) {
        self.check_at = Some(input.now + self.check_backoff.next_delay());
        let is_current = check.revision == self.revision && self.revoking.is_none();
        let Some(group) = check.description.filter(|_| is_current) else {
            return;
        };
        let us = group.members.iter().find(|member| member.id == member_id);
        let is_same = |described: &BTreeSet<TopicPartition>| {
            if self.is_broker_assigned() {
                let target = input.subscription.among_assigned(&self.assigned);
                described.iter().eq(target.iter().map(|id| &id.name))
            } else {
                described
                    .iter()
                    .eq(self.assigned.iter().filter_map(AssignedPartition::name))
            }
        };
        if !us.is_some_and(|us| is_same(&us.partitions)) {
            return;
        }
        if self.state == MemberState::Joining {
            self.on_assignment(input, BTreeSet::new(), false);
        }
        if group.state != GroupState::Stable {
            return;
        }
        let assigned: BTreeSet<_> = group
            .members
            .iter()
            .flat_map(|member| &member.partitions)
            .collect();
        let mut unassigned = input.subscription.partitions();
        unassigned.retain(|id| !assigned.contains(&id.name));
        if unassigned.is_empty() && !self.has_extra_topic {
            input.session.on_group_stable(input.now);
        }
        let is_new = |partition: &TopicPartition| {
            (self.trigger.iter()).any(|trigger| trigger.topics.contains(&partition.topic))
        };
        let Some(partition) = unassigned.into_iter().map(|id| id.name).find(is_new) else {
            return self.stop_trigger(input.subscription);
        };
        match (self.trigger.as_mut())
            .and_then(|trigger| trigger.step(input.now, check.has_no_authorizer))
        {
            None => {}
            Some(Step::Rejoin) => {
                tracing::info!(%partition, "a new partition is unassigned; joining again");
                self.subscribe(input.subscription.topics(), true);
            }
            Some(Step::AddTopic) => {
                tracing::info!(%partition, "a new partition is unassigned; prompting the leader");
                let mut topics = input.subscription.topics();
                topics.push(OFFSETS_TOPIC.into());
                self.subscribe(topics, false);
                self.has_extra_topic = true;
            }
            Some(Step::GiveUp) => {
                let problem = Reason::PartitionsUnassigned.because(format!(
                    "the group's leader has not noticed {partition}; a Java leader does so within \
                     its metadata.max.age.ms"
                ));
                input
                    .session
                    .actions
                    .notify(Notice::on_partition(&partition, None, problem));
                self.stop_trigger(input.subscription);
            }
        }
    }

    fn stop_trigger(&mut self, subscription: &Subscription) {
        self.trigger = None;
        if self.has_extra_topic {
            self.subscribe(subscription.topics(), false);
        }
    }

    fn subscribe(&mut self, topics: Vec<TopicName>, has_grown: bool) {
        self.has_extra_topic = false;
        let topics = topics.into_iter().collect();
        self.actions
            .push(GroupAction::Subscribe { topics, has_grown });
    }

    fn join(&mut self, now: Instant, topics: Vec<TopicName>) {
        if topics.is_empty() {
            return;
        } else if std::mem::take(&mut self.has_predecessor) && !self.is_broker_assigned() {
            // The predecessor may have died between two rounds, or have missed new partitions as leader.
            self.trigger = Some(RebalanceTrigger::at_once(
                now,
                topics.iter().cloned().collect(),
            ));
        }
        self.state = MemberState::Joining;
        self.subscribe(topics, false);
    }

    /// While joining there is no target, so that the first Assigned is the group's assignment.
    fn set_target(&mut self, input: &mut Input, is_lost: impl Fn(&TopicPartition) -> bool) {
        self.revision += 1;
        self.check_backoff.reset();
        if self.state != MemberState::Joining {
            let target = input.subscription.among_assigned(&self.assigned);
            input.session.set_target(input.now, target, is_lost);
        }
    }
}
