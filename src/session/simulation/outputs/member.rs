//! One session of the group, with the part of its driver that fetches, commits and rebalances.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, OptionFuture},
};
use tokio::task::yield_now;

use super::commit_metadata::MetadataEncoder;
use crate::{
    groups::{CommitMetadata, own_topics::RetryTopicCheck},
    kafka::{Error, Fault, ReaderEvent},
    model::{AclFilter, Generation, TopicPartition},
    session::{
        DeliveryConfig, Event,
        simulation::{
            cluster::{Cluster, INPUTS, RETRIES, Shared},
            consumer_group::{ConsumerGroup, Offsets},
            driver::{Driver, Pace, Tasks},
            member,
            writer::Transactions,
        },
        state::{
            Action, Commit, CommitFailure, FetchStart, ReadScope, RequestId, SessionState,
            StartOffset, TargetAssignment,
        },
    },
};

enum Answer {
    StartOffsets(RequestId, Vec<StartOffset>),
    Committed(Result<(), Error>),
}

pub struct Member {
    pub id: usize,
    pub driver: Driver,
    client: GroupClient,
    transaction_worker: Option<LocalBoxFuture<'static, ()>>,
    /// The partitions that the session was last told to own.
    target: TargetAssignment,
}

struct GroupClient {
    group: Shared<ConsumerGroup>,
    /// The generation that the member last heard of.
    generation: Generation,
    metadata: MetadataEncoder,
    fetching: BTreeMap<TopicPartition, FetchStart>,
    requests: Tasks<Answer>,
}

fn use_retry_topic(session: &mut SessionState) {
    session.set_readable(AclFilter::default());
    session.set_scope(ReadScope {
        group: Some("group".into()),
        named_retry_topic: Some(RETRIES.into()),
        retry_topics: [RETRIES.into()].into(),
        ..ReadScope::default()
    });
    session.set_retry_topic_check(RetryTopicCheck {
        // Half of the nacks have a longer delay, and so wait in place.
        max_delay: std::time::Duration::from_secs(1),
        safe_sources: [INPUTS[0], INPUTS[1], RETRIES].map(Into::into).into(),
        ..RetryTopicCheck::default()
    });
}

impl Member {
    pub fn new(
        cluster: &Shared<Cluster>,
        group: &Shared<ConsumerGroup>,
        id: usize,
        config: DeliveryConfig,
    ) -> Self {
        let start = || Transactions::start(cluster.clone(), group.clone(), id);
        let (transactions, transaction_worker) = config.is_transactional.then(start).unzip();
        let mut driver = Driver::new(cluster.clone(), id, member(), config, transactions);
        use_retry_topic(&mut driver.session);
        Self {
            id,
            driver,
            client: GroupClient {
                group: group.clone(),
                generation: Generation {
                    id: -1,
                    member_id: String::new(),
                },
                metadata: MetadataEncoder::new(config.is_transactional),
                fetching: BTreeMap::new(),
                requests: Tasks::new(),
            },
            transaction_worker,
            target: TargetAssignment::new(),
        }
    }

    pub fn member_id(&self) -> &str {
        &self.client.generation.member_id
    }

    pub fn step(&mut self) {
        (self.driver).step(|driver, action| self.client.perform(driver, action));
    }

    /// The member learns of its expulsion, of deleted topics, and that it should own `wanted`.
    pub fn heartbeat(&mut self, wanted: &BTreeSet<TopicPartition>) {
        let cluster = self.driver.cluster.borrow();
        let group = &mut *self.client.group.borrow_mut();
        let (session, generation) = (&mut self.driver.session, &mut self.client.generation);
        let is_expelled = !group.members.contains(&generation.member_id);
        if is_expelled {
            generation.member_id = format!("{}-{}", self.id, group.generation);
            group.members.insert(generation.member_id.clone());
        }
        let me = &generation.member_id;
        for partition in wanted {
            if !group.owners.contains_key(partition) {
                group.owners.insert(partition.clone(), me.clone());
                group.generation += 1;
            }
        }
        let assigned = wanted.iter().filter(|name| group.owners[name] == *me);
        let target = TargetAssignment::from_iter(assigned.filter_map(|it| cluster.current(it)));
        if is_expelled || target != self.target || session.owned().count() != target.len() {
            let is_lost = |name: &_| is_expelled || cluster.current(name).is_none();
            session.set_target(cluster.now(), target.clone(), is_lost);
            self.target = target;
        }
        let held = group.owners.len();
        (group.owners)
            .retain(|name, owner| owner != me || wanted.contains(name) || session.owns(name));
        group.generation += i32::from(group.owners.len() < held);
        generation.id = group.generation;
    }

