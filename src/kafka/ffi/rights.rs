//! Readers of the authorized operations in a description.

use std::ffi::c_int;

use rdkafka::bindings::{self as c, rd_kafka_AclOperation_t as Acl};

use super::{Event, check_borrowed, items, results::only, text};
use crate::{
    kafka::{Error, Fault, Operation, Operations},
    model::TopicName,
};

type ByTopic = Vec<(TopicName, Result<Operations, Error>)>;
type Getter<T> = unsafe extern "C" fn(*const T, *mut usize) -> *const Acl;

impl Event<'_> {
    pub fn cluster_rights(&self) -> Result<Operations, Error> {
        self.outcome()?;
        // SAFETY: the cast gives null for another kind of event, and the event owns the result.
        unsafe {
            let result = c::rd_kafka_event_DescribeCluster_result(self.ptr());
            if result.is_null() {
                return Err(Fault::Retriable.because("Kafka answered another request"));
            }
            Ok(operations(
                result,
                c::rd_kafka_DescribeCluster_result_authorized_operations,
            ))
        }
    }

    pub fn topic_rights(&self) -> Result<ByTopic, Error> {
        let topics = self.results(
            c::rd_kafka_event_DescribeTopics_result,
            c::rd_kafka_DescribeTopics_result_topics,
        )?;
        // SAFETY: each description belongs to the event.
        let read = |&topic| unsafe {
            let rights = check_borrowed(c::rd_kafka_TopicDescription_error(topic))
                .map(|()| operations(topic, c::rd_kafka_TopicDescription_authorized_operations));
            (
                text(c::rd_kafka_TopicDescription_name(topic)).into(),
                rights,
            )
        };
        Ok(topics.iter().map(read).collect())
    }

    pub fn group_rights(&self) -> Result<Operations, Error> {
        let group = only(self.results(
            c::rd_kafka_event_DescribeConsumerGroups_result,
            c::rd_kafka_DescribeConsumerGroups_result_groups,
        )?)?;
        // SAFETY: the description belongs to the event.
        unsafe {
            check_borrowed(c::rd_kafka_ConsumerGroupDescription_error(group))?;
            Ok(operations(
                group,
                c::rd_kafka_ConsumerGroupDescription_authorized_operations,
            ))
        }
    }
}

/// # Safety
/// `description` is valid.
unsafe fn operations<T>(description: *const T, get: Getter<T>) -> Operations {
    let mut count = 0;
    // SAFETY: the description owns the array. It is read as integers, as a newer broker may add
    // some.
    let codes = unsafe {
        let first = get(description, &mut count);
        items(first.cast::<c_int>(), count)
    };
    let known = [
        (Acl::RD_KAFKA_ACL_OPERATION_DESCRIBE, Operation::Describe),
        (Acl::RD_KAFKA_ACL_OPERATION_READ, Operation::Read),
        (Acl::RD_KAFKA_ACL_OPERATION_WRITE, Operation::Write),
        (Acl::RD_KAFKA_ACL_OPERATION_DELETE, Operation::Delete),
        (
            Acl::RD_KAFKA_ACL_OPERATION_DESCRIBE_CONFIGS,
            Operation::DescribeConfigs,
        ),
    ];
    let granted = known
        .into_iter()
        .filter(|(code, _)| codes.contains(&(*code as c_int)));
    granted.map(|(_, operation)| operation).collect()
}
