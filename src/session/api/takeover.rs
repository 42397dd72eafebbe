//! What a client brings from its last session: its receipts, and its own answers since.
//!
//! Invariants:
//! - A record counts as finished only if a session said that it was settled, or the client acked it
//!   without outputs and outside a transaction.
//! - Under partition order, no record counts as finished or held behind one that is neither.

use std::collections::{BTreeMap, BTreeSet};

use rangemap::{RangeMap, RangeSet};

use super::{
    receipt::{Entry, ReceiptReader},
    spec::{DeliveryConfig, Order},
};
use crate::model::{Assignor, FetchPosition, ProgressMap, Tenure, TopicId, TopicPartition, limits};

#[derive(Clone, Debug, Default)]
pub struct Takeover {
    /// The last session's instance id and assignor. Unset for a client's first.
    pub member: Option<(String, Assignor)>,
    pub last_id: u64,
    pub last_round: u64,
    /// How many acked ids the client has listed.
    pub acked_count: u64,
    pub partitions: BTreeMap<TopicPartition, Handover>,
    /// The partitions that the client regards as its own.
    pub claimed: BTreeSet<TopicPartition>,
}

/// How far the last session had got in a partition. It counts only while the commit names its tenure.
#[derive(Clone, Debug)]
pub struct Handover {
    pub topic_id: Option<TopicId>,
    pub tenure: Tenure,
    /// Every record before it is settled.
    pub position: Option<FetchPosition>,
    pub finished: ProgressMap,
    pub held: HeldRecords,
}

/// Records that the client got from an earlier session, and still works on. By offset, each with its
/// delivery id and its leader epoch.
#[derive(Clone, Debug, Default)]
pub struct HeldRecords(pub BTreeMap<i64, (u64, Option<i32>)>);

/// By offset, the last delivery of each record: what its id is above its offset, and its leader epoch.
type Deliveries = RangeMap<i64, (Option<i64>, Option<i32>)>;

impl Takeover {
    /// Unset unless `receipts` are such as a session writes.
    pub fn read(
        receipts: &[u8],
        (acked_ids, held_ids): (&[u64], &[u64]),
        config: &DeliveryConfig,
    ) -> Option<Self> {
        let mut takeover = Self {
            acked_count: acked_ids.len() as u64,
            ..Self::default()
        };
        let partitions = takeover.read_receipts(receipts)?;
        let was_sent = |id: &u64| (1..=takeover.last_id).contains(id);
        acked_ids
            .iter()
            .chain(held_ids)
            .all(was_sent)
            .then_some(())?;
        // An ack in a transaction takes effect only with its commit.
        let mut acked = Vec::from_iter(acked_ids.iter().filter(|_| !config.is_transactional));
        acked.sort_unstable();
        let runs = acked.chunk_by(|a, b| **a + 1 == **b);
        let acked =
            RangeSet::from_iter(runs.map(|run| *run[0] as i64..*run[run.len() - 1] as i64 + 1));
        let held = BTreeSet::from_iter(held_ids.iter().map(|&id| id as i64));
        for (name, (mut handover, deliveries)) in partitions {
            if config.is_transactional {
                (handover.position, handover.finished) = Default::default();
            }
            handover.add_answers(&deliveries, (&acked, &held), config.order);
            handover.advance();
            takeover.partitions.insert(name, handover);
        }
        Some(takeover)
    }

