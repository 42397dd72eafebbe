//! Makes a session's requests to its group's coordinator.
//!
//! Every commit goes through [`GroupClient::commit`]. A member's must come from the client that
//! joined. Any other is an admin call, which cannot land after its deadline.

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
    kafka::{self, Fault, Member, MemberEvent, Transactions},
    model::{Assignor, FilterHash, Problem, Reason, TopicPartition},
    session::{
        api::{Notice, SessionKind, Spec},
        context::SessionContext,
        state::{Commit, CommitFailure, SessionState},
        subscription::Update,
    },
    telemetry::{COMMITS, REBALANCES},
};

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);
const DELETE_OFFSETS_TIMEOUT: Duration = Duration::from_secs(30);
/// Thousands of broadcasts may be refused at once.
const DELAY_AFTER_FAILURE: Duration = Duration::from_millis(400);
/// Leaving goes on after this, but the session's client no longer waits for it.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);
/// A member that is not polled leaves its group, and librdkafka allows minutes.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);

pub enum GroupResult {
    Committed(Result<(), kafka::Error>),
    /// With the number of its commit.
    Transacted(u64, Result<(), kafka::Error>),
    Checked(GroupCheck),
    OffsetsDeleted,
}

pub struct GroupClient<'a> {
    context: &'a SessionContext,
    group_id: String,
    client_id: String,
    is_broadcast: bool,
    filter: Option<FilterHash>,
    /// Set if the session joins.
    member: Option<(Membership, Member)>,
    /// Set if every commit goes through a transaction.
    transactions: Option<Arc<Transactions>>,
    /// Counts commits. In their metadata, it shows that a session without a member is alive.
    liveness_sequence: u64,
    commit_order: CommitOrder,
    metadata: MetadataEncoder,
    drain_timeout: Duration,
    /// A broadcast no longer reads these. Their offsets would show as lag while it lives.
    stale_offsets: BTreeSet<TopicPartition>,
    pub requests: FuturesUnordered<BoxFuture<'a, GroupResult>>,
}

impl<'a> GroupClient<'a> {
    /// Unset for a groupless session, and for a queue. `assignor` is set for a member.
    pub fn new(
        context: &'a SessionContext,
        spec: &Spec,
        client_id: &str,
        assignor: Option<Assignor>,
        transactions: Option<Arc<Transactions>>,
    ) -> Result<Option<Self>, kafka::Error> {
        let kind = &spec.kind;
        let drain_timeout = spec.delivery.drain_timeout;
        let Some(group_id) = kind.group_id().filter(|_| !kind.is_queue()) else {
            return Ok(None);
        };
        let member = assignor.map(|assignor| {
            let client = Member::new(
                &context.services.client,
                group_id,
                client_id,
                assignor,
                drain_timeout,
                &context.notify,
            );
            client.map(|client| (Membership::new(assignor, Instant::now()), client))
        });
        Ok(Some(Self {
            context,
            group_id: group_id.to_owned(),
            client_id: client_id.to_owned(),
            is_broadcast: matches!(kind, SessionKind::Broadcast(_)),
            filter: spec.filter_hash(),
            member: member.transpose()?,
            liveness_sequence: 0,
            commit_order: CommitOrder::default(),
            metadata: MetadataEncoder::new(transactions.is_some()),
            transactions,
            drain_timeout,
            stale_offsets: BTreeSet::new(),
            requests: FuturesUnordered::new(),
        }))
    }

    pub fn commit(&mut self, now: Instant, commits: Vec<Commit>, session: &mut SessionState) {
        self.liveness_sequence += 1;
        let joins = self.member.is_some();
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
        match self
            .member
            .as_ref()
            .and_then(|(_, client)| client.generation())
        {
            Some(generation) => {
                let committed = transactions.commit(generation, offsets);
                let (watcher, number) = (&self.context.services.watcher, self.liveness_sequence);
                self.requests.push(Box::pin(async move {
                    let result = committed.await;
                    // One deleted topic fails every commit, until the session gives it up.
                    if (result.as_ref()).is_err_and(|error| error.fault == Fault::UnknownTopic) {
                        watcher.fresh().await.ok();
                    }
                    GroupResult::Transacted(number, result)
                }));
            }
            None => self.on_commit_result(
                now,
                Err(Fault::Rebalancing.because("the member has yet to join again")),
                session,
            ),
        }
    }

