//! The subscriptions and assignments that members of a classic group send to each other.
//!
//! Clients write these bytes and the broker passes them on unchecked, so they may be anything.
//! Every version begins like the one before, and later ones must, for Java's sake.

use std::collections::BTreeSet;

use bytes::{BufMut, Bytes};

use super::{SizeLimit, Wire, groups::topic_name, known};
use crate::model::{Assignor, TopicName, TopicPartition};

const VERSION: i16 = 3;
const NO_GENERATION: i32 = -1;

/// What a member tells the leader when it joins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberSubscription {
    pub topics: BTreeSet<TopicName>,
    /// What a cooperative member goes on reading during the rebalance.
    pub owned: BTreeSet<TopicPartition>,
    /// The generation in which `owned` was assigned, or -1 for none.
    pub generation: i32,
}

impl MemberSubscription {
    pub fn encode(&self, assignor: Assignor, rack: &str) -> Bytes {
        let mut bytes = Vec::new();
        bytes.put_i16(VERSION);
        put_count(&mut bytes, self.topics.len());
        for topic in &self.topics {
            put_string(&mut bytes, Some(topic));
        }
        if assignor == Assignor::CooperativeSticky {
            // A Java leader from before version 2 looks for the generation in the user data.
            put_count(&mut bytes, size_of::<i32>());
            bytes.put_i32(self.generation);
        } else {
            put_null_user_data(&mut bytes);
        }
        put_partitions(&mut bytes, &self.owned);
        bytes.put_i32(self.generation);
        put_string(&mut bytes, Some(rack).filter(|rack| !rack.is_empty()));
        bytes.into()
    }

    /// Some clients name a version without writing its fields. Those then count as unset.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut wire = Wire::new(bytes);
        let version = known(wire.i16()?)?;
        let topics = wire.list(topic_name)?.into_iter().collect();
        let user_data = wire.bytes()?;
        let owned = (version >= 1).then(|| partitions(&mut wire, |_| Some(())));
        let owned = owned.flatten();
        let stated = (version >= 2 && owned.is_some()).then(|| known(wire.i32()?));
        // Only Java's user data is a bare generation. That of librdkafka is empty or longer.
        let in_user_data = || known(i32::from_be_bytes(user_data.try_into().ok()?));
        let generation = stated.flatten().or_else(in_user_data);
        Some(Self {
            topics,
            owned: owned.unwrap_or_default(),
            generation: generation.unwrap_or(NO_GENERATION),
        })
    }
}

/// Writes no user data, since Kafka will not move a group to KIP-848 if an assignment has any.
pub fn encode_assignment(partitions: &BTreeSet<TopicPartition>) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(VERSION);
    put_partitions(&mut bytes, partitions);
    put_null_user_data(&mut bytes);
    bytes.into()
}

/// A member's own assignment. It has zero bytes if the leader left the member out.
pub fn decode_assignment(bytes: &[u8]) -> Option<BTreeSet<TopicPartition>> {
    assignment(bytes, |_| Some(()))
}

/// An assignment in the description of a group, which is empty during a rebalance.
pub fn consumer_assignment(
    bytes: &[u8],
    limit: &mut SizeLimit,
) -> Option<BTreeSet<TopicPartition>> {
    assignment(bytes, |topic| limit.spend_on_partition(Some(topic)))
}

fn assignment(
    bytes: &[u8],
    admit: impl FnMut(&str) -> Option<()>,
) -> Option<BTreeSet<TopicPartition>> {
    if bytes.is_empty() {
        return Some(BTreeSet::new());
    }
    let mut wire = Wire::new(bytes);
    known(wire.i16()?)?;
    partitions(&mut wire, admit)
}

/// Gives up as soon as `admit`, which is asked for each partition, does.
fn partitions(
    wire: &mut Wire,
    mut admit: impl FnMut(&str) -> Option<()>,
) -> Option<BTreeSet<TopicPartition>> {
    let mut partitions = BTreeSet::new();
    wire.each(|wire| {
        let topic = topic_name(wire)?;
        wire.each(|wire| {
            admit(&topic)?;
            partitions.insert(TopicPartition::new(topic.clone(), wire.i32()?));
            Some(())
        })
    })?;
    Some(partitions)
}

fn put_partitions(bytes: &mut Vec<u8>, partitions: &BTreeSet<TopicPartition>) {
    let partitions = Vec::from_iter(partitions);
    let topics = partitions.chunk_by(|one, next| one.topic == next.topic);
    put_count(bytes, topics.clone().count());
    for of_topic in topics {
        put_string(bytes, Some(&of_topic[0].topic));
        put_count(bytes, of_topic.len());
        for partition in of_topic {
            bytes.put_i32(partition.index);
        }
    }
}

