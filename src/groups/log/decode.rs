//! Decodes the records of the offsets log. Does no I/O.

use bytes::Bytes;

use crate::{
    kafka::{SizeLimit, Wire, consumer_assignment},
    model::{FetchPosition, GroupMember, Protocol, TopicId, TopicPartition},
};

const MEMBER_FRAMING: usize = 128;

const LEGACY_COMMIT: i16 = 0;
const COMMIT: i16 = 1;
const CLASSIC_GROUP: i16 = 2;
const CONSUMER_GROUP: i16 = 3;
const MEMBER: i16 = 5;
const MEMBER_ASSIGNMENT: i16 = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogEntry {
    Commit(Commit),
    OffsetDeleted(TopicPartition),
    Generation(Generation),
    GroupDeleted(Protocol),
    /// A KIP-848 member. Its partitions come in records of their own, from which a watch adds them.
    MemberChanged(GroupMember),
    MemberLeft(String),
    Undecoded {
        kind: Option<i16>,
        key: Bytes,
        value: Option<Bytes>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decoded {
    Entry(LogEntry),
    /// What the KIP-848 member of this id holds.
    MemberAssignment(String, Vec<(TopicId, i32)>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub partition: TopicPartition,
    pub position: FetchPosition,
    pub metadata: String,
    pub commit_ms: i64,
    pub expire_ms: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generation {
    pub protocol: Protocol,
    pub protocol_type: String,
    pub number: i32,
    pub assignor: String,
    pub leader: String,
    pub members: Vec<GroupMember>,
}

/// Every key begins with its type and its group, even in a form that we do not know.
pub fn head(key: &[u8]) -> (Option<i16>, Option<String>) {
    let mut key = Wire::new(key);
    (key.i16(), key.string().map(Into::into))
}

/// The key under which Kafka writes this commit.
pub fn commit_key(group: &str, partition: &TopicPartition) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let kind = COMMIT.to_be_bytes();
    let index = partition.index.to_be_bytes();
    [&kind[..], &text(group), &text(&partition.topic), &index].concat()
}

pub fn is_generation(kind: Option<i16>) -> bool {
    matches!(kind, Some(CLASSIC_GROUP | CONSUMER_GROUP))
}

/// The offset of a commit, at a fraction of the cost of [`decode`].
pub fn committed_offset(kind: Option<i16>, value: &[u8]) -> Option<i64> {
    kind.filter(|kind| [LEGACY_COMMIT, COMMIT].contains(kind))?;
    open(value, 4)?.1.i64()
}

/// `None` for a form that this release does not know. A record without a value is a tombstone.
pub fn decode(key: &[u8], value: Option<&[u8]>) -> Option<Decoded> {
    let mut key = Wire::new(key);
    let kind = key.i16()?;
    let _group = key.string()?;
    let entry = match (kind, value) {
        (LEGACY_COMMIT | COMMIT, _) => {
            let partition = TopicPartition::new(key.string()?, key.i32()?);
            match value {
                Some(value) => LogEntry::Commit(commit(partition, value)?),
                None => LogEntry::OffsetDeleted(partition),
            }
        }
        (CLASSIC_GROUP, Some(value)) => LogEntry::Generation(classic_group(value)?),
        (CLASSIC_GROUP, None) => LogEntry::GroupDeleted(Protocol::Classic),
        (CONSUMER_GROUP, Some(value)) => LogEntry::Generation(consumer_group(value)?),
        (CONSUMER_GROUP, None) => LogEntry::GroupDeleted(Protocol::Consumer),
        (MEMBER, Some(value)) => LogEntry::MemberChanged(member(key.string()?.into(), value)?),
        (MEMBER, None) => LogEntry::MemberLeft(key.string()?.into()),
        (MEMBER_ASSIGNMENT, Some(value)) => {
            let held = Decoded::MemberAssignment(key.string()?.into(), member_assignment(value)?);
            return key.finish().map(|()| held);
        }
        _ => return None,
    };
    key.finish().map(|()| Decoded::Entry(entry))
}

/// In every kind of value, only the newest version is flexible.
fn open(value: &[u8], newest: i16) -> Option<(i16, Wire<'_>)> {
    let mut wire = Wire::new(value);
    let version = wire
        .i16()
        .filter(|version| (0..=newest).contains(version))?;
    wire.flexible = version == newest;
    Some((version, wire))
}

fn commit(partition: TopicPartition, value: &[u8]) -> Option<Commit> {
    let (version, mut wire) = open(value, 4)?;
    let offset = wire.i64()?;
    let epoch = if version >= 3 { wire.i32()? } else { -1 };
    let metadata = wire.string()?.into();
    let commit_ms = wire.i64()?;
    let expire_ms = if version == 1 { wire.i64()? } else { -1 };
    wire.finish()?;
    let leader_epoch = (epoch >= 0).then_some(epoch);
    Some(Commit {
        partition,
        position: FetchPosition {
            offset,
            leader_epoch,
        },
        metadata,
        commit_ms,
        expire_ms: (expire_ms >= 0).then_some(expire_ms),
    })
}

fn classic_group(value: &[u8]) -> Option<Generation> {
    let (version, mut wire) = open(value, 4)?;
    let mut group = Generation {
        protocol: Protocol::Classic,
        protocol_type: wire.string()?.into(),
        number: wire.i32()?,
        assignor: wire.string()?.into(),
        leader: wire.string()?.into(),
        members: Vec::new(),
    };
    if version >= 2 {
        let _state_time = wire.i64()?;
    }
    let mut limit = SizeLimit::default();
    wire.each(|wire| {
        let mut member = GroupMember {
            id: wire.string()?.into(),
            instance_id: if version >= 3 {
                wire.string()?.into()
            } else {
                String::new()
            },
            client_id: wire.string()?.into(),
            host: wire.string()?.into(),
            ..GroupMember::default()
        };
        if version >= 1 {
            let _rebalance_timeout = wire.i32()?;
        }
        let _session_timeout = wire.i32()?;
        let _subscription = wire.bytes()?;
        let assigned = wire.bytes()?;
        // Clients write these bytes, so one that makes no sense spoils only its own member.
        if group.protocol_type == "consumer" {
            member.partitions = consumer_assignment(assigned, &mut limit).unwrap_or_default();
        }
        let texts = [
            &member.id,
            &member.instance_id,
            &member.client_id,
            &member.host,
        ];
        limit.spend(MEMBER_FRAMING + texts.iter().map(|text| text.len()).sum::<usize>())?;
        group.members.push(member);
        wire.tags()
    })?;
    wire.finish().map(|()| group)
}

fn consumer_group(value: &[u8]) -> Option<Generation> {
    let (_, mut wire) = open(value, 0)?;
    let number = wire.i32()?;
    wire.finish().map(|()| Generation {
        protocol: Protocol::Consumer,
        protocol_type: "consumer".into(),
        number,
        assignor: String::new(),
        leader: String::new(),
        members: Vec::new(),
    })
}

fn member(id: String, value: &[u8]) -> Option<GroupMember> {
    let (_, mut wire) = open(value, 0)?;
    let instance_id = wire.string()?.into();
    let _rack = wire.string()?;
    let client_id = wire.string()?.into();
    let host = wire.string()?.into();
    wire.each(|topics| topics.string().map(drop))?;
    let _regex = wire.string()?;
    let _rebalance_timeout = wire.i32()?;
    let _assignor = wire.string()?;
    wire.finish().map(|()| GroupMember {
        id,
        instance_id,
        client_id,
        host,
        ..GroupMember::default()
    })
}

fn member_assignment(value: &[u8]) -> Option<Vec<(TopicId, i32)>> {
    let (_, mut wire) = open(value, 0)?;
    let _epoch = wire.i32()?;
    let _previous_epoch = wire.i32()?;
    let _state = wire.i8()?;
    let mut limit = SizeLimit::default();
    let mut lists = [Vec::new(), Vec::new()];
    for list in &mut lists {
        wire.each(|wire| {
            let topic = TopicId::new(wire.uuid()?)?;
            wire.each(|wire| {
                limit.spend_on_partition(None)?;
                list.push((topic, wire.i32()?));
                Some(())
            })?;
            wire.tags()
        })?;
    }
    let [assigned, _being_revoked] = lists;
    wire.finish().map(|()| assigned)
}
