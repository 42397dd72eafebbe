//! A session's loop: it wakes on events, steps the machine and does what it says.

mod commands;
mod memory;
mod rights;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use memory::{SessionMemory, THROTTLED_POLL_INTERVAL};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, sleep_until, timeout},
};

use super::{
    Event, Notice, Request, Spec,
    broadcast::Broadcast,
    dead_letters::{Destination, is_in_own_topic},
    feed::Feed,
    machine::{
        Action, CommitFailure, DeadLetter, DeadLetterOutcome, Machine, Retry, Role, Rules, Sought,
        Tenure, Wanted,
    },
    membership::{Check, Identity, Membership},
    opening::Opening,
    outbox::{self, Outbox},
    placement::{Placements, Placer, delay_notice},
    registry::{Seat, shutting_down},
    slots::Lease,
    subscription::Subscription,
    warrant::Warrant,
};
use crate::{
    access::Caller,
    groups::assignor_conflict,
    kafka,
    model::{Problem, Reason, TopicPartition, limits},
    telemetry,
    topics::View,
};

/// A member that is not polled leaves its group, and librdkafka allows minutes.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
/// Leaving goes on after this, but the client no longer waits for it.
const LEAVE_PATIENCE: Duration = Duration::from_secs(3);
const DROP_PATIENCE: Duration = Duration::from_millis(500);
const LOOK_PAUSE: Duration = Duration::from_millis(500);
const COMMANDS_PER_STEP: usize = 256;

/// The result of a call to Kafka that ran beside the loop.
enum Errand {
    Placed(Tenure, Wanted, Result<Placements, Problem>),
    Relocated(Tenure, Option<i64>),
    Checked(Check),
    Tidied,
    Prepared(Option<Lease>),
    Committed(Result<(), CommitFailure>),
    Judged(Result<Caller, Problem>),
    Buried(Vec<DeadLetterOutcome>),
    Located(
        String,
        Sought,
        Result<BTreeMap<TopicPartition, i64>, Problem>,
    ),
}

pub struct Driver<'a> {
    seat: &'a Seat,
    outbox: &'a Outbox,
    requests: mpsc::Receiver<Request>,
    /// Received, and not yet obeyed.
    backlog: VecDeque<Request>,
    requests_have_ended: bool,
    /// A Seek's offsets are being looked up, and later commands wait.
    is_locating: bool,
    view: watch::Receiver<View>,
    machine: Machine,
    memory: SessionMemory,
    subscription: Subscription,
    warrant: Warrant,
    feed: Feed<'a>,
    membership: Option<Membership>,
    broadcast: Option<Broadcast<'a>>,
    dead_letters: Option<Destination>,
    placer: Arc<Placer>,
    errands: FuturesUnordered<BoxFuture<'a, Errand>>,
    auto_ack: bool,
    /// The client has been told that Kafka is away.
    in_outage: bool,
    /// Why partitions wait to be assigned, as the client was last told.
    told_of_delay: Option<Reason>,
}

impl<'a> Driver<'a> {
    pub fn new(
        seat: &'a Seat,
        outbox: &'a Outbox,
        requests: mpsc::Receiver<Request>,
        spec: Spec,
        warrant: Warrant,
        opening: Opening,
    ) -> Result<Self, kafka::Error> {
        let (now, settings, notify) = (Instant::now(), &seat.services.settings, &seat.notify);
        let client_id = seat.kafka_client_id(&spec.client_id);
        let group = spec.group_id();
        let feed = Feed::new(seat, &spec, client_id.clone())?;
        let identity = spec.group.as_ref().map(|group| Identity {
            settings: settings.clone(),
            group: group.id.clone(),
            client_id,
            assignor: opening.assignor,
            notify: notify.clone(),
        });
        let rules = Rules {
            role: match group {
                None => Role::Groupless,
                Some(_) if spec.joins() => Role::Member,
                Some(_) if spec.broadcast.is_some() => Role::Broadcast,
                Some(_) => Role::Outsider,
            },
            window: spec.window,
            auto_ack: spec.auto_ack,
            stop_at_end: spec.stop_at_end,
            limit: spec.limit,
            drain_timeout: spec.drain_timeout,
            max_drain_timeout: spec.max_drain_timeout,
            retry: spec.retry.as_ref().map(|it| Retry {
                max_attempts: it.dead_letters.as_ref().map(|it| it.max_attempts),
            }),
            one_per_key: spec.one_per_key,
            start_paused: spec.start_paused,
        };
        Ok(Self {
            seat,
            outbox,
            requests,
            backlog: VecDeque::new(),
            requests_have_ended: false,
            is_locating: false,
            view: seat.services.watcher.follow(),
            machine: Machine::new(rules, now),
            memory: SessionMemory::new(&seat.services.budget),
            subscription: Subscription::new(&spec),
            warrant,
            dead_letters: Destination::of(&spec),
            feed,
            membership: identity.map(|it| Membership::new(it, now)).transpose()?,
            broadcast: spec
                .broadcast
                .map(|id| Broadcast::new(id, &seat.services.committer)),
            placer: Arc::new(opening.placer),
            errands: FuturesUnordered::new(),
            auto_ack: spec.auto_ack,
            in_outage: false,
            told_of_delay: None,
        })
    }

