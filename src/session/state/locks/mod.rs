//! What a queue has in place of offsets: the locks that it holds on records, and the acks that the
//! brokers have yet to hear. The records themselves are in the window, like a group's.
//!
//! Invariants:
//! - A record is accepted only once the window has settled it.
//! - Kafka drops a record that is released during its last delivery. So a record is never released
//!   into that delivery while the session runs, and one that arrives on it becomes a dead letter.

mod endings;
mod links;
mod results;
mod survey;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use links::Links;
pub use results::Content;
pub use survey::Sample;
use survey::Survey;

use super::{
    actions::{Action, Actions, QueueRequest},
    admission::Admission,
    commit_commands::CommitCommands,
    index::AssignmentEpoch,
    intake::{self, RECORD_OVERHEAD_BYTES},
    notices::NoticeLimiter,
    partition::{PartitionState, Status},
    partitions::Partitions,
};
use crate::{
    kafka::ShareConfig,
    model::{FetchPosition, PartitionId, Reason, TopicIdPartition},
    session::api::{DeliveryConfig, Event, Notice},
};

/// How many records that have failed may wait beside the window. A worker that fails every record
/// would otherwise lock all that the other workers could take.
const MAX_WAITING_RECORDS: usize = 500;
/// A leader's election, or the creation of the share coordinator's log, takes less than this.
const DELAY_WORTH_A_NOTICE: Duration = Duration::from_secs(10);

/// A partition and an offset.
pub type LockKey = (PartitionId, i64);

struct Lock {
    broker: i32,
    /// As the broker counts them, including this one.
    deliveries: u32,
    since: Instant,
    /// The record is still compressed, or waits for its schema.
    is_unread: bool,
}

pub struct Locks {
    config: DeliveryConfig,
    group: ShareConfig,
    /// The partitions to fetch.
    wanted: BTreeMap<PartitionId, TopicIdPartition>,
    /// Those that the client has been told of, until each is drained.
    epochs: BTreeMap<PartitionId, AssignmentEpoch>,
    /// The first Assigned has been sent.
    is_announced: bool,
    may_lack_partitions: bool,
    /// The coordinator has prepared the group's partitions, as its first assignment shows.
    is_joined: bool,
    held: BTreeMap<LockKey, Lock>,
    unread_count: usize,
    /// The session takes records one at a time until it gets one that few workers have had. Kafka
    /// gives the oldest first, so a record that kills its workers uses up no other's deliveries.
    is_cautious: bool,
    /// Until then, the last record that many workers have had is the only one in the window.
    alone_until: Option<Instant>,
    links: Links,
    survey: Survey,
    commands: CommitCommands,
    /// When to tell the client that a partition cannot be fetched, and what has gone wrong last.
    delay_notice_at: Option<Instant>,
    last_failure: Option<String>,
    notices: NoticeLimiter,
}

/// The rest of the session, as its locks see it.
pub struct Context<'a> {
    pub now: Instant,
    pub partitions: &'a mut Partitions,
    pub admission: &'a mut Admission,
    pub actions: &'a mut Actions,
}

impl Context<'_> {
    fn request(&mut self, request: QueueRequest) {
        self.actions.push(Action::Queue(request));
    }
}

