//! Runs the real [`Membership`] between the coordinator and the session, and checks its actions.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use super::{
    coordinator::{Group, MEMBER_ID},
    log::{PARTITIONS, partitions},
    world::World,
};
use crate::{
    kafka::MemberEvent,
    model::{AssignedPartition, Assignor, Filter, TopicId, TopicPartition},
    session::{
        Source, Start,
        group::{GroupAction, GroupCheck, Input, Membership},
        state::{CommitFailure, SessionState},
        subscription::Subscription,
    },
    topics::{View, topic},
};

fn input<'a>(
    now: Instant,
    subscription: &'a Subscription,
    session: &'a mut SessionState,
) -> Input<'a> {
    Input {
        now,
        subscription,
        session,
    }
}

impl World {
    pub fn join(&mut self, assignor: Assignor) {
        self.group = Some(Group {
            membership: Membership::new(assignor, false, self.now),
            subscription: Subscription::new(Source::Topics(Filter::all(false)), None, None),
            is_subscribed: false,
            topic_id: TopicId::new(1).unwrap(),
            assigned: BTreeSet::new(),
            heard: BTreeSet::new(),
            revoking: None,
            events: VecDeque::new(),
            describing: None,
            leaves_rest_unassigned: false,
            actions: Vec::new(),
        });
        self.set_partition_count(PARTITIONS);
    }

    /// Zero deletes the topic.
    pub fn set_partition_count(&mut self, count: i32) {
        self.set_topic(1, count);
    }

    pub fn set_topic(&mut self, id: u128, count: i32) {
        let group = self.group.as_mut().unwrap();
        let catalog = (count > 0)
            .then(|| topic("topic", id, count))
            .into_iter()
            .collect();
        group
            .subscription
            .replace(Source::Topics(Filter::all(false)));
        let update = group.subscription.update(&View::of(Arc::new(catalog)));
        (group.membership).on_topics_changed(
            &mut input(self.now, &group.subscription, &mut self.session),
            &update,
        );
    }

    pub fn random_group_event(&mut self) {
        let group = self.group.as_mut().unwrap();
        let all = Vec::from_iter(group.assigned.iter().cloned());
        let is_stable = group.revoking.is_none() && !all.is_empty();
        match self.rng.u8(..24) {
            0..6 => group.rebalance(partitions().filter(|_| self.rng.u8(..4) > 0).collect()),
            6 if is_stable => group.revoke(all, true),
            7 if is_stable && self.commit.take().is_some() => {
                self.model.happened.insert("a fenced member");
                let failure = CommitFailure::Retriable("fenced".into());
                self.session.on_commit_result(self.now, Err(failure));
                group.revoke(all, true);
            }
            8..12 => self.answer_describe(),
            _ => self.deliver_group_event(),
        }
    }

    /// A healthy coordinator, which gives the member every partition.
    pub fn assign_everything(&mut self) {
        if let Some(group) = &mut self.group {
            if group.events.is_empty() && group.assigned.len() < partitions().count() {
                group.rebalance(partitions().collect());
            }
            self.deliver_group_event();
            self.answer_describe();
        }
    }

    pub fn deliver_group_event(&mut self) {
        let Group {
            membership,
            subscription,
            heard,
            events,
            ..
        } = self.group.as_mut().unwrap();
        if let Some(MemberEvent::Assignment { partitions, lost }) = events.pop_front() {
            let name = |partition: &AssignedPartition| match partition {
                AssignedPartition::Named(name) => name.clone(),
                AssignedPartition::ById((_, index)) => TopicPartition::new("topic", *index),
            };
            *heard = partitions.iter().map(name).collect();
            let input = &mut input(self.now, subscription, &mut self.session);
            membership.on_assignment(input, partitions, lost);
        }
    }

    pub fn answer_describe(&mut self) {
        let group = self.group.as_mut().unwrap();
        if let Some(revision) = group.describing.take() {
            let check = GroupCheck {
                revision,
                description: Some(group.describe()),
                has_no_authorizer: true,
            };
            (group.membership).on_check(
                &mut input(self.now, &group.subscription, &mut self.session),
                check,
                MEMBER_ID,
            );
        }
    }

    /// A member never reads a partition that it has not been given.
    pub fn check_assigned(&self, starts: &[Start]) {
        if let Some(group) = &self.group {
            assert!(
                starts
                    .iter()
                    .all(|start| group.heard.contains(&start.partition.name))
            );
        }
    }

    pub fn step_group(&mut self) {
        let Some(group) = &mut self.group else {
            return;
        };
        for action in
            group
                .membership
                .step(&mut input(self.now, &group.subscription, &mut self.session))
        {
            match action {
                GroupAction::Subscribe { .. } => group.is_subscribed = true,
                GroupAction::CompleteRevocation => {
                    self.model.happened.insert("a completed revocation");
                    assert!(!self.session.is_closing());
                    let revoked = group.revoking.take().unwrap();
                    assert!(!revoked.iter().any(|partition| self.session.owns(partition)));
                }
                GroupAction::ReplaceMember => {
                    assert_eq!(self.session.owned().count(), 0);
                    group.is_subscribed = false;
                    group.revoking = None;
                    group.assigned.clear();
                    group.heard.clear();
                    group.events.clear();
                }
                GroupAction::DescribeGroup { revision, .. } => {
                    assert_eq!(group.describing.replace(revision), None, "two in flight");
                    continue;
                }
            }
            group.actions.push(action);
        }
    }
}
