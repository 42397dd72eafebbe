//! Prints the records that `consume` receives.

use std::io::{self, IsTerminal};

use anyhow::ensure;
use base64::{Engine, engine::general_purpose::STANDARD};
use itertools::Itertools;
use jiff::Timestamp;
use serde_json::{Value as Json, json};

use crate::{
    api::v1::{
        self,
        consumed_record::{Key, Value},
        header,
    },
    cli::output::{Columns, number, or_dash, problem_json},
    model::text::{json_line, plain},
};

const HEADINGS: [&str; 7] = [
    "TOPIC",
    "PARTITION",
    "OFFSET",
    "TIME",
    "KEY",
    "HEADERS",
    "VALUE",
];

#[derive(clap::Args)]
#[group(id = "output")]
#[command(next_help_heading = "Output")]
pub struct Options {
    #[arg(long, value_enum, default_value_t)]
    format: Format,

    /// How --format json writes keys, values and header values
    #[arg(long, value_enum, default_value_t)]
    encoding: Encoding,

    /// With --format raw, what follows each record [default: a line feed]
    #[arg(long, value_name = "TEXT")]
    delimiter: Option<String>,

    /// With --format raw, print the key and this text before each value
    #[arg(long, value_name = "TEXT")]
    key_separator: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// Columns, with control characters escaped
    #[default]
    Table,
    /// One JSON object on each line, which `produce --input json` reads
    Json,
    /// Each value's bytes. On a terminal, control characters are escaped
    Raw,
    /// Print nothing. Records are still acked, so this skips them or measures throughput
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
enum Encoding {
    /// As `value` if it is UTF-8, and else as `value_base64`
    #[default]
    Auto,
    /// Always as `value_base64`, unless it was decoded
    Base64,
}

pub struct Printer {
    options: Options,
    is_terminal: bool,
    /// Made with the first batch, whose topic says how wide its column is.
    columns: Option<Columns>,
}

impl Printer {
    pub fn new(options: Options) -> anyhow::Result<Self> {
        ensure!(
            options.format == Format::Raw
                || options.delimiter.is_none() && options.key_separator.is_none(),
            "--delimiter and --key-separator need --format raw"
        );
        ensure!(
            options.format == Format::Json || options.encoding == Encoding::Auto,
            "--encoding needs --format json"
        );
        Ok(Self {
            options,
            is_terminal: io::stdout().is_terminal(),
            columns: None,
        })
    }

    /// Whether the server should send what is UTF-8 as text.
    pub fn wants_text(&self) -> bool {
        match self.options.format {
            Format::Table | Format::Json => self.options.encoding == Encoding::Auto,
            Format::Raw => self.is_terminal,
            Format::None => false,
        }
    }

    pub fn render(&mut self, batch: &v1::Batch) -> Vec<u8> {
        let mut output = Vec::new();
        for record in &batch.records {
            let line = match self.options.format {
                Format::None => break,
                Format::Raw => {
                    self.raw(record, &mut output);
                    continue;
                }
                Format::Json => json_line(&json(batch, record, self.options.encoding)),
                Format::Table => {
                    let columns = self.columns.get_or_insert_with(|| {
                        let mut columns = Columns(vec![batch.topic.len().max(12), 9, 8, 24, 8, 7]);
                        output.extend((columns.line(&HEADINGS) + "\n").as_bytes());
                        columns
                    });
                    columns.line(&cells(batch, record))
                }
            };
            output.extend(line.as_bytes());
            output.push(b'\n');
        }
        output
    }

    fn raw(&self, record: &v1::ConsumedRecord, output: &mut Vec<u8>) {
        let mut write = |payload: Payload, after: &str| {
            match payload {
                Payload::Null => {}
                Payload::Text(text) if self.is_terminal => output.extend(plain(text).as_bytes()),
                Payload::Bytes(bytes) if self.is_terminal => output.extend(bytes.escape_ascii()),
                Payload::Text(text) => output.extend(text.as_bytes()),
                Payload::Bytes(bytes) => output.extend(bytes),
            }
            output.extend(after.as_bytes());
        };
        if let Some(separator) = &self.options.key_separator {
            write(key(record), separator);
        }
        write(
            value(record),
            self.options.delimiter.as_deref().unwrap_or("\n"),
        );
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
    fn add_to(&self, object: &mut Json, name: &str, encoding: Encoding) {
        match *self {
            Self::Null if encoding == Encoding::Base64 => {
                object[format!("{name}_base64")] = Json::Null
            }
            Self::Null => object[name] = Json::Null,
            Self::Text(text) => object[name] = text.into(),
            Self::Bytes(bytes) => object[format!("{name}_base64")] = STANDARD.encode(bytes).into(),
        }
    }

    /// What was decoded is JSON in the object, and not a string that holds JSON.
    fn add_decoded_to(
        &self,
        object: &mut Json,
        name: &str,
        decoding: Option<&v1::Decoding>,
        encoding: Encoding,
    ) {
        self.add_to(object, name, encoding);
        let Some(decoding) = decoding else { return };
        if let (Self::Text(text), None) = (self, &decoding.problem)
            && let Ok(decoded) = serde_json::from_str(text)
        {
            object[name] = decoded;
        }
        let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        object[format!("{name}_decoding")] = json!({
            "schema_id": decoding.schema_id,
            "schema_guid": text(&decoding.schema_guid),
            "type_name": text(&decoding.type_name),
            "problem": decoding.problem.as_ref().map(problem_json),
        });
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

fn header_value(header: &v1::Header) -> Payload<'_> {
    match &header.value {
        None => Payload::Null,
        Some(header::Value::ValueText(text)) => Payload::Text(text),
        Some(header::Value::ValueBytes(bytes)) => Payload::Bytes(bytes),
    }
}

fn cells(batch: &v1::Batch, record: &v1::ConsumedRecord) -> [String; HEADINGS.len()] {
    let time = (record.timestamp_ms).and_then(|millis| Timestamp::from_millisecond(millis).ok());
    let header = |header: &v1::Header| format!("{}={}", header.key, header_value(header).cell());
    [
        batch.topic.clone(),
        batch.partition().to_string(),
        record.offset().to_string(),
        number(time.map(|time| format!("{time:.3}"))),
        key(record).cell(),
        or_dash(&record.headers.iter().map(header).join(",")),
        value(record).cell(),
    ]
}

fn json(batch: &v1::Batch, record: &v1::ConsumedRecord, encoding: Encoding) -> Json {
    let header = |header: &v1::Header| {
        let mut object = json!({"key": header.key});
        header_value(header).add_to(&mut object, "value", encoding);
        if !header.raw_key.is_empty() {
            Payload::Bytes(&header.raw_key).add_to(&mut object, "key", encoding);
        }
        object
    };
    let mut object = json!({
        "topic": batch.topic,
        "partition": batch.partition,
        "offset": record.offset,
        "timestamp_ms": record.timestamp_ms,
    });
    key(record).add_decoded_to(&mut object, "key", record.key_decoding.as_ref(), encoding);
    value(record).add_decoded_to(
        &mut object,
        "value",
        record.value_decoding.as_ref(),
        encoding,
    );
    object["headers"] = record.headers.iter().map(header).collect();
    object
}