impl Locks {
    pub fn new(now: Instant, config: DeliveryConfig, group: ShareConfig) -> Self {
        Self {
            config,
            group,
            wanted: BTreeMap::new(),
            epochs: BTreeMap::new(),
            is_announced: false,
            may_lack_partitions: false,
            is_joined: false,
            held: BTreeMap::new(),
            unread_count: 0,
            is_cautious: true,
            alone_until: None,
            links: Links::new(now),
            survey: Survey::new(now),
            commands: CommitCommands::default(),
            delay_notice_at: None,
            last_failure: None,
            notices: NoticeLimiter::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.held.len()
    }

    pub fn set_wanted(&mut self, target: impl IntoIterator<Item = TopicIdPartition>) {
        self.wanted = (target.into_iter())
            .filter_map(|id| Some((id.id()?, id)))
            .collect();
        (self.links.leaders).retain(|id, _| self.wanted.contains_key(id));
        self.may_lack_partitions = true;
    }

    /// Takes on the partitions that it should have, and tells the client.
    fn add_partitions(&mut self, is_paused: bool, context: &mut Context) {
        let mut new = Vec::new();
        for (&id, partition) in &self.wanted {
            self.epochs.entry(id).or_insert_with(|| {
                let mut state = PartitionState::new(partition.clone(), FetchPosition::at(0), 0);
                (state.status, state.is_paused) = (Status::Shared, is_paused);
                new.push(partition.clone());
                context.partitions.insert(state)
            });
        }
        if !std::mem::replace(&mut self.is_announced, true) || !new.is_empty() {
            context.actions.send(Event::Shared(new));
        }
    }

    pub fn stop_fetching(&mut self) {
        self.wanted.clear();
        self.may_lack_partitions = false;
        self.links.leaders.clear();
    }

    pub fn on_commit_command(&mut self, command_id: String, context: &mut Context) {
        (self.commands).push(context.now, command_id, self.links.mark, context.actions);
        self.links.mark += 1;
    }

    /// For a partition that is about to be removed.
    pub fn forget(&mut self, epoch: AssignmentEpoch, context: &mut Context) {
        if let Some(id) = context.partitions[epoch].id.id() {
            self.lose_partition(id, |_| true, "its partition was given up", context);
            self.epochs.remove(&id);
            self.may_lack_partitions |= self.wanted.contains_key(&id);
            self.survey.forget(id);
            // This drops its records that wait for a schema.
            context.partitions.restart_fetch(epoch);
        }
    }

    /// Whether giving the partition up now could make Kafka drop a record.
    pub fn needs_time(&self, partition: &TopicIdPartition) -> bool {
        let has_last = |id| self.of_partition(id).any(|(_, lock)| self.is_last(lock));
        (partition.id()).is_some_and(|id| self.links.is_fetching(id) || has_last(id))
    }

    /// Whether the brokers have yet to hear what has become of the partition's records.
    pub fn has_unstored(&self, partition: &TopicIdPartition) -> bool {
        let has_locks = |id| self.of_partition(id).next().is_some();
        (partition.id()).is_some_and(|id| has_locks(id) || self.links.has_acks(id))
    }

    /// Tells the brokers what has become of records, and asks for more unless `is_paused`. While
    /// the circuit is open, it asks only for as many as the next `probes` need.
    pub fn advance(&mut self, is_paused: bool, probes: Option<usize>, context: &mut Context) {
        if self.may_lack_partitions && (self.is_joined || self.wanted.is_empty()) {
            self.may_lack_partitions = false;
            self.add_partitions(is_paused, context);
        }
        self.alone_until.take_if(|until| context.now >= *until);
        if is_paused {
            self.give_back_unsent(context);
        }
        self.links.send_acks(&self.held, context);
        self.answer_commit_commands(context);
        self.links.find_leaders(&self.wanted, context);
        self.survey.begin_if_due(&self.wanted, context);
        // The first fetch would hide what retention has deleted, so the first survey precedes it.
        if self.is_joined && self.survey.has_ended_once {
            let free = if is_paused {
                0
            } else {
                self.free_records(probes, context)
            };
            let demand = links::Demand {
                free,
                window: self.fetch_window(),
                holds_locks: !self.held.is_empty(),
            };
            // A partition that is wanted again while it drains brings no records until that is over.
            let is_ready = |context: &Context, id| {
                (self.epochs.get(&id))
                    .is_some_and(|&epoch| context.partitions[epoch].status == Status::Shared)
            };
            self.links.fetch(demand, is_ready, context);
        }
        self.report_delay(context);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.links.deadline(self.wanted.len()),
            self.survey.due.filter(|_| !self.wanted.is_empty()),
            self.commands.deadline(),
            self.delay_notice_at,
            self.alone_until,
        ];
        deadlines.into_iter().flatten().min()
    }

