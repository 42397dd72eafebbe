//! What a queue yields.

use std::{ffi::CStr, marker::PhantomData, ptr};

use bytes::{Bytes, BytesMut};
use rdkafka::bindings::{self as c, rd_kafka_resp_err_t as Code};

use super::{Entry, Queue, check, items, rd_kafka_event_error, text};
use crate::{
    kafka::{Error, Fault},
    model::{Cursor, Header, Record},
};

pub struct Event<'q> {
    raw: *mut c::rd_kafka_event_t,
    queue: PhantomData<&'q Queue>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Record,
    Error,
    Assign,
    Revoke,
    Commit,
    TopicsDescribed,
    Other,
}

/// A record, or why it cannot be read, and where it is.
pub struct Fetched<'e> {
    pub topic: &'e CStr,
    pub partition: i32,
    pub record: Result<Record, Error>,
}

impl Event<'_> {
    /// # Safety
    /// `raw` is null, or an event that is ours to destroy.
    pub(super) unsafe fn adopt(raw: *mut c::rd_kafka_event_t) -> Option<Self> {
        let queue = PhantomData;
        (!raw.is_null()).then(|| Self { raw, queue })
    }

    pub(super) fn ptr(&self) -> *mut c::rd_kafka_event_t {
        self.raw
    }

    pub fn kind(&self) -> EventKind {
        // SAFETY: the event is valid.
        match unsafe { c::rd_kafka_event_type(self.raw) } {
            c::RD_KAFKA_EVENT_FETCH => EventKind::Record,
            c::RD_KAFKA_EVENT_ERROR => EventKind::Error,
            c::RD_KAFKA_EVENT_OFFSET_COMMIT => EventKind::Commit,
            c::RD_KAFKA_EVENT_DESCRIBETOPICS_RESULT => EventKind::TopicsDescribed,
            c::RD_KAFKA_EVENT_REBALANCE
                if self.code() == Code::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS as i32 =>
            {
                EventKind::Assign
            }
            c::RD_KAFKA_EVENT_REBALANCE => EventKind::Revoke,
            _ => EventKind::Other,
        }
    }

    fn code(&self) -> i32 {
        // SAFETY: the event is valid.
        unsafe { rd_kafka_event_error(self.raw) }
    }

    pub fn outcome(&self) -> Result<(), Error> {
        let code = self.code();
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the event is valid, and owns the text.
        let message = unsafe { text(c::rd_kafka_event_error_string(self.raw)) };
        Err(Fault::of(code).because(message))
    }

    /// The partitions of a rebalance or a commit.
    pub fn entries(&self) -> Vec<Entry> {
        // SAFETY: the list is null or belongs to the event.
        unsafe { Entry::read_all(c::rd_kafka_event_topic_partition_list(self.raw)) }
    }

    /// The partition and offset of an error, if it has them.
    pub fn place(&self) -> Option<Entry> {
        // SAFETY: the entry is null or ours to destroy.
        unsafe {
            let raw = c::rd_kafka_event_topic_partition(self.raw);
            if raw.is_null() {
                return None;
            }
            let entry = Entry::read(raw);
            c::rd_kafka_topic_partition_destroy(raw);
            Some(entry)
        }
    }

    /// Copies the record into `arena`, so that it does not pin a whole fetch response.
    pub fn fetched(&self, arena: &mut BytesMut) -> Option<Fetched<'_>> {
        // SAFETY: the message is null or belongs to the event, as do its topic and bytes.
        unsafe {
            let message = c::rd_kafka_event_message_next(self.raw);
            if message.is_null() || (*message).rkt.is_null() {
                return None;
            }
            let epoch = c::rd_kafka_message_leader_epoch(message);
            let timestamp = c::rd_kafka_message_timestamp(message, ptr::null_mut());
            let record = headers(message, arena).map(|headers| Record {
                cursor: Cursor {
                    offset: (*message).offset,
                    leader_epoch: (epoch >= 0).then_some(epoch),
                },
                timestamp_ms: (timestamp != -1).then_some(timestamp),
                key: copy(arena, (*message).key.cast(), (*message).key_len),
                value: copy(arena, (*message).payload.cast(), (*message).len),
                headers,
            });
            Some(Fetched {
                topic: CStr::from_ptr(c::rd_kafka_topic_name((*message).rkt)),
                partition: (*message).partition,
                record,
            })
        }
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { c::rd_kafka_event_destroy(self.raw) }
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
                let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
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
