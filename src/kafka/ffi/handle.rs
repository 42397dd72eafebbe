//! A group member's handle and its queues.

use std::{
    ffi::{c_char, c_int, c_void},
    mem, ptr,
    sync::Arc,
    time::Duration,
};

use rdkafka::{ClientConfig, bindings as c};
use tokio::sync::Notify;

use super::{
    Event, List, TokenRegistry, bearer::Registration, check, check_owned, rd_kafka_fatal_error,
    rd_kafka_metadata, text,
};
use crate::kafka::{Error, Fault, SharedNotify, settings::without_value};

/// Destroyed after the last of its queues.
struct Native {
    raw: *mut c::rd_kafka_t,
}

// SAFETY: librdkafka's handles are thread-safe.
unsafe impl Send for Native {}
// SAFETY: as above.
unsafe impl Sync for Native {}

impl Drop for Native {
    fn drop(&mut self) {
        // SAFETY: each queue holds an `Arc` of this, and each event borrows a queue.
        unsafe { c::rd_kafka_destroy_flags(self.raw, c::RD_KAFKA_DESTROY_F_NO_CONSUMER_CLOSE) }
    }
}

pub struct Queue {
    raw: *mut c::rd_kafka_queue_t,
    _notify: SharedNotify,
    _native: Arc<Native>,
}

// SAFETY: librdkafka's queues are thread-safe.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    /// # Safety
    /// `raw` is a queue of `native` that is ours to destroy.
    unsafe fn adopt(
        raw: *mut c::rd_kafka_queue_t,
        native: &Arc<Native>,
        notify: &SharedNotify,
    ) -> Self {
        unsafe extern "C" fn on_event(_: *mut c::rd_kafka_t, notify: *mut c_void) {
            // SAFETY: the queue keeps `notify` until this callback is removed.
            unsafe { &*notify.cast::<Notify>() }.notify_one();
        }
        let opaque = Arc::as_ptr(notify).cast_mut().cast();
        // SAFETY: as required of the caller.
        unsafe { c::rd_kafka_queue_cb_event_enable(raw, Some(on_event), opaque) };
        Self {
            raw,
            _notify: notify.clone(),
            _native: native.clone(),
        }
    }

    /// A notification comes only when an empty queue gets an event, so poll until there is none.
    pub fn poll(&self) -> Option<Event<'_>> {
        self.wait(Duration::ZERO)
    }

    pub fn wait(&self, time_limit: Duration) -> Option<Event<'_>> {
        // SAFETY: the queue is valid, and the event is ours.
        unsafe { Event::adopt(c::rd_kafka_queue_poll(self.raw, millis(time_limit))) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: we own it. Callbacks run under the lock that removing the callback takes.
        unsafe {
            c::rd_kafka_queue_cb_event_enable(self.raw, None, ptr::null_mut());
            c::rd_kafka_queue_destroy(self.raw);
        }
    }
}

/// Dropping it does not leave a group: see [`Handle::begin_close`].
pub struct Handle {
    // Declared first, so that it is dropped first.
    _registration: Option<Registration>,
    /// Errors of the client as a whole.
    main: Queue,
    /// Rebalances, commit results, and errors of the group.
    pub events: Queue,
    native: Arc<Native>,
}

impl Handle {
    /// `registry` is set with OAuth.
    pub fn consumer(
        config: &ClientConfig,
        registry: Option<Arc<TokenRegistry>>,
        notify: &SharedNotify,
    ) -> Result<Self, Error> {
        let conf = config.create_native_config().map_err(without_value)?;
        let wanted =
            c::RD_KAFKA_EVENT_REBALANCE | c::RD_KAFKA_EVENT_OFFSET_COMMIT | c::RD_KAFKA_EVENT_ERROR;
        let mut why = [0; 512];
        // SAFETY: the configuration is valid, and belongs to the handle once there is one.
        unsafe {
            c::rd_kafka_conf_set_events(conf.ptr(), wanted);
            c::rd_kafka_conf_set_log_cb(conf.ptr(), Some(log));
            let kind = c::rd_kafka_type_t::RD_KAFKA_CONSUMER;
            let raw = c::rd_kafka_new(kind, conf.ptr(), why.as_mut_ptr(), why.len());
            if raw.is_null() {
                return Err(Fault::Retriable.because(text(why.as_ptr())));
            }
            mem::forget(conf);
            let native = Arc::new(Native { raw });
            let events = c::rd_kafka_queue_get_consumer(raw);
            if events.is_null() {
                return Err(Fault::Refused.because("a consumer needs a group id"));
            }
            Ok(Self {
                // It is dropped before the native handle.
                _registration: registry.map(|registry| Registration::new(registry, raw)),
                main: Queue::adopt(c::rd_kafka_queue_get_main(raw), &native, notify),
                events: Queue::adopt(events, &native, notify),
                native,
            })
        }
    }

    pub(super) fn ptr(&self) -> *mut c::rd_kafka_t {
        self.native.raw
    }

    /// Empties the main queue, and counts its errors. librdkafka recovers from them by itself.
    pub fn take_errors(&self) -> usize {
        let events = std::iter::from_fn(|| self.main.poll());
        events.filter(|event| event.outcome().is_err()).count()
    }

