//! The messages about groups that `kafka-protocol` lacks, from Kafka's JSON schemas.

use std::{
    collections::{BTreeSet, HashMap},
    ops::RangeInclusive,
};

use bytes::{Bytes, BytesMut};
use kafka_protocol::{
    messages::{ConsumerGroupDescribeRequest, DescribeShareGroupOffsetsRequest},
    protocol::Encodable,
};

use super::{Api, Decoded, Malformed, Wire, known};
use crate::model::{GroupMember, ShareOffset, TopicName, TopicPartition, limits::MIB};

const PARTITION_FRAMING: usize = 16;
const LONGEST_TOPIC: usize = 249;

/// Bounds what one group's members grow to, as a gRPC message would carry them: a partition takes
/// four bytes on the wire, and repeats its topic's name in a message.
#[derive(Default)]
pub struct SizeLimit {
    spent: usize,
}

impl SizeLimit {
    pub fn spend(&mut self, bytes: usize) -> Option<()> {
        self.spent += bytes;
        (self.spent <= 3 * MIB).then_some(())
    }

    /// `topic` is unset if only its id is known.
    pub fn spend_on_partition(&mut self, topic: Option<&str>) -> Option<()> {
        self.spend(PARTITION_FRAMING + topic.map_or(LONGEST_TOPIC, str::len))
    }
}

pub(super) fn topic_name(wire: &mut Wire) -> Option<TopicName> {
    wire.string()
        .filter(|name| name.len() <= LONGEST_TOPIC)
        .map(Into::into)
}

/// What the descriptions of all types of group have in common.
#[derive(Default)]
pub struct DescribedGroup {
    pub id: String,
    pub error_code: i16,
    pub state: String,
    pub protocol_type: String,
    pub assignor: String,
    pub members: Vec<GroupMember>,
    /// The ids of members whose partitions are unknown.
    pub unreadable_members: Vec<String>,
    pub authorized_operations: i32,
}

/// Version 0 of this request has the fields of ConsumerGroupDescribe.
pub struct DescribeStreamsGroups(pub ConsumerGroupDescribeRequest);

impl Api for DescribeStreamsGroups {
    const KEY: i16 = 89;
    const NAME: &'static str = "StreamsGroupDescribe";
    const VERSIONS: RangeInclusive<i16> = 0..=0;
    type Response = Vec<DescribedGroup>;

    fn is_flexible(_: i16) -> bool {
        true
    }

    fn write(&self, buffer: &mut BytesMut, _: i16) -> anyhow::Result<()> {
        self.0.encode(buffer, 0)
    }

    fn read(body: Bytes, _: i16) -> Result<Decoded<Self::Response>, Malformed> {
        groups(&body, streams_group)
    }
}

fn groups<T>(
    body: &[u8],
    group: impl Fn(&mut Wire) -> Option<T>,
) -> Result<Decoded<Vec<T>>, Malformed> {
    let mut wire = Wire::flexible(body, true);
    let decoded = wire.i32().zip(wire.structs(group));
    let (throttle_ms, response) = decoded.ok_or("it is cut off or damaged")?;
    Ok(Decoded {
        response,
        throttle_ms,
    })
}

fn streams_group(wire: &mut Wire) -> Option<DescribedGroup> {
    let error_code = wire.i16()?;
    let _error_message = wire.string()?;
    let mut group = DescribedGroup {
        error_code,
        id: wire.string()?.into(),
        state: wire.string()?.into(),
        ..DescribedGroup::default()
    };
    let _group_and_assignment_epochs = wire.i64()?;
    let mut inputs = HashMap::new();
    if is_present(wire)? {
        let _epoch = wire.i32()?;
        inputs.extend(wire.structs(subtopology)?);
        wire.tags()?;
    }
    let mut limit = SizeLimit::default();
    for (mut member, tasks) in wire.structs(streams_member)? {
        // A task reads the partition of its number in each input of its subtopology.
        let added = tasks.iter().try_for_each(|(subtopology, numbers)| {
            let topics = inputs.get(subtopology).into_iter().flatten();
            topics
                .flat_map(|topic| numbers.iter().map(move |&index| (topic, index)))
                .try_for_each(|(topic, index)| {
                    member
                        .partitions
                        .insert(TopicPartition::new(topic.clone(), index));
                    limit.spend_on_partition(Some(topic))
                })
        });
        if added.is_none() {
            member.partitions.clear();
            group.unreadable_members.push(member.id.clone());
        }
        group.members.push(member);
    }
    group.authorized_operations = wire.i32()?;
    Some(group)
}

