//! Admin requests, and readers of their results.

use std::{ptr, time::Duration};

use itertools::Itertools;
use rdkafka::bindings::{
    self as c, rd_kafka_IsolationLevel_t as Level, rd_kafka_admin_op_t as Op,
    rd_kafka_consumer_group_state_t as State, rd_kafka_consumer_group_type_t as Protocol,
};

use super::{
    Entry, Event, Handle, List, Queue, c_string, check, check_borrowed, check_owned,
    handle::millis, items, text,
};
use crate::{
    kafka::{Error, Fault},
    model::{
        Cursor, GroupDescription, GroupState, Isolation, Partition, Position, StoredOffset,
        TopicId, TopicName,
    },
};

#[derive(Debug)]
pub enum Request {
    DescribeTopics {
        /// No name may repeat.
        names: Vec<TopicName>,
        broker: Option<i32>,
    },
    ListOffsets {
        /// No partition may repeat.
        partitions: Vec<Partition>,
        position: Position,
        isolation: Isolation,
    },
    BrokerSettings(i32),
    DescribeGroup(String),
    /// `None` asks for every partition.
    GroupOffsets(String, Option<Vec<Partition>>),
    SetGroupOffsets(String, Vec<(Partition, StoredOffset)>),
}

impl Request {
    /// Brings what a handle knows of these topics up to date, if there are any.
    pub fn refresh<'a>(topics: impl IntoIterator<Item = &'a TopicName>) -> Option<Self> {
        let names: Vec<_> = topics.into_iter().unique().cloned().collect();
        let broker = None;
        (!names.is_empty()).then_some(Self::DescribeTopics { names, broker })
    }

    /// librdkafka aborts the process if such a request times out while its coordinator is away.
    /// So these get its longest timeout, and the caller drops the handle when it stops waiting.
    pub fn goes_to_coordinator(&self) -> bool {
        matches!(
            self,
            Self::DescribeGroup(_) | Self::GroupOffsets(..) | Self::SetGroupOffsets(..)
        )
    }

    /// The result arrives in `queue`.
    pub fn send(&self, handle: &Handle, queue: &Queue, patience: Duration) -> Result<(), Error> {
        const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
        let timeout = if self.goes_to_coordinator() {
            LONGEST_TIMEOUT
        } else {
            patience
        };
        let options = Options::new(handle, timeout)?;
        let (rk, options, queue) = (handle.ptr(), options.0, queue.ptr());
        // SAFETY: every argument is valid for the call, which copies what it keeps.
        unsafe {
            match self {
                Self::DescribeTopics { names, broker } => {
                    if let Some(broker) = broker.filter(|&id| id >= 0) {
                        let none = ptr::null_mut();
                        check(
                            c::rd_kafka_AdminOptions_set_broker(options, broker, none, 0) as i32,
                        )?;
                    }
                    let names = names.iter().map(|name| c_string(name));
                    let names = names.collect::<Result<Vec<_>, _>>()?;
                    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
                    let topics = c::rd_kafka_TopicCollection_of_topic_names(
                        pointers.as_mut_ptr(),
                        pointers.len(),
                    );
                    c::rd_kafka_DescribeTopics(rk, topics, options, queue);
                    c::rd_kafka_TopicCollection_destroy(topics);
                }
                Self::ListOffsets {
                    partitions,
                    position,
                    isolation,
                } => {
                    let level = match isolation {
                        Isolation::ReadCommitted => Level::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED,
                        Isolation::ReadUncommitted => {
                            Level::RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED
                        }
                    };
                    check_owned(c::rd_kafka_AdminOptions_set_isolation_level(options, level))?;
                    let spec = Cursor::at(match position {
                        Position::Earliest => c::RD_KAFKA_OFFSET_BEGINNING.into(),
                        Position::Latest => c::RD_KAFKA_OFFSET_END.into(),
                        Position::Time(millis) => (*millis).max(0),
                    });
                    let list = List::at(partitions.iter().map(|partition| (partition, spec)))?;
                    c::rd_kafka_ListOffsets(rk, list.ptr(), options, queue);
                }
                Self::BrokerSettings(broker) => {
                    let kind = c::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_BROKER;
                    let name = c_string(&broker.to_string())?;
                    let mut resource = c::rd_kafka_ConfigResource_new(kind, name.as_ptr());
                    c::rd_kafka_DescribeConfigs(rk, &mut resource, 1, options, queue);
                    c::rd_kafka_ConfigResource_destroy(resource);
                }
                Self::DescribeGroup(group) => {
                    let group = c_string(group)?;
                    c::rd_kafka_DescribeConsumerGroups(rk, &mut group.as_ptr(), 1, options, queue);
                }
                Self::GroupOffsets(group, partitions) => {
                    let stable = c::rd_kafka_AdminOptions_set_require_stable_offsets(options, 1);
                    check_owned(stable)?;
                    let (group, list) = (c_string(group)?, partitions.as_ref().map(List::of));
                    let list = list.transpose()?;
                    let list = list.as_ref().map_or(ptr::null_mut(), List::ptr);
                    let mut request =
                        c::rd_kafka_ListConsumerGroupOffsets_new(group.as_ptr(), list);
                    c::rd_kafka_ListConsumerGroupOffsets(rk, &mut request, 1, options, queue);
                    c::rd_kafka_ListConsumerGroupOffsets_destroy(request);
                }
                Self::SetGroupOffsets(group, offsets) => {
                    let (group, list) = (c_string(group)?, List::to_commit(offsets)?);
                    let mut request =
                        c::rd_kafka_AlterConsumerGroupOffsets_new(group.as_ptr(), list.ptr());
                    c::rd_kafka_AlterConsumerGroupOffsets(rk, &mut request, 1, options, queue);
                    c::rd_kafka_AlterConsumerGroupOffsets_destroy(request);
                }
            }
        }
        Ok(())
    }
}

