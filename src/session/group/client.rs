//! Makes a session's requests to its group's coordinator.
//!
//! Every commit goes through [`GroupClient::commit`]. A member's names its generation. Any
//! other is an admin call, which cannot land after its deadline.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::{
    commit_metadata::MetadataEncoder,
    commit_order::{CommitOrder, Offsets},
    membership::{GroupAction, GroupCheck, Input, Membership},
};
use crate::{
    groups::{CommitMetadata, assignor_conflict, has_members, retry_until},
    kafka::{
        self, Fault, Identity, Member, MemberEvent, PartitionCounts, Predecessor, Transactions,
    },
    model::{Assignor, FilterHash, Problem, Reason, TopicPartition},
    session::{
        api::{Notice, SessionKind, Spec},
        context::SessionContext,
        state::{Commit, CommitFailure, SessionState},
        subscription::Update,
    },
    telemetry::{COMMITS, REBALANCES},
    topics::Catalog,
};

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);
const DELETE_OFFSETS_TIMEOUT: Duration = Duration::from_secs(30);
/// Thousands of broadcasts may be refused at once.
const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(400);
/// Leaving goes on after this, but the session's client no longer waits for it.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);

pub enum GroupResult {
    Committed(Result<(), kafka::Error>),
    Checked(GroupCheck),
    OffsetsDeleted,
}

/// How a session joins its group.
pub struct Entry {
    pub assignor: Assignor,
    pub instance_id: Option<String>,
    pub predecessor: Option<Predecessor>,
}

/// What becomes of a member's place once its session has ended.
pub struct Exit {
    /// For this long, the member goes on holding its partitions for a successor.
    pub lease: Option<Duration>,
    /// It then tells the group that it will be back.
    pub keeps_place: bool,
}

struct Seat {
    membership: Membership,
    member: Member,
    identity: Identity,
    counts: PartitionCounts,
}

pub struct GroupClient<'a> {
    context: &'a SessionContext,
    group_id: String,
    is_broadcast: bool,
    filter: Option<FilterHash>,
    /// Set if the session joins.
    seat: Option<Box<Seat>>,
    /// Set if every commit goes through a transaction.
    transactions: Option<Arc<Transactions>>,
    /// Counts commits. In their metadata, it shows that a session without a member is alive.
    liveness_sequence: u64,
    commit_order: CommitOrder,
    metadata: MetadataEncoder,
    /// A broadcast no longer reads these. Their offsets would show as lag while it lives.
    stale_offsets: BTreeSet<TopicPartition>,
    /// The member has reported that its requests fail. The driver clears this.
    pub is_cut_off: bool,
    pub requests: FuturesUnordered<BoxFuture<'a, GroupResult>>,
}

impl<'a> GroupClient<'a> {
    /// Unset for a groupless session, and for a queue. `entry` is set for a member.
    pub fn new(
        context: &'a SessionContext,
        spec: &Spec,
        client_id: &str,
        entry: Option<Entry>,
        transactions: Option<Arc<Transactions>>,
    ) -> Result<Option<Self>, kafka::Error> {
        let kind = &spec.kind;
        let Some(group_id) = kind.group_id().filter(|_| !kind.is_queue()) else {
            return Ok(None);
        };
        let seat = |entry: Entry| {
            let identity = Identity {
                group: group_id.into(),
                client_id: client_id.to_owned(),
                assignor: Some(entry.assignor),
                instance_id: entry.instance_id,
                drain_timeout: spec.delivery.drain_timeout,
            };
            let has_predecessor = entry.predecessor.is_some();
            let members = &context.services.members;
            Ok::<_, kafka::Error>(Box::new(Seat {
                membership: Membership::new(entry.assignor, has_predecessor, Instant::now()),
                member: members.start(&identity, entry.predecessor, &context.notify)?,
                counts: Arc::new(|_| 0),
                identity,
            }))
        };
        Ok(Some(Self {
            context,
            group_id: group_id.to_owned(),
            is_broadcast: matches!(kind, SessionKind::Broadcast(_)),
            filter: spec.filter_hash(),
            seat: entry.map(seat).transpose()?,
            liveness_sequence: 0,
            commit_order: CommitOrder::default(),
            metadata: MetadataEncoder::new(transactions.is_some()),
            transactions,
            stale_offsets: BTreeSet::new(),
            is_cut_off: false,
            requests: FuturesUnordered::new(),
        }))
    }

    pub fn commit(&mut self, now: Instant, commits: Vec<Commit>, session: &mut SessionState) {
        self.liveness_sequence += 1;
        let joins = self.seat.is_some();
        let common = CommitMetadata {
            liveness_sequence: (!joins).then_some(self.liveness_sequence),
            alive_ms: (!joins && !self.is_broadcast).then(|| Timestamp::now().as_millisecond()),
            broadcast: self.is_broadcast,
            filter: self.filter,
            ..CommitMetadata::default()
        };
        let offsets = (self.metadata).encode(now, commits, &common, &mut session.actions);
        let Some(offsets) = offsets else {
            return session.on_commit_result(now, Err(CommitFailure::TooManyGaps));
        };
        let Some(transactions) = &self.transactions else {
            let first = self.commit_order.begin(offsets);
            return self.send_commit(now, first, session);
        };
        match self.seat.as_ref().and_then(|seat| seat.member.generation()) {
            Some(generation) => {
                let committed = transactions.commit(generation, offsets);
                let watcher = &self.context.services.watcher;
                self.requests.push(Box::pin(async move {
                    let result = committed.await;
                    // One deleted topic fails every commit, until the session gives it up.
                    if (result.as_ref()).is_err_and(|error| error.fault == Fault::UnknownTopic) {
                        watcher.fresh().await.ok();
                    }
                    GroupResult::Committed(result)
                }));
            }
            None => self.on_commit_result(now, Err(not_joined()), session),
        }
    }

