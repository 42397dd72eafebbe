//! A session in a share group. The broker keeps locks, counts and acks, so it needs no offsets.
//!
//! | Part | Job |
//! |---|---|
//! | [`held`], [`state`], [`answers`] | The records that it has locked, and what becomes of each. No I/O |
//! | [`brokers`] | Fetches, acks and renewals |
//! | [`open`] | Checks the group's settings |
//! | [`partitions`], [`commands`], and this file | The loop |

mod answers;
mod brokers;
mod commands;
mod held;
mod open;
mod partitions;
mod state;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use brokers::{Answer, Brokers};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use state::QueueState;
use tokio::time::{sleep_until, timeout};

use super::{
    api::{Event, Notice, OperatorCommand, Source, Spec, ended_by},
    context::{ClusterWatch, Inbox, SessionContext, outbox::Outbox, shutting_down},
    driver::THROTTLED_POLL_INTERVAL,
    fetch::{SchemaLookups, Selector},
    permissions::SessionPermissions,
    state::{
        Action, Destination, FailedRecord, ForwardOutcome, NoticeLimiter, OutputOutcome, WallClock,
    },
    subscription::Subscription,
    writer::{DeadLetterLog, Writer},
};
use crate::{
    access::Caller,
    kafka::{GroupType, Heartbeats, MetadataByTopic, ShareSession},
    memory::{RecordReservation, Reservation},
    model::{Broker, PartitionId, Problem, Reason, SchemaId, TopicIdPartition},
    schemas::Lookup,
};

/// For the last acks, once every record is answered or given back.
const FINAL_ACKS_TIMEOUT: Duration = Duration::from_secs(3);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

enum Completion {
    Leaders(MetadataByTopic),
    Produced(Vec<OutputOutcome>),
    Forwarded(Vec<FailedRecord>, Vec<ForwardOutcome>),
    Schema(SchemaId, Lookup),
    /// With the id of the Resubscribe command.
    SourceChecked(String, Result<Box<Source>, Problem>),
    HeldUp(Option<Notice>),
    RightsChanged(Result<Caller, Problem>),
}

type Partitions = BTreeMap<PartitionId, TopicIdPartition>;

struct Queue<'a> {
    context: &'a SessionContext,
    spec: Spec,
    group: Arc<str>,
    client_id: String,
    outbox: &'a Outbox,
    inbox: Inbox,
    cluster: ClusterWatch,
    subscription: Subscription,
    permissions: SessionPermissions,
    state: QueueState,
    member: Heartbeats,
    assignment: BTreeSet<PartitionId>,
    brokers: Brokers,
    writer: Writer<'a>,
    tasks: FuturesUnordered<BoxFuture<'a, Completion>>,
    assigned: Partitions,
    /// Those that a fetch under way may be for.
    known: Partitions,
    /// Those that the client has been told of.
    announced: Partitions,
    /// The first Assigned has been sent.
    is_ready: bool,
    /// An announced partition may no longer be assigned.
    may_revoke: bool,
    is_looking_up_leaders: bool,
    last_lookup: Option<Instant>,
    schema_lookups: SchemaLookups,
    max_locks: i64,
    last_hold_up_check: Instant,
    notices: NoticeLimiter,
    /// Of the Commit command that waits.
    commit_deadline: Option<Instant>,
    has_sent_revoking: bool,
    final_deadline: Option<Instant>,
    record_memory: RecordReservation,
    buffer_memory: Reservation,
    dead_letter_log: DeadLetterLog,
}

