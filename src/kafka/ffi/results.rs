//! Readers of admin results.

use std::collections::HashMap;

use rdkafka::bindings::{
    self as c, rd_kafka_consumer_group_state_t as State, rd_kafka_consumer_group_type_t as Type,
};

use super::{Entry, Event, check, check_borrowed, items, rd_kafka_ConfigResource_error, text};
use crate::{
    kafka::{Error, Fault, MetadataByTopic, TopicMetadata},
    model::{Broker, GroupDescription, GroupMember, GroupState, ListedGroup, Protocol, TopicId},
};

type Cast = unsafe extern "C" fn(*mut c::rd_kafka_event_t) -> *const c::rd_kafka_event_t;
type Results<T> = unsafe extern "C" fn(*const c::rd_kafka_event_t, *mut usize) -> *mut *const T;

impl Event<'_> {
    /// The items of an admin result, through librdkafka's pair of functions for its kind.
    pub(super) fn results<T>(&self, cast: Cast, results: Results<T>) -> Result<&[*const T], Error> {
        self.outcome()?;
        let mut count = 0;
        // SAFETY: the cast gives null for another kind of event, and the event owns the items.
        unsafe {
            let result = cast(self.ptr());
            if result.is_null() {
                return Err(Fault::Retriable.because("Kafka answered another request"));
            }
            let first = results(result, &mut count);
            Ok(items(first.cast_const(), count))
        }
    }

    pub fn topic_metadata(&self) -> Result<MetadataByTopic, Error> {
        let topics = self.results(
            c::rd_kafka_event_DescribeTopics_result,
            c::rd_kafka_DescribeTopics_result_topics,
        )?;
        // SAFETY: each description belongs to the event.
        let read = |&topic| unsafe {
            (
                text(c::rd_kafka_TopicDescription_name(topic)).into(),
                metadata(topic),
            )
        };
        Ok(topics.iter().map(read).collect())
    }

    /// A setting that has no value is empty. Those that Kafka keeps secret are left out.
    pub fn settings(&self) -> Result<HashMap<String, String>, Error> {
        let resource = only(self.results(
            c::rd_kafka_event_DescribeConfigs_result,
            c::rd_kafka_DescribeConfigs_result_resources,
        )?)?;
        let mut count = 0;
        // SAFETY: the resource and its entries belong to the event.
        unsafe {
            check(rd_kafka_ConfigResource_error(resource))?;
            let first = c::rd_kafka_ConfigResource_configs(resource, &mut count);
            let entries = items(first.cast_const(), count).iter();
            let shown = entries.filter(|&&entry| c::rd_kafka_ConfigEntry_is_sensitive(entry) == 0);
            let read = |&entry| {
                let name = text(c::rd_kafka_ConfigEntry_name(entry));
                (
                    name.into(),
                    text(c::rd_kafka_ConfigEntry_value(entry)).into(),
                )
            };
            Ok(shown.map(read).collect())
        }
    }

    pub fn listed_offsets(&self) -> Result<Vec<Entry>, Error> {
        let infos = self.results(
            c::rd_kafka_event_ListOffsets_result,
            c::rd_kafka_ListOffsets_result_infos,
        )?;
        // SAFETY: each item belongs to the event, and holds a partition.
        let read =
            |&info| unsafe { Entry::read(c::rd_kafka_ListOffsetsResultInfo_topic_partition(info)) };
        Ok(infos.iter().map(read).collect())
    }

    pub fn group_offsets(&self) -> Result<Vec<Entry>, Error> {
        self.group_entries(
            c::rd_kafka_event_ListConsumerGroupOffsets_result,
            c::rd_kafka_ListConsumerGroupOffsets_result_groups,
        )
    }

    pub fn offsets_set(&self) -> Result<Vec<Entry>, Error> {
        self.group_entries(
            c::rd_kafka_event_AlterConsumerGroupOffsets_result,
            c::rd_kafka_AlterConsumerGroupOffsets_result_groups,
        )
    }

    pub fn offsets_deleted(&self) -> Result<Vec<Entry>, Error> {
        self.group_entries(
            c::rd_kafka_event_DeleteConsumerGroupOffsets_result,
            c::rd_kafka_DeleteConsumerGroupOffsets_result_groups,
        )
    }

    pub fn group_deleted(&self) -> Result<(), Error> {
        let cast = c::rd_kafka_event_DeleteGroups_result;
        (self.group_entries(cast, c::rd_kafka_DeleteGroups_result_groups)).map(drop)
    }

    fn group_entries(
        &self,
        cast: Cast,
        results: Results<c::rd_kafka_group_result_t>,
    ) -> Result<Vec<Entry>, Error> {
        let group = only(self.results(cast, results)?)?;
        // SAFETY: the group's result belongs to the event.
        unsafe {
            check_borrowed(c::rd_kafka_group_result_error(group))?;
            Ok(Entry::read_all(c::rd_kafka_group_result_partitions(group)))
        }
    }

    /// The groups, and an error for each broker that did not list its own.
    pub fn listed_groups(&self) -> Result<(Vec<ListedGroup>, Vec<Error>), Error> {
        let cast = c::rd_kafka_event_ListConsumerGroups_result;
        let groups = self.results(cast, c::rd_kafka_ListConsumerGroups_result_valid)?;
        let errors = self.results(cast, c::rd_kafka_ListConsumerGroups_result_errors)?;
        // SAFETY: each listing belongs to the event.
        let group = |&group| unsafe {
            let protocol = protocol(c::rd_kafka_ConsumerGroupListing_type(group));
            ListedGroup {
                id: text(c::rd_kafka_ConsumerGroupListing_group_id(group)).into_owned(),
                state: state(c::rd_kafka_ConsumerGroupListing_state(group), protocol),
                protocol,
            }
        };
        // SAFETY: each error belongs to the event.
        let error = |&error| unsafe { check_borrowed(error) }.err();
        Ok((
            groups.iter().map(group).collect(),
            errors.iter().filter_map(error).collect(),
        ))
    }

    pub fn group_description(&self) -> Result<GroupDescription, Error> {
        let group = only(self.results(
            c::rd_kafka_event_DescribeConsumerGroups_result,
            c::rd_kafka_DescribeConsumerGroups_result_groups,
        )?)?;
        // SAFETY: the description belongs to the event, and every index is below the count.
        unsafe {
            check_borrowed(c::rd_kafka_ConsumerGroupDescription_error(group))?;
            let members = (0..c::rd_kafka_ConsumerGroupDescription_member_count(group))
                .map(|at| member(c::rd_kafka_ConsumerGroupDescription_member(group, at)));
            let protocol = protocol(c::rd_kafka_ConsumerGroupDescription_type(group));
            let assignor = c::rd_kafka_ConsumerGroupDescription_partition_assignor(group);
            Ok(GroupDescription {
                state: state(c::rd_kafka_ConsumerGroupDescription_state(group), protocol),
                protocol,
                assignor: text(assignor).into_owned(),
                members: members.collect(),
                coordinator: (c::rd_kafka_ConsumerGroupDescription_coordinator(group).as_ref())
                    .map(|node| c::rd_kafka_Node_id(node)),
            })
        }
    }
}

