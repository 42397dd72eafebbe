//! Plays the group coordinator and the client that talks to it.

use std::collections::{BTreeSet, VecDeque};

use super::log::partitions;
use crate::{
    kafka::MemberEvent,
    model::{
        AssignedPartition, Assignor, GroupDescription, GroupMember, GroupState, Protocol, TopicId,
        TopicPartition,
    },
    session::{
        group::{GroupAction, Membership},
        subscription::Subscription,
    },
};

pub const MEMBER_ID: &str = "ours";

pub struct Group {
    pub membership: Membership,
    pub subscription: Subscription,
    pub is_subscribed: bool,
    /// The topic as the coordinator knows it.
    pub topic_id: TopicId,
    /// What the coordinator has given the member.
    pub assigned: BTreeSet<TopicPartition>,
    /// What the member has heard of that.
    pub heard: BTreeSet<TopicPartition>,
    /// The rebalance waits for the member to give these up.
    pub revoking: Option<Vec<TopicPartition>>,
    /// On their way to the member.
    pub events: VecDeque<MemberEvent>,
    /// The revision that a DescribeGroup asked with.
    pub describing: Option<u64>,
    /// The group's leader has not noticed the other partitions. Otherwise another member has them.
    pub leaves_rest_unassigned: bool,
    /// Every action so far, apart from descriptions.
    pub actions: Vec<GroupAction>,
}

impl Group {
    pub fn revoke(&mut self, partitions: Vec<TopicPartition>, lost: bool) {
        self.assigned
            .retain(|partition| !partitions.contains(partition));
        self.revoking = Some(partitions);
        self.announce(lost);
    }

    fn announce(&mut self, lost: bool) {
        let assigned = |partition: &TopicPartition| match self.membership.assignor {
            Assignor::Broker => AssignedPartition::ById((self.topic_id, partition.index)),
            _ => AssignedPartition::Named(partition.clone()),
        };
        let partitions = self.assigned.iter().map(assigned).collect();
        (self.events).push_back(MemberEvent::Assignment { partitions, lost });
    }

    /// One round of a rebalance towards `target`.
    pub fn rebalance(&mut self, target: BTreeSet<TopicPartition>) {
        let assignor = self.membership.assignor;
        let is_eager = assignor == Assignor::Range && target != self.assigned;
        let revoked =
            (self.assigned.iter()).filter(|partition| is_eager || !target.contains(partition));
        let revoked: Vec<_> = revoked.cloned().collect();
        if !self.is_subscribed || self.revoking.is_some() {
        } else if !revoked.is_empty() {
            self.revoke(revoked, false);
        } else if target != self.assigned || assignor != Assignor::Broker {
            self.assigned = target;
            self.announce(false);
        }
    }

    pub fn describe(&self) -> GroupDescription {
        let member = |id: &str, partitions| GroupMember {
            id: id.into(),
            partitions,
            ..GroupMember::default()
        };
        let rest = partitions()
            .filter(|partition| !self.assigned.contains(partition) && !self.leaves_rest_unassigned);
        GroupDescription {
            state: self
                .revoking
                .as_ref()
                .map_or(GroupState::Stable, |_| GroupState::Rebalancing),
            protocol: Protocol::Classic,
            assignor: String::new(),
            members: vec![
                member(MEMBER_ID, self.assigned.clone()),
                member("theirs", rest.collect()),
            ],
            protocol_type: "consumer".into(),
            unreadable_members: Vec::new(),
            coordinator: None,
        }
    }
}
