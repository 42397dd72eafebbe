//! Moves the offsets of a group that has no members.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicBool, Ordering},
};

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    CommitMetadata, Groups,
    description::{describe, not_found, refuse_share_group},
    is_by_topicwire, is_of_retry_topic,
    metadata::{ResetMark, progress_map, rewritten, set_offsets, stored_offset},
    offset_backup,
    retry::{retry_until, topics},
    usage::refuse_live_session,
};
use crate::{
    kafka::{Fault, Watermarks},
    model::{
        AclFilter, FetchPosition, Filter, GroupState, Isolation, OffsetSpec, Problem, Reason,
        ResumeOffset, StoredOffset, StoredOffsets, Topic, TopicId, TopicPartition,
    },
    topics::Catalog,
};

pub enum Target {
    To(OffsetSpec, ResetScope),
    By(i64, ResetScope),
    Offsets(BTreeMap<TopicPartition, ResumeOffset>),
    /// Earlier commits, with their progress maps.
    Restore(StoredOffsets),
}

pub struct Reset {
    pub changes: Vec<Change>,
    /// Why the group cannot be reset now. Only a dry run gets past this.
    pub blocker: Option<Problem>,
    pub creates_group: bool,
}

pub enum ResetScope {
    /// Every topic within this that the group has offsets for.
    Committed(AclFilter),
    Topics(Filter),
    Partitions(BTreeSet<TopicPartition>),
}

pub struct Change {
    pub partition: TopicPartition,
    pub old: Option<i64>,
    pub new: Result<FetchPosition, Problem>,
    /// The offset that was asked for is outside the log.
    pub clamped: bool,
}

type Offsets = BTreeMap<TopicPartition, FetchPosition>;

/// What Kafka says of the partitions. One without a leader is left out.
struct Bounds {
    logs: BTreeMap<TopicPartition, Watermarks>,
    /// Where [`Target::To`] is.
    targets: Offsets,
}

impl Groups {
    /// With no `cause` for the log, it is a dry run.
    pub async fn reset(
        &self,
        id: &str,
        target: &Target,
        cause: Option<&str>,
        deadline: Instant,
    ) -> Result<Reset, Problem> {
        let description = describe(&self.admin, id, deadline).await?;
        refuse_share_group(id, description.protocol)?;
        let creates_group = description.state == GroupState::Dead;
        if creates_group && target.needs_offsets() {
            return Err(not_found(id));
        }
        let mut blocker = (!description.state.has_no_members()).then(|| occupied(id));
        let check = |blocker: &Option<Problem>| {
            blocker
                .clone()
                .filter(|_| cause.is_some())
                .map_or(Ok(()), Err)
        };
        check(&blocker)?;
        let old = self.committed(id, deadline).await?;
        let catalog = topics(&self.watcher, deadline).await?;
        let partitions = target.partitions(&old, &catalog)?;
        let replaced = partitions
            .iter()
            .filter_map(|partition| old.get_key_value(partition));
        blocker = blocker.or(refuse_live_session(id, replaced).err());
        check(&blocker)?;
        let existing = partitions
            .iter()
            .filter(|partition| catalog.topic_of(partition).is_some());
        let bounds = self
            .bounds(&existing.cloned().collect::<Vec<_>>(), target, deadline)
            .await?;
        let plan = |partition| target.plan(partition, &old, &catalog, &bounds);
        let mut changes: Vec<_> = partitions.into_iter().map(plan).collect();

        let new = target.commits(&mut changes, &old, &catalog);
        let Some(cause) = cause.filter(|_| !new.is_empty()) else {
            return Ok(Reset {
                changes,
                blocker,
                creates_group,
            });
        };
        let replaced = new
            .iter()
            .filter_map(|(partition, _)| old.get_key_value(partition));
        offset_backup::log("resetting offsets", id, replaced, cause);
        // Only the write is repeated: a shift that was planned again could be applied twice.
        let may_be_stored = &AtomicBool::new(false);
        let write = |deadline| {
            let written = set_offsets(&self.admin, id, new.clone(), deadline);
            async move {
                written.await.map_err(|error| {
                    may_be_stored.fetch_or(
                        !error.is_permanent() && error.fault != Fault::HasMembers,
                        Ordering::Relaxed,
                    );
                    match error.fault {
                        Fault::HasMembers => occupied(id),
                        _ => error.into(),
                    }
                })
            }
        };
        let outcomes = retry_until(deadline, write).await.map_err(|mut problem| {
            if may_be_stored.load(Ordering::Relaxed) {
                problem.message += "; the reset may be stored all the same, so look at the group's offsets before you repeat it";
            }
            problem
        })?;
        let mut outcomes = BTreeMap::from_iter(outcomes);
        for change in &mut changes {
            if let Some(Err(error)) = outcomes.remove(&change.partition) {
                change.new = Err(error.into());
            }
        }
        Ok(Reset {
            changes,
            blocker,
            creates_group,
        })
    }