    fn send_commit(&mut self, now: Instant, offsets: Offsets, session: &mut SessionState) {
        if let Some((_, client)) = &mut self.member {
            if let Err(error) = client.commit(offsets) {
                self.on_commit_result(now, Err(error), session);
            }
            return;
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
        let is_fenced = (result.as_ref()).is_err_and(|error| error.fault == Fault::NotMember);
        self.on_commit_result(input.now, result, input.session);
        if let Some((membership, _)) = self.member.as_mut().filter(|_| is_fenced) {
            membership.on_fenced(input);
        }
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
        if let Some((membership, _)) = &mut self.member {
            membership.on_topics_changed(input, update);
        }
    }

    pub fn on_revoked(&mut self, partitions: &[TopicPartition]) {
        self.commit_order.on_revoked(partitions);
        if self.is_broadcast {
            self.stale_offsets.extend(partitions.iter().cloned());
        }
    }

    pub fn on_result(&mut self, input: &mut Input, result: GroupResult) {
        match (result, &mut self.member) {
            (GroupResult::Committed(result), _) => self.on_commit_answer(input, result),
            // The session stops waiting for a commit when its member leaves, and may begin another.
            (GroupResult::Transacted(number, result), _) if number == self.liveness_sequence => {
                self.on_commit_answer(input, result);
            }
            (GroupResult::Checked(check), Some((membership, client))) => {
                membership.on_check(input, check, &client.id());
            }
            _ => {}
        }
    }

    /// Passes on what librdkafka has heard from the coordinator.
    pub fn poll(&mut self, input: &mut Input) -> Result<(), kafka::Error> {
        while let Some((membership, client)) = &mut self.member
            && let Some(event) = client.poll()?
        {
            match event {
                MemberEvent::Assigned(partitions) => {
                    REBALANCES.add_to("assigned", 1);
                    membership.on_assigned(input, partitions);
                }
                MemberEvent::Revoked { partitions, lost } => {
                    REBALANCES.add_to(if lost { "lost" } else { "revoked" }, 1);
                    membership.on_revoked(input, partitions, lost);
                }
                MemberEvent::Reassigned { partitions, lost } => {
                    let had = input.session.owned().count();
                    let kind = match partitions.len() {
                        _ if lost => "lost",
                        count if count < had => "revoked",
                        _ => "assigned",
                    };
                    REBALANCES.add_to(kind, 1);
                    membership.on_reassigned(input, partitions, lost);
                }
                MemberEvent::Delayed(error) => {
                    (input.session.actions).notify(Notice::coordinator_delay(&error.message));
                }
                MemberEvent::Committed(result) => self.on_commit_answer(input, result),
                MemberEvent::Failed(error)
                    if error.is_permanent() || error.fault == Fault::AssignorConflict =>
                {
                    return Err(error);
                }
                MemberEvent::Failed(error) => {
                    tracing::debug!(cause = error.message, "a group request failed")
                }
            }
        }
        Ok(())
    }

    /// When to call [`GroupClient::poll`] and [`GroupClient::step`] if nothing happens before.
    pub fn next_deadline(&self, now: Instant, session: &SessionState) -> Option<Instant> {
        let (membership, _) = self.member.as_ref()?;
        (membership.next_deadline(session).into_iter())
            .chain([now + MAX_POLL_INTERVAL])
            .min()
    }

    pub fn step(&mut self, input: &mut Input) -> Result<(), kafka::Error> {
        self.delete_stale_offsets(input.now, input.session);
        let Some((membership, client)) = &mut self.member else {
            return Ok(());
        };
        let context = self.context;
        for action in membership.step(input) {
            match action {
                GroupAction::Join(topics) => client.join(topics)?,
                GroupAction::Resubscribe(topics, changed) => client.rejoin(topics, &changed)?,
                GroupAction::CompleteRevocation => client.release()?,
                GroupAction::ReplaceClient => {
                    let new = Member::new(
                        &context.services.client,
                        &self.group_id,
                        &self.client_id,
                        membership.assignor,
                        self.drain_timeout,
                        &context.notify,
                    );
                    let old = std::mem::replace(client, new?);
                    context.finish_in_background(old.leave());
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
        mut outcome: Result<(), Problem>,
    ) -> Result<(), Problem> {
        let services = &self.context.services;
        if let Some((membership, client)) = self.member {
            if (outcome.as_ref()).is_err_and(|problem| problem.reason == Reason::AssignorConflict) {
                let conflict =
                    assignor_conflict(&services.admin, &self.group_id, membership.assignor);
                outcome = Err(conflict.await);
            }
            let left = self.context.finish_in_background(client.leave());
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