struct Options(*mut c::rd_kafka_AdminOptions_t);

impl Options {
    fn new(handle: &Handle, timeout: Duration) -> Result<Self, Error> {
        // SAFETY: the handle is valid, and options for any request are never null.
        unsafe {
            let any = Op::RD_KAFKA_ADMIN_OP_ANY;
            let options = Self(c::rd_kafka_AdminOptions_new(handle.ptr(), any));
            let (timeout, none) = (millis(timeout), ptr::null_mut());
            check(
                c::rd_kafka_AdminOptions_set_request_timeout(options.0, timeout, none, 0) as i32,
            )?;
            Ok(options)
        }
    }
}

impl Drop for Options {
    fn drop(&mut self) {
        // SAFETY: we own them.
        unsafe { c::rd_kafka_AdminOptions_destroy(self.0) }
    }
}

type Cast = unsafe extern "C" fn(*mut c::rd_kafka_event_t) -> *const c::rd_kafka_event_t;
type Results<T> = unsafe extern "C" fn(*const c::rd_kafka_event_t, *mut usize) -> *mut *const T;

impl Event<'_> {
    /// The items of an admin result, through librdkafka's pair of functions for its kind.
    fn results<T>(&self, cast: Cast, results: Results<T>) -> Result<&[*const T], Error> {
        self.outcome()?;
        let mut count = 0;
        // SAFETY: the cast gives null for another kind of event, and the event owns the items.
        unsafe {
            let result = cast(self.ptr());
            if result.is_null() {
                return Err(Fault::Passing.because("Kafka answered another request"));
            }
            let first = results(result, &mut count);
            Ok(items(first.cast_const(), count))
        }
    }

    /// The id of each topic that could be described.
    pub fn topic_ids(&self) -> Result<Vec<(TopicName, Option<TopicId>)>, Error> {
        let topics = self.results(
            c::rd_kafka_event_DescribeTopics_result,
            c::rd_kafka_DescribeTopics_result_topics,
        )?;
        // SAFETY: each description belongs to the event, and holds an id.
        let read = |&topic| unsafe {
            check_borrowed(c::rd_kafka_TopicDescription_error(topic)).ok()?;
            let id = c::rd_kafka_TopicDescription_topic_id(topic);
            let high = u128::from(c::rd_kafka_Uuid_most_significant_bits(id).cast_unsigned());
            let low = u128::from(c::rd_kafka_Uuid_least_significant_bits(id).cast_unsigned());
            let name = text(c::rd_kafka_TopicDescription_name(topic));
            Some((name.into(), TopicId::new(high << 64 | low)))
        };
        Ok(topics.iter().filter_map(read).collect())
    }

    /// Empty for a setting that has no value. `None` if Kafka does not show it.
    pub fn setting(&self, name: &str) -> Result<Option<String>, Error> {
        let resource = only(self.results(
            c::rd_kafka_event_DescribeConfigs_result,
            c::rd_kafka_DescribeConfigs_result_resources,
        )?)?;
        let mut count = 0;
        // SAFETY: the resource and its entries belong to the event.
        unsafe {
            let first = c::rd_kafka_ConfigResource_configs(resource, &mut count);
            let mut entries = items(first.cast_const(), count).iter();
            let entry = entries.find(|&&it| text(c::rd_kafka_ConfigEntry_name(it)) == name);
            let shown = entry.filter(|&&it| c::rd_kafka_ConfigEntry_is_sensitive(it) == 0);
            Ok(shown.map(|&it| text(c::rd_kafka_ConfigEntry_value(it)).into_owned()))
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

    pub fn group_description(&self) -> Result<GroupDescription, Error> {
        let group = only(self.results(
            c::rd_kafka_event_DescribeConsumerGroups_result,
            c::rd_kafka_DescribeConsumerGroups_result_groups,
        )?)?;
        // SAFETY: the description belongs to the event, and every index is below the count.
        unsafe {
            check_borrowed(c::rd_kafka_ConsumerGroupDescription_error(group))?;
            let members = (0..c::rd_kafka_ConsumerGroupDescription_member_count(group)).map(|at| {
                let member = c::rd_kafka_ConsumerGroupDescription_member(group, at);
                let assignment = c::rd_kafka_MemberDescription_assignment(member);
                let held = Entry::read_all(c::rd_kafka_MemberAssignment_partitions(assignment));
                (
                    text(c::rd_kafka_MemberDescription_consumer_id(member)).into_owned(),
                    held.into_iter().map(|entry| entry.partition).collect(),
                )
            });
            Ok(GroupDescription {
                state: match c::rd_kafka_ConsumerGroupDescription_state(group) {
                    State::RD_KAFKA_CONSUMER_GROUP_STATE_STABLE => GroupState::Stable,
                    State::RD_KAFKA_CONSUMER_GROUP_STATE_EMPTY
                    | State::RD_KAFKA_CONSUMER_GROUP_STATE_DEAD => GroupState::Vacant,
                    _ => GroupState::Rebalancing,
                },
                broker_assigns: c::rd_kafka_ConsumerGroupDescription_type(group)
                    == Protocol::RD_KAFKA_CONSUMER_GROUP_TYPE_CONSUMER,
                assignor: text(c::rd_kafka_ConsumerGroupDescription_partition_assignor(
                    group,
                ))
                .into_owned(),
                members: members.collect(),
                coordinator: (c::rd_kafka_ConsumerGroupDescription_coordinator(group).as_ref())
                    .map(|node| c::rd_kafka_Node_id(node)),
            })
        }
    }
}

fn only<T>(results: &[*const T]) -> Result<*const T, Error> {
    let missing = || Fault::Passing.because("Kafka's answer was empty");
    results.first().copied().ok_or_else(missing)
}
