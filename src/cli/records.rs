//! Prints the records that `consume` receives.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value as Json, json};

use super::output::Columns;
use crate::{
    api::v1::{
        self,
        consumed_record::{Key, Value},
        header,
    },
    model::text::json_line,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Columns, with control characters escaped
    #[default]
    Table,
    /// One JSON object on each line, with headers and the timestamp
    Json,
    /// Print nothing. Records are still acked, so this skips them or measures throughput
    None,
}

pub struct Printer {
    format: Format,
    /// Made with the first batch, whose topic says how wide its column is.
    columns: Option<Columns>,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        let columns = None;
        Self { format, columns }
    }

    /// The lines for a batch, each with its newline.
    pub fn render(&mut self, batch: &v1::Batch) -> String {
        let mut text = String::new();
        for record in batch.records.iter().filter(|_| self.format != Format::None) {
            let line = if self.format == Format::Json {
                json_line(&json(batch, record))
            } else {
                let columns = self.columns.get_or_insert_with(|| {
                    let mut columns = Columns(vec![batch.topic.len().max(12), 9, 8, 8]);
                    text +=
                        &(columns.line(&["TOPIC", "PARTITION", "OFFSET", "KEY", "VALUE"]) + "\n");
                    columns
                });
                columns.line(&[
                    batch.topic.clone(),
                    batch.partition().to_string(),
                    record.offset().to_string(),
                    key(record).cell(),
                    value(record).cell(),
                ])
            };
            text += &line;
            text.push('\n');
        }
        text
    }
}

enum Payload<'a> {
    Null,
    Text(&'a str),
    Bytes(&'a [u8]),
}

impl Payload<'_> {
    fn cell(&self) -> String {
        match self {
            Self::Null => "null".to_owned(),
            Self::Text("") => "\"\"".to_owned(),
            Self::Text(text) => (*text).to_owned(),
            Self::Bytes(bytes) => bytes.escape_ascii().to_string(),
        }
    }

    /// Bytes that are not text go under another name, so that nobody takes them for text.
    fn add_to(&self, object: &mut Json, name: &str) {
        match *self {
            Self::Null => object[name] = Json::Null,
            Self::Text(text) => object[name] = text.into(),
            Self::Bytes(bytes) => object[format!("{name}_base64")] = STANDARD.encode(bytes).into(),
        }
    }
}

fn key(record: &v1::ConsumedRecord) -> Payload<'_> {
    match &record.key {
        None => Payload::Null,
        Some(Key::KeyText(text)) => Payload::Text(text),
        Some(Key::KeyBytes(bytes)) => Payload::Bytes(bytes),
    }
}

fn value(record: &v1::ConsumedRecord) -> Payload<'_> {
    match &record.value {
        None => Payload::Null,
        Some(Value::ValueText(text)) => Payload::Text(text),
        Some(Value::ValueBytes(bytes)) => Payload::Bytes(bytes),
    }
}

fn json(batch: &v1::Batch, record: &v1::ConsumedRecord) -> Json {
    let header = |header: &v1::Header| {
        let value = match &header.value {
            None => Payload::Null,
            Some(header::Value::ValueText(text)) => Payload::Text(text),
            Some(header::Value::ValueBytes(bytes)) => Payload::Bytes(bytes),
        };
        let mut object = json!({"key": header.key});
        value.add_to(&mut object, "value");
        if !header.raw_key.is_empty() {
            Payload::Bytes(&header.raw_key).add_to(&mut object, "key");
        }
        object
    };
    let mut object = json!({
        "topic": batch.topic,
        "partition": batch.partition,
        "offset": record.offset,
        "timestamp_ms": record.timestamp_ms,
    });
    key(record).add_to(&mut object, "key");
    value(record).add_to(&mut object, "value");
    object["headers"] = record.headers.iter().map(header).collect();
    object
}
