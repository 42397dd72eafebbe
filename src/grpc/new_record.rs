//! Checks the records to be written, for Produce and for an ack's outputs.

use std::sync::Arc;

use super::fields;
use crate::{
    api::v1::{
        self, header,
        new_record::{Key, Value},
        schema_choice::Schema,
    },
    model::{
        Encode, Header, NewRecord, Output, Problem, SchemaChoice, SchemaId, SchemaVersion,
        TopicName, limits,
    },
};

pub fn outputs(
    topic: &TopicName,
    records: Vec<v1::NewRecord>,
    of_request: Option<v1::Encode>,
) -> Result<Vec<Output>, Problem> {
    let of_request = of_request.map(|it| encode("encode", &it)).transpose()?;
    // Records usually choose alike, and then share their choice.
    let mut recent: Option<(v1::Encode, Arc<Encode>)> = None;
    let output = |(index, mut record): (usize, v1::NewRecord)| {
        let encode = match (record.encode.take(), &recent) {
            (None, _) => of_request.clone(),
            (Some(own), Some((last, checked))) if *own == *last => Some(checked.clone()),
            (Some(own), _) => {
                let checked = encode(&format!("records[{index}].encode"), &own)?;
                Some(recent.insert((*own, checked)).1.clone())
            }
        };
        let (topic, record) = (topic.clone(), check(index, record)?);
        Ok(Output {
            topic,
            record,
            encode,
        })
    };
    records.into_iter().enumerate().map(output).collect()
}

fn encode(field: &str, given: &v1::Encode) -> Result<Arc<Encode>, Problem> {
    let part = |name, given: &Option<v1::SchemaChoice>, is_optional| match given {
        Some(given) => choice(&format!("{field}.{name}"), given),
        None => Ok(Some(SchemaChoice {
            is_optional,
            ..SchemaChoice::default()
        })),
    };
    let (key, value) = (
        part("key", &given.key, true)?,
        part("value", &given.value, false)?,
    );
    Ok(Encode { key, value }.into())
}

fn choice(field: &str, given: &v1::SchemaChoice) -> Result<Option<SchemaChoice>, Problem> {
    let invalid = |name, fault| Problem::invalid(&format!("{field}.{name}"), fault);
    if given.plain {
        let alone = v1::SchemaChoice {
            plain: true,
            ..Default::default()
        };
        return (*given == alone)
            .then_some(None)
            .ok_or_else(|| invalid("plain", "it is refused with any other field"));
    }
    let text = |name, text: &String| {
        fields::text(&format!("{field}.{name}"), text, limits::ID_BYTES)?;
        Ok::<_, Problem>((!text.is_empty()).then(|| text.clone()))
    };
    let version = match &given.schema {
        None => SchemaVersion::Latest,
        Some(Schema::Version(0)) => return Err(invalid("version", "must be above zero")),
        Some(Schema::SchemaId(..=0)) => return Err(invalid("schema_id", "must be above zero")),
        &Some(Schema::Version(number)) => SchemaVersion::Number(number),
        &Some(Schema::SchemaId(id)) => SchemaVersion::Id(SchemaId::Number(id)),
        Some(Schema::SchemaGuid(guid)) => {
            let guid = guid
                .parse()
                .map_err(|_| invalid("schema_guid", "not a GUID"))?;
            SchemaVersion::Id(SchemaId::Guid(guid))
        }
    };
    Ok(Some(SchemaChoice {
        subject: text("subject", &given.subject)?,
        version,
        type_name: text("type_name", &given.type_name)?,
        is_in_header: given.in_header || matches!(version, SchemaVersion::Id(SchemaId::Guid(_))),
        is_optional: false,
    }))
}

fn check(index: usize, record: v1::NewRecord) -> Result<NewRecord, Problem> {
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
