//! A queue session's partitions: which it has, who leads them, and whether it holds one up.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{Completion, Queue};
use crate::{
    kafka::{MemberEvent, MetadataByTopic, ShareSession},
    model::{Broker, PartitionId, Reason, TopicId, TopicIdPartition, TopicPartition},
    session::api::{Event, Notice},
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const DELAY_BETWEEN_LOOKUPS: Duration = Duration::from_millis(100);
/// A record that is held this long may be what keeps its partition from going on.
const HOLD_UP_AGE: Duration = Duration::from_secs(5);

impl Queue<'_> {
    pub(super) fn on_cluster_changed(&mut self) {
        let update = (self.cluster).update(
            self.context,
            &mut self.subscription,
            &mut self.state.actions,
        );
        self.brokers.take_finished(&mut self.state);
        let deleted =
            (self.announced.iter()).filter(|(_, id)| update.deleted.contains(&id.name.topic));
        for (&key, _) in deleted {
            (self.brokers).lose(
                Instant::now(),
                key,
                |_| true,
                "its topic is gone",
                &mut self.state,
            );
        }
        if update.is_new_source {
            self.state.copies.scope = self.subscription.scope(Some(&self.group));
        }
        if update.changed {
            self.member.subscribe(self.subscription.topics());
        }
        self.on_assignment_changed();
    }

    pub(super) fn poll_member(&mut self) {
        match self.member.poll() {
            Ok(Some(MemberEvent::Reassigned { partitions, .. })) => {
                self.assignment = partitions;
                self.member.release();
                self.on_assignment_changed();
            }
            Ok(Some(MemberEvent::Delayed(error))) => {
                (self.state.actions).notify(Notice::coordinator_delay(&error.message));
            }
            Ok(_) => {}
            Err(error) => self.close(Err(error.into())),
        }
    }

    fn on_assignment_changed(&mut self) {
        let assigned = self.subscription.among_ids(&self.assignment).into_iter();
        self.assigned = assigned.filter_map(|id| Some((id.id()?, id))).collect();
        (self.brokers.leaders).retain(|key, _| self.assigned.contains_key(key));
        self.known.extend(self.assigned.clone());
        self.may_revoke = true;
        if self.subscription.topics().is_empty()
            || self.state.is_paused && !self.assigned.is_empty()
        {
            self.announce(self.assigned.keys().copied().collect());
        }
    }

    /// A share group fixes where a partition begins at its first fetch, so only then is it ready.
    pub(super) fn announce(&mut self, mut keys: BTreeSet<PartitionId>) {
        self.revoke_unused();
        keys.retain(|key| !self.announced.contains_key(key) && self.state.closing.is_none());
        let new = Vec::from_iter(
            keys.iter()
                .filter_map(|key| Some((*key, self.known.get(key)?.clone()))),
        );
        if !std::mem::replace(&mut self.is_ready, true) || !new.is_empty() {
            self.announced.extend(new.clone());
            self.send_assignment_change(Event::Shared(new.into_iter().map(|(_, id)| id).collect()));
        }
    }

    /// Locks outlast an assignment, so work on a partition that has moved simply goes on.
    pub(super) fn revoke_unused(&mut self) {
        if !self.may_revoke || self.state.closing.is_some() {
            return;
        }
        let is_unused = |key: &PartitionId, _: &mut _| {
            !self.assigned.contains_key(key) && self.state.held.of_partition(*key).next().is_none()
        };
        let partitions = Vec::from_iter(
            self.announced
                .extract_if(.., is_unused)
                .map(|(_, id)| id.name),
        );
        self.may_revoke = self.known.len() > self.assigned.len()
            || (self.announced.keys()).any(|key| !self.assigned.contains_key(key));
        if !partitions.is_empty() {
            (self.state.actions).send(Event::Revoking(partitions.clone(), Duration::ZERO));
            self.send_assignment_change(Event::Revoked {
                partitions,
                lost: false,
            });
        }
    }

    fn send_assignment_change(&mut self, event: Event) {
        self.context.summary.lock().partitions =
            self.announced.values().map(|id| id.name.clone()).collect();
        self.state.actions.send(event);
    }

    pub(super) fn look_up_leaders(&mut self, now: Instant) {
        if self.is_looking_up_leaders || self.brokers.leaders.len() == self.assigned.len() {
            return;
        }
        let unrouted =
            (self.assigned.iter()).filter(|(key, _)| !self.brokers.leaders.contains_key(key));
        let topics = unrouted.map(|(_, id)| id.name.topic.clone()).collect();
        let admin = &self.context.services.admin;
        let is_repeated =
            (self.last_lookup.replace(now)).is_some_and(|last| now - last < LOOKUP_TIMEOUT);
        self.is_looking_up_leaders = true;
        self.spawn(async move {
            sleep(DELAY_BETWEEN_LOOKUPS * u32::from(is_repeated)).await;
            Completion::Leaders(
                admin
                    .topic_metadata(topics, (now + LOOKUP_TIMEOUT).into())
                    .await,
            )
        });
    }

    pub(super) fn on_leaders(&mut self, now: Instant, metadata: MetadataByTopic) {
        self.is_looking_up_leaders = false;
        let leader = |id: &TopicIdPartition| -> Option<Broker> {
            let topic = metadata.get(&id.name.topic)?.as_ref().ok()?;
            let leader = topic
                .leader(id.name.index)
                .filter(|_| !TopicId::differ(topic.id, id.topic_id));
            Some(leader?.broker.clone())
        };
        for (&key, id) in &self.assigned {
            if let Some(leader) = leader(id) {
                let client = self.context.services.client.with_client_id(&self.client_id);
                let session = ShareSession::new(
                    client,
                    leader.clone(),
                    self.group.clone(),
                    self.member.id.clone(),
                );
                (self.brokers).set_leader(now, key, leader, session, &mut self.state);
            }
        }
    }

    pub(super) fn hold_up_deadline(&self) -> Option<Instant> {
        let &(since, _) = self.state.held.by_age.first()?;
        Some(since.max(self.last_hold_up_check) + HOLD_UP_AGE)
    }

    /// Other workers take most of a partition's records, so only the broker can tell.
    pub(super) fn check_hold_up(&mut self, now: Instant) {
        if self.hold_up_deadline().is_none_or(|due| now < due) {
            return;
        }
        self.last_hold_up_check = now;
        let held = &self.state.held;
        let firsts = (self.announced.iter()).filter_map(|(&key, id)| {
            let first = held.of_partition(key).next()?;
            let count = held.of_partition(key).count() as i64;
            (held.get(first)?.since + HOLD_UP_AGE <= now)
                .then(|| (id.name.clone(), (first.1, count)))
        });
        let (partitions, firsts): (Vec<_>, Vec<_>) = firsts.unzip();
        let (admin, group, max_locks) = (
            &self.context.services.admin,
            self.group.clone(),
            self.max_locks,
        );
        self.spawn(async move {
            let deadline = (now + LOOKUP_TIMEOUT).into();
            let (starts, logs) = (
                admin.share_offsets(&group, deadline),
                admin.watermarks(&partitions, deadline),
            );
            let (starts, logs) = tokio::try_join!(starts, logs).unwrap_or_default();
            let notice = partitions
                .iter()
                .zip(firsts)
                .find_map(|(partition, (first, held))| {
                    let start = starts
                        .get(partition)
                        .filter(|start| start.start_offset == first)?;
                    let span = logs.get(partition)?.high_watermark - first;
                    let lag = start.lag?;
                    // Nearly all that the broker would lock is settled, and more records follow.
                    (span > max_locks && span - lag >= max_locks * 9 / 10 && lag > held)
                        .then(|| held_up(partition, first, max_locks))
                });
            Completion::HeldUp(notice)
        });
    }
}

fn held_up(partition: &TopicPartition, offset: i64, max_locks: i64) -> Notice {
    let problem = Reason::QueueHeldUp.because(format!(
        "{partition} goes only about {max_locks} offsets past its oldest unsettled record, so \
         every worker waits for offset {offset}, which this session holds"
    ));
    Notice::on_partition(partition, Some(offset), problem)
}