    pub fn fetch(&mut self) {
        let cluster = &mut *self.driver.cluster.borrow_mut();
        for (name, start) in &mut self.client.fetching {
            let partition = name.with_id(start.topic_id);
            let Some(log) = cluster.logs.get(&partition) else {
                continue;
            };
            let event = if let Some(offset) = log.divergence(start.position) {
                cluster.happened.insert("a truncated log");
                ReaderEvent::Diverged(name.clone(), cluster.position(&partition, offset))
            } else {
                let records = log.from(start.position.offset).iter().cloned();
                let records = Vec::from_iter(records.take(cluster.rng.usize(1..8)));
                let Some(last) = records.last() else {
                    continue;
                };
                start.position = last.next();
                ReaderEvent::Records(name.clone(), records)
            };
            self.driver
                .session
                .on_fetched(cluster.now(), event)
                .unwrap();
        }
    }

    pub fn advance_transaction(&mut self) {
        if let Some(worker) = &mut self.transaction_worker {
            assert_eq!(worker.now_or_never(), None, "the worker has stopped");
        }
    }

    /// Takes a lookup or a commit a step further, and tells the session if it has ended.
    pub fn advance_request(&mut self) {
        let now = self.driver.cluster.borrow().now();
        let session = &mut self.driver.session;
        match self
            .client
            .requests
            .poll(&self.driver.cluster, Pace::AnyOne)
            .pop()
        {
            Some(Answer::StartOffsets(request, starts)) => {
                session.on_start_offsets(now, request, starts);
            }
            Some(Answer::Committed(result)) => {
                let failure = |error| self.client.commit_failure(error);
                session.on_commit_result(now, result.map_err(failure));
            }
            None => {}
        }
    }
}

impl GroupClient {
    fn perform(&mut self, driver: &mut Driver, action: Action) {
        match action {
            Action::Fetch(partition, Some(start)) => drop(self.fetching.insert(partition, start)),
            Action::Fetch(partition, None) => drop(self.fetching.remove(&partition)),
            Action::ResolveStartOffsets(request, target) => {
                let earlier = driver.writer.transactions.as_ref().map(Transactions::wait);
                let (cluster, group) = (driver.cluster.clone(), self.group.clone());
                self.requests.spawn(async move {
                    OptionFuture::from(earlier).await;
                    let find = |id| group.borrow().start_offset(&mut cluster.borrow_mut(), id);
                    let starts = target.into_iter().filter_map(find).collect();
                    yield_now().await;
                    Answer::StartOffsets(request, starts)
                });
            }
            Action::Commit(commits) => self.commit(driver, commits),
            Action::AbortTransaction => {
                driver.cluster.borrow_mut().happened.insert("an abort");
                driver.writer.transactions.as_ref().unwrap().abort();
            }
            Action::Send(Event::Committed(offsets)) => {
                let stored = &self.group.borrow().stored;
                let is_stored = offsets
                    .iter()
                    .all(|(name, at)| stored.contains(&(name.clone(), at.offset)));
                assert!(is_stored, "Kafka does not have {offsets:?}");
            }
            Action::Send(_) | Action::Assigned(..) | Action::Revoked { .. } => {}
            other => unreachable!("{other:?}"),
        }
    }

    fn commit(&mut self, driver: &mut Driver, commits: Vec<Commit>) {
        let (now, session) = (driver.cluster.borrow().now(), &mut driver.session);
        let common = CommitMetadata::default();
        let Some(offsets) = (self.metadata).encode(now, commits, &common, &mut session.actions)
        else {
            return session.on_commit_result(now, Err(CommitFailure::TooManyGaps));
        };
        let generation = Generation {
            member_id: self.generation.member_id.clone(),
            ..self.generation
        };
        let committed = match &driver.writer.transactions {
            Some(transactions) => transactions.commit(generation, offsets),
            None => {
                let (cluster, group) = (driver.cluster.clone(), self.group.clone());
                async move {
                    let result = commit_offsets(&cluster, &group, &generation, offsets);
                    yield_now().await;
                    result
                }
                .boxed_local()
            }
        };
        self.requests.spawn(committed.map(Answer::Committed));
    }

    fn commit_failure(&mut self, error: Error) -> CommitFailure {
        match error.fault {
            Fault::MetadataTooLarge if !self.metadata.shrink() => {
                CommitFailure::Permanent(error.into())
            }
            Fault::OutcomeUnknown => CommitFailure::Permanent(error.into()),
            Fault::TransactionLost => CommitFailure::TransactionLost(error.message),
            _ => CommitFailure::Retriable(error.message),
        }
    }
}

/// An OffsetCommit, outside any transaction.
fn commit_offsets(
    cluster: &Shared<Cluster>,
    group: &Shared<ConsumerGroup>,
    generation: &Generation,
    offsets: Offsets,
) -> Result<(), Error> {
    let (cluster, group) = (&mut *cluster.borrow_mut(), &mut *group.borrow_mut());
    group.check_commit(cluster, generation, &offsets)?;
    group.commit(cluster, &[], offsets);
    if cluster.strikes("a commit whose answer was lost", 8) {
        return Err(Fault::Retriable.because("no answer came"));
    }
    Ok(())
}
