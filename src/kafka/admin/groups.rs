//! Admin calls about consumer groups. No write is sent to Kafka after its deadline.

use tokio::{sync::oneshot, time::Instant};

use super::{Admin, desk::Work};
use crate::{
    kafka::{
        Error, Fault,
        ffi::{ClassicGroup, Entry, Event, Request},
    },
    model::{
        GroupDescription, GroupState, ListedGroup, Protocol, StoredOffset, StoredOffsets,
        TopicPartition,
    },
};

/// What became of each partition of a write.
type Outcomes = Vec<(TopicPartition, Result<(), Error>)>;

impl Admin {
    /// The consumer groups, and an error for each broker that did not list its own.
    pub async fn list_groups(
        &self,
        deadline: Instant,
    ) -> Result<(Vec<ListedGroup>, Vec<Error>), Error> {
        (self.call(Request::ListGroups, deadline, |event| event.listed_groups())).await
    }

    /// librdkafka aborts the process if a member's assignment is one byte long. For a group that
    /// the caller is not in, look with [`Admin::classic_groups`] first.
    pub async fn describe_group(
        &self,
        group: &str,
        deadline: Instant,
    ) -> Result<GroupDescription, Error> {
        let read = |event: &Event| match event.group_description() {
            Err(error) if error.fault == Fault::UnknownGroup => Ok(GroupDescription {
                state: GroupState::Dead,
                protocol: Protocol::Classic,
                assignor: String::new(),
                members: Vec::new(),
                coordinator: None,
            }),
            other => other,
        };
        (self.call(Request::DescribeGroup(group.into()), deadline, read)).await
    }

    /// One group or all. It costs a listing on every broker, and one that does not answer is
    /// left out. A KIP-848 group comes out as dead.
    pub async fn classic_groups(
        &self,
        only: Option<&str>,
        deadline: Instant,
    ) -> Result<Vec<ClassicGroup>, Error> {
        let (reply, answer) = oneshot::channel();
        (self.exchange(
            Work::ClassicGroups(only.map(Into::into), reply),
            answer,
            deadline,
        ))
        .await
    }

    /// What the group has committed for `partitions`, or for any partition. Fails while it has a
    /// commit in an open transaction.
    pub async fn committed(
        &self,
        group: &str,
        partitions: Option<Vec<TopicPartition>>,
        deadline: Instant,
    ) -> Result<StoredOffsets, Error> {
        self.group_offsets(group, partitions, true, deadline).await
    }

    /// What the group has committed, apart from open transactions.
    pub async fn committed_so_far(
        &self,
        group: &str,
        deadline: Instant,
    ) -> Result<StoredOffsets, Error> {
        self.group_offsets(group, None, false, deadline).await
    }

    async fn group_offsets(
        &self,
        group: &str,
        partitions: Option<Vec<TopicPartition>>,
        stable: bool,
        deadline: Instant,
    ) -> Result<StoredOffsets, Error> {
        let read = |event: &Event| {
            let entries = match event.group_offsets() {
                Err(error) if error.fault == Fault::UnknownGroup => Vec::new(),
                other => other?,
            };
            entries.iter().try_for_each(|entry| entry.outcome.clone())?;
            let stored = entries
                .into_iter()
                .filter(|e| e.stored.position.offset >= 0);
            Ok(stored.map(|e| (e.partition, e.stored)).collect())
        };
        let group = group.into();
        (self.call(
            Request::GroupOffsets {
                group,
                partitions,
                stable,
            },
            deadline,
            read,
        ))
        .await
    }

    /// Commits for a group that has no members.
    pub async fn set_offsets(
        &self,
        group: &str,
        offsets: Vec<(TopicPartition, StoredOffset)>,
        deadline: Instant,
    ) -> Result<Outcomes, Error> {
        let request = Request::SetGroupOffsets(group.into(), offsets);
        (self.call(request, deadline, |event| outcomes(event.offsets_set()?))).await
    }

    pub async fn delete_offsets(
        &self,
        group: &str,
        partitions: Vec<TopicPartition>,
        deadline: Instant,
    ) -> Result<Outcomes, Error> {
        let request = Request::DeleteGroupOffsets(group.into(), partitions);
        (self.call(request, deadline, |event| {
            outcomes(event.offsets_deleted()?)
        }))
        .await
    }

    /// Kafka refuses while the group has members.
    pub async fn delete_group(&self, group: &str, deadline: Instant) -> Result<(), Error> {
        (self.call(Request::DeleteGroup(group.into()), deadline, |event| {
            event.group_deleted()
        }))
        .await
    }
}

/// Kafka reports the group's own errors on each partition. They fail the whole call.
fn outcomes(entries: Vec<Entry>) -> Result<Outcomes, Error> {
    let outcome = |entry: Entry| match entry.outcome {
        Err(error) if matches!(error.fault, Fault::NotMember | Fault::Rebalancing) => {
            Err(Fault::HasMembers.because(error.message))
        }
        Err(error) if error.fault == Fault::Retriable => Err(error),
        outcome => Ok((entry.partition, outcome)),
    };
    entries.into_iter().map(outcome).collect()
}
