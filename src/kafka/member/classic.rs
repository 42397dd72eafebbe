//! A member of a classic consumer group, through librdkafka.

use std::{
    cell::Cell,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use tokio::task::spawn_blocking;

use super::MemberEvent;
use crate::kafka::{
    Error, Fault, KafkaConfig, Settings, SharedNotify,
    ffi::{EventKind, Handle, List},
};
use crate::model::{Assignor, Generation, StoredOffset, TopicName, TopicPartition};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const MEMBER_ID_TIMEOUT: Duration = Duration::from_secs(3);
/// Outlasts a rebalance that waits for a dead Java member.
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
/// A coordinator that has lost the controller answers heartbeats, but can store nothing.
const OUTDATED_COORDINATOR_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ClassicMember {
    handle: Handle,
    /// What the handle was made with, until that is reported as outdated.
    kafka_config: Option<Arc<KafkaConfig>>,
    assignor: Assignor,
    notify: SharedNotify,
    /// The subscription to make once the last refresh of metadata has ended.
    next_topics: Option<Vec<TopicName>>,
    /// The refresh holds the strong reference for as long as it runs.
    refresh: Weak<()>,
    /// A join was asked for, and no assignment has come of it yet.
    joining: bool,
    unanswered_revoke: bool,
    /// The brokers that the handle began at, if it was made to avoid an outdated one.
    began_at: Option<String>,
    /// Since when it has waited for its coordinator to assign partitions or to store a commit.
    waiting_since: Cell<Option<Instant>>,
}

impl ClassicMember {
    pub fn new(
        settings: &Settings,
        group: &str,
        client_id: &str,
        assignor: Assignor,
        drain_timeout: Duration,
        notify: &SharedNotify,
    ) -> Result<Self, Error> {
        settings.check_writable()?;
        let kafka_config = settings.kafka_config();
        let began_at = kafka_config.current_brokers();
        let config = kafka_config.member(group, client_id, assignor, drain_timeout);
        Ok(Self {
            handle: Handle::consumer(&config, kafka_config.token_registry()?, notify)?,
            kafka_config: Some(kafka_config),
            assignor,
            next_topics: None,
            notify: notify.clone(),
            refresh: Weak::new(),
            joining: false,
            unanswered_revoke: false,
            began_at,
            waiting_since: Cell::default(),
        })
    }

    pub fn id(&self) -> String {
        self.handle.member_id()
    }

    pub fn generation(&self) -> Option<Generation> {
        let (member_id, id) = self.handle.generation()?;
        (!member_id.is_empty() && id > 0).then_some(Generation { member_id, id })
    }

    pub fn join(&mut self, topics: &[TopicName]) -> Result<(), Error> {
        self.joining = true;
        self.begin_waiting();
        self.subscribe(topics)
    }

    /// Subscribes again, after refreshing what this handle knows of `changed`. Either step alone
    /// misses added partitions.
    pub fn rejoin(&mut self, topics: Vec<TopicName>, changed: &[TopicName]) -> Result<(), Error> {
        const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);
        self.next_topics = Some(topics);
        if !changed.is_empty() {
            let refresh = self.handle.metadata_refresh(REFRESH_TIMEOUT);
            let running = Arc::new(());
            self.refresh = Arc::downgrade(&running);
            let notify = self.notify.clone();
            spawn_blocking(move || {
                refresh();
                drop(running);
                notify.notify_one();
            });
        }
        self.subscribe_if_refreshed()
    }

    fn subscribe_if_refreshed(&mut self) -> Result<(), Error> {
        let topics = self
            .next_topics
            .take_if(|_| self.refresh.strong_count() == 0);
        topics.map_or(Ok(()), |topics| self.subscribe(&topics))
    }

    fn subscribe(&self, topics: &[TopicName]) -> Result<(), Error> {
        const ANY_PARTITION: i32 = -1;
        let whole = |topic: &TopicName| TopicPartition::new(topic.clone(), ANY_PARTITION);
        let topics: Vec<_> = topics.iter().map(whole).collect();
        self.handle.subscribe(&List::of(&topics)?)
    }

    pub fn commit(&self, offsets: &[(TopicPartition, StoredOffset)]) -> Result<(), Error> {
        self.begin_waiting();
        self.handle.commit(&List::to_commit(offsets)?)
    }

    fn begin_waiting(&self) {
        (self.waiting_since).update(|since| since.or_else(|| Some(Instant::now())));
    }

    /// librdkafka would ask an outdated broker for the coordinator again and again.
    fn may_be_on_outdated_broker(&self) -> bool {
        let is_late = |since: Instant| since.elapsed() > OUTDATED_COORDINATOR_TIMEOUT;
        self.waiting_since.get().is_some_and(is_late)
            && (self.kafka_config.as_ref())
                .and_then(|config| config.current_brokers())
                .is_some_and(|current| Some(current) != self.began_at)
    }

    /// Lets the group go on after [`MemberEvent::Revoked`].
    pub fn release(&mut self) -> Result<(), Error> {
        if !std::mem::take(&mut self.unanswered_revoke) {
            return Ok(());
        }
        // An assignment follows.
        self.begin_waiting();
        self.answer(EventKind::Revoke)
    }

    /// librdkafka keeps the group's assignment apart from what it fetches, so every answer names
    /// no partitions.
    fn answer(&self, rebalance: EventKind) -> Result<(), Error> {
        let nothing = List::of([])?;
        let eager = matches!(self.assignor, Assignor::Range | Assignor::RoundRobin);
        match (rebalance, eager) {
            (EventKind::Assign, true) => self.handle.assign(Some(&nothing)),
            (EventKind::Assign, false) => self.handle.add(&nothing),
            (_, true) => self.handle.assign(None),
            (_, false) => self.handle.remove(&nothing),
        }
    }

    /// Must be called every so often, or librdkafka leaves the group.
    pub fn poll(&mut self) -> Result<Option<MemberEvent>, Error> {
        // Once newer settings are in force, the credentials of a failed connection may never work
        // again. It is said once, so that the drain's commit can still be heard of.
        if self.handle.take_errors() > 0
            && self
                .kafka_config
                .take_if(|config| config.is_replaced())
                .is_some()
        {
            return Err(Fault::Fatal.because("the settings for Kafka have changed; open again"));
        }
        if self.may_be_on_outdated_broker() {
            self.kafka_config = None;
            let cause = "the group's coordinator may have lost touch with its cluster; open again";
            return Err(Fault::Fatal.because(cause));
        }
        self.handle.health().map_err(|error| match error.fault {
            Fault::Retriable => Fault::Fatal.because(error.message),
            _ => error,
        })?;
        self.subscribe_if_refreshed()?;
        loop {
            let Some(event) = self.handle.events.poll() else {
                return Ok(None);
            };
            let kind = event.kind();
            let outcome = event.outcome();
            let (partitions, outcomes): (_, Vec<_>) = event.entries().into_iter().unzip();
            drop(event);
            return Ok(Some(match (kind, outcome) {
                (EventKind::Assign, _) => {
                    self.joining = false;
                    self.waiting_since.take();
                    self.answer(kind)?;
                    MemberEvent::Assigned(partitions)
                }
                (EventKind::Revoke, _) => {
                    self.unanswered_revoke = true;
                    MemberEvent::Revoked {
                        partitions,
                        lost: self.handle.assignment_lost(),
                    }
                }
                (EventKind::Commit, outcome) => {
                    let errors = outcomes
                        .into_iter()
                        .chain([outcome])
                        .filter_map(Result::err);
                    let outcome = Error::check_all(errors);
                    if outcome.is_ok() {
                        self.waiting_since.take();
                    }
                    MemberEvent::Committed(outcome)
                }
                (EventKind::Error, Err(error)) => MemberEvent::Failed(error),
                _ => continue,
            }));
        }
    }

    /// Leaves the group. It blocks while a rebalance is under way, since Kafka reads no other
    /// request of a member until it has answered its join.
    pub fn leave(mut self) {
        self.next_topics = None;
        // Without its id, a member cannot withdraw a join that Kafka has begun to count.
        self.poll_until(MEMBER_ID_TIMEOUT, |member| {
            !member.joining || !member.id().is_empty()
        });
        // Closing alone tells Kafka nothing in a rebalance, or if the member holds no partition.
        if self.handle.unsubscribe().is_ok() {
            self.poll_until(REBALANCE_TIMEOUT, |member| member.id().is_empty());
        }
        if self.handle.begin_close().and(self.release()).is_err() {
            return;
        }
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        while !self.handle.is_closed() && Instant::now() < deadline {
            let kind = self
                .handle
                .closing_event(POLL_INTERVAL)
                .map(|event| event.kind());
            if matches!(kind, Some(EventKind::Assign | EventKind::Revoke)) {
                // While closing, any answer gives everything up.
                self.answer(EventKind::Revoke).ok();
            }
        }
    }

    /// Gives up whatever the group asks for meanwhile.
    fn poll_until(&mut self, time_limit: Duration, is_done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + time_limit;
        while !is_done(self) && Instant::now() < deadline {
            match self.release().and_then(|()| self.poll()) {
                Ok(None) => std::thread::sleep(POLL_INTERVAL),
                Ok(Some(MemberEvent::Failed(error))) if error.fault != Fault::Retriable => return,
                Ok(Some(_)) => {}
                Err(_) => return,
            }
        }
    }
}
