//! What a queue yields.

use std::marker::PhantomData;

use rdkafka::bindings::{self as c, rd_kafka_resp_err_t as Code};

use super::{Entry, Queue, list, rd_kafka_event_error, text};
use crate::kafka::Error;

pub struct Event<'q> {
    raw: *mut c::rd_kafka_event_t,
    queue: PhantomData<&'q Queue>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Error,
    Assign,
    Revoke,
    Commit,
    Other,
}

impl Event<'_> {
    /// # Safety
    /// `raw` is null, or an event that is ours to destroy.
    pub(super) unsafe fn adopt(raw: *mut c::rd_kafka_event_t) -> Option<Self> {
        let queue = PhantomData;
        (!raw.is_null()).then(|| Self { raw, queue })
    }

    pub fn kind(&self) -> EventKind {
        // SAFETY: the event is valid.
        match unsafe { c::rd_kafka_event_type(self.raw) } {
            c::RD_KAFKA_EVENT_ERROR => EventKind::Error,
            c::RD_KAFKA_EVENT_OFFSET_COMMIT => EventKind::Commit,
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
        Err(Error::of(code, message.into()))
    }

    /// The partitions of a rebalance or a commit.
    pub fn entries(&self) -> Vec<Entry> {
        // SAFETY: the list is null or belongs to the event.
        unsafe { list::entries(c::rd_kafka_event_topic_partition_list(self.raw)) }
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { c::rd_kafka_event_destroy(self.raw) }
    }
}
