//! `topicwire produce`.

mod json;

use std::io::{self, Write};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use prost::Message;
use serde_json::json;
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};

use super::{
    client::answer,
    connection::{Channel, Server, connect},
    output::{Format, explain, remark},
};
use crate::{
    api::v1::{
        self, header,
        new_record::{Key, Value},
        producer_service_client::ProducerServiceClient,
        schema_choice::Schema,
    },
    model::{Reason, limits::MIB},
};

const LINE_BYTES: usize = 16 * MIB;
/// An escape takes six bytes for one.
const JSON_LINE_BYTES: usize = 6 * LINE_BYTES;
const REQUEST_BYTES: usize = MIB;
const REQUEST_RECORDS: usize = 10_000;

#[derive(clap::Args)]
pub struct Options {
    /// The topic, which must exist
    #[arg(long, value_name = "NAME")]
    topic: String,

    /// What a line is [default: text]
    #[arg(long, value_enum)]
    input: Option<Input>,

    /// With --input json, choose partitions by key, and not as the lines say
    #[arg(long, requires = "input", conflicts_with = "partition")]
    repartition: bool,

    /// Take values as JSON, and write them with the latest schema of the subject TOPIC-value. Keys
    /// are written likewise if TOPIC-key exists
    #[arg(long)]
    encode: bool,

    /// With --encode, the subject of the values' schema
    #[arg(long, value_name = "NAME", requires = "encode")]
    subject: Option<String>,

    /// With --encode, the version of that subject
    #[arg(long, value_name = "NUMBER", requires = "encode", value_parser = clap::value_parser!(u32).range(1..))]
    schema_version: Option<u32>,

    /// With --encode, the full name of the values' Protobuf message or Avro union branch
    #[arg(long, value_name = "NAME", requires = "encode")]
    type_name: Option<String>,

    /// With --encode, write keys as they are
    #[arg(long, requires = "encode")]
    plain_keys: bool,

    /// The key of every record
    #[arg(long)]
    key: Option<String>,

    /// Take each line as a key, this text, and a value
    #[arg(long, value_name = "TEXT", conflicts_with = "key")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_separator: Option<String>,

    /// A header for every record; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = header)]
    header: Vec<v1::Header>,

    /// The partition of every record [default: by key, as Java's producer chooses]
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(i32).range(0..))]
    partition: Option<i32>,

    /// With json, print each line's partition and offset
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Input {
    /// A value, or with --key-separator a key and a value
    Text,
    /// A record as `consume --format json` writes it, with its partition, time and headers
    Json,
}

fn header(text: &str) -> Result<v1::Header, &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok(v1::Header {
        key: key.to_owned(),
        value: Some(header::Value::ValueText(value.to_owned())),
        ..v1::Header::default()
    })
}

pub async fn run(server: &Server, options: Options) -> anyhow::Result<()> {
    ensure!(
        !options.reads_json() || options.key.is_none() && options.key_separator.is_none(),
        "with --input json, each line has its own key"
    );
    let mut sender = Sender {
        client: ProducerServiceClient::new(connect(server).await?),
        options: &options,
        records: Vec::new(),
        lines: Vec::new(),
        bytes: 0,
        written: 0,
    };
    let codec =
        AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), options.max_line_bytes());
    let lines = FramedRead::with_capacity(tokio::io::stdin(), codec, REQUEST_BYTES);
    // Whatever has arrived is sent at once, so typed lines do not wait for a full request.
    let mut chunks = lines.enumerate().ready_chunks(REQUEST_RECORDS);
    let mut send_all = async || {
        while let Some(lines) = chunks.next().await {
            for (index, line) in lines {
                match options.record(index == 0, line) {
                    Ok(Some(record)) => sender.push(index + 1, record).await?,
                    Ok(None) => {}
                    Err(error) => {
                        sender.flush().await?;
                        return Err(error.context(format!("line {}", index + 1)));
                    }
                }
            }
            sender.flush().await?;
        }
        Ok(())
    };
    let outcome = send_all().await;
    let count = sender.written;
    let topic = &options.topic;
    remark(&format!(
        "wrote {count} record{} to {topic}",
        if count == 1 { "" } else { "s" }
    ));
    outcome
}

impl Options {
    fn reads_json(&self) -> bool {
        self.input == Some(Input::Json)
    }

    fn max_line_bytes(&self) -> usize {
        if self.reads_json() {
            JSON_LINE_BYTES
        } else {
            LINE_BYTES
        }
    }

    fn choose_schemas(&self, encode: &mut v1::Encode) {
        if self.plain_keys {
            encode.key = Some(v1::SchemaChoice {
                plain: true,
                ..Default::default()
            });
        }
        let choice = encode.value.get_or_insert_default();
        if self.encode && !choice.plain {
            choice.subject = self.subject.clone().unwrap_or_default();
            choice.schema = self.schema_version.map(Schema::Version);
            choice.type_name =
                (self.type_name.clone()).unwrap_or(std::mem::take(&mut choice.type_name));
        }
    }

    fn json_record(&self, text: &[u8]) -> anyhow::Result<v1::NewRecord> {
        let mut record = json::record(text, self.encode)?;
        if let Some(encode) = &mut record.encode {
            self.choose_schemas(encode);
        }
        record.headers.extend(self.header.iter().cloned());
        record.partition = self
            .partition
            .or(record.partition.filter(|_| !self.repartition));
        Ok(record)
    }