    async fn bounds(
        &self,
        partitions: &[TopicPartition],
        target: &Target,
        deadline: Instant,
    ) -> Result<Bounds, Problem> {
        let attempt = |deadline| async move {
            let targets = async {
                let Target::To(offset_spec, _) = *target else {
                    return Ok(Offsets::new());
                };
                // As in Kafka's own tool, the end is the high watermark.
                let isolation = Isolation::ReadUncommitted;
                (self
                    .admin
                    .offsets_at(partitions, offset_spec, isolation, deadline))
                .await
            };
            let (logs, targets) =
                tokio::try_join!(self.admin.watermarks(partitions, deadline), targets)?;
            if logs.is_empty() && !partitions.is_empty() {
                return Err(Fault::Retriable.because("no partition's leader answered"));
            }
            Ok(Bounds { logs, targets })
        };
        retry_until(deadline, attempt).await
    }
}

fn occupied(id: &str) -> Problem {
    Reason::GroupHasMembers.because(format!(
        "group {id:?} has members; stop them first. One that was killed, or that has an instance \
         id, stays a member for up to the session timeout"
    ))
}

impl Target {
    /// Otherwise it can make a new group, or restore a deleted one.
    fn needs_offsets(&self) -> bool {
        matches!(self, Self::By(..) | Self::To(_, ResetScope::Committed(_)))
    }

    /// Only those of [`Target::Offsets`] may not exist, so that a backup outlives one of its
    /// topics.
    fn partitions(
        &self,
        old: &StoredOffsets,
        catalog: &Catalog,
    ) -> Result<Vec<TopicPartition>, Problem> {
        // Waiting retries are dropped or repeated only if their topic is named.
        let is_retry_topic = |topic: &Topic| {
            let mut commits = topic
                .partitions()
                .filter_map(|partition| old.get(&partition));
            commits.any(is_of_retry_topic)
        };
        let (topics, if_none) = match self {
            Self::Offsets(offsets) => return Ok(offsets.keys().cloned().collect()),
            Self::Restore(commits) => return Ok(commits.keys().cloned().collect()),
            Self::To(_, scope) | Self::By(_, scope) => match scope {
                ResetScope::Partitions(listed) => {
                    catalog.require_all(listed)?;
                    return Ok(listed.iter().cloned().collect());
                }
                ResetScope::Topics(filter) => {
                    for name in filter.names() {
                        catalog.require(&TopicPartition::new(name.clone(), 0))?;
                    }
                    let if_none = Reason::TopicNotFound.because("no topic matches the pattern");
                    let is_wanted = |topic: &Topic| {
                        filter.matches(&topic.name)
                            && (filter.names().contains(&topic.name) || !is_retry_topic(topic))
                    };
                    (catalog.select(is_wanted), if_none)
                }
                ResetScope::Committed(acl_filter) => {
                    let names: BTreeSet<_> = old
                        .keys()
                        .map(|key| &key.topic)
                        .filter(|topic| acl_filter.admits(topic))
                        .collect();
                    let message = "the group has no offsets; name the topics to reset";
                    let if_none = Reason::NoCommittedOffset.because(message);
                    (
                        catalog
                            .select(|topic| names.contains(&topic.name) && !is_retry_topic(topic)),
                        if_none,
                    )
                }
            },
        };
        let partitions: Vec<_> = topics.partitions().collect();
        (!partitions.is_empty())
            .then_some(partitions)
            .ok_or(if_none)
    }