    /// Runs the session to its end, leaves the group, and says how the stream ends.
    pub async fn run(mut self, open_id: String, notices: Vec<Notice>) -> Result<(), Problem> {
        self.machine.reply(open_id, Ok(()));
        self.attempt(Self::follow_cluster);
        notices.into_iter().for_each(|it| self.machine.notify(it));
        self.watch_rights();
        let outcome = loop {
            self.obey_backlog().await;
            self.attempt(|it| it.feed.pour(Instant::now(), &mut it.machine));
            self.attempt(Self::poll_group);
            if let Some(outcome) = self.carry_out() {
                break outcome;
            }
            if let Some(work) = self.feed.prepare(&self.machine) {
                self.errands.push(work.map(Errand::Prepared).boxed());
            }
            self.wait().await;
        };
        self.requests.close();
        let outcome = Box::pin(self.explain(outcome)).await;
        Box::pin(self.leave()).await;
        outcome
    }

    /// Waiting frees the session's place before its client hears of the end.
    async fn leave(mut self) {
        let dropping = self.feed.detach();
        drop(self.feed);
        if let Some(Membership { member, .. }) = self.membership {
            timeout(LEAVE_PATIENCE, self.seat.dispose(|| member.leave()))
                .await
                .ok();
        } else if let Some(broadcast) = self.broadcast {
            let is_answer = |it| std::future::ready(matches!(it, Errand::Committed(_)));
            if !self.machine.is_committing()
                || timeout(LEAVE_PATIENCE, self.errands.any(is_answer))
                    .await
                    .is_ok()
            {
                broadcast.delete().await;
            }
        }
        if let Some(dropping) = dropping {
            timeout(DROP_PATIENCE, dropping).await.ok();
        }
    }

