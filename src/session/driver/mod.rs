//! A session's loop: it wakes on an event, steps the state machine, and performs its actions.
//!
//! Invariant: requests to Kafka run beside the loop, so that acks are handled meanwhile.

mod actions;
mod commands;
mod moving;
mod open;
mod own_topics;
mod readiness;
mod selection;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use tokio::{sync::watch, time::sleep_until};

use moving::Moving;
use own_topics::{Findings, OwnTopics};

use super::{
    api::{Notice, Readiness, Source, Spec, Takeover},
    context::{Inbox, ReadTopic, SessionContext, outbox::Outbox, shutting_down},
    fetch::{Fetcher, SharedFetcher},
    group::{GroupClient, GroupResult, Input},
    offsets::{Resolved, StartOffsetResolver},
    permissions::SessionPermissions,
    queue::{QueueClient, QueueResult},
    state::{
        AssignmentEpoch, Destination, FailedRecord, ForwardOutcome, OutputOutcome, RequestId,
        SeekTargets, SessionState, StartOffset, TargetAssignment, WallClock,
    },
    subscription::Subscription,
    writer::{DeadLetterLog, Writer},
};
use crate::{
    access::Caller,
    kafka,
    memory::{RecordReservation, Reservation},
    model::{FetchPosition, Problem, Reason, TopicIdPartition, TopicName, TopicPartition},
    schemas::{Lookup, Query},
    topics::View,
};

/// No event tells a session that others have freed memory.
const THROTTLED_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The result of work that ran beside the loop.
enum Completion {
    StartOffsets(RequestId, TargetAssignment, Result<Resolved, Problem>),
    LogStartOffset(AssignmentEpoch, Option<FetchPosition>),
    SeekOffsets {
        command_id: String,
        targets: SeekTargets,
        offsets: Result<BTreeMap<TopicPartition, FetchPosition>, Problem>,
        resume: bool,
    },
    EndOffsets {
        command_id: String,
        until_settled: bool,
        ends: Result<BTreeMap<TopicIdPartition, i64>, Problem>,
    },
    /// With the id of the Confirm that chose them.
    ChosenStarts(u64, Result<Vec<StartOffset>, Problem>),
    /// With the id of the Resubscribe command.
    SourceChecked(String, Result<Box<Source>, Problem>),
    OwnTopicsChecked(Result<Box<Findings>, Problem>),
    TopicCreationEnded,
    GroupOutages(Option<Vec<TopicPartition>>),
    Forwarded(Destination, Vec<FailedRecord>, Vec<ForwardOutcome>),
    Group(GroupResult),
    Queue(QueueResult),
    Produced(Vec<OutputOutcome>),
    Schema(Query, Lookup),
    /// With the topics that are still to be checked.
    FilterChecked(Result<BTreeSet<TopicName>, Problem>),
    RightsChanged(Result<Caller, Problem>),
}

struct Driver<'a> {
    context: &'a SessionContext,
    spec: Spec,
    outbox: &'a Outbox,
    inbox: Inbox,
    view: watch::Receiver<View>,
    /// Set once the client has been told that Kafka is unavailable, until it is back.
    outage: Option<Problem>,
    /// The client has had its first Assigned.
    has_assignment: bool,
    /// As the client last heard it.
    readiness: Readiness,
    session: SessionState,
    subscription: Subscription,
    own_topics: OwnTopics,
    permissions: SessionPermissions,
    fetcher: Fetcher<'a>,
    writer: Writer<'a>,
    group: Option<GroupClient<'a>>,
    queue: Option<Box<QueueClient<'a>>>,
    resolver: Arc<StartOffsetResolver>,
    tasks: FuturesUnordered<BoxFuture<'a, Completion>>,
    record_memory: RecordReservation,
    /// For events that the client has not read.
    buffer_memory: Reservation,
    /// The client has been told so.
    registry_is_down: bool,
    /// A member began in these where the group had no commit to show its filter.
    topics_without_commit: BTreeSet<TopicName>,
    /// Why partitions wait to be assigned, as the client was last told.
    last_delay_reason: Option<Reason>,
    dead_letter_log: DeadLetterLog,
    moving: Moving,
}