/// Opens the session, runs it to its end, leaves its group, and returns how the stream ends.
pub async fn run(
    context: &SessionContext,
    outbox: &Outbox,
    inbox: Inbox,
    spec: Spec,
    permissions: SessionPermissions,
    command_id: String,
) -> Result<(), Problem> {
    let services = &*context.services;
    let cluster = ClusterWatch::new(context);
    let group: Arc<str> = spec.kind.group_id().unwrap_or_default().into();
    let Some((config, notices)) = context
        .while_opening(
            outbox,
            Box::pin(open::prepare(context, &spec, &permissions.caller, &group)),
        )
        .await?
    else {
        return Ok(());
    };
    let client_id = context.kafka_client_id(&spec.client_id);
    let client = services.client.with_client_id(&client_id);
    let mut queue = Queue {
        context,
        outbox,
        inbox,
        cluster,
        subscription: Subscription::of(&spec),
        permissions,
        state: QueueState::new(&spec, config.delivery_limit),
        member: Heartbeats::start(&client, &group, GroupType::Share, &context.notify)?,
        assignment: BTreeSet::new(),
        brokers: Brokers::new(services.budget.total() / 2),
        writer: Writer {
            services,
            transactions: None,
        },
        tasks: FuturesUnordered::new(),
        assigned: Partitions::new(),
        known: Partitions::new(),
        announced: Partitions::new(),
        is_ready: false,
        may_revoke: false,
        is_looking_up_leaders: false,
        last_lookup: None,
        schema_lookups: SchemaLookups::default(),
        max_locks: config.max_locks,
        last_hold_up_check: Instant::now(),
        notices: NoticeLimiter::default(),
        commit_deadline: None,
        has_sent_revoking: false,
        final_deadline: None,
        record_memory: services.budget.record_reservation(),
        buffer_memory: services.budget.empty_reservation(),
        dead_letter_log: DeadLetterLog::default(),
        spec,
        group,
        client_id,
    };
    context.announce(outbox, None);
    queue.state.actions.reply(command_id, Ok(()));
    queue.state.actions.notify_all(notices);
    queue.on_cluster_changed();
    queue.watch_rights();
    let outcome = loop {
        queue.handle_commands();
        queue.poll_member();
        match queue.step() {
            Some(outcome) => break outcome,
            None => queue.wait().await,
        }
    };
    drop(queue.inbox);
    timeout(CLOSE_TIMEOUT, queue.brokers.close()).await.ok();
    timeout(
        LEAVE_TIMEOUT,
        context.finish_in_background(queue.member.leave()),
    )
    .await
    .ok();
    outcome
}

impl<'a> Queue<'a> {
    fn spawn(&self, task: impl Future<Output = Completion> + Send + 'a) {
        self.tasks.push(task.boxed());
    }

    fn watch_rights(&self) {
        self.spawn((self.permissions.caller.clone().changed()).map(Completion::RightsChanged));
    }

    fn close(&mut self, outcome: Result<(), Problem>) {
        (self.state).close(Instant::now(), self.spec.delivery.drain_timeout, outcome);
    }

    /// Returns the session's outcome, once it has one.
    fn step(&mut self) -> Option<Result<(), Problem>> {
        let now = Instant::now();
        let progress = self.outbox.progress();
        self.state.on_written(progress.written_id);
        if let Some(outcome) = self
            .inbox
            .disconnect(&progress, &self.context.services.budget)
        {
            self.state.close(now, Duration::ZERO, outcome);
        }
        self.buffer_memory.set(progress.unread_bytes);
        self.state.memory_limit = self.record_memory.update(self.state.memory());
        self.state.step(now, progress.room);
        self.brokers.advance(now, &mut self.state);
        self.look_up_leaders(now);
        self.look_up_schema();
        self.check_hold_up(now);
        self.revoke_unused();
        if self.brokers.requests.is_empty() && self.known.len() > self.assigned.len() {
            self.known = self.assigned.clone();
        }
        let outcome = self.advance_close(now);
        self.context.summary.lock().stats = self.state.stats(WallClock::now());
        for action in self.state.actions.take() {
            self.perform(action);
        }
        outcome
    }

    fn advance_close(&mut self, now: Instant) -> Option<Result<(), Problem>> {
        let closing = self.state.closing.as_ref()?;
        let partitions = || Vec::from_iter(self.announced.values().map(|id| id.name.clone()));
        if !std::mem::replace(&mut self.has_sent_revoking, true) && !self.announced.is_empty() {
            let grace = closing.deadline.saturating_duration_since(now);
            self.state
                .actions
                .send(Event::Revoking(partitions(), grace));
        }
        if self.state.held.len() > 0 {
            return None;
        }
        // A fetch under way may bring a record on its last delivery.
        let is_overdue = now >= *self.final_deadline.get_or_insert(now + FINAL_ACKS_TIMEOUT);
        let is_stored = !self.brokers.has_acks();
        if !(is_overdue || is_stored && self.brokers.requests.is_empty()) {
            return None;
        }
        let message = "Kafka did not store the last acks, so records may repeat";
        let stored = is_stored
            .then_some(())
            .ok_or_else(|| Reason::CommitFailed.because(message));
        let (outcome, command_id) = (
            closing.outcome.clone().and(stored),
            closing.command_id.clone(),
        );
        if !self.announced.is_empty() {
            let (partitions, lost) = (partitions(), !is_stored);
            self.state.actions.send(Event::Revoked { partitions, lost });
        }
        if !command_id.is_empty() {
            self.state.actions.reply(command_id, outcome.clone());
        }
        Some(outcome)
    }

