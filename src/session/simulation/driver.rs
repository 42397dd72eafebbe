//! The part of a session's driver that groups and queues share: deliveries, outputs and failed records.

use futures_util::{FutureExt, future::LocalBoxFuture};

use super::{
    cluster::{Cluster, Shared, ack_of},
    handler::Handler,
    history::AckId,
    writer::{Transactions, Writer},
};
use crate::model::TopicPartition;
use crate::session::{
    DeliveryConfig, RetrySchedule, SessionKind,
    state::{Action, Destination, ForwardOutcome, OutputOutcome, SessionState},
};

/// Work that runs beside a session's loop. Each poll takes a task one request or answer further.
pub struct Tasks<T>(Vec<LocalBoxFuture<'static, T>>);

/// Which tasks move on.
#[derive(Clone, Copy)]
pub enum Pace {
    AnyOne,
    All,
}

enum Written {
    Outputs(Vec<AckId>, Vec<OutputOutcome>),
    Failed(Destination, Vec<ForwardOutcome>),
}

pub struct Driver {
    pub cluster: Shared<Cluster>,
    pub session: SessionState,
    pub writer: Writer<'static>,
    pub handler: Handler,
    pub has_ended: bool,
    writes: Tasks<Written>,
}

impl<T> Tasks<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn spawn(&mut self, task: impl Future<Output = T> + 'static) {
        self.0.push(task.boxed_local());
    }

    /// Returns the results of the tasks that have ended.
    pub fn poll(&mut self, cluster: &Shared<Cluster>, pace: Pace) -> Vec<T> {
        let chosen = match pace {
            Pace::AnyOne => cluster.borrow_mut().rng.choice(0..self.0.len()),
            Pace::All => None,
        };
        let (mut results, mut places) = (Vec::new(), 0..);
        self.0.retain_mut(|task| {
            let at = places.next();
            let is_polled = chosen.is_none() || chosen == at;
            let result = is_polled.then(|| task.now_or_never()).flatten();
            let is_running = result.is_none();
            results.extend(result);
            is_running
        });
        results
    }
}

impl Driver {
    pub fn new(
        cluster: Shared<Cluster>,
        id: usize,
        kind: SessionKind,
        config: DeliveryConfig,
        transactions: Option<Transactions>,
    ) -> Self {
        let clock = cluster.borrow().clock;
        Self {
            session: SessionState::new(kind, config, &RetrySchedule::default(), clock),
            writer: Writer::new(cluster.clone(), transactions),
            handler: Handler::new(id, config.max_attempts.is_some()),
            has_ended: false,
            writes: Tasks::new(),
            cluster,
        }
    }

    pub fn answer(&mut self) {
        (self.handler).answer(&mut self.cluster.borrow_mut(), &mut self.session);
    }

    /// Takes writes a step further, and tells the session of those that have ended.
    pub fn advance_writes(&mut self, pace: Pace) {
        for written in self.writes.poll(&self.cluster, pace) {
            self.on_written(written);
        }
    }

    fn on_written(&mut self, written: Written) {
        let cluster = &mut *self.cluster.borrow_mut();
        let is_kept = match written {
            Written::Failed(to, outcomes) => self.session.on_forwarded(cluster.now(), to, outcomes),
            Written::Outputs(acks, outcomes) => {
                let is_kept = (self.session).on_outputs_written(cluster.now(), outcomes.clone());
                for ((ack, outcome), &is_kept) in acks.into_iter().zip(outcomes).zip(&is_kept) {
                    cluster.history.acks[ack].is_confirmed = is_kept;
                    if outcome == OutputOutcome::Stored && !is_kept {
                        cluster.happened.insert("a record lost during its write");
                    }
                }
                is_kept
            }
        };
        if let Some(transactions) = &self.writer.transactions {
            transactions.keep_only(is_kept);
        }
    }

    /// Steps the session until it rests. `perform` gets the actions that only a group or a queue has.
    pub fn step(&mut self, mut perform: impl FnMut(&mut Self, Action)) {
        let now = self.cluster.borrow().now();
        let mut was_idle = false;
        while !self.has_ended {
            let actions = self.session.step(now, usize::MAX);
            let is_idle = actions.is_empty();
            if is_idle && self.session.next_deadline().is_none_or(|due| due > now) {
                return;
            }
            // A step that only drops an ack leaves its work to the next one, which must then do it.
            assert!(!(is_idle && was_idle), "the session would spin");
            was_idle = is_idle;
            for action in actions {
                if let Some(action) = self.perform_if_shared(action) {
                    perform(self, action);
                }
            }
        }
    }

    fn perform_if_shared(&mut self, action: Action) -> Option<Action> {
        let cluster = &mut *self.cluster.borrow_mut();
        match action {
            Action::Deliver(batch) => self.handler.receive(cluster, &batch),
            Action::Notify(notice) => drop(cluster.happened.insert(notice.problem.reason.name())),
            Action::Produce(lists) => {
                let acks = lists.iter().map(|list| ack_of(&list[0].record)).collect();
                let write = self.writer.clone().produce(lists);
                (self.writes).spawn(write.map(|outcomes| Written::Outputs(acks, outcomes)));
            }
            Action::Forward(to, records) => {
                let write = self.writer.clone().forward(to, records);
                (self.writes).spawn(write.map(move |outcomes| Written::Failed(to, outcomes)));
            }
            Action::FindGroupOutages => {
                let other = TopicPartition::new("another member's", 0);
                let marked = cluster
                    .strikes("an outage of another member", 4)
                    .then_some(other);
                (self.session).on_group_outages(cluster.now(), Some(Vec::from_iter(marked)));
            }
            Action::End(outcome) => {
                let end = outcome.map_or_else(|problem| problem.reason.name(), |()| "a clean end");
                cluster.happened.insert(end);
                self.has_ended = true;
            }
            other => return Some(other),
        }
        None
    }
}
