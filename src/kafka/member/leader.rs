//! The duties of a classic group's leader: it assigns, and then watches the partition counts.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{
    assignors::{Candidate, assign},
    messages::JoinedMember,
    standing::PartitionCounts,
};
use crate::{
    kafka::codec::{MemberSubscription, encode_assignment},
    model::{Assignor, TopicName},
};

/// The partition counts that an assignment was made from, for every member's topics.
pub struct Leadership(BTreeMap<TopicName, i32>);

impl Leadership {
    /// Also returns each member's id and assignment. A member whose bytes are unreadable gets nothing.
    pub fn begin(
        assignor: Assignor,
        members: Vec<JoinedMember>,
        counts: &PartitionCounts,
    ) -> (Self, Vec<(String, Bytes)>) {
        let candidate = |member: JoinedMember| Candidate {
            subscription: MemberSubscription::decode(&member.subscription).unwrap_or_default(),
            member_id: member.member_id,
            instance_id: member.instance_id,
        };
        let candidates = Vec::from_iter(members.into_iter().map(candidate));
        let topics = candidates.iter().flat_map(|it| &it.subscription.topics);
        let seen = topics.map(|topic| (topic.clone(), counts(topic))).collect();
        let assignments = assign(assignor, &candidates, &**counts);
        let ids = candidates.into_iter().map(|it| it.member_id);
        let encoded = ids.zip(assignments.iter().map(encode_assignment));
        (Self(seen), encoded.collect())
    }

    pub fn is_outdated(&self, counts: &PartitionCounts) -> bool {
        self.0.iter().any(|(topic, &count)| counts(topic) != count)
    }
}