/// # Safety
/// `topic` is valid.
unsafe fn metadata(topic: *const c::rd_kafka_TopicDescription_t) -> Result<TopicMetadata, Error> {
    let mut count = 0;
    // SAFETY: a valid description owns its id, its partitions and their leaders.
    unsafe {
        check_borrowed(c::rd_kafka_TopicDescription_error(topic))?;
        let id = c::rd_kafka_TopicDescription_topic_id(topic);
        let high = u128::from(c::rd_kafka_Uuid_most_significant_bits(id).cast_unsigned());
        let low = u128::from(c::rd_kafka_Uuid_least_significant_bits(id).cast_unsigned());
        let first = c::rd_kafka_TopicDescription_partitions(topic, &mut count);
        let mut partitions = items(first.cast_const(), count).to_vec();
        partitions.sort_by_key(|&partition| c::rd_kafka_TopicPartitionInfo_partition(partition));
        let leader = |partition| {
            let node = c::rd_kafka_TopicPartitionInfo_leader(partition).as_ref()?;
            let id = c::rd_kafka_Node_id(node);
            let host = text(c::rd_kafka_Node_host(node));
            let address = format!("{host}:{}", c::rd_kafka_Node_port(node));
            (id >= 0 && !host.is_empty()).then_some(Broker { id, address })
        };
        Ok(TopicMetadata {
            id: TopicId::new(high << 64 | low),
            leaders: partitions.into_iter().map(leader).collect(),
        })
    }
}

/// # Safety
/// `member` is valid.
unsafe fn member(member: *const c::rd_kafka_MemberDescription_t) -> GroupMember {
    // SAFETY: a valid member owns its texts and its assignment.
    unsafe {
        let assignment = c::rd_kafka_MemberDescription_assignment(member);
        let held = Entry::read_all(c::rd_kafka_MemberAssignment_partitions(assignment));
        GroupMember {
            id: text(c::rd_kafka_MemberDescription_consumer_id(member)).into(),
            instance_id: text(c::rd_kafka_MemberDescription_group_instance_id(member)).into(),
            client_id: text(c::rd_kafka_MemberDescription_client_id(member)).into(),
            host: text(c::rd_kafka_MemberDescription_host(member)).into(),
            partitions: held.into_iter().map(|entry| entry.partition).collect(),
        }
    }
}

/// A broker that names no type has only classic groups.
fn protocol(kind: Type) -> Protocol {
    match kind {
        Type::RD_KAFKA_CONSUMER_GROUP_TYPE_CONSUMER => Protocol::Consumer,
        _ => Protocol::Classic,
    }
}

pub(super) fn state(state: State, protocol: Protocol) -> GroupState {
    match state {
        State::RD_KAFKA_CONSUMER_GROUP_STATE_STABLE => GroupState::Stable,
        State::RD_KAFKA_CONSUMER_GROUP_STATE_EMPTY => GroupState::Empty,
        State::RD_KAFKA_CONSUMER_GROUP_STATE_DEAD => GroupState::Dead,
        // librdkafka has no names for KIP-848's Assigning and Reconciling.
        State::RD_KAFKA_CONSUMER_GROUP_STATE_UNKNOWN if protocol == Protocol::Classic => {
            GroupState::Unknown
        }
        _ => GroupState::Rebalancing,
    }
}

pub(super) fn only<T>(results: &[*const T]) -> Result<*const T, Error> {
    let missing = || Fault::Retriable.because("Kafka's answer was empty");
    results.first().copied().ok_or_else(missing)
}
