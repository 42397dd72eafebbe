//! Admin requests.

use std::{ptr, time::Duration};

use itertools::Itertools;
use rdkafka::bindings::{
    self as c, rd_kafka_IsolationLevel_t as Level, rd_kafka_ResourceType_t as Resource,
    rd_kafka_admin_op_t as Op,
};

use super::{Handle, List, Queue, c_string, check, check_owned, handle::millis};
use crate::{
    kafka::Error,
    model::{FetchPosition, Isolation, OffsetSpec, StoredOffset, TopicName, TopicPartition},
};

#[derive(Debug)]
pub enum Request {
    /// No name may repeat.
    DescribeTopics(Vec<TopicName>),
    ListOffsets {
        /// No partition may repeat.
        partitions: Vec<TopicPartition>,
        offset_spec: OffsetSpec,
        isolation: Isolation,
    },
    BrokerSettings(i32),
    TopicSettings(TopicName),
    DescribeCluster,
    /// A description, with what the account may do to the thing described.
    WithRights(Box<Self>),
    ListGroups,
    DescribeGroup(String),
    GroupOffsets {
        group: String,
        /// `None` asks for every partition.
        partitions: Option<Vec<TopicPartition>>,
        /// Fail rather than pass over a commit in an open transaction.
        stable: bool,
    },
    SetGroupOffsets(String, Vec<(TopicPartition, StoredOffset)>),
    DeleteGroupOffsets(String, Vec<TopicPartition>),
    DeleteGroup(String),
}

