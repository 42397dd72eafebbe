//! Takes in what the session learns of its group's retry topics.

use super::{
    SessionState,
    copies::ReadScope,
    partition::{PartitionState, Status},
};
use crate::{
    groups::own_topics::RetryTopicCheck,
    model::{AclFilter, TopicPartition},
};

impl SessionState {
    /// A partition that is already assigned stays what it was, a retry topic's or not.
    pub fn set_scope(&mut self, scope: ReadScope) {
        self.dispatcher.admission.copies.scope = scope;
    }

    pub fn is_retry_partition(&self, partition: &TopicPartition) -> bool {
        (self.partitions.epoch_of(partition)).is_some_and(|epoch| self.partitions[epoch].is_retry)
    }

    /// Sets which nacked records go to the retry topic. The others wait in place.
    pub fn set_retry_topic_check(&mut self, check: RetryTopicCheck) {
        self.failures.retry_topic = check;
    }

    /// Sets the topics whose records the client may get from a retry topic. Returns whether every
    /// pending record is from one of them.
    pub fn set_readable(&mut self, readable: AclFilter) -> bool {
        let is_blocked = |state: &PartitionState| state.is_retry && state.status == Status::Blocked;
        for epoch in self.partitions.select(is_blocked) {
            (self.partitions).update(epoch, |state, _| state.status = Status::Fetching);
        }
        let pending = (self.partitions.iter()).flat_map(|(_, state)| state.pending.own_records());
        let keeps_all = (pending.filter_map(|pending| pending.origin.as_ref()))
            .all(|origin| readable.admits(&origin.partition.name.topic));
        self.dispatcher.admission.readable = readable;
        keeps_all
    }
}
