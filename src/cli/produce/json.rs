//! Reads the lines that `consume --format json` writes.

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::value::RawValue;

use crate::{
    api::v1::{
        self, header,
        new_record::{Key, Value},
        schema_choice::Schema,
    },
    model::Part,
};

/// A misspelt name must not pass for a null value, which deletes a key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a key and a value")]
struct Line<'a> {
    topic: Option<serde_json::Value>,
    offset: Option<IgnoredAny>,
    partition: Option<i32>,
    timestamp_ms: Option<i64>,
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    key: Option<Option<&'a RawValue>>,
    key_base64: Option<String>,
    key_decoding: Option<Decoding>,
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    value: Option<Option<&'a RawValue>>,
    #[serde(default, deserialize_with = "even_if_null")]
    value_base64: Option<Option<String>>,
    value_decoding: Option<Decoding>,
    #[serde(borrow)]
    headers: Option<Vec<Header<'a>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a header with a key and a value")]
struct Header<'a> {
    key: String,
    key_base64: Option<String>,
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    value_base64: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Decoding {
    schema_id: Option<i32>,
    schema_guid: Option<String>,
    type_name: Option<String>,
    problem: Option<IgnoredAny>,
}

fn even_if_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    value: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

/// Whether `consume` wrote it.
pub fn is_consumed_record(text: &[u8]) -> bool {
    parse(text)
        .is_ok_and(|line| line.topic.is_some() && line.offset.is_some() && line.headers.is_some())
}

fn parse(text: &[u8]) -> anyhow::Result<Line<'_>> {
    ensure!(
        text.trim_ascii_start().starts_with(b"{"),
        "expected one JSON object on each line"
    );
    serde_json::from_slice(text)
        .map_err(|error| anyhow!(error.to_string().replace(" at line 1 ", " at ")))
}

/// A decoded part is encoded again, with the schema that it had. With `uses_latest`, every part is
/// encoded with the latest schema of the topic that it is written to.
pub fn record(text: &[u8], uses_latest: bool) -> anyhow::Result<v1::NewRecord> {
    let line = parse(text)?;
    ensure!(
        line.value.is_some() || line.value_base64.is_some(),
        "it has no `value` or `value_base64`; a tombstone has \"value\": null"
    );
    let header = |header: Header| {
        Ok(v1::Header {
            key: header.key,
            raw_key: payload("key", None, header.key_base64)?.unwrap_or_default(),
            value: payload("value", header.value, header.value_base64)?
                .map(header::Value::ValueBytes),
        })
    };
    let headers = line.headers.into_iter().flatten().map(header);
    let headers: Vec<_> = headers.collect::<anyhow::Result<_>>().context("a header")?;
    let topic = line.topic.as_ref().and_then(|topic| topic.as_str());
    let encodes = uses_latest || line.key_decoding.is_some() || line.value_decoding.is_some();
    let read = |part: Part, json: Option<Option<&RawValue>>, base64, decoding: Option<Decoding>| {
        let name = part.to_string();
        let Some(decoding) = decoding.as_ref().filter(|it| it.problem.is_none()) else {
            let choice = (!uses_latest || decoding.is_some()).then(|| v1::SchemaChoice {
                plain: true,
                ..Default::default()
            });
            return Ok((payload(&name, json.flatten(), base64)?, choice));
        };
        // Here `null` is a value of the schema's, and no tombstone.
        let json = json
            .filter(|_| base64.is_none())
            .with_context(|| format!("it has `{name}_decoding`, and so needs `{name}` alone"))?;
        let json = Bytes::from(json.map_or("null", RawValue::get).to_owned());
        let mut choice = v1::SchemaChoice {
            type_name: decoding.type_name.clone().unwrap_or_default(),
            ..Default::default()
        };
        if !uses_latest {
            let guid = decoding.schema_guid.clone().map(Schema::SchemaGuid);
            choice.schema = guid.or(decoding.schema_id.map(Schema::SchemaId));
            choice.subject = topic
                .map(|topic| part.subject_of(topic))
                .unwrap_or_default();
            choice.in_header = headers
                .iter()
                .any(|it| it.key == part.schema_header() && it.value.is_some());
        }
        anyhow::Ok((Some(json), Some(choice)))
    };
    let (key, key_choice) = read(Part::Key, line.key, line.key_base64, line.key_decoding)?;
    let (value, value_choice) = read(
        Part::Value,
        line.value,
        line.value_base64.flatten(),
        line.value_decoding,
    )?;
    let encode = v1::Encode {
        key: key_choice,
        value: value_choice,
    };
    Ok(v1::NewRecord {
        key: key.map(Key::KeyBytes),
        value: value.map(Value::ValueBytes),
        headers,
        partition: line.partition,
        timestamp_ms: line.timestamp_ms,
        encode: encodes.then(|| encode.into()),
    })
}

/// A string stands for its text, and any other JSON for itself.
fn payload(
    name: &str,
    json: Option<&RawValue>,
    base64: Option<String>,
) -> anyhow::Result<Option<Bytes>> {
    Ok(Some(match (json.map(RawValue::get), base64) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => bail!("it has both `{name}` and `{name}_base64`"),
        (Some(json), None) if json.starts_with('"') => serde_json::from_str::<String>(json)?.into(),
        (Some(json), None) => json.to_owned().into(),
        (None, Some(encoded)) => (STANDARD.decode(encoded))
            .with_context(|| format!("`{name}_base64` is not base64"))?
            .into(),
    }))
}