/// Opens the session, runs it to its end, leaves its group, and returns how the stream ends.
pub async fn run(
    context: &SessionContext,
    outbox: &Outbox,
    inbox: Inbox,
    (mut spec, takeover): (Spec, Option<Box<Takeover>>),
    permissions: SessionPermissions,
    shared: SharedFetcher,
    command_id: String,
) -> Result<(), Problem> {
    let services = &*context.services;
    let view = services.watcher.follow();
    let abandoned = async {
        while !outbox.progress().abandoned {
            context.notify.notified().await;
        }
    };
    let prepared = tokio::select! {
        // Boxed, or the session's task would keep room for it until its end.
        prepared = Box::pin(open::prepare(context, &mut spec, takeover.as_deref(), &permissions.caller)) => prepared?,
        () = services.shutdown.cancelled() => return Err(shutting_down()),
        () = abandoned => return Ok(()),
    };
    let client_id = context.kafka_client_id(&spec.client_id);
    let assignor = prepared.entry.as_ref().map(|entry| entry.assignor);
    let lease = takeover.is_some().then(|| services.members.lease());
    let mut session = Box::new(SessionState::new(
        spec.kind.clone(),
        spec.delivery,
        &spec.retries.schedule,
        WallClock::now(),
    ));
    if let Some((takeover, entry)) = takeover.zip(prepared.entry.as_ref()) {
        let member = (
            entry.instance_id.clone().unwrap_or_default(),
            entry.assignor,
        );
        session.take_over(
            Instant::now(),
            *takeover,
            member,
            entry.predecessor.is_some(),
        );
    }
    // Boxed, or the task would have room for it twice.
    let mut driver = Box::new(Driver {
        context,
        outbox,
        inbox,
        view,
        outage: None,
        has_assignment: false,
        readiness: Readiness::NotReady(None),
        session: *session,
        subscription: Subscription::of(&spec),
        own_topics: (spec.kind.group_id().filter(|_| spec.kind.joins()))
            .map_or_else(OwnTopics::default, |group| {
                OwnTopics::of_member(group, Instant::now())
            }),
        permissions,
        fetcher: Fetcher::new(context, &spec, client_id.clone(), shared),
        group: GroupClient::new(
            context,
            &spec,
            &client_id,
            prepared.entry,
            prepared.transactions.clone(),
        )?,
        queue: None,
        writer: Writer {
            services,
            transactions: prepared.transactions,
        },
        resolver: Arc::new(prepared.resolver),
        tasks: FuturesUnordered::new(),
        record_memory: services.budget.record_reservation(),
        buffer_memory: services.budget.empty_reservation(),
        registry_is_down: false,
        topics_without_commit: BTreeSet::new(),
        last_delay_reason: None,
        dead_letter_log: DeadLetterLog::default(),
        moving: Moving::new(lease),
        spec,
    });
    if let Some((config, group)) = prepared.share_config.zip(driver.spec.kind.group_id()) {
        driver.session.use_locks(Instant::now(), config.clone());
        driver.queue = Some(QueueClient::new(context, group, &client_id, config)?.into());
    }
    context.announce(outbox, assignor, lease);
    driver.session.set_readable(driver.permissions.readable());
    driver.session.actions.reply(command_id, Ok(()));
    driver.add_retry_topics(prepared.findings.retry_topics);
    driver.on_cluster_changed();
    driver.apply_check(prepared.findings.check);
    driver.session.actions.notify_all(prepared.notices);
    driver.watch_rights();
    let outcome = driver.drive().await;
    Box::pin(driver.close(outcome)).await
}

impl<'a> Driver<'a> {
    async fn drive(&mut self) -> Result<(), Problem> {
        loop {
            self.session.set_clock(WallClock::now());
            self.handle_commands();
            let fetched = self.fetcher.poll(Instant::now(), &mut self.session);
            self.close_on_error(Some(fetched));
            let polled = self.with_group(GroupClient::poll);
            self.close_on_error(polled);
            let polled = (self.queue.as_mut())
                .map(|queue| queue.poll(Instant::now(), &mut self.session, &mut self.fetcher));
            self.close_on_error(polled);
            if let Some(outcome) = self.step_until_idle() {
                return outcome;
            }
            self.report_readiness();
            self.send_move_if_due(Instant::now());
            self.fetcher.after_step(&self.session);
            self.look_up_wanted_schema();
            self.check_own_topics_if_due(Instant::now());
            self.wait().await;
        }
    }

    /// Waiting for the member to close frees the session's permit before its client hears of the end.
    async fn close(mut self: Box<Self>, mut outcome: Result<(), Problem>) -> Result<(), Problem> {
        if let Some(transactions) = &self.writer.transactions {
            transactions.close().await;
        }
        let exit = self.wait_for_move().await;
        drop(self.inbox);
        drop(self.fetcher);
        if let Some(queue) = self.queue {
            queue.close().await;
        }
        if let Some(group) = self.group {
            outcome = group
                .close(self.session.is_committing(), exit, outcome)
                .await;
        }
        outcome
    }

    fn spawn(&self, task: impl Future<Output = Completion> + Send + 'a) {
        self.tasks.push(task.boxed());
    }

    /// The session closes after the usual drain.
    fn close_on_error(&mut self, outcome: Option<Result<(), kafka::Error>>) {
        if let Some(Err(error)) = outcome {
            self.session.close(Instant::now(), Err(error.into()));
        }
    }

