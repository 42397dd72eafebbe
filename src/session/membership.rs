//! A session's dealings with its group: joining, rebalances and commits.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    machine::{Commit, CommitFailure, Machine},
    subscription::{Subscription, Update},
};
use crate::{
    groups::{CommitMetadata, has_members},
    kafka::{self, Bell, Fault, Member, MemberEvent, Settings},
    model::{Assignor, GroupDescription, GroupState, Partition, TopicName},
};

/// How long new partitions may stay unassigned before the session forces a rebalance.
const FIRST_NUDGE: Duration = Duration::from_secs(3);
const FIRST_CHECK_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_CHECK_PAUSE: Duration = Duration::from_secs(2);

pub struct Identity {
    pub settings: Settings,
    pub group: String,
    pub client_id: String,
    /// Unset for a session that commits without joining.
    pub assignor: Option<Assignor>,
    pub bell: Bell,
}

impl Identity {
    fn member(&self) -> Result<Member, kafka::Error> {
        let assignor = self.assignor.unwrap_or(Assignor::CooperativeSticky);
        Member::new(
            &self.settings,
            &self.group,
            &self.client_id,
            assignor,
            &self.bell,
        )
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Outside,
    Joining,
    Inside,
    /// Draining, to leave and then start over on a new handle.
    Quitting,
}

/// New partitions that the group has not been seen to assign.
struct Unclaimed {
    topics: BTreeSet<TopicName>,
    nudge_at: Instant,
    patience: Duration,
}

pub struct Membership {
    pub identity: Identity,
    pub member: Member,
    standing: Standing,
    granted: BTreeSet<Partition>,
    /// The group waits for these to be drained.
    revoking: Option<Vec<Partition>>,
    unclaimed: Option<Unclaimed>,
    /// Counts changes, so that a description from before one is not believed.
    revision: u64,
    /// Unset while a description is on its way.
    check_at: Option<Instant>,
    check_pause: Duration,
    commits: u64,
}

impl Membership {
    pub fn new(identity: Identity, now: Instant) -> Result<Self, kafka::Error> {
        Ok(Self {
            member: identity.member()?,
            identity,
            standing: Standing::Outside,
            granted: BTreeSet::new(),
            revoking: None,
            unclaimed: None,
            revision: 0,
            check_at: Some(now),
            check_pause: FIRST_CHECK_PAUSE,
            commits: 0,
        })
    }

    pub fn joins(&self) -> bool {
        self.identity.assignor.is_some()
    }

    /// Brings the group's idea of the subscription up to date.
    pub fn follow(
        &mut self,
        now: Instant,
        update: &Update,
        subscription: &Subscription,
        machine: &mut Machine,
    ) -> Result<(), kafka::Error> {
        let topics = subscription.topics();
        match self.standing {
            _ if machine.is_closing() || !update.changed => {}
            Standing::Outside => self.join(&topics)?,
            Standing::Quitting => {}
            _ if topics.is_empty() => self.quit(),
            _ => {
                self.member.rejoin(topics, &update.grown)?;
                self.expect(now, &update.grown);
            }
        }
        self.hand_over(now, subscription, machine, |p| {
            update.deleted.contains(&p.topic)
        });
        Ok(())
    }

    fn join(&mut self, topics: &[TopicName]) -> Result<(), kafka::Error> {
        if !topics.is_empty() {
            self.standing = Standing::Joining;
            self.member.join(topics)?;
        }
        Ok(())
    }

    fn quit(&mut self) {
        self.standing = Standing::Quitting;
        self.granted.clear();
    }

    /// Tells the machine what it should own. Its first answer waits for the first assignment.
    fn hand_over(
        &mut self,
        now: Instant,
        subscription: &Subscription,
        machine: &mut Machine,
        lost: impl Fn(&Partition) -> bool,
    ) {
        self.revision += 1;
        self.check_pause = FIRST_CHECK_PAUSE;
        if self.standing != Standing::Joining {
            machine.own(now, subscription.among(&self.granted), lost);
        }
    }

    /// Passes the member's news to the machine.
    pub fn poll(
        &mut self,
        now: Instant,
        subscription: &Subscription,
        machine: &mut Machine,
    ) -> Result<(), kafka::Error> {
        while let Some(event) = self.member.poll()? {
            match event {
                MemberEvent::Assigned(_) if self.standing == Standing::Quitting => {}
                MemberEvent::Assigned(partitions) => {
                    self.standing = Standing::Inside;
                    self.granted.extend(partitions);
                    self.hand_over(now, subscription, machine, |_| false);
                }
                MemberEvent::Revoked { partitions, lost } => {
                    let gone: BTreeSet<_> = partitions.iter().collect();
                    self.granted.retain(|partition| !gone.contains(partition));
                    self.hand_over(now, subscription, machine, |p| lost && gone.contains(p));
                    self.revoking = Some(partitions);
                }
                MemberEvent::Committed(outcome) => {
                    let fenced = outcome.as_ref().is_err_and(|e| e.fault == Fault::NotMember);
                    machine.committed(now, outcome.map_err(|error| self.judge(error)));
                    // librdkafka can miss that the partitions are lost, so do not wait to hear it.
                    if fenced && self.joins() {
                        self.quit();
                        self.hand_over(now, subscription, machine, |_| true);
                    }
                }
                MemberEvent::Failed(error) => {
                    if error.is_permanent() || error.fault == Fault::AssignorConflict {
                        return Err(error);
                    }
                    tracing::debug!(cause = error.message, "the group is in trouble");
                }
            }
        }
        Ok(())
    }

