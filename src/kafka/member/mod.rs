//! Belongs to a consumer group and commits for it, but fetches nothing.
//!
//! The session reads with a [`super::Reader`], so the partitions that it keeps flow on through a
//! rebalance, and the member can be replaced without touching them.

mod assignors;
mod classic;
mod consumer;
mod heartbeats;

use std::{collections::BTreeSet, time::Duration};

use classic::ClassicMember;
use consumer::ConsumerMember;
pub use heartbeats::{GroupType, Heartbeats};

use super::{Client, Error, SharedNotify};
use crate::{
    background,
    model::{Assignor, Generation, PartitionId, StoredOffset, TopicName, TopicPartition},
};

#[derive(Debug)]
pub enum MemberEvent {
    /// A classic group has added these partitions.
    Assigned(Vec<TopicPartition>),
    /// A classic group waits until [`Member::release`] is called.
    Revoked {
        partitions: Vec<TopicPartition>,
        lost: bool,
    },
    /// The whole of the coordinator's assignment. The partitions that it leaves out stay with the
    /// member until [`Member::release`] is called, unless the member has `lost` all that it had.
    Reassigned {
        partitions: BTreeSet<PartitionId>,
        lost: bool,
    },
    Committed(Result<(), Error>),
    Failed(Error),
    /// Heartbeats have failed for some time, and the member goes on trying.
    Delayed(Error),
}

pub enum Member {
    Classic(ClassicMember),
    Consumer(ConsumerMember),
}

impl Member {
    pub fn new(
        client: &Client,
        group: &str,
        client_id: &str,
        assignor: Assignor,
        drain_timeout: Duration,
        notify: &SharedNotify,
    ) -> Result<Self, Error> {
        if assignor == Assignor::Broker {
            let client = client.with_client_id(client_id);
            return ConsumerMember::new(client, group, drain_timeout, notify).map(Self::Consumer);
        }
        let settings = client.settings();
        ClassicMember::new(settings, group, client_id, assignor, drain_timeout, notify)
            .map(Self::Classic)
    }

    pub fn id(&self) -> String {
        match self {
            Self::Classic(member) => member.id(),
            Self::Consumer(member) => member.heartbeats.id.to_string(),
        }
    }

    /// Unset unless it is in the group. Kafka fences no commit that names no member.
    pub fn generation(&self) -> Option<Generation> {
        match self {
            Self::Classic(member) => member.generation(),
            Self::Consumer(member) => member.heartbeats.generation(),
        }
    }

    pub fn join(&mut self, topics: Vec<TopicName>) -> Result<(), Error> {
        match self {
            Self::Classic(member) => member.join(&topics)?,
            Self::Consumer(member) => member.heartbeats.subscribe(topics),
        }
        Ok(())
    }

    /// Changes the subscription. The topics in `changed` are new, or have more partitions.
    pub fn rejoin(&mut self, topics: Vec<TopicName>, changed: &[TopicName]) -> Result<(), Error> {
        match self {
            Self::Classic(member) => member.rejoin(topics, changed),
            Self::Consumer(_) => self.join(topics),
        }
    }

    /// Keep one in flight, since retries could reorder them.
    pub fn commit(&mut self, offsets: Vec<(TopicPartition, StoredOffset)>) -> Result<(), Error> {
        match self {
            Self::Classic(member) => member.commit(&offsets),
            Self::Consumer(member) => member.commit(offsets),
        }
    }

    /// Lets the group go on, once the revoked partitions are drained.
    pub fn release(&mut self) -> Result<(), Error> {
        match self {
            Self::Classic(member) => member.release()?,
            Self::Consumer(member) => member.heartbeats.release(),
        }
        Ok(())
    }

    /// Must be called every so often, or a classic member leaves its group.
    pub fn poll(&mut self) -> Result<Option<MemberEvent>, Error> {
        match self {
            Self::Classic(member) => member.poll(),
            Self::Consumer(member) => member.poll(),
        }
    }

    /// A classic member can take a minute, since it must wait for a rebalance to end.
    pub async fn leave(self) {
        match self {
            Self::Classic(member) => background::run_detached(|| member.leave()).await,
            Self::Consumer(member) => member.heartbeats.leave().await,
        }
    }
}