    /// How many more bytes of records the session would take in.
    pub fn free_bytes(&self, partitions: &Partitions) -> usize {
        let index = &partitions.index;
        let bytes = index.window_bytes + index.output_bytes + partitions.held_bytes;
        (self.config.window.max_bytes.saturating_sub(bytes)).min(intake::free_capacity(partitions))
    }

    fn free_records(&mut self, probes: Option<usize>, context: &mut Context) -> usize {
        let (partitions, index) = (&*context.partitions, &context.partitions.index);
        if self.unread_count > 0 || self.free_bytes(partitions) == 0 {
            return 0;
        }
        let max_records = self.config.window.max_records;
        let taken = index.window_records + index.due_outside_window;
        let most = match self.alone_until {
            Some(_) if taken > 0 && probes.is_none() => 0,
            _ => self.fetch_window(),
        };
        let in_window = match probes {
            Some(probes) => (probes.saturating_sub(index.untried_due))
                .min(max_records.saturating_sub(index.in_flight_count() + index.untried_due)),
            None => max_records.saturating_sub(taken),
        };
        let in_window = in_window.min(most);
        let beside_window = (max_records + MAX_WAITING_RECORDS).saturating_sub(self.held.len());
        if in_window > 0
            && beside_window == 0
            && self.notices.allow(context.now, Reason::WindowFullOfNacks)
        {
            context
                .actions
                .notify(Notice::general(Reason::WindowFullOfNacks.because(format!(
                "{} records have failed and wait in this session, so it takes no new record until \
                 one is acked or dead-lettered",
                self.held.len()
            ))));
        }
        let to_limit = self.config.limit.map_or(usize::MAX, |limit| {
            ((limit - index.last_id) as usize).saturating_sub(index.due_outside_window)
        });
        let memory = partitions
            .memory_limit
            .saturating_sub(intake::memory(partitions));
        (in_window.min(beside_window).min(to_limit)).min(memory / RECORD_OVERHEAD_BYTES)
    }

    fn fetch_window(&self) -> usize {
        if self.is_cautious {
            1
        } else {
            self.config.window.max_records
        }
    }

    fn may_release(&self, lock: &Lock) -> bool {
        lock.deliveries + 1 < self.group.delivery_limit
    }

    fn is_last(&self, lock: &Lock) -> bool {
        lock.deliveries >= self.group.delivery_limit
    }

    fn of_partition(&self, id: PartitionId) -> impl Iterator<Item = (LockKey, &Lock)> {
        (self.held.range(links::all_of(id))).map(|(&key, lock)| (key, lock))
    }

    fn answer_commit_commands(&mut self, context: &mut Context) {
        if self.commands.deadline().is_none() {
            return;
        }
        let lost = "a record was no longer locked when it was acked, so it may come again";
        let outcome = if self.links.has_lost_acks {
            Err(Reason::LockLost.because(lost))
        } else {
            Ok(())
        };
        if (self.commands).reply_below(self.links.oldest_unstored(), outcome, context.actions) {
            self.links.has_lost_acks = false;
        }
        let cause = self.last_failure.as_deref().unwrap_or("no answer");
        self.commands
            .fail_overdue(context.now, cause, context.actions);
    }

    fn report_delay(&mut self, context: &mut Context) {
        let is_routed = self.links.leaders.len() == self.wanted.len();
        if self.is_joined && is_routed && self.last_failure.is_none() || self.wanted.is_empty() {
            self.delay_notice_at = None;
            return;
        }
        let due = self
            .delay_notice_at
            .get_or_insert(context.now + DELAY_WORTH_A_NOTICE);
        if context.now < *due {
            return;
        }
        *due = context.now + 6 * DELAY_WORTH_A_NOTICE;
        context.actions.notify(if self.is_joined {
            let cause = self.last_failure.as_deref().unwrap_or("a partition has no leader");
            Notice::general(Reason::KafkaUnavailable.because(format!("the queue cannot fetch: {cause}")))
        } else {
            Notice::coordinator_delay(
                "it has assigned nothing yet; on a cluster of under three brokers, lower their \
                 share.coordinator.state.topic.replication.factor and share.coordinator.state.topic.min.isr",
            )
        });
    }
}