fn put_count(bytes: &mut Vec<u8>, count: usize) {
    bytes.put_i32(count.try_into().unwrap_or(i32::MAX));
}

fn put_null_user_data(bytes: &mut Vec<u8>) {
    bytes.put_i32(-1);
}

/// A text that is too long for the format, as only a rack can be, is written as null.
fn put_string(bytes: &mut Vec<u8>, text: Option<&str>) {
    match text.and_then(|text| Some((i16::try_from(text.len()).ok()?, text))) {
        Some((length, text)) => {
            bytes.put_i16(length);
            bytes.put_slice(text.as_bytes());
        }
        None => bytes.put_i16(-1),
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::{
        messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription},
        protocol::{Decodable, Encodable},
    };

    use super::*;

    fn subscription() -> MemberSubscription {
        let owned = [("a", 0), ("a", 2), ("b", 1)];
        MemberSubscription {
            topics: ["a".into(), "b".into()].into(),
            owned: owned
                .map(|(topic, index)| TopicPartition::new(topic, index))
                .into(),
            generation: 7,
        }
    }

    /// As read by code that is generated from Kafka's schema.
    fn by_schema(assignor: Assignor, rack: &str) -> ConsumerProtocolSubscription {
        let mut bytes = subscription().encode(assignor, rack).slice(2..);
        let message = ConsumerProtocolSubscription::decode(&mut bytes, VERSION).unwrap();
        assert!(bytes.is_empty());
        message
    }

    fn written(label: i16, version: i16, user_data: &'static [u8]) -> Vec<u8> {
        let mut bytes = label.to_be_bytes().to_vec();
        let message = by_schema(Assignor::Range, "").with_user_data(Some(user_data.into()));
        message.encode(&mut bytes, version).unwrap();
        bytes
    }

    #[test]
    fn a_subscription_follows_kafkas_schema() {
        let sticky = by_schema(Assignor::CooperativeSticky, "east");
        assert_eq!(sticky.user_data.unwrap(), [0, 0, 0, 7][..]);
        assert_eq!(sticky.rack_id.as_deref(), Some("east"));
        assert_eq!(sticky.generation_id, 7);
        assert_eq!(sticky.owned_partitions[0].partitions, [0, 2]);
        let range = by_schema(Assignor::Range, "");
        assert_eq!((range.user_data, range.rack_id), (None, None));
    }

    #[test]
    fn every_version_of_a_subscription_is_read() {
        let read = |label, version, user_data| {
            let read = MemberSubscription::decode(&written(label, version, user_data)).unwrap();
            assert_eq!(read.topics, subscription().topics);
            (read.owned.len(), read.generation)
        };
        assert_eq!(read(0, 0, b""), (0, -1));
        assert_eq!(read(1, 0, b""), (0, -1));
        assert_eq!(read(1, 1, b"\0\0\0\x05"), (3, 5));
        assert_eq!(read(1, 1, b"\0\0\0\0\0\0\0\x05"), (3, -1));
        assert_eq!(read(2, 2, b"\0\0\0\x05"), (3, 7));
        assert_eq!(read(3, 3, b""), (3, 7));
        assert_eq!(read(99, 3, b""), (3, 7));
        assert_eq!(MemberSubscription::decode(&written(-1, 3, b"")), None);
        assert_eq!(MemberSubscription::decode(b""), None);
    }

    #[test]
    fn an_assignment_follows_kafkas_schema_and_has_no_user_data() {
        for partitions in [subscription().owned, BTreeSet::new()] {
            let bytes = encode_assignment(&partitions);
            let message = ConsumerProtocolAssignment::decode(&mut bytes.slice(2..), VERSION);
            assert_eq!(message.unwrap().user_data, None);
            assert_eq!(decode_assignment(&bytes), Some(partitions));
        }
        assert_eq!(decode_assignment(b""), Some(BTreeSet::new()));
    }

    #[test]
    fn only_a_described_assignment_is_limited_in_size() {
        let topic = TopicName::from("t".repeat(249));
        let partitions = (0..20_000).map(|index| TopicPartition::new(topic.clone(), index));
        let bytes = encode_assignment(&partitions.collect());
        assert_eq!(decode_assignment(&bytes).unwrap().len(), 20_000);
        assert_eq!(consumer_assignment(&bytes, &mut SizeLimit::default()), None);
    }
}
