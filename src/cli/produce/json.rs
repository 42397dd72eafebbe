//! Reads the lines that `consume --format json` writes.

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::value::RawValue;

use crate::api::v1::{
    self, header,
    new_record::{Key, Value},
};

/// A misspelt name must not pass for a null value, which deletes a key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a key and a value")]
struct Line<'a> {
    topic: Option<IgnoredAny>,
    offset: Option<IgnoredAny>,
    partition: Option<i32>,
    timestamp_ms: Option<i64>,
    #[serde(borrow)]
    key: Option<&'a RawValue>,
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
struct Decoding {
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

pub fn record(text: &[u8]) -> anyhow::Result<v1::NewRecord> {
    let line = parse(text)?;
    let mut decodings = line.key_decoding.iter().chain(&line.value_decoding);
    ensure!(
        decodings.all(|decoding| decoding.problem.is_some()),
        "it was decoded, so its bytes are gone; copy without --decode"
    );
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
    Ok(v1::NewRecord {
        key: payload("key", line.key, line.key_base64)?.map(Key::KeyBytes),
        value: payload("value", line.value.flatten(), line.value_base64.flatten())?
            .map(Value::ValueBytes),
        headers: headers.collect::<anyhow::Result<_>>().context("a header")?,
        partition: line.partition,
        timestamp_ms: line.timestamp_ms,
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