    /// Any error that reaches here closes the session, after the usual drain.
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<(), kafka::Error>) {
        if let Err(error) = work(self) {
            self.machine.close(Instant::now(), Err(error.into()));
        }
    }

    async fn explain(&mut self, outcome: Result<(), Problem>) -> Result<(), Problem> {
        if (outcome.as_ref()).is_err_and(|problem| problem.reason == Reason::AssignorConflict)
            && let Some(Membership { identity, .. }) = &self.membership
            && let Some(ours) = identity.assignor
        {
            return Err(assignor_conflict(&self.placer.admin, &identity.group, ours).await);
        }
        outcome
    }

    fn poll_group(&mut self) -> Result<(), kafka::Error> {
        let Some(membership) = &mut self.membership else {
            return Ok(());
        };
        membership.poll(Instant::now(), &self.subscription, &mut self.machine)
    }

    /// Steps the machine until it has nothing to do. Returns the session's outcome once it has one.
    fn carry_out(&mut self) -> Option<Result<(), Problem>> {
        loop {
            let (now, progress) = (Instant::now(), self.outbox.progress());
            self.machine.taken(progress.taken_id);
            // Acks that were sent before a cancel may still be on their way here.
            if progress.abandoned && self.has_handled_all_commands() {
                self.machine.broke(now, Ok(()));
            } else if progress.overflowing {
                self.machine
                    .broke(now, Err(outbox::unread(limits::UNREAD_EVENT_BYTES)));
            }
            self.account_for_memory(now, progress.unread_bytes);
            self.attempt(|it| it.tend_group(now));
            let actions = self.machine.step(now, progress.room);
            // Before the events, so that ListSessions never lags behind what a client has seen.
            self.seat
                .report(&self.machine, &self.subscription, &actions);
            if actions.is_empty() {
                return None;
            }
            if let Some(outcome) = actions.into_iter().find_map(|it| self.perform(now, it)) {
                return Some(outcome);
            }
            self.attempt(|it| it.feed.flush());
        }
    }

    fn tend_group(&mut self, now: Instant) -> Result<(), kafka::Error> {
        if let Some(tidy) = self
            .broadcast
            .as_mut()
            .and_then(|it| it.tidy(&self.machine))
        {
            self.errands.push(tidy.map(|()| Errand::Tidied).boxed());
        }
        let Some(membership) = &mut self.membership else {
            return Ok(());
        };
        if let Some(old) = membership.advance(now, &self.subscription, &mut self.machine)? {
            drop(self.seat.dispose(move || old.leave()));
        }
        let admin = &self.seat.services.admin;
        if let Some(check) = membership.begin_check(now, admin, &mut self.machine) {
            self.errands.push(check.map(Errand::Checked).boxed());
        }
        Ok(())
    }

    fn perform(&mut self, now: Instant, action: Action) -> Option<Result<(), Problem>> {
        let (placer, watcher) = (self.placer.clone(), &self.seat.services.watcher);
        match action {
            Action::Emit(event) => {
                if let Event::Assigned(starts) = &event {
                    self.feed.assigned(starts);
                    starts
                        .iter()
                        .for_each(|s| self.subscription.placed(&s.partition));
                }
                if let (Event::Revoked { partitions, .. }, Some(it)) = (&event, &mut self.broadcast)
                {
                    it.revoked(partitions);
                }
                if let Event::Batch(partition, deliveries) = &event {
                    let records = deliveries.iter().map(|it| &it.record);
                    telemetry::spans::delivered(partition, self.feed.names(), records);
                }
                if let Event::Notice(notice) = &event {
                    notice.log();
                }
                self.outbox.push(event);
            }
            Action::Fetch(partition, position) => self.feed.steer(partition, position),
            Action::Place(request, wanted) => {
                let returned =
                    |it: &TopicPartition| Some((it.clone(), self.subscription.return_of(it)?));
                let returned: BTreeMap<_, _> = wanted.keys().filter_map(returned).collect();
                let errand = async move {
                    let placements = placer.place(&wanted, &returned).await;
                    Errand::Placed(request, wanted, placements)
                };
                self.errands.push(errand.boxed());
            }
            Action::Relocate(tenure, partition) => {
                let errand = async move {
                    // A re-created topic looks the same from here, and is handled as that.
                    watcher.fresh().await.ok();
                    let first = placer.first_offset(partition).await;
                    if first.is_none() {
                        sleep(LOOK_PAUSE).await;
                    }
                    Errand::Relocated(tenure, first)
                };
                self.errands.push(errand.boxed());
            }
            Action::Commit(commits) => {
                if let Some(broadcast) = &mut self.broadcast {
                    self.errands
                        .push(broadcast.commit(commits).map(Errand::Committed).boxed());
                } else if let Some(Err(failure)) =
                    self.membership.as_mut().map(|m| m.commit(commits))
                {
                    self.machine.committed(now, Err(failure));
                }
            }
            Action::Bury(letters) => {
                let services = &*self.seat.services;
                let is_stored = |letter: &DeadLetter| {
                    !self.subscription.names(&letter.partition.topic) && is_in_own_topic(letter)
                };
                let letters = Vec::from_iter(
                    letters
                        .into_iter()
                        .map(|it| (!is_stored(&it)).then_some(it)),
                );
                let errand = self.dead_letters.clone()?.write(services, letters);
                self.errands.push(errand.map(Errand::Buried).boxed());
            }
            Action::End(outcome) => return Some(outcome),
        }
        None
    }

    /// Waits for one thing to happen, and tells the machine of it.
    async fn wait(&mut self) {
        let busy = self.can_obey() || self.machine.appetite() > 0 && self.feed.has_more();
        let of_group = (self.membership.as_ref()).map(|it| {
            it.next_check(&self.machine)
                .into_iter()
                .fold(Instant::now() + LONGEST_SLEEP, Instant::min)
        });
        let deadlines = [
            of_group,
            (self.machine.is_throttled()).then(|| Instant::now() + THROTTLED_POLL_INTERVAL),
            self.machine.next_deadline(),
            self.feed.next_deadline(),
        ];
        let alarm = OptionFuture::from(
            deadlines
                .into_iter()
                .flatten()
                .min()
                .map(|it| sleep_until(it.into())),
        );
        let (shutdown, mut requests) = (&self.seat.services.shutdown, Vec::new());
        tokio::select! {
            count = self.requests.recv_many(&mut requests, COMMANDS_PER_STEP),
                if self.backlog.is_empty() && !self.requests_have_ended => {
                self.requests_have_ended = count == 0;
                self.backlog.extend(requests);
            }
            Some(errand) = self.errands.next() => self.finish(errand),
            Ok(()) = self.view.changed() => self.attempt(Self::follow_cluster),
            () = shutdown.cancelled(), if !self.machine.is_closing() => {
                self.machine.close(Instant::now(), Err(shutting_down()));
            }
            () = self.seat.notify.notified() => {}
            Some(()) = alarm, if !busy => {}
            () = tokio::task::yield_now(), if busy => {}
        }
    }

    fn finish(&mut self, errand: Errand) {
        // What the errand found may be of a topic that has since been replaced.
        if self.view.has_changed().unwrap_or(false) {
            self.attempt(Self::follow_cluster);
        }
        let (now, machine) = (Instant::now(), &mut self.machine);
        match errand {
            Errand::Placed(_, _, Err(problem)) => machine.close(now, Err(problem)),
            Errand::Placed(request, wanted, Ok(placements)) => {
                let delayed = placements.placed.len() < wanted.len();
                machine.placed(request, placements.placed);
                let stalled = wanted.keys().find(|p| delayed && machine.is_placing(p));
                let notice = stalled.map(|it| delay_notice(it, placements.waits_for_transaction));
                let told = notice.as_ref().map(|notice| notice.problem.reason);
                if std::mem::replace(&mut self.told_of_delay, told) != told {
                    notice.into_iter().for_each(|notice| machine.notify(notice));
                }
            }
            Errand::Relocated(tenure, first) => machine.relocated(tenure, first),
            Errand::Tidied => {}
            Errand::Judged(caller) => self.judged(caller),
            Errand::Prepared(lease) => self.attempt(|it| it.feed.prepared(lease)),
            Errand::Committed(outcome) => machine.committed(now, outcome),
            Errand::Buried(outcomes) => machine.buried(now, outcomes),
            Errand::Located(command_id, sought, offsets) => {
                self.is_locating = false;
                match offsets {
                    Ok(offsets) => machine.seek(now, command_id, &sought, &offsets),
                    Err(problem) => machine.reply(command_id, Err(problem)),
                }
            }
            Errand::Checked(check) => self.attempt(|it| match &mut it.membership {
                Some(group) => group.checked(now, check, &it.subscription, &mut it.machine),
                None => Ok(()),
            }),
        }
    }

    fn follow_cluster(&mut self) -> Result<(), kafka::Error> {
        let (now, view) = (Instant::now(), self.view.borrow_and_update().clone());
        let machine = &mut self.machine;
        let mut update = self.subscription.update(&view);
        if !update.deleted.is_empty() {
            self.subscription
                .remember_progress(&update.deleted, machine.progress_by_partition());
        }
        update
            .events
            .drain(..)
            .for_each(|event| machine.emit(event));
        let was_away = std::mem::replace(&mut self.in_outage, view.outage.is_some());
        if let Some(problem) = view.outage.filter(|_| !was_away) {
            machine.notify(Notice::general(problem));
        }
        if !update.changed && !update.is_new_source {
            return Ok(());
        }
        match self.membership.as_mut().filter(|m| m.joins()) {
            Some(membership) => membership.follow(now, &update, &self.subscription, machine)?,
            None => machine.own(now, self.subscription.partitions(), |partition| {
                update.deleted.contains(&partition.topic)
            }),
        }
        self.feed.follow(&view.catalog);
        Ok(())
    }
}
