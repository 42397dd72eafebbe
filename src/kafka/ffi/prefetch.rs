//! What a reader has fetched. It is taken in batches, since each single poll reads the clock twice.

use std::{collections::VecDeque, ffi::CStr, ptr};

use bytes::{Bytes, BytesMut};
use rdkafka::bindings::{self as c, rd_kafka_resp_err_t as Code};

use super::{Queue, check, items, text};
use crate::{
    kafka::{Error, Fault},
    model::{FetchPosition, Header, Record, TopicPartition},
};

const BATCH: usize = 64;

/// A handle's consumer queue, to which no request may send its result: librdkafka would abort.
pub struct Prefetch {
    // Declared first, so that they are dropped while the queue keeps their handle.
    taken: VecDeque<Message>,
    queue: Queue,
}

/// News of one partition.
pub struct Message(*mut c::rd_kafka_message_t);

// SAFETY: a message belongs to whoever took it, and its references are counted atomically.
unsafe impl Send for Message {}
// SAFETY: only `Message::fetched` writes to it, and that needs it alone.
unsafe impl Sync for Message {}

pub enum Fetched {
    Record(Record),
    Unreadable(Error),
    /// With the offset that it concerns.
    Error(Error, i64),
}

impl Prefetch {
    pub(super) fn new(queue: Queue) -> Self {
        let taken = VecDeque::new();
        Self { taken, queue }
    }

    pub fn is_empty(&self) -> bool {
        self.taken.is_empty() && self.queue.is_empty()
    }

    /// Call it for partitions that are stopped or moved.
    pub fn forget(&mut self, is_stale: impl Fn(&TopicPartition) -> bool) {
        self.taken.retain(|message| !is_stale(&message.partition()));
    }

    /// Gives the next message to `read`, unless there is none.
    pub fn next<T>(&mut self, read: impl FnOnce(&mut Message) -> T) -> Option<T> {
        while self.taken.is_empty() {
            let mut batch = [ptr::null_mut(); BATCH];
            // SAFETY: the queue is valid, and the array has the size that is given.
            let count = unsafe {
                c::rd_kafka_consume_batch_queue(self.queue.ptr(), 0, batch.as_mut_ptr(), BATCH)
            };
            let count = usize::try_from(count).ok().filter(|&count| count > 0)?;
            let messages = batch[..count].iter().map(|&raw| Message(raw));
            // An error without a topic is about the group, which a reader does not use.
            // SAFETY: each message is valid, and ours.
            (self.taken).extend(messages.filter(|message| unsafe { !(*message.0).rkt.is_null() }));
        }
        self.taken.pop_front().as_mut().map(read)
    }
}

impl Message {
    fn place(&self) -> (&CStr, i32) {
        // SAFETY: the message is valid, and keeps its topic.
        unsafe {
            let topic = CStr::from_ptr(c::rd_kafka_topic_name((*self.0).rkt));
            (topic, (*self.0).partition)
        }
    }

    pub fn partition(&self) -> TopicPartition {
        let (topic, index) = self.place();
        TopicPartition::new(topic.to_string_lossy(), index)
    }

    pub fn is_of(&self, partition: &TopicPartition) -> bool {
        let (topic, index) = self.place();
        index == partition.index && topic.to_bytes() == partition.topic.as_bytes()
    }

    /// Copies a record into `arena`, so that it does not pin a whole fetch response.
    pub fn fetched(&mut self, arena: &mut BytesMut) -> Fetched {
        let message = self.0;
        // SAFETY: the message is valid, and owns its bytes and its text. Its code is read as an
        // integer, since the bindings' enum may lack it.
        unsafe {
            let code = *(&raw const (*message).err).cast();
            let offset = (*message).offset;
            if code != 0 {
                let words = text(c::rd_kafka_message_errstr(message));
                return Fetched::Error(Fault::of(code).because(words), offset);
            }
            let epoch = c::rd_kafka_message_leader_epoch(message);
            let timestamp = c::rd_kafka_message_timestamp(message, ptr::null_mut());
            match headers(message, arena) {
                Ok(headers) => Fetched::Record(Record {
                    position: FetchPosition {
                        offset,
                        leader_epoch: (epoch >= 0).then_some(epoch),
                    },
                    timestamp_ms: (timestamp != -1).then_some(timestamp),
                    key: copy(arena, (*message).key.cast(), (*message).key_len),
                    value: copy(arena, (*message).payload.cast(), (*message).len),
                    headers,
                }),
                Err(error) => Fetched::Unreadable(error),
            }
        }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { c::rd_kafka_message_destroy(self.0) }
    }
}

/// # Safety
/// `message` is valid.
unsafe fn headers(
    message: *const c::rd_kafka_message_t,
    arena: &mut BytesMut,
) -> Result<Vec<Header>, Error> {
    let mut raw = ptr::null_mut();
    // SAFETY: the headers belong to the message, and every index is below their count.
    unsafe {
        match c::rd_kafka_message_headers(message, &mut raw) {
            Code::RD_KAFKA_RESP_ERR__NOENT => return Ok(Vec::new()),
            code => check(code as i32)?,
        }
        (0..c::rd_kafka_header_cnt(raw))
            .map(|index| {
                let mut name = ptr::null();
                let mut value = ptr::null();
                let mut size = 0;
                let code = c::rd_kafka_header_get_all(raw, index, &mut name, &mut value, &mut size);
                check(code as i32)?;
                Ok(Header {
                    key: text(name).into_owned(),
                    value: copy(arena, value.cast(), size),
                })
            })
            .collect()
    }
}

/// # Safety
/// `bytes` is null or points at `len` bytes.
unsafe fn copy(arena: &mut BytesMut, bytes: *const u8, len: usize) -> Option<Bytes> {
    const CHUNK: usize = 32 * 1024;
    if bytes.is_null() {
        return None;
    }
    // SAFETY: as required of the caller.
    let bytes = unsafe { items(bytes, len) };
    if len > CHUNK / 4 {
        return Some(Bytes::copy_from_slice(bytes));
    }
    if arena.capacity() < len {
        *arena = BytesMut::with_capacity(CHUNK);
    }
    arena.extend_from_slice(bytes);
    Some(arena.split().freeze())
}