    fn read_receipts(
        &mut self,
        receipts: &[u8],
    ) -> Option<BTreeMap<TopicPartition, (Handover, Deliveries)>> {
        let mut reader = ReceiptReader(receipts);
        let mut partitions = BTreeMap::<_, (Handover, Deliveries)>::new();
        let mut current = None;
        let mut ids = RangeSet::new();
        for _ in 0..limits::RECEIPT_ENTRIES {
            if reader.0.is_empty() {
                return (self.member.is_some() || receipts.is_empty()).then_some(partitions);
            }
            match (
                reader.entry()?,
                current.as_ref().and_then(|it| partitions.get_mut(it)),
            ) {
                (Entry::Member(id, assignor), _) => self.member = Some((id, assignor)),
                (
                    Entry::Counters {
                        last_id,
                        last_round,
                    },
                    _,
                ) => {
                    (self.last_id, self.last_round) = (last_id, last_round);
                }
                (Entry::Partition(id, tenure), _) => {
                    // A Seek, or a new assignment, voids all that was said before it.
                    if partitions
                        .get(&id.name)
                        .is_none_or(|(it, _)| it.tenure != tenure)
                    {
                        let handover = Handover::new(id.topic_id, tenure);
                        partitions.insert(id.name.clone(), (handover, Deliveries::new()));
                    }
                    current = Some(id.name);
                    (partitions.len() <= limits::OFFSETS).then_some(())?;
                }
                (_, None) => return None,
                (Entry::Position(position), Some((handover, _))) => {
                    handover.position = Some(position)
                }
                (Entry::Settled(span), Some((handover, _))) => {
                    handover
                        .finished
                        .mark_settled(span.offsets, span.leader_epoch?);
                }
                (Entry::Sent(span, first_id), Some((_, deliveries))) => {
                    let first_id = Some(first_id as i64).filter(|&id| id > 0);
                    if let Some(own) = first_id.map(|id| id..id + span.len() as i64) {
                        // With repeated ids, a few bytes could name any number of held records.
                        (!ids.overlaps(&own)).then(|| ids.insert(own))?;
                    }
                    let shift = first_id.map(|id| id - span.offsets.start);
                    deliveries.insert(span.offsets, (shift, span.leader_epoch));
                }
            }
        }
        None
    }
}

impl Handover {
    fn new(topic_id: Option<TopicId>, tenure: Tenure) -> Self {
        Self {
            topic_id,
            tenure,
            position: None,
            finished: ProgressMap::default(),
            held: HeldRecords::default(),
        }
    }

    /// Moves the position past the finished records that follow it. Kafka can vouch for those of one
    /// leader epoch by the last of them.
    fn advance(&mut self) {
        if let Some(at) = &mut self.position
            && let Some(settled) = self.finished.settled.get(&at.offset)
            && let Some((known, &epoch)) = self.finished.leader_epochs.get_key_value(&at.offset)
        {
            (at.offset, at.leader_epoch) = (settled.end.min(known.end), Some(epoch));
        }
    }

    fn add_answers(
        &mut self,
        deliveries: &Deliveries,
        (acked, held): (&RangeSet<i64>, &BTreeSet<i64>),
        order: Order,
    ) {
        let first = self.position.map_or(0, |position| position.offset);
        let open = deliveries.iter().flat_map(|(offsets, delivery)| {
            let offsets = offsets.start.max(first)..offsets.end.max(first);
            Vec::from_iter(
                self.finished
                    .settled
                    .gaps(&offsets)
                    .map(|gap| (gap, *delivery)),
            )
        });
        // Under partition order: whether all earlier records are finished, and whether all are that or held.
        let (mut follows_finished, mut follows_answered) = (true, true);
        for (offsets, (shift, epoch)) in Vec::from_iter(open) {
            let Some(shift) = shift else {
                (follows_finished, follows_answered) = (false, false);
                continue;
            };
            let ids = offsets.start + shift..offsets.end + shift;
            let mut next = ids.start;
            for run in acked.overlapping(&ids) {
                let run = run.start.max(ids.start)..run.end.min(ids.end);
                follows_finished &= run.start == next && epoch.is_some();
                if let Some(epoch) = epoch.filter(|_| follows_finished || order != Order::Partition)
                {
                    (self.finished).mark_settled(run.start - shift..run.end - shift, epoch);
                    next = run.end;
                }
            }
            follows_finished &= next == ids.end;
            for &id in held.range(ids.clone()).filter(|id| !acked.contains(id)) {
                follows_answered &= id == next;
                next = id + 1;
                // Without an epoch it is never taken on, but the client must hear if its partition is lost.
                let epoch = epoch.filter(|_| follows_answered || order != Order::Partition);
                self.held.0.insert(id - shift, (id as u64, epoch));
            }
            follows_answered &= next == ids.end;
        }
    }
}

impl HeldRecords {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The delivery id, if this is the very record that the client has.
    pub fn id_of(&self, record: FetchPosition) -> Option<u64> {
        let &(id, epoch) = self.0.get(&record.offset)?;
        (epoch.is_some() && epoch == record.leader_epoch).then_some(id)
    }
}
