//! Checks a record to be written, for Produce and for an ack's outputs.

use crate::{
    api::v1::{
        self, header,
        new_record::{Key, Value},
    },
    model::{Header, NewRecord, Problem, limits},
};

pub fn check((index, record): (usize, v1::NewRecord)) -> Result<NewRecord, Problem> {
    let invalid = |name, fault| Err(Problem::invalid(&format!("records[{index}].{name}"), fault));
    if record.partition.is_some_and(|partition| partition < 0) {
        return invalid(
            "partition",
            "cannot be negative; leave it unset to go by the key",
        );
    }
    // librdkafka would put the present time in place of zero.
    if record.timestamp_ms.is_some_and(|millis| millis <= 0) {
        return invalid(
            "timestamp_ms",
            "must be above zero; leave it unset for the present time",
        );
    }
    if record.headers.len() > limits::LIST_ITEMS {
        return invalid("headers", "there are more than 10000");
    }
    let header = |header: v1::Header| Header {
        key: if header.raw_key.is_empty() {
            header.key.into()
        } else {
            header.raw_key
        },
        value: header.value.map(|value| match value {
            header::Value::ValueBytes(bytes) => bytes,
            header::Value::ValueText(text) => text.into(),
        }),
    };
    Ok(NewRecord {
        key: record.key.map(|key| match key {
            Key::KeyBytes(bytes) => bytes,
            Key::KeyText(text) => text.into(),
        }),
        value: record.value.map(|value| match value {
            Value::ValueBytes(bytes) => bytes,
            Value::ValueText(text) => text.into(),
        }),
        headers: record.headers.into_iter().map(header).collect(),
        partition: record.partition,
        timestamp_ms: record.timestamp_ms,
    })
}
