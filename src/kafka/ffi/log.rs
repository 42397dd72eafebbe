//! librdkafka's log, and the one fact that it tells nowhere else.

use std::ffi::{c_char, c_int};

use parking_lot::Mutex;
use rdkafka::bindings as c;

use super::text;
use crate::model::TopicId;

/// What a handle's log has shown. It is the handle's opaque value.
#[derive(Default)]
pub struct LogFacts {
    /// The old ids of topics that were recreated under the handle.
    pub replaced_topics: Mutex<Vec<TopicId>>,
}

/// With `debug=topic`, librdkafka says so before it reads a recreated topic from the old offset.
fn replaced_topic(line: &str) -> Option<TopicId> {
    let (_, ids) = line.split_once(" changed id from ")?;
    // It prints them in the standard base64 alphabet, and a missing id as zero.
    let parse = |id: &str| {
        id.trim()
            .replace('+', "-")
            .replace('/', "_")
            .parse::<TopicId>()
            .ok()
    };
    let (old, new) = ids.split_once(" to ")?;
    parse(new).and(parse(old))
}

/// # Safety
/// All three are null or valid, and the handle's opaque value is an [`LogFacts`].
pub unsafe extern "C" fn log(
    handle: *const c::rd_kafka_t,
    level: c_int,
    facility: *const c_char,
    line: *const c_char,
) {
    const CRITICAL: c_int = 2;
    // SAFETY: as required of the caller.
    let (log_facts, handle, facility, line) = unsafe {
        let log_facts = (handle.as_ref())
            .and_then(|handle| c::rd_kafka_opaque(handle).cast::<LogFacts>().as_ref());
        let name = handle.as_ref().map(|handle| text(c::rd_kafka_name(handle)));
        (
            log_facts,
            name.unwrap_or_default(),
            text(facility),
            text(line),
        )
    };
    if let Some((log_facts, old_id)) = log_facts.zip(replaced_topic(&line)) {
        log_facts.replaced_topics.lock().push(old_id);
    }
    // Every handle repeats each failed connection, so the topic watcher reports outages instead.
    if level <= CRITICAL {
        tracing::error!(target: "librdkafka", %handle, %facility, ?line);
    } else {
        tracing::debug!(target: "librdkafka", %handle, %facility, ?line);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_between_two_ids_names_a_replaced_topic() {
        let change = |old, new| replaced_topic(&format!("Topic t changed id from {old} to {new}"));
        let [none, one, other] = [
            "AAAAAAAAAAAAAAAAAAAAAA",
            "+/8AAAAAAAAAAAAAAAAAAQ",
            "AAAAAAAAAAAAAAAAAAAABw",
        ];
        assert_eq!(change(one, other), "-_8AAAAAAAAAAAAAAAAAAQ".parse().ok());
        assert_eq!(change(other, one), TopicId::new(7));
        assert_eq!([change(none, one), change(one, none)], [None, None]);
    }
}