    fn with_group<T>(
        &mut self,
        work: impl FnOnce(&mut GroupClient<'a>, &mut Input) -> T,
    ) -> Option<T> {
        let mut input = Input {
            now: Instant::now(),
            subscription: &self.subscription,
            session: &mut self.session,
        };
        Some(work(self.group.as_mut()?, &mut input))
    }

    /// Returns the session's outcome, once it has one.
    fn step_until_idle(&mut self) -> Option<Result<(), Problem>> {
        loop {
            let now = Instant::now();
            let progress = self.outbox.progress();
            self.session.on_written(now, progress.written_id);
            if let Some(outcome) = self
                .inbox
                .disconnect(&progress, &self.context.services.budget)
            {
                self.session.on_disconnect(now, outcome);
            }
            self.buffer_memory.set(progress.unread_bytes);
            let compressed = self.queue.as_ref().map_or(0, |queue| queue.memory());
            let limit = (self.record_memory).update(self.session.memory() + compressed);
            self.session
                .limit_memory(now, limit, || self.fetcher.has_more());
            let stepped = self.with_group(GroupClient::step);
            self.close_on_error(stepped);
            let actions = self.session.step(now, progress.room);
            let mut summary = self.context.summary.lock();
            summary.stats = self.session.stats();
            summary.has_own_reader = self.fetcher.is_groupless_and_behind();
            drop(summary);
            if actions.is_empty() {
                return None;
            }
            if let Some(outcome) = actions
                .into_iter()
                .find_map(|action| self.perform(now, action))
            {
                return Some(outcome);
            }
            self.fetcher.flush();
        }
    }

    /// Waits for one thing to happen, and tells the state machine of it.
    async fn wait(&mut self) {
        let now = Instant::now();
        let is_busy = self.has_runnable_command()
            || self.session.free_capacity() > 0 && self.fetcher.has_more()
            || (self.queue.as_ref())
                .is_some_and(|queue| queue.decodable_bytes(&self.session, &self.fetcher) > 0);
        let deadlines = [
            (self.group.as_ref()).and_then(|group| group.next_deadline(&self.session)),
            (self.session.is_throttled()).then(|| now + THROTTLED_POLL_INTERVAL),
            self.session.next_deadline(),
            self.own_topics.deadline(),
            self.moving.due,
        ];
        let deadline = deadlines.into_iter().flatten().min();
        let timer = OptionFuture::from(deadline.map(|deadline| sleep_until(deadline.into())));
        let group_result =
            OptionFuture::from(self.group.as_mut().map(|group| group.requests.next()));
        let queue_result =
            OptionFuture::from(self.queue.as_mut().map(|queue| queue.requests.next()));
        tokio::select! {
            command = self.inbox.receive() => command.into_iter().for_each(|command| self.on_operator_command(command)),
            Some(completion) = self.tasks.next() => self.on_completion(completion),
            Some(Some(result)) = group_result => self.on_completion(Completion::Group(result)),
            Some(Some(result)) = queue_result => self.on_completion(Completion::Queue(result)),
            Ok(()) = self.view.changed() => self.on_cluster_changed(),
            () = self.context.services.shutdown.cancelled(), if !self.session.is_closing() => {
                self.on_shutdown(Instant::now());
            }
            () = self.context.notify.notified() => {}
            Some(()) = timer, if !is_busy => {}
            () = tokio::task::yield_now(), if is_busy => {}
        }
    }

    fn watch_rights(&self) {
        let changed = self.permissions.caller.clone().changed();
        self.spawn(changed.map(Completion::RightsChanged));
    }

    fn update_scope(&mut self) {
        let scope = self.subscription.scope(self.spec.kind.group_id());
        self.session.set_scope(scope);
    }

    fn on_cluster_changed(&mut self) {
        let now = Instant::now();
        let session = &mut self.session;
        let view = self.view.borrow_and_update().clone();
        if let Some(group) = &mut self.group {
            group.on_cluster_changed(view.catalog.clone());
        }
        let mut update = self.subscription.update(&view);
        if let Some(event) = update.topics_matched.take() {
            let sources = BTreeSet::from_iter(self.subscription.sources());
            let topics = self
                .subscription
                .topics()
                .into_iter()
                .map(|name| ReadTopic {
                    is_source: sources.contains(&name),
                    name,
                });
            self.context.summary.lock().topics = topics.collect();
            session.actions.send(event);
        }
        let was_in_outage = std::mem::replace(&mut self.outage, view.outage.clone()).is_some();
        let outage = view.outage.filter(|_| !was_in_outage).map(Notice::general);
        (session.actions).notify_all(update.notices.drain(..).chain(outage));
        if !update.deleted.is_empty() {
            (self.subscription).remember_progress(&update.deleted, session.last_progress());
        }
        self.check_own_topics_if_affected(now, update.changed);
        if !update.changed && !update.is_new_source {
            return;
        }
        self.update_scope();
        if let Some(queue) = &self.queue {
            queue.subscribe(self.subscription.topics());
        }
        if self.spec.kind.joins() {
            self.with_group(|group, input| group.on_topics_changed(input, &update));
        } else {
            let is_lost = |partition: &TopicPartition| update.deleted.contains(&partition.topic);
            (self.session).set_target(now, self.subscription.partitions(), is_lost);
        }
    }
}