    fn send_commit(&mut self, now: Instant, offsets: Offsets, session: &mut SessionState) {
        if let Some(seat) = &self.seat {
            let Some(generation) = seat.member.generation() else {
                return self.on_commit_result(now, Err(not_joined()), session);
            };
            let committed = seat.member.commit(generation, offsets);
            return self
                .requests
                .push(committed.map(GroupResult::Committed).boxed());
        }
        let admin = &self.context.services.committer;
        let group_id = self.group_id.clone();
        self.requests.push(Box::pin(async move {
            let written = admin
                .set_offsets(&group_id, offsets, (now + WRITE_TIMEOUT).into())
                .await;
            let result = written.and_then(|outcomes| {
                kafka::Error::check_all(
                    outcomes
                        .into_iter()
                        .filter_map(|(_, outcome)| outcome.err()),
                )
            });
            if result.as_ref().is_err_and(|error| {
                error.throttles_write()
                    || !error.is_permanent()
                        && !matches!(error.fault, Fault::HasMembers | Fault::MetadataTooLarge)
            }) {
                sleep(DELAY_AFTER_FAILURE).await;
            }
            GroupResult::Committed(result)
        }));
    }

    fn on_commit_answer(&mut self, input: &mut Input, result: Result<(), kafka::Error>) {
        if let Some(seat) = self.seat.as_ref().filter(|_| result.is_err()) {
            seat.member.update(|member, now| member.check_place(now));
        }
        self.on_commit_result(input.now, result, input.session);
    }

    fn on_commit_result(
        &mut self,
        now: Instant,
        result: Result<(), kafka::Error>,
        session: &mut SessionState,
    ) {
        COMMITS.add_to(if result.is_ok() { "stored" } else { "failed" }, 1);
        let is_answered = !result.as_ref().is_err_and(kafka::Error::is_retriable);
        if is_answered && let Some(rest) = self.commit_order.on_answer(result.is_ok()) {
            return self.send_commit(now, rest, session);
        }
        let result = result.map_err(|error| match error.fault {
            Fault::HasMembers => CommitFailure::Permanent(has_members(&self.group_id)),
            Fault::MetadataTooLarge if !self.metadata.shrink() => {
                CommitFailure::Permanent(error.into())
            }
            Fault::OutcomeUnknown => CommitFailure::Permanent(error.into()),
            Fault::TransactionLost => CommitFailure::TransactionLost(error.message),
            _ if error.is_permanent() && !error.throttles_write() => {
                CommitFailure::Permanent(error.into())
            }
            _ => CommitFailure::Retriable(error.message),
        });
        session.on_commit_result(now, result);
    }

    pub fn on_topics_changed(&mut self, input: &mut Input, update: &Update) {
        if let Some(seat) = &mut self.seat {
            seat.membership.on_topics_changed(input, update);
        }
    }

    /// A classic group's leader needs every member's topics, and not only its own.
    pub fn on_cluster_changed(&mut self, catalog: Arc<Catalog>) {
        if let Some(seat) = &mut self.seat {
            seat.counts =
                Arc::new(move |name| catalog.get(name).map_or(0, |it| it.partition_count));
            (seat.member).update(|member, _| member.set_partition_counts(seat.counts.clone()));
        }
    }

    pub fn on_revoked(&mut self, partitions: &[TopicPartition]) {
        self.commit_order.on_revoked(partitions);
        if self.is_broadcast {
            self.stale_offsets.extend(partitions.iter().cloned());
        }
    }

    pub fn on_result(&mut self, input: &mut Input, result: GroupResult) {
        match (result, &mut self.seat) {
            (GroupResult::Committed(result), _) => self.on_commit_answer(input, result),
            (GroupResult::Checked(check), Some(seat)) => {
                seat.membership.on_check(input, check, &seat.member.id());
            }
            _ => {}
        }
    }

    /// Passes on what the member has heard from the coordinator.
    pub fn poll(&mut self, input: &mut Input) -> Result<(), kafka::Error> {
        while let Some(seat) = &mut self.seat
            && let Some(event) = seat.member.poll()?
        {
            match event {
                MemberEvent::Assignment { partitions, lost } => {
                    let kind = match partitions.len() {
                        _ if lost => "lost",
                        count if count < input.session.owned().count() => "revoked",
                        _ => "assigned",
                    };
                    REBALANCES.add_to(kind, 1);
                    seat.membership.on_assignment(input, partitions, lost);
                }
                MemberEvent::Delayed(error) => {
                    self.is_cut_off = true;
                    (input.session.actions).notify(Notice::coordinator_delay(&error.message));
                }
            }
        }
        Ok(())
    }