    pub fn commit(&mut self, commits: Vec<Commit>) -> Result<(), CommitFailure> {
        self.commits += 1;
        let beat = (!self.joins()).then_some(self.commits);
        let stamp = |commit: Commit| {
            let topic_id = commit.topic_id;
            (
                commit.partition,
                CommitMetadata { topic_id, beat }.stamp(commit.cursor),
            )
        };
        let offsets: Vec<_> = commits.into_iter().map(stamp).collect();
        self.member
            .commit(&offsets)
            .map_err(|error| self.judge(error))
    }

    fn judge(&self, error: kafka::Error) -> CommitFailure {
        match error.fault {
            Fault::NotMember | Fault::Rebalancing if !self.joins() => {
                CommitFailure::Permanent(has_members(&self.identity.group))
            }
            _ if error.is_permanent() => CommitFailure::Permanent(error.into()),
            _ => CommitFailure::Passing(error.message),
        }
    }

    /// Acts on drains that have finished. Returns a member that has yet to leave the group.
    pub fn advance(
        &mut self,
        now: Instant,
        subscription: &Subscription,
        machine: &mut Machine,
    ) -> Result<Option<Member>, kafka::Error> {
        // A closing session keeps the group waiting, or it would be given partitions again.
        if machine.is_closing() {
            return Ok(None);
        }
        if self.standing == Standing::Quitting && machine.partitions().next().is_none() {
            let old = std::mem::replace(&mut self.member, self.identity.member()?);
            (self.standing, self.revoking) = (Standing::Outside, None);
            machine.committed(now, Err(CommitFailure::Passing("the member left".into())));
            self.join(&subscription.topics())?;
            return Ok(Some(old));
        }
        let drained = |partitions: &mut Vec<_>| !partitions.iter().any(|p| machine.owns(p));
        if self.standing != Standing::Quitting && self.revoking.take_if(drained).is_some() {
            self.member.release()?;
        }
        Ok(None)
    }

    /// The broker sees new partitions by itself, but a classic group's leader may not.
    fn expect(&mut self, now: Instant, topics: &[TopicName]) {
        if self.identity.assignor != Some(Assignor::Broker) && !topics.is_empty() {
            let unclaimed = self.unclaimed.get_or_insert_with(|| Unclaimed {
                topics: BTreeSet::new(),
                nudge_at: now,
                patience: FIRST_NUDGE,
            });
            unclaimed.topics.extend(topics.iter().cloned());
            // Spread out, so that one member's nudge spares the others theirs.
            unclaimed.nudge_at = now + FIRST_NUDGE.mul_f32(1.0 + fastrand::f32() / 2.0);
        }
    }

    /// When to describe the group next, if anything depends on it.
    pub fn next_check(&self, machine: &Machine) -> Option<Instant> {
        let idle = self.standing != Standing::Inside || machine.is_closing();
        let earliest = self.check_at.filter(|_| !idle)?;
        if machine.is_at_the_end() {
            return Some(earliest);
        }
        Some(self.unclaimed.as_ref()?.nudge_at.max(earliest))
    }

    /// Says whether to describe the group now, with a token for [`Membership::checked`].
    pub fn begin_check(&mut self, now: Instant, machine: &mut Machine) -> Option<u64> {
        if self.standing == Standing::Outside && self.joins() {
            machine.group_settled(now);
        }
        self.next_check(machine).filter(|&due| now >= due)?;
        self.check_at = None;
        Some(self.revision)
    }

    pub fn checked(
        &mut self,
        now: Instant,
        (revision, description): (u64, Option<GroupDescription>),
        subscription: &Subscription,
        machine: &mut Machine,
    ) {
        self.check_at = Some(now + self.check_pause);
        self.check_pause = LONGEST_CHECK_PAUSE.min(self.check_pause * 2);
        let current = revision == self.revision && self.revoking.is_none();
        let Some(group) = description.filter(|d| current && d.state == GroupState::Stable) else {
            return;
        };
        let me = self.member.id();
        if !(group.members.iter()).any(|(id, held)| *id == me && *held == self.granted) {
            return;
        }
        let assigned: BTreeSet<_> = group.members.iter().flat_map(|(_, held)| held).collect();
        let mut orphans = subscription.partitions();
        orphans.retain(|partition, _| !assigned.contains(partition));
        if orphans.is_empty() {
            machine.group_settled(now);
        }
        self.unclaimed
            .take_if(|new| !orphans.keys().any(|p| new.topics.contains(&p.topic)));
        if let Some(unclaimed) = self.unclaimed.as_mut().filter(|new| now >= new.nudge_at) {
            tracing::info!("new partitions are unassigned; leaving and joining again");
            unclaimed.patience = unclaimed.patience.saturating_mul(4);
            unclaimed.nudge_at = now + unclaimed.patience;
            self.quit();
            self.hand_over(now, subscription, machine, |_| false);
        }
    }
}