    fn look_up_schema(&mut self) {
        if let Some(id) = self.state.selector.as_mut().and_then(Selector::take_wanted) {
            let lookup = (self.schema_lookups).begin(&self.context.services.registry, id);
            self.spawn(lookup.map(move |lookup| Completion::Schema(id, lookup)));
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Deliver(batch) => {
                batch.trace(&self.spec.kind, &self.client_id);
                self.outbox.push(Event::Batch(batch));
            }
            Action::Notify(notice) => {
                notice.log();
                self.outbox.push(Event::Notice(notice));
            }
            Action::Send(event) => self.outbox.push(event),
            Action::Forward(to, records) => {
                let write = self
                    .writer
                    .forward((&self.spec, &self.subscription), to, &records);
                self.spawn(async move { Completion::Forwarded(records, write.await) });
            }
            Action::Produce(outputs) => self.spawn(
                self.writer
                    .clone()
                    .produce(outputs)
                    .map(Completion::Produced),
            ),
            other => unreachable!("a queue has no {other:?}"),
        }
    }

    /// Waits for one thing to happen, and tells the state machine of it.
    async fn wait(&mut self) {
        let now = Instant::now();
        let is_throttled = self.state.memory() * 2 >= self.state.memory_limit;
        let deadlines = [
            self.state.next_deadline(now),
            self.brokers.next_deadline(now),
            self.hold_up_deadline(),
            self.commit_deadline,
            self.final_deadline.filter(|_| self.state.held.len() == 0),
            is_throttled.then(|| now + THROTTLED_POLL_INTERVAL),
        ];
        let deadline = deadlines.into_iter().flatten().min();
        let is_busy = self.has_runnable_command() || deadline.is_some_and(|due| due <= now);
        let timer = OptionFuture::from(deadline.map(|deadline| sleep_until(deadline.into())));
        tokio::select! {
            // A queue has no offsets to skip or to store a pause with.
            command = self.inbox.receive() => if let Some(OperatorCommand::End(caller)) = command {
                self.close(Err(ended_by(&caller)));
            },
            Some(completion) = self.tasks.next() => self.on_completion(completion),
            Some((broker, session, answer)) = self.brokers.requests.next() => self.on_answer(&broker, session, answer),
            Ok(()) = self.cluster.view.changed() => self.on_cluster_changed(),
            () = self.context.services.shutdown.cancelled(), if self.state.closing.is_none() => self.close(Err(shutting_down())),
            () = self.context.notify.notified() => {}
            Some(()) = timer, if !is_busy => {}
            () = tokio::task::yield_now(), if is_busy => {}
        }
    }

    fn on_answer(&mut self, broker: &Broker, session: ShareSession, answer: Answer) {
        let now = Instant::now();
        let outcome = match answer {
            Answer::Acknowledged(sent, outcome) => (self.brokers).on_acknowledged(
                now,
                (broker, session),
                sent,
                outcome,
                &mut self.state,
            ),
            Answer::Fetched(mut asked, fetched) => {
                let outcome = self.brokers.on_fetched(now, (broker, session), &fetched);
                if let Ok(fetched) = fetched {
                    self.brokers.take_finished(&mut self.state);
                    fetched
                        .errors
                        .iter()
                        .for_each(|(key, _)| _ = asked.remove(key));
                    if !asked.is_empty() {
                        self.announce(asked);
                    }
                    for acquired in fetched.acquired {
                        if let Some(partition) = self.known.get(&acquired.key) {
                            let is_finished = |key| self.brokers.is_finished(key);
                            (self.state).on_acquired(
                                now,
                                broker.id,
                                partition,
                                acquired,
                                is_finished,
                            );
                        }
                    }
                }
                outcome
            }
        };
        if let Err(error) = outcome {
            self.close(Err(error.into()));
        }
    }

    fn on_completion(&mut self, completion: Completion) {
        let now = Instant::now();
        match completion {
            Completion::Leaders(metadata) => self.on_leaders(now, metadata),
            Completion::Produced(outcomes) => self.state.on_outputs_written(now, outcomes),
            Completion::Forwarded(records, outcomes) => {
                let names = (&self.spec, &*self.client_id);
                (self.dead_letter_log).on_forwarded(
                    now,
                    names,
                    Destination::DeadLetters,
                    &records,
                    &outcomes,
                );
                self.state.on_dead_letters_written(now, outcomes);
            }
            Completion::Schema(id, lookup) => {
                (self.state.actions).notify_all(self.schema_lookups.finish(id, &lookup));
                if let Some(selector) = &mut self.state.selector {
                    selector.learn(id, lookup);
                }
            }
            Completion::SourceChecked(command_id, source) => {
                self.finish_resubscribe(command_id, source)
            }
            Completion::HeldUp(notice) => {
                let notice = notice.filter(|_| self.notices.allow(now, Reason::QueueHeldUp));
                self.state.actions.notify_all(notice);
            }
            Completion::RightsChanged(caller) => {
                match caller.and_then(|caller| self.permissions.update(caller, &self.subscription))
                {
                    Ok(source) => {
                        self.subscription.replace(source);
                        self.on_cluster_changed();
                        self.watch_rights();
                    }
                    Err(problem) => self.close(Err(problem)),
                }
            }
        }
    }
}