    /// When to call [`GroupClient::step`] if nothing happens before.
    pub fn next_deadline(&self, session: &SessionState) -> Option<Instant> {
        self.seat.as_ref()?.membership.next_deadline(session)
    }

    pub fn step(&mut self, input: &mut Input) -> Result<(), kafka::Error> {
        self.delete_stale_offsets(input.now, input.session);
        let Some(seat) = &mut self.seat else {
            return Ok(());
        };
        let context = self.context;
        for action in seat.membership.step(input) {
            match action {
                GroupAction::Subscribe { topics, has_grown } => {
                    (seat.member).update(|member, now| member.subscribe(now, topics, has_grown));
                }
                GroupAction::CompleteRevocation => seat.member.update(|it, now| it.release(now)),
                GroupAction::ReplaceMember => {
                    let members = &context.services.members;
                    let new = members.start(&seat.identity, None, &context.notify)?;
                    new.update(|member, _| member.set_partition_counts(seat.counts.clone()));
                    let old = std::mem::replace(&mut seat.member, new);
                    context.finish_in_background(old.leave(false));
                }
                GroupAction::DescribeGroup {
                    revision,
                    checks_authorizer,
                } => {
                    let admin = &context.services.admin;
                    let group_id = self.group_id.clone();
                    let deadline = (input.now + DESCRIBE_TIMEOUT).into();
                    self.requests.push(Box::pin(async move {
                        let description = admin.describe_group(&group_id, deadline).await.ok();
                        let has_no_authorizer =
                            match description.as_ref().and_then(|group| group.coordinator) {
                                Some(broker) if checks_authorizer => {
                                    admin.is_open_to_all(broker, deadline).await
                                }
                                _ => false,
                            };
                        GroupResult::Checked(GroupCheck {
                            revision,
                            description,
                            has_no_authorizer,
                        })
                    }));
                }
            }
        }
        Ok(())
    }

    /// Waits until no commit in flight could bring them back. Deleting one too many is harmless,
    /// since the next liveness commit restores it.
    fn delete_stale_offsets(&mut self, now: Instant, session: &SessionState) {
        self.stale_offsets
            .retain(|partition| !session.owns(partition));
        if self.stale_offsets.is_empty() || session.is_committing() || session.is_closing() {
            return;
        }
        let stale = Vec::from_iter(std::mem::take(&mut self.stale_offsets));
        let admin = &self.context.services.committer;
        let group_id = self.group_id.clone();
        let request = async move {
            let delete = |deadline| admin.delete_offsets(&group_id, stale.clone(), deadline);
            retry_until((now + DELETE_OFFSETS_TIMEOUT).into(), delete)
                .await
                .ok();
            GroupResult::OffsetsDeleted
        };
        self.requests.push(request.boxed());
    }

    /// Leaves the group, or deletes a broadcast's. Returns `outcome`, with the details of an
    /// assignor conflict filled in.
    pub async fn close(
        self,
        is_committing: bool,
        exit: Exit,
        mut outcome: Result<(), Problem>,
    ) -> Result<(), Problem> {
        let services = &self.context.services;
        if let Some(seat) = self.seat {
            let Seat {
                membership, member, ..
            } = *seat;
            if (outcome.as_ref()).is_err_and(|problem| problem.reason == Reason::AssignorConflict) {
                let conflict =
                    assignor_conflict(&services.admin, &self.group_id, membership.assignor);
                outcome = Err(conflict.await);
            }
            // Nobody else knows a random id, so only an earlier session of this client can have taken it.
            if let Err(problem) = &mut outcome
                && problem.reason == Reason::InstanceIdTaken
                && !exit.keeps_place
            {
                problem.reason = Reason::KafkaUnavailable;
            }
            if let Some(lease) = exit.lease {
                // Without the session's permit, which its successor may need.
                services.tasks.spawn(async move {
                    member.linger(lease).await;
                    member.leave(exit.keeps_place).await;
                });
                return outcome;
            }
            let left = self
                .context
                .finish_in_background(member.leave(exit.keeps_place));
            timeout(LEAVE_TIMEOUT, left).await.ok();
            return outcome;
        }
        // A commit in flight would create the group again.
        let is_commit = |result| std::future::ready(matches!(result, GroupResult::Committed(_)));
        if self.is_broadcast
            && (!is_committing
                || timeout(LEAVE_TIMEOUT, self.requests.any(is_commit))
                    .await
                    .is_ok())
        {
            let delete = |deadline| services.committer.delete_group(&self.group_id, deadline);
            if let Err(problem) = retry_until((Instant::now() + WRITE_TIMEOUT).into(), delete).await
                && problem.reason != Reason::GroupNotFound
            {
                tracing::warn!(cause = problem.message, "the group is left to the sweeper");
            }
        }
        outcome
    }
}

fn not_joined() -> kafka::Error {
    Fault::Rebalancing.because("the member has yet to join again")
}