    /// The commits that make `changes`. One whose progress map would not fit becomes a failure.
    fn commits(
        &self,
        changes: &mut [Change],
        old: &StoredOffsets,
        catalog: &Catalog,
    ) -> Vec<(TopicPartition, StoredOffset)> {
        let at_ms = Timestamp::now().as_millisecond();
        let commit = |change: &Change, count| {
            let partition = &change.partition;
            let earlier = match self {
                Self::Restore(commits) => commits.get(partition),
                _ => None,
            };
            let mark = ResetMark {
                at_ms,
                count,
                old_offset: change.old,
            };
            // Another client's commit has dropped the filter and the pauses, which an undo restores.
            let old = old.get(partition).filter(|old| is_by_topicwire(old));
            let old = old.or(earlier);
            let stored = stored_offset(catalog, partition, change.new.clone()?, old, mark);
            match earlier.filter(|_| !change.clamped) {
                None => Ok(stored),
                Some(earlier) => rewritten(partition, &stored, |_, metadata, map| {
                    *map = progress_map(earlier, metadata.topic_id)
                }),
            }
        };
        // Each mark counts the commits that are made, so the failures must be known first.
        let most = changes.len();
        for change in changes.iter_mut() {
            if let Err(problem) = commit(change, most) {
                change.new = Err(problem);
            }
        }
        let count = changes.iter().filter(|change| change.new.is_ok()).count();
        let made = |change: &Change| Some((change.partition.clone(), commit(change, count).ok()?));
        changes.iter().filter_map(made).collect()
    }

    fn plan(
        &self,
        partition: TopicPartition,
        old: &StoredOffsets,
        catalog: &Catalog,
        bounds: &Bounds,
    ) -> Change {
        let stored = old.get(&partition);
        let leaderless = || Reason::KafkaUnavailable.because(format!("{partition} has no leader"));
        let asked_and_new = || {
            let topic = catalog.require(&partition)?;
            let from = match (self, stored) {
                (Self::To(..), _) => {
                    let position = *bounds.targets.get(&partition).ok_or_else(leaderless)?;
                    return Ok((position.offset, position));
                }
                (Self::Offsets(offsets), _) => offsets[&partition],
                (Self::Restore(commits), _) => ResumeOffset {
                    position: commits[&partition].position,
                    topic_id: CommitMetadata::read(&commits[&partition].metadata).topic_id,
                },
                (Self::By(shift, _), Some(stored)) => ResumeOffset {
                    position: FetchPosition::at(stored.position.offset.saturating_add(*shift)),
                    topic_id: CommitMetadata::read(&stored.metadata).topic_id,
                },
                (Self::By(..), None) => {
                    let message = format!("the group has no offset for {partition} to shift");
                    return Err(Reason::NoCommittedOffset.because(message));
                }
            };
            if TopicId::differ(from.topic_id, topic.id) {
                return Err(Reason::TopicRecreated.because(format!(
                    "the offset for {partition} is from an earlier topic of that name"
                )));
            }
            let log = bounds.logs.get(&partition).ok_or_else(leaderless)?;
            let asked = from.position.offset;
            let new = match asked.clamp(log.log_start_offset, log.high_watermark) {
                offset if offset == asked => from.position.or_epoch(log.leader_epoch),
                offset => log.position(offset),
            };
            Ok((asked, new))
        };
        let outcome = asked_and_new();
        Change {
            old: stored.map(|stored| stored.position.offset),
            clamped: outcome
                .as_ref()
                .is_ok_and(|(asked, new)| *asked != new.offset),
            new: outcome.map(|(_, new)| new),
            partition,
        }
    }
}
