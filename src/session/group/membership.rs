//! A session's dealings with its group: joining, rebalances and commits.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use itertools::Itertools;
use jiff::Timestamp;

use super::{
    Notice,
    machine::{Commit, CommitFailure, Machine},
    nudge::{Nudge, Unclaimed},
    subscription::{Subscription, Update},
};
use crate::{
    groups::{CommitMetadata, has_members},
    kafka::{self, Admin, Fault, Member, MemberEvent, Settings, SharedNotify},
    model::{
        Assignor, GroupDescription, GroupMember, GroupState, OFFSETS_TOPIC, Reason, TopicName,
        TopicPartition,
    },
    telemetry::{COMMITS, REBALANCES},
};

const CHECK_PATIENCE: Duration = Duration::from_secs(5);
const FIRST_CHECK_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_CHECK_PAUSE: Duration = Duration::from_secs(2);

pub struct Identity {
    pub settings: Settings,
    pub group: String,
    pub client_id: String,
    /// Unset for a session that commits without joining.
    pub assignor: Option<Assignor>,
    pub notify: SharedNotify,
}

impl Identity {
    fn member(&self) -> Result<Member, kafka::Error> {
        let assignor = self.assignor.unwrap_or(Assignor::CooperativeSticky);
        Member::new(
            &self.settings,
            &self.group,
            &self.client_id,
            assignor,
            &self.notify,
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

/// What Kafka said of the group.
pub struct Check {
    revision: u64,
    description: Option<GroupDescription>,
    cluster_is_open: bool,
}

pub struct Membership {
    pub identity: Identity,
    pub member: Member,
    standing: Standing,
    granted: BTreeSet<TopicPartition>,
    /// The group waits for these to be drained.
    revoking: Option<Vec<TopicPartition>>,
    unclaimed: Option<Unclaimed>,
    /// The subscription has the extra topic of [`Nudge::Widen`].
    widened: bool,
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
            widened: false,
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
                self.widened = false;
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
        self.widened = false;
    }

    /// Tells the machine what it should own. Its first answer waits for the first assignment.
    fn hand_over(
        &mut self,
        now: Instant,
        subscription: &Subscription,
        machine: &mut Machine,
        lost: impl Fn(&TopicPartition) -> bool,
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
            count(&event);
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
                    if fenced && self.identity.assignor == Some(Assignor::Broker) {
                        // It joins again by itself, under the same member id. Were it replaced, its
                        // one attempt to leave could fail, and that id would keep the partitions.
                        let granted = self.granted.clone();
                        self.hand_over(now, subscription, machine, |p| !granted.contains(p));
                    } else if fenced && self.joins() {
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
        let mut metadata = CommitMetadata::default();
        if !self.joins() {
            metadata.liveness_sequence = Some(self.commits);
            metadata.alive_ms = Some(Timestamp::now().as_millisecond());
        }
        let offsets = Vec::from_iter(commits.into_iter().map(|it| it.to_stored_offset(&metadata)));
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
            _ => CommitFailure::Retriable(error.message),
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
            machine.committed(now, Err(CommitFailure::Retriable("the member left".into())));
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
            let earlier = self.unclaimed.take().into_iter().flat_map(|it| it.topics);
            self.unclaimed = Some(Unclaimed::new(
                now,
                earlier.chain(topics.to_vec()).collect(),
            ));
        }
    }

    /// When to describe the group next, if anything depends on it.
    pub fn next_check(&self, machine: &Machine) -> Option<Instant> {
        let earliest = self.check_at.filter(|_| !machine.is_closing())?;
        match self.standing {
            // librdkafka reports no event when the broker gives a new member nothing.
            Standing::Joining if self.identity.assignor == Some(Assignor::Broker) => Some(earliest),
            Standing::Inside if machine.is_at_the_end() || self.widened => Some(earliest),
            Standing::Inside => Some(self.unclaimed.as_ref()?.due.max(earliest)),
            _ => None,
        }
    }

    /// The work of describing the group, if that is due. Pass its result to [`Membership::checked`].
    pub fn begin_check<'a>(
        &mut self,
        now: Instant,
        admin: &'a Admin,
        machine: &mut Machine,
    ) -> Option<impl Future<Output = Check> + use<'a>> {
        if self.standing == Standing::Outside && self.joins() {
            machine.group_settled(now);
        }
        self.next_check(machine).filter(|&due| now >= due)?;
        self.check_at = None;
        let (group, revision) = (self.identity.group.clone(), self.revision);
        let may_widen = (self.unclaimed.as_ref()).is_some_and(|it| it.next == Nudge::Widen);
        let deadline = (now + CHECK_PATIENCE).into();
        Some(async move {
            let description = admin.describe_group(&group, deadline).await.ok();
            let cluster_is_open = match description.as_ref().and_then(|it| it.coordinator) {
                Some(broker) if may_widen => admin.is_open_to_all(broker, deadline).await,
                _ => false,
            };
            Check {
                revision,
                description,
                cluster_is_open,
            }
        })
    }