    /// Fails once the handle is of no more use, with the cause.
    pub fn health(&self) -> Result<(), Error> {
        let mut why = [0; 512];
        // SAFETY: the handle is valid, and the buffer's size is given.
        match unsafe { rd_kafka_fatal_error(self.ptr(), why.as_mut_ptr(), why.len()) } {
            0 => Ok(()),
            // SAFETY: the buffer now holds a C string.
            code => Err(Fault::of(code).because(unsafe { text(why.as_ptr()) })),
        }
    }

    pub fn add(&self, list: &List) -> Result<(), Error> {
        // SAFETY: both are valid, and the error is ours.
        unsafe { check_owned(c::rd_kafka_incremental_assign(self.ptr(), list.ptr())) }
    }

    pub fn remove(&self, list: &List) -> Result<(), Error> {
        // SAFETY: both are valid, and the error is ours.
        unsafe { check_owned(c::rd_kafka_incremental_unassign(self.ptr(), list.ptr())) }
    }

    /// Replaces the whole assignment. Only `None` answers an eager revoke.
    pub fn assign(&self, list: Option<&List>) -> Result<(), Error> {
        let list = list.map_or(ptr::null_mut(), List::ptr);
        // SAFETY: the handle is valid, and the list is valid or null.
        check(unsafe { c::rd_kafka_assign(self.ptr(), list) } as c_int)
    }

    pub fn subscribe(&self, topics: &List) -> Result<(), Error> {
        // SAFETY: both are valid.
        check(unsafe { c::rd_kafka_subscribe(self.ptr(), topics.ptr()) } as c_int)
    }

    /// Leaves the group, once any rebalance is over.
    pub fn unsubscribe(&self) -> Result<(), Error> {
        // SAFETY: the handle is valid.
        check(unsafe { c::rd_kafka_unsubscribe(self.ptr()) } as c_int)
    }

    pub fn assignment_lost(&self) -> bool {
        // SAFETY: the handle is valid.
        unsafe { c::rd_kafka_assignment_lost(self.ptr()) != 0 }
    }

    pub fn member_id(&self) -> String {
        // SAFETY: the handle is valid. The text is null or ours to free.
        unsafe {
            let raw = c::rd_kafka_memberid(self.ptr());
            let id = text(raw).into_owned();
            c::rd_kafka_mem_free(self.ptr(), raw.cast());
            id
        }
    }

    /// The member id, and the generation or member epoch, as of one moment.
    pub fn generation(&self) -> Option<(String, i32)> {
        // SAFETY: the handle is valid. The metadata is null or ours, and its text is copied first.
        unsafe {
            let metadata = c::rd_kafka_consumer_group_metadata(self.ptr()).as_mut()?;
            let id = text(c::rd_kafka_consumer_group_metadata_member_id(metadata)).into_owned();
            let generation = c::rd_kafka_consumer_group_metadata_generation_id(metadata);
            c::rd_kafka_consumer_group_metadata_destroy(metadata);
            Some((id, generation))
        }
    }

    /// The result arrives in `events`.
    pub fn commit(&self, offsets: &List) -> Result<(), Error> {
        let queue = self.events.raw;
        let opaque = ptr::null_mut();
        // SAFETY: all three are valid, and the list is copied.
        check(
            unsafe { c::rd_kafka_commit_queue(self.ptr(), offsets.ptr(), queue, None, opaque) }
                as c_int,
        )
    }

    /// Starts to leave the group. Serve [`Handle::closing_event`] until [`Handle::is_closed`].
    pub fn begin_close(&self) -> Result<(), Error> {
        // SAFETY: both are valid, and the error is ours.
        unsafe { check_owned(c::rd_kafka_consumer_close_queue(self.ptr(), self.main.raw)) }
    }

    /// Waits for an event of a handle that is closing.
    pub fn closing_event(&self, time_limit: Duration) -> Option<Event<'_>> {
        self.main.wait(time_limit)
    }

    pub fn is_closed(&self) -> bool {
        // SAFETY: the handle is valid.
        unsafe { c::rd_kafka_consumer_closed(self.ptr()) != 0 }
    }

    /// Returns the work of refreshing the metadata of the topics that it knows, which blocks.
    pub fn metadata_refresh(&self, time_limit: Duration) -> impl FnOnce() + Send + use<> {
        let native = self.native.clone();
        move || {
            let mut metadata = ptr::null();
            // SAFETY: the handle is kept alive, and on success the metadata is ours.
            unsafe {
                if rd_kafka_metadata(
                    native.raw,
                    0,
                    ptr::null_mut(),
                    &mut metadata,
                    millis(time_limit),
                ) == 0
                {
                    c::rd_kafka_metadata_destroy(metadata);
                }
            }
        }
    }
}

fn millis(duration: Duration) -> c_int {
    duration.as_millis().try_into().unwrap_or(c_int::MAX)
}

/// # Safety
/// Each pointer is null or valid.
unsafe extern "C" fn log(
    handle: *const c::rd_kafka_t,
    level: c_int,
    facility: *const c_char,
    line: *const c_char,
) {
    const CRITICAL: c_int = 2;
    // SAFETY: as required of the caller.
    let (handle, facility, line) = unsafe {
        let name = handle.as_ref().map(|handle| text(c::rd_kafka_name(handle)));
        (name.unwrap_or_default(), text(facility), text(line))
    };
    // Every handle repeats each failed connection, so the topic watcher reports outages instead.
    if level <= CRITICAL {
        tracing::error!(target: "librdkafka", %handle, %facility, ?line);
    } else {
        tracing::debug!(target: "librdkafka", %handle, %facility, ?line);
    }
}
