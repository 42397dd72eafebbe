//! A member of a consumer group under KIP-848, in which the coordinator assigns the partitions.

use std::{sync::Arc, time::Duration};

use tokio::{sync::oneshot, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    MemberEvent,
    heartbeats::{GroupType, Heartbeats},
};
use crate::{
    kafka::{Client, Error, Fault, SharedNotify, admin::send_commit},
    model::{StoredOffset, TopicPartition},
};

/// A commit that is given up may still arrive, and overwrite a newer one. So the member waits for
/// as long as Kafka's default session timeout, unless the coordinator moves.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(45);

pub struct ConsumerMember {
    pub heartbeats: Heartbeats,
    client: Client,
    group: Arc<str>,
    notify: SharedNotify,
    commit: Option<CommitInFlight>,
}

struct CommitInFlight {
    outcome: oneshot::Receiver<Result<(), Error>>,
    _task: AbortOnDropHandle<()>,
}

impl ConsumerMember {
    pub fn new(
        client: Client,
        group: &str,
        drain_timeout: Duration,
        notify: &SharedNotify,
    ) -> Result<Self, Error> {
        let config = client.settings().kafka_config();
        let rebalance_timeout_ms = config.rebalance_timeout_ms(drain_timeout);
        let group_type = GroupType::Consumer {
            rebalance_timeout_ms: rebalance_timeout_ms.try_into().unwrap_or(i32::MAX),
            assignor: config.remote_assignor(),
        };
        Ok(Self {
            heartbeats: Heartbeats::start(&client, group, group_type, notify)?,
            client: client.with_own_connections(),
            group: group.into(),
            notify: notify.clone(),
            commit: None,
        })
    }

    pub fn commit(&mut self, offsets: Vec<(TopicPartition, StoredOffset)>) -> Result<(), Error> {
        let mut coordinator = self.heartbeats.coordinator.clone();
        let broker = coordinator.borrow_and_update().clone();
        let (generation, broker) = (self.heartbeats.generation().zip(broker))
            .ok_or_else(|| Fault::Rebalancing.because("the member has yet to join again"))?;
        let (client, group, notify) =
            (self.client.clone(), self.group.clone(), self.notify.clone());
        let (reply, outcome) = oneshot::channel();
        let commit = async move {
            let deadline = Instant::now() + COMMIT_TIMEOUT;
            let member = Some(&generation);
            let outcomes = tokio::select! {
                outcomes = send_commit(&client, &broker, (&group, member), &offsets, deadline) => outcomes,
                Ok(()) = coordinator.changed() => Err(Fault::Retriable.because("the coordinator has moved")),
            };
            let errors = outcomes.map(|all| all.into_iter().filter_map(|(_, it)| it.err()));
            reply.send(errors.and_then(Error::check_all)).ok();
            notify.notify_one();
        };
        self.commit = Some(CommitInFlight {
            outcome,
            _task: AbortOnDropHandle::new(tokio::spawn(commit)),
        });
        Ok(())
    }

    pub fn poll(&mut self) -> Result<Option<MemberEvent>, Error> {
        let outcome = (self.commit.as_mut()).and_then(|commit| commit.outcome.try_recv().ok());
        let Some(outcome) = outcome else {
            return self.heartbeats.poll();
        };
        self.commit = None;
        // The heartbeat finds out whether the member is fenced, or the coordinator has moved.
        if outcome.is_err() {
            self.heartbeats.send_now();
        }
        Ok(Some(MemberEvent::Committed(outcome)))
    }
}