fn is_present(wire: &mut Wire) -> Option<bool> {
    wire.i8().map(|marker| marker >= 0)
}

/// Its id, and the topics that it reads.
fn subtopology(wire: &mut Wire) -> Option<(String, Vec<TopicName>)> {
    let topic_info = |wire: &mut Wire| {
        let name = topic_name(wire)?;
        let _partitions = wire.i32()?;
        let _replication_factor = wire.i16()?;
        key_values(wire).map(|()| name)
    };
    let id = wire.string()?.into();
    let mut inputs = wire.list(topic_name)?;
    let _repartition_sinks = wire.list(topic_name)?;
    let _changelogs = wire.structs(topic_info)?;
    inputs.extend(wire.structs(topic_info)?);
    Some((id, inputs))
}

fn key_values(wire: &mut Wire) -> Option<()> {
    wire.structs(|wire| wire.string().and(wire.string()).map(drop))
        .map(drop)
}

/// Subtopology ids, each with task numbers.
type Tasks = Vec<(String, Vec<i32>)>;

/// The member, and its active tasks.
fn streams_member(wire: &mut Wire) -> Option<(GroupMember, Tasks)> {
    let id = wire.string()?.into();
    let _epoch = wire.i32()?;
    let instance_id = wire.string()?.into();
    let _rack = wire.string()?;
    let member = GroupMember {
        id,
        instance_id,
        client_id: wire.string()?.into(),
        host: wire.string()?.into(),
        partitions: BTreeSet::new(),
        topics_hash: None,
    };
    let _topology_epoch = wire.i32()?;
    let _process_id = wire.string()?;
    if is_present(wire)? {
        let _endpoint = (wire.string()?, wire.i16()?, wire.tags()?);
    }
    key_values(wire)?;
    for _offsets_then_end_offsets in 0..2 {
        wire.structs(|wire| wire.string().and(wire.i32()).and(wire.i64()).map(drop))?;
    }
    let active = active_tasks(wire)?;
    let _target = active_tasks(wire)?;
    let _is_classic = wire.i8()?;
    Some((member, active))
}

fn active_tasks(wire: &mut Wire) -> Option<Tasks> {
    let mut tasks = || wire.structs(|wire| Some((wire.string()?.into(), wire.list(Wire::i32)?)));
    let active = tasks()?;
    let _standby = tasks()?;
    let _warmup = tasks()?;
    wire.tags().map(|()| active)
}

/// Version 1 adds the lag to the response, and nothing to the request.
pub struct DescribeShareOffsets(pub DescribeShareGroupOffsetsRequest);

pub struct ShareGroupOffsets {
    pub id: String,
    /// Each with its error code.
    pub partitions: Vec<(TopicPartition, ShareOffset, i16)>,
    pub error_code: i16,
}

impl Api for DescribeShareOffsets {
    const KEY: i16 = 90;
    const NAME: &'static str = "DescribeShareGroupOffsets";
    const VERSIONS: RangeInclusive<i16> = 0..=1;
    type Response = Vec<ShareGroupOffsets>;

    fn is_flexible(_: i16) -> bool {
        true
    }

    fn write(&self, buffer: &mut BytesMut, _: i16) -> anyhow::Result<()> {
        self.0.encode(buffer, 0)
    }

    fn read(body: Bytes, version: i16) -> Result<Decoded<Self::Response>, Malformed> {
        groups(&body, |wire| share_group_offsets(wire, version))
    }
}

fn share_group_offsets(wire: &mut Wire, version: i16) -> Option<ShareGroupOffsets> {
    let id = wire.string()?.into();
    let topics = wire.structs(|wire| {
        let topic = topic_name(wire)?;
        let _topic_id = wire.uuid()?;
        wire.structs(|wire| {
            let partition = TopicPartition::new(topic.clone(), wire.i32()?);
            let start_offset = wire.i64()?;
            let _leader_epoch = wire.i32()?;
            let lag = if version >= 1 {
                known(wire.i64()?)
            } else {
                None
            };
            let error_code = wire.i16()?;
            let _error_message = wire.string()?;
            Some((partition, ShareOffset { start_offset, lag }, error_code))
        })
    })?;
    let error_code = wire.i16()?;
    let _error_message = wire.string()?;
    Some(ShareGroupOffsets {
        id,
        partitions: topics.concat(),
        error_code,
    })
}
