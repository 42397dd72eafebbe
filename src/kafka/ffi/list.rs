//! librdkafka's lists of partitions.

use std::{ffi::c_int, ptr};

use rdkafka::bindings as c;

use super::{c_string, check, text};
use crate::{
    kafka::Error,
    model::{FetchPosition, StoredOffset, TopicPartition},
};

pub struct List(*mut c::rd_kafka_topic_partition_list_t);

impl List {
    /// Builds a list of partitions, each with an offset and commit metadata.
    pub fn new<'a>(
        entries: impl IntoIterator<Item = (&'a TopicPartition, FetchPosition, &'a [u8])>,
    ) -> Result<Self, Error> {
        // SAFETY: a plain constructor, which aborts rather than return null.
        let list = Self(unsafe { c::rd_kafka_topic_partition_list_new(0) });
        for (partition, position, metadata) in entries {
            let topic = c_string(&partition.topic)?;
            // SAFETY: the list copies the name, and frees metadata from its own allocator. The
            // entry is valid until the next is added.
            unsafe {
                let entry =
                    c::rd_kafka_topic_partition_list_add(list.0, topic.as_ptr(), partition.index);
                (*entry).offset = position.offset;
                if let Some(epoch) = position.leader_epoch {
                    c::rd_kafka_topic_partition_set_leader_epoch(entry, epoch);
                }
                if !metadata.is_empty() {
                    let copy = c::rd_kafka_mem_malloc(ptr::null_mut(), metadata.len());
                    ptr::copy_nonoverlapping(metadata.as_ptr(), copy.cast(), metadata.len());
                    (*entry).metadata = copy;
                    (*entry).metadata_size = metadata.len();
                }
            }
        }
        Ok(list)
    }

    pub fn of<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Result<Self, Error> {
        let none = FetchPosition::at(c::RD_KAFKA_OFFSET_INVALID.into());
        Self::new(
            partitions
                .into_iter()
                .map(|partition| (partition, none, &[][..])),
        )
    }

    pub fn to_commit(offsets: &[(TopicPartition, StoredOffset)]) -> Result<Self, Error> {
        Self::new(
            offsets
                .iter()
                .map(|(partition, stored)| (partition, stored.position, &stored.metadata[..])),
        )
    }

    pub(super) fn ptr(&self) -> *mut c::rd_kafka_topic_partition_list_t {
        self.0
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { c::rd_kafka_topic_partition_list_destroy(self.0) }
    }
}

/// A partition of a list, and its outcome.
pub type Entry = (TopicPartition, Result<(), Error>);

/// # Safety
/// `list` is null or valid.
pub(super) unsafe fn entries(list: *const c::rd_kafka_topic_partition_list_t) -> Vec<Entry> {
    // SAFETY: a valid list has `cnt` entries, each of which owns its name.
    unsafe {
        let read = |index| {
            let entry = (*list).elems.add(index);
            let partition = TopicPartition::new(text((*entry).topic), (*entry).partition);
            (
                partition,
                check((&raw const (*entry).err).cast::<c_int>().read()),
            )
        };
        (0..list.as_ref().map_or(0, |list| list.cnt as usize))
            .map(read)
            .collect()
    }
}
