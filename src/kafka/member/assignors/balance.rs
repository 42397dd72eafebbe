//! Evens out how many partitions members hold, as far as their subscriptions allow.
//!
//! A member can pass a partition to any other subscriber, who can pass on another, and so on. The
//! loads are as even as they can be once no such path leads to a member that is lighter by two.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque},
};

use crate::model::TopicPartition;

/// The partitions of all topics that have the same subscribers. Any of them can stand for another.
pub struct Pool<'a> {
    pub subscribers: &'a [usize],
    /// Each with the subscriber that has it now.
    pub claimed: Vec<(usize, TopicPartition)>,
    pub unclaimed: Vec<TopicPartition>,
}

/// By pool. No list is empty.
type Holding = BTreeMap<usize, Vec<TopicPartition>>;

#[derive(Clone, Default)]
struct Hand {
    /// Moving one of these costs a member its work in progress.
    kept: Holding,
    /// These are moving anyway.
    dealt: Holding,
}

/// A member passes on a partition of a pool.
#[derive(Clone, Copy)]
struct Hop {
    giver: usize,
    pool: usize,
}

pub struct Balance<'a> {
    /// By pool.
    subscribers: Vec<&'a [usize]>,
    hands: Vec<Hand>,
    loads: Vec<usize>,
}

impl<'a> Balance<'a> {
    /// Gives every partition to a member.
    pub fn of(member_count: usize, mut pools: Vec<Pool<'a>>) -> Vec<(usize, TopicPartition)> {
        // Dealing first where there is least choice leaves less to shift.
        pools.sort_by_key(|pool| pool.subscribers.len());
        let mut balance = Self {
            subscribers: pools.iter().map(|pool| pool.subscribers).collect(),
            hands: vec![Hand::default(); member_count],
            loads: vec![0; member_count],
        };
        for (at, pool) in pools.iter_mut().enumerate() {
            balance.keep(at, std::mem::take(&mut pool.claimed));
        }
        for (at, pool) in pools.into_iter().enumerate() {
            balance.deal(at, pool.unclaimed);
        }
        balance.level(false);
        balance.level(true);
        let hands = balance.hands.into_iter().enumerate();
        let owners = hands.flat_map(|(member, Hand { kept, dealt })| {
            let partitions = kept.into_values().chain(dealt.into_values()).flatten();
            partitions.map(move |partition| (member, partition))
        });
        owners.collect()
    }

    fn keep(&mut self, pool: usize, mut claimed: Vec<(usize, TopicPartition)>) {
        // A member gives from the end of its list, and should give some of each topic.
        claimed.sort_by_key(|(_, partition)| partition.index);
        for (member, partition) in claimed {
            self.hands[member]
                .kept
                .entry(pool)
                .or_default()
                .push(partition);
            self.loads[member] += 1;
        }
    }

    fn deal(&mut self, pool: usize, partitions: Vec<TopicPartition>) {
        let subscribers = self.subscribers[pool].iter();
        let by_load = subscribers.map(|&member| Reverse((self.loads[member], member)));
        let mut by_load = BinaryHeap::from_iter(by_load);
        for partition in partitions {
            if let Some(Reverse((load, lightest))) = by_load.pop() {
                self.give(lightest, pool, partition);
                self.loads[lightest] += 1;
                by_load.push(Reverse((load + 1, lightest)));
            }
        }
    }

    fn give(&mut self, member: usize, pool: usize, partition: TopicPartition) {
        self.hands[member]
            .dealt
            .entry(pool)
            .or_default()
            .push(partition);
    }

    fn take(&mut self, Hop { giver, pool }: Hop) -> Option<TopicPartition> {
        let Hand { kept, dealt } = &mut self.hands[giver];
        let holding = if dealt.contains_key(&pool) {
            dealt
        } else {
            kept
        };
        let partitions = holding.get_mut(&pool)?;
        let partition = partitions.pop();
        if partitions.is_empty() {
            holding.remove(&pool);
        }
        partition
    }

    /// Each shift lowers the sum of the squared loads, so this ends.
    fn level(&mut self, moves_kept: bool) {
        let mut unsettled = BTreeSet::from_iter(self.loads.iter().copied().zip(0..));
        let mut is_settled = vec![false; self.loads.len()];
        while let Some(&(_, heaviest)) = unsettled.last() {
            let (reached_by, taker) = self.search(heaviest, moves_kept, &is_settled);
            let Some(taker) = taker else {
                // These are within one of the heaviest, and no path leads out from among them.
                for member in reached_by.into_keys().chain([heaviest]) {
                    unsettled.remove(&(self.loads[member], member));
                    is_settled[member] = true;
                }
                continue;
            };
            let mut member = taker;
            while let Some(&hop) = reached_by.get(&member) {
                if let Some(partition) = self.take(hop) {
                    self.give(member, hop.pool, partition);
                }
                member = hop.giver;
            }
            for (member, change) in [(heaviest, -1), (taker, 1)] {
                let load = &mut self.loads[member];
                unsettled.remove(&(*load, member));
                *load = load.saturating_add_signed(change);
                unsettled.insert((*load, member));
            }
        }
    }

    /// Looks for the nearest member that is lighter than `start` by two. Also gives the last hop
    /// to each member that was reached on the way.
    fn search(
        &self,
        start: usize,
        moves_kept: bool,
        is_settled: &[bool],
    ) -> (BTreeMap<usize, Hop>, Option<usize>) {
        let mut reached_by = BTreeMap::new();
        let mut is_searched = vec![false; self.subscribers.len()];
        let mut is_reached = is_settled.to_vec();
        is_reached[start] = true;
        let mut givers = VecDeque::from([start]);
        while let Some(giver) = givers.pop_front() {
            let Hand { kept, dealt } = &self.hands[giver];
            let kept = moves_kept.then(|| kept.keys()).into_iter().flatten();
            for &pool in dealt.keys().chain(kept) {
                if std::mem::replace(&mut is_searched[pool], true) {
                    continue;
                }
                let hop = Hop { giver, pool };
                let subscribers = self.subscribers[pool].iter().copied();
                let lightest = subscribers.clone().min_by_key(|&member| self.loads[member]);
                if let Some(taker) = lightest.filter(|&at| self.loads[at] + 2 <= self.loads[start])
                {
                    reached_by.insert(taker, hop);
                    return (reached_by, Some(taker));
                }
                for member in subscribers {
                    if !std::mem::replace(&mut is_reached[member], true) {
                        reached_by.insert(member, hop);
                        givers.push_back(member);
                    }
                }
            }
        }
        (reached_by, None)
    }
}