    pub fn checked(
        &mut self,
        now: Instant,
        check: Check,
        subscription: &Subscription,
        machine: &mut Machine,
    ) -> Result<(), kafka::Error> {
        self.check_at = Some(now + self.check_pause);
        self.check_pause = LONGEST_CHECK_PAUSE.min(self.check_pause * 2);
        let current = check.revision == self.revision && self.revoking.is_none();
        let my_id = self.member.id();
        let is_me = |it: &GroupMember| it.id == my_id && it.partitions == self.granted;
        let Some(group) = check
            .description
            .filter(|it| current && it.members.iter().any(is_me))
        else {
            return Ok(());
        };
        if self.standing == Standing::Joining {
            self.standing = Standing::Inside;
            self.hand_over(now, subscription, machine, |_| false);
        }
        if group.state != GroupState::Stable {
            return Ok(());
        }
        let assigned: BTreeSet<_> = group.members.iter().flat_map(|it| &it.partitions).collect();
        let mut orphans = subscription.partitions();
        orphans.retain(|partition, _| !assigned.contains(partition));
        if orphans.is_empty() && !self.widened {
            machine.group_settled(now);
        }
        let is_new =
            |p: &&TopicPartition| (self.unclaimed.iter()).any(|it| it.topics.contains(&p.topic));
        let Some(orphan) = orphans.keys().find(is_new) else {
            return self.stop_nudging(subscription);
        };
        match (self.unclaimed.as_mut()).and_then(|it| it.step(now, check.cluster_is_open)) {
            None => {}
            Some(Nudge::Rejoin) => {
                tracing::info!(%orphan, "a new partition is unassigned; leaving and joining again");
                self.quit();
                self.hand_over(now, subscription, machine, |_| false);
            }
            Some(Nudge::Widen) => {
                tracing::info!(%orphan, "a new partition is unassigned; prompting the leader");
                self.widened = true;
                let topics = subscription
                    .topics()
                    .into_iter()
                    .chain([OFFSETS_TOPIC.into()]);
                self.member.rejoin(topics.unique().collect(), &[])?;
            }
            Some(Nudge::GiveUp) => {
                let problem = Reason::PartitionsUnassigned.because(format!(
                    "the group's leader has not noticed {orphan}; a Java leader does so within \
                     its metadata.max.age.ms"
                ));
                machine.notify(Notice::on_partition(orphan, None, problem));
                self.stop_nudging(subscription)?;
            }
        }
        Ok(())
    }

    fn stop_nudging(&mut self, subscription: &Subscription) -> Result<(), kafka::Error> {
        self.unclaimed = None;
        if std::mem::take(&mut self.widened) {
            self.member.rejoin(subscription.topics(), &[])?;
        }
        Ok(())
    }
}

fn count(event: &MemberEvent) {
    let (counters, label) = match event {
        MemberEvent::Assigned(_) => (&REBALANCES, "assigned"),
        MemberEvent::Revoked { lost: false, .. } => (&REBALANCES, "revoked"),
        MemberEvent::Revoked { lost: true, .. } => (&REBALANCES, "lost"),
        MemberEvent::Committed(Ok(())) => (&COMMITS, "stored"),
        MemberEvent::Committed(Err(_)) => (&COMMITS, "failed"),
        MemberEvent::Failed(_) => return,
    };
    counters.add_to(label, 1);
}
