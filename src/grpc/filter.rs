//! Checks `Open.filter`.

use std::collections::BTreeSet;

use bytes::Bytes;
use prost::Message;

use super::fields::{self, ensure};
use crate::{
    api::v1,
    model::{FieldCondition, HeaderCondition, JsonPointer, Problem, RecordFilter, limits},
};

const FIELD: &str = "open.filter";

pub fn record_filter(sent: &v1::RecordFilter, decodes: bool) -> Result<RecordFilter, Problem> {
    let path = |name| format!("{FIELD}.{name}");
    let fault = format_args!("larger than {} bytes", limits::FILTER_BYTES);
    ensure(sent.encoded_len() <= limits::FILTER_BYTES, FIELD, fault)?;
    fields::list(&path("headers"), &sent.headers, limits::FILTER_CONDITIONS)?;
    fields::list(&path("fields"), &sent.fields, limits::FILTER_CONDITIONS)?;
    for prefix in &sent.key_prefixes {
        fields::text(&path("key_prefixes"), prefix, limits::KEY_PREFIX_BYTES)?;
    }
    let mut filter = RecordFilter::of_keys(
        byte_set(&path("keys"), &sent.keys, &sent.key_bytes)?,
        byte_set(&path("key_prefixes"), &sent.key_prefixes, &[])?,
    );
    for header in &sent.headers {
        ensure(!header.name.is_empty(), &path("headers.name"), "required")?;
        filter.headers.insert(HeaderCondition {
            name: header.name.clone(),
            values: byte_set(&path("headers.values"), &header.values, &header.value_bytes)?,
        });
    }
    for field in &sent.fields {
        fields::list(&path("fields.values"), &field.values, limits::FILTER_VALUES)?;
        let pointer = JsonPointer::parse(&field.pointer)
            .map_err(|fault| Problem::invalid(&path("fields.pointer"), fault))?;
        let values = field.values.iter().cloned().collect();
        filter.fields.insert(FieldCondition::new(pointer, values));
    }
    filter.passes_tombstones = sent.pass_tombstones;
    filter.decodes = decodes;
    // A list of keys that came out empty must not mean every record.
    let has_condition =
        filter.has_key_condition() || !filter.headers.is_empty() || !filter.fields.is_empty();
    ensure(
        has_condition,
        FIELD,
        "it has no condition; leave it unset for every record",
    )?;
    Ok(filter)
}

fn byte_set(field: &str, texts: &[String], bytes: &[Bytes]) -> Result<BTreeSet<Vec<u8>>, Problem> {
    fields::at_most(field, texts.len() + bytes.len(), limits::FILTER_VALUES)?;
    let texts = texts.iter().map(|text| text.as_bytes().to_vec());
    Ok(texts
        .chain(bytes.iter().map(|bytes| bytes.to_vec()))
        .collect())
}
