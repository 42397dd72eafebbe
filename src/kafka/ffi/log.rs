//! librdkafka's log, and the one fact that it tells nowhere else.

use std::{
    ffi::{c_char, c_int},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use rdkafka::bindings as c;

use super::text;

/// What a handle's log has shown. It is the handle's opaque value.
#[derive(Default)]
pub struct Overheard {
    pub rebirth: AtomicBool,
}

/// With `debug=topic`, librdkafka says so before it reads a re-created topic from the old offset.
fn tells_of_rebirth(line: &str) -> bool {
    const NO_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";
    let ids = line.split_once(" changed id from ");
    ids.is_some_and(|(_, ids)| !ids.contains(NO_ID))
}

/// # Safety
/// All three are null or valid, and the handle's opaque value is an [`Overheard`].
pub unsafe extern "C" fn log(
    handle: *const c::rd_kafka_t,
    level: c_int,
    facility: *const c_char,
    line: *const c_char,
) {
    const CRITICAL: c_int = 2;
    // SAFETY: as required of the caller.
    let (overheard, handle, facility, line) = unsafe {
        let overheard =
            (handle.as_ref()).and_then(|it| c::rd_kafka_opaque(it).cast::<Overheard>().as_ref());
        let name = handle.as_ref().map(|it| text(c::rd_kafka_name(it)));
        (
            overheard,
            name.unwrap_or_default(),
            text(facility),
            text(line),
        )
    };
    if let Some(overheard) = overheard.filter(|_| tells_of_rebirth(&line)) {
        overheard.rebirth.store(true, SeqCst);
    }
    // Every handle repeats each failed connection, so the topic watcher reports outages instead.
    if level <= CRITICAL {
        tracing::error!(target: "librdkafka", %handle, %facility, ?line);
    } else {
        tracing::debug!(target: "librdkafka", %handle, %facility, ?line);
    }
}