    /// Archiving such lines as values is rare, and then `--format json` is rarer still.
    fn check_for_consumed_record(&self, first_line: &[u8]) -> anyhow::Result<()> {
        if self.input.is_none() && json::is_consumed_record(first_line) {
            let hint = "the input looks like that of `consume --format json`: --input json copies \
                        its records, and --input text writes each line as a value";
            ensure!(
                self.format != Format::Json,
                "{hint}; --format is for what produce prints"
            );
            remark(hint);
        }
        Ok(())
    }

    /// Where each record needs a separator or is JSON, a blank line cannot be meant as one.
    fn record(
        &self,
        is_first: bool,
        line: Result<Bytes, AnyDelimiterCodecError>,
    ) -> anyhow::Result<Option<v1::NewRecord>> {
        let line = line.map_err(|error| match error {
            AnyDelimiterCodecError::Io(error) => anyhow!(error),
            _ => anyhow!("longer than {} MiB", self.max_line_bytes() / MIB),
        })?;
        let mut text = line.strip_suffix(b"\r").unwrap_or(&line);
        if is_first {
            if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
                bail!("the input is UTF-16; save it as UTF-8");
            }
            text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
            self.check_for_consumed_record(text)?;
        }
        if self.reads_json() {
            return (!text.trim_ascii().is_empty())
                .then(|| self.json_record(text))
                .transpose();
        }
        let (key, value) = match self.key_separator.as_deref() {
            None if self.encode && text.trim_ascii().is_empty() => return Ok(None),
            None => (self.key.clone().map(Key::KeyText), text),
            Some(separator) => {
                let at = (text.windows(separator.len()))
                    .position(|window| window == separator.as_bytes());
                if at.is_none() && text.trim_ascii().is_empty() {
                    return Ok(None);
                }
                let at = at.with_context(|| format!("has no {separator:?} to end its key"))?;
                let key = Key::KeyBytes(line.slice_ref(&text[..at]));
                (Some(key), &text[at + separator.len()..])
            }
        };
        Ok(Some(v1::NewRecord {
            key,
            value: Some(Value::ValueBytes(line.slice_ref(value))),
            headers: self.header.clone(),
            partition: self.partition,
            timestamp_ms: None,
            encode: None,
        }))
    }
}

/// A refusal names a record by its place in the request, which the user has never seen.
fn with_lines(error: anyhow::Error, lines: &[usize]) -> anyhow::Error {
    let (first, last) = (lines.first().unwrap_or(&0), lines.last().unwrap_or(&0));
    // Earlier requests may have been written.
    let unwritten = format!("nothing from line {first} on was written");
    let message = format!("{error:#}").replace("no record was written", &unwritten);
    let named = message.split_once("records[").and_then(|(before, rest)| {
        let (index, after) = rest.split_once("].")?;
        let line = lines.get(index.parse::<usize>().ok()?)?;
        Some(anyhow!("line {line}: {before}{after}; {unwritten}"))
    });
    named.unwrap_or_else(|| match first == last {
        true => anyhow!("line {first}: {message}"),
        false => anyhow!("lines {first} to {last}: {message}"),
    })
}

/// Gathers records into requests, and sends one at a time so that they keep their order.
struct Sender<'a> {
    client: ProducerServiceClient<Channel>,
    options: &'a Options,
    records: Vec<v1::NewRecord>,
    /// The line of each record.
    lines: Vec<usize>,
    bytes: usize,
    written: usize,
}

impl Sender<'_> {
    async fn push(&mut self, line: usize, record: v1::NewRecord) -> anyhow::Result<()> {
        self.bytes += record.encoded_len();
        self.records.push(record);
        self.lines.push(line);
        if self.bytes >= REQUEST_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    fn remark_on_partitions(&self, failure: &str) {
        if self.options.reads_json() && failure.contains(Reason::PartitionNotFound.name()) {
            remark("a copy keeps each record's partition; --repartition chooses them by key");
        }
    }

    async fn flush(&mut self) -> anyhow::Result<()> {
        let lines = std::mem::take(&mut self.lines);
        let Some(&last_line) = lines.last() else {
            return Ok(());
        };
        self.bytes = 0;
        let mut encode = v1::Encode::default();
        self.options.choose_schemas(&mut encode);
        let request = v1::ProduceRequest {
            encode: self.options.encode.then_some(encode),
            topic: self.options.topic.clone(),
            records: std::mem::take(&mut self.records),
        };
        let response = answer(self.client.produce(request)).await;
        let results = response
            .inspect_err(|error| self.remark_on_partitions(&error.to_string()))
            .map_err(|error| with_lines(error, &lines))?
            .results;
        let expected = self.written + lines.len();
        for (line, result) in lines.into_iter().zip(results) {
            if let Some(problem) = result.problem {
                let doubt = if result.maybe_written {
                    ", but may be in the log"
                } else {
                    ""
                };
                remark(&format!("line {line} failed{doubt}: {}", explain(&problem)));
                continue;
            }
            self.written += 1;
            if self.options.format == Format::Json {
                let location =
                    json!({"line": line, "partition": result.partition, "offset": result.offset});
                // Not an I/O error, which would pass for a clean end with input left unsent.
                writeln!(io::stdout(), "{location}")
                    .map_err(|error| anyhow!("standard output: {error}"))?;
            }
        }
        if self.written < expected {
            bail!("stopped after line {last_line}");
        }
        Ok(())
    }
}
