//! `cooperative-sticky`: a balanced result that leaves partitions with those who claim them.
//!
//! A partition that must move is given to nobody. Its owner then lets go of it and joins again,
//! and the second round hands it out. There is no third: the first round has shown that the
//! unclaimed partitions are enough to balance the group, and they are always tried first.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, HashMap},
};

use super::{
    Topic,
    balance::{Balance, Pool},
};
use crate::{kafka::codec::MemberSubscription, model::TopicPartition};

/// The newest claim on a partition.
struct Claim {
    generation: i32,
    /// Unset if several members make it.
    member: Option<usize>,
}

pub fn assign(members: &[&MemberSubscription], topics: &[Topic]) -> Vec<(usize, TopicPartition)> {
    let claims = claims(members);
    let mut pools = BTreeMap::new();
    for topic in topics {
        let subscribers = &topic.subscribers;
        let pool = pools.entry(subscribers).or_insert_with(|| Pool {
            subscribers,
            claimed: Vec::new(),
            unclaimed: Vec::new(),
        });
        for partition in topic.partitions() {
            let owner = claims.get(&partition).and_then(|claim| claim.member);
            match owner.filter(|owner| subscribers.binary_search(owner).is_ok()) {
                Some(owner) => pool.claimed.push((owner, partition)),
                None => pool.unclaimed.push(partition),
            }
        }
    }
    let mut owners = Balance::of(members.len(), pools.into_values().collect());
    // Even a member that has dropped the topic may be at work on what it claims.
    owners.retain(|(member, partition)| {
        let claim = claims.get(partition);
        claim.is_none_or(|claim| claim.member == Some(*member))
    });
    owners
}

fn claims<'a>(members: &[&'a MemberSubscription]) -> HashMap<&'a TopicPartition, Claim> {
    let mut claims = HashMap::<_, Claim>::new();
    for (member, subscription) in members.iter().enumerate() {
        let generation = subscription.generation;
        for partition in &subscription.owned {
            let rival = claims.get(partition);
            let member = match rival.map(|rival| generation.cmp(&rival.generation)) {
                None | Some(Ordering::Greater) => Some(member),
                Some(Ordering::Equal) => None,
                Some(Ordering::Less) => continue,
            };
            claims.insert(partition, Claim { generation, member });
        }
    }
    claims
}
