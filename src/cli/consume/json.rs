//! A record as the line that `consume --format json` prints.

use std::io;

use base64::{Engine, engine::general_purpose::STANDARD};
use prost::Message;
use serde::{
    Serialize, Serializer,
    ser::{Error, SerializeMap},
};
use serde_json::{Value, json, value::RawValue};

use crate::{
    api::v1,
    cli::output::problem_json,
    model::{HeaderRef, packed::PackedRecord, text::escape_json},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Encoding {
    /// As `value` if it is UTF-8, and else as `value_base64`
    #[default]
    Auto,
    /// Always as `value_base64`, unless it was decoded
    Base64,
}

struct Line<'a> {
    batch: &'a v1::Batch,
    record: &'a PackedRecord<'a>,
    details: v1::ConsumedRecord,
    encoding: Encoding,
}

struct Header<'a>(HeaderRef<'a>, Encoding);

pub fn write(
    batch: &v1::Batch,
    record: &PackedRecord,
    encoding: Encoding,
    output: &mut Vec<u8>,
) -> io::Result<()> {
    let line = Line {
        batch,
        record,
        details: v1::ConsumedRecord::decode(record.details)?,
        encoding,
    };
    output.extend(escape_json(&serde_json::to_string(&line)?).as_bytes());
    output.push(b'\n');
    Ok(())
}

impl Serialize for Line<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            batch,
            record,
            details,
            encoding,
        } = self;
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("topic", &batch.topic)?;
        object.serialize_entry("partition", &batch.partition)?;
        object.serialize_entry("offset", &record.offset)?;
        object.serialize_entry("timestamp_ms", &record.timestamp_ms)?;
        for (name, payload, decoding) in [
            ("key", record.key, &details.key_decoding),
            ("value", record.value, &details.value_decoding),
        ] {
            match payload.filter(|_| decoding.as_ref().is_some_and(|it| it.problem.is_none())) {
                // What was decoded is JSON in the object, and not a string that holds JSON.
                Some(text) => {
                    object.serialize_entry(name, &on_one_line(text).map_err(S::Error::custom)?)?
                }
                None => add_payload(&mut object, name, payload, *encoding)?,
            }
            if let Some(decoding) = decoding {
                object.serialize_entry(&format!("{name}_decoding"), &describe(decoding))?;
            }
        }
        let headers = Vec::from_iter(record.headers().map(|it| Header(it, *encoding)));
        object.serialize_entry("headers", &headers)?;
        object.end()
    }
}

impl Serialize for Header<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self((name, value), encoding) = *self;
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("key", &String::from_utf8_lossy(name))?;
        add_payload(&mut object, "value", value, encoding)?;
        if str::from_utf8(name).is_err() {
            add_payload(&mut object, "key", Some(name), Encoding::Base64)?;
        }
        object.end()
    }
}

/// Its numbers stay as they were written. JSON has these characters only between its values.
fn on_one_line(json: &[u8]) -> serde_json::Result<Box<RawValue>> {
    RawValue::from_string(String::from_utf8_lossy(json).replace(['\n', '\r', '\t'], ""))
}

/// Bytes that are not text go under another name, so that nobody takes them for text.
fn add_payload<M: SerializeMap>(
    object: &mut M,
    name: &str,
    payload: Option<&[u8]>,
    encoding: Encoding,
) -> Result<(), M::Error> {
    match (encoding, payload.map(str::from_utf8).transpose()) {
        (Encoding::Auto, Ok(text)) => object.serialize_entry(name, &text),
        _ => {
            let encoded = payload.map(|bytes| STANDARD.encode(bytes));
            object.serialize_entry(&format!("{name}_base64"), &encoded)
        }
    }
}

fn describe(decoding: &v1::Decoding) -> Value {
    let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    json!({
        "schema_id": decoding.schema_id,
        "schema_guid": text(&decoding.schema_guid),
        "type_name": text(&decoding.type_name),
        "problem": decoding.problem.as_ref().map(problem_json),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoded_numbers_keep_every_digit() {
        let decoded = b"[0.9940457717517025,\r\n\t7654321098765432.19, \"a\\nb\"]";
        let expected = r#"[0.9940457717517025,7654321098765432.19, "a\nb"]"#;
        assert_eq!(
            serde_json::to_string(&on_one_line(decoded).unwrap()).unwrap(),
            expected
        );
    }
}