impl Request {
    /// Brings what a handle knows of these topics up to date, if there are any.
    pub fn refresh<'a>(topics: impl IntoIterator<Item = &'a TopicName>) -> Option<Self> {
        let names: Vec<_> = topics.into_iter().unique().cloned().collect();
        (!names.is_empty()).then_some(Self::DescribeTopics(names))
    }

    /// The group to whose coordinator it goes.
    pub fn group(&self) -> Option<&str> {
        match self {
            Self::DescribeGroup(group)
            | Self::GroupOffsets { group, .. }
            | Self::SetGroupOffsets(group, _)
            | Self::DeleteGroupOffsets(group, _)
            | Self::DeleteGroup(group) => Some(group),
            Self::WithRights(description) => description.group(),
            _ => None,
        }
    }

    pub fn writes(&self) -> bool {
        use Request::{DeleteGroup, DeleteGroupOffsets, SetGroupOffsets};
        matches!(
            self,
            SetGroupOffsets(..) | DeleteGroupOffsets(..) | DeleteGroup(_)
        )
    }

    /// The result arrives in `queue`.
    pub fn send(&self, handle: &Handle, queue: &Queue, time_limit: Duration) -> Result<(), Error> {
        self.send_to(None, handle, queue, time_limit)
    }

    pub fn send_to(
        &self,
        broker: Option<i32>,
        handle: &Handle,
        queue: &Queue,
        time_limit: Duration,
    ) -> Result<(), Error> {
        const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
        // librdkafka aborts the process if a group's request times out while its coordinator is
        // away. So these get its longest timeout, and the caller drops the handle when it gives up.
        let timeout = self.group().map_or(time_limit, |_| LONGEST_TIMEOUT);
        let options = Options::new(handle, timeout)?;
        let rk = handle.ptr();
        let options = options.0;
        let queue = queue.ptr();
        // SAFETY: every argument is valid for the call, which copies what it keeps.
        unsafe {
            if let Some(broker) = broker.filter(|&id| id >= 0) {
                let none = ptr::null_mut();
                check(c::rd_kafka_AdminOptions_set_broker(options, broker, none, 0) as i32)?;
            }
            let describe_configs = |kind, name: &str| {
                let mut resource = c::rd_kafka_ConfigResource_new(kind, c_string(name)?.as_ptr());
                c::rd_kafka_DescribeConfigs(rk, &mut resource, 1, options, queue);
                c::rd_kafka_ConfigResource_destroy(resource);
                Ok::<(), Error>(())
            };
            let mut request = self;
            while let Self::WithRights(description) = request {
                check_owned(c::rd_kafka_AdminOptions_set_include_authorized_operations(
                    options, 1,
                ))?;
                request = description;
            }
            match request {
                Self::WithRights(_) => {}
                Self::DescribeCluster => c::rd_kafka_DescribeCluster(rk, options, queue),
                Self::DescribeTopics(names) => {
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
                    offset_spec,
                    isolation,
                } => {
                    let level = match isolation {
                        Isolation::ReadCommitted => Level::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED,
                        Isolation::ReadUncommitted => {
                            Level::RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED
                        }
                    };
                    check_owned(c::rd_kafka_AdminOptions_set_isolation_level(options, level))?;
                    let spec = FetchPosition::at(match offset_spec {
                        OffsetSpec::Earliest => c::RD_KAFKA_OFFSET_BEGINNING.into(),
                        OffsetSpec::Latest => c::RD_KAFKA_OFFSET_END.into(),
                        OffsetSpec::Time(millis) => (*millis).max(0),
                    });
                    let list = List::at(partitions.iter().map(|partition| (partition, spec)))?;
                    c::rd_kafka_ListOffsets(rk, list.ptr(), options, queue);
                }
                Self::BrokerSettings(broker) => {
                    describe_configs(Resource::RD_KAFKA_RESOURCE_BROKER, &broker.to_string())?;
                }
                Self::TopicSettings(topic) => {
                    describe_configs(Resource::RD_KAFKA_RESOURCE_TOPIC, topic)?;
                }
                Self::ListGroups => c::rd_kafka_ListConsumerGroups(rk, options, queue),
                Self::DescribeGroup(group) => {
                    let group = c_string(group)?;
                    c::rd_kafka_DescribeConsumerGroups(rk, &mut group.as_ptr(), 1, options, queue);
                }
                Self::GroupOffsets {
                    group,
                    partitions,
                    stable,
                } => {
                    let stable = (*stable).into();
                    check_owned(c::rd_kafka_AdminOptions_set_require_stable_offsets(
                        options, stable,
                    ))?;
                    let group = c_string(group)?;
                    let list = partitions.as_ref().map(List::of);
                    let list = list.transpose()?;
                    let list = list.as_ref().map_or(ptr::null_mut(), List::ptr);
                    let mut request =
                        c::rd_kafka_ListConsumerGroupOffsets_new(group.as_ptr(), list);
                    c::rd_kafka_ListConsumerGroupOffsets(rk, &mut request, 1, options, queue);
                    c::rd_kafka_ListConsumerGroupOffsets_destroy(request);
                }
                Self::SetGroupOffsets(group, offsets) => {
                    let group = c_string(group)?;
                    let list = List::to_commit(offsets)?;
                    let mut request =
                        c::rd_kafka_AlterConsumerGroupOffsets_new(group.as_ptr(), list.ptr());
                    c::rd_kafka_AlterConsumerGroupOffsets(rk, &mut request, 1, options, queue);
                    c::rd_kafka_AlterConsumerGroupOffsets_destroy(request);
                }
                Self::DeleteGroupOffsets(group, partitions) => {
                    let group = c_string(group)?;
                    let list = List::of(partitions)?;
                    let mut request =
                        c::rd_kafka_DeleteConsumerGroupOffsets_new(group.as_ptr(), list.ptr());
                    c::rd_kafka_DeleteConsumerGroupOffsets(rk, &mut request, 1, options, queue);
                    c::rd_kafka_DeleteConsumerGroupOffsets_destroy(request);
                }
                Self::DeleteGroup(group) => {
                    let mut request = c::rd_kafka_DeleteGroup_new(c_string(group)?.as_ptr());
                    c::rd_kafka_DeleteGroups(rk, &mut request, 1, options, queue);
                    c::rd_kafka_DeleteGroup_destroy(request);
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
            let timeout = millis(timeout);
            let none = ptr::null_mut();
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
