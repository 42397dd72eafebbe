//! Deletes a group's offsets for topics that it no longer reads.

use std::collections::BTreeSet;

use itertools::Itertools;
use tokio::time::Instant;

use super::{
    Groups,
    description::{describe_existing, refuse_share_group},
    offset_backup,
    retry::retry_until,
    usage::{has_live_session, has_open_commit},
};
use crate::{
    kafka::Fault,
    model::{Filter, Problem, Reason, StoredOffsets},
};

impl Groups {
    /// Returns what was deleted, and why the rest was not. With no `cause` for the log, it is a
    /// dry run.
    pub async fn delete_offsets(
        &self,
        id: &str,
        topics: &Filter,
        cause: Option<&str>,
        deadline: Instant,
    ) -> Result<(StoredOffsets, Vec<Problem>), Problem> {
        let description = describe_existing(&self.admin, id, deadline).await?;
        refuse_share_group(id, description.protocol)?;
        let members = description.members;
        let mut offsets = self.committed(id, deadline).await?;
        offsets.retain(|partition, _| topics.matches(&partition.topic));
        let matched: BTreeSet<_> = offsets.keys().map(|key| key.topic.clone()).collect();
        let lacks = |what: &str| {
            Reason::NoCommittedOffset.because(format!("group {id:?} has no offsets for {what}"))
        };
        let mut problems: Vec<_> = topics
            .names()
            .difference(&matched)
            .map(|topic| lacks(topic))
            .collect();
        if matched.is_empty() && problems.is_empty() {
            problems.push(lacks("a topic that matches"));
        }

        let in_use =
            |topic: &str| Reason::TopicInUse.because(format!("group {id:?} still reads {topic}"));
        let held = members.iter().flat_map(|member| &member.partitions);
        let live = offsets
            .iter()
            .filter(|(_, offset)| has_live_session(offset));
        let held = held.chain(live.map(|(partition, _)| partition));
        let held: BTreeSet<_> = held.map(|partition| partition.topic.clone()).collect();
        problems.extend(matched.intersection(&held).map(|topic| in_use(topic)));
        offsets.retain(|partition, _| !held.contains(&partition.topic));
        let partitions = Vec::from_iter(offsets.keys().cloned());
        let check = |deadline| has_open_commit(&self.admin, id, &partitions, deadline);
        if retry_until(deadline, check).await? {
            let message = format!("group {id:?} has a commit in an open transaction");
            problems.push(Reason::GroupNotIdle.because(message));
            offsets.clear();
        }
        let Some(cause) = cause.filter(|_| !offsets.is_empty()) else {
            return Ok((offsets, problems));
        };

        offset_backup::log("deleting offsets", id, &offsets, cause);
        let delete = |deadline| self.admin.delete_offsets(id, partitions.clone(), deadline);
        let outcomes = retry_until(deadline, delete).await?;
        let refusals = outcomes.into_iter().filter_map(|(partition, outcome)| {
            let error = outcome.err()?;
            offsets.remove(&partition);
            Some(match error.fault {
                Fault::Subscribed => in_use(&partition.topic),
                fault => fault
                    .because(format!("{}: {error}", partition.topic))
                    .into(),
            })
        });
        problems.extend(refusals.dedup());
        Ok((offsets, problems))
    }
}
