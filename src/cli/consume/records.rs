//! Prints the records that `consume` receives.

use std::io::{self, IsTerminal};

use anyhow::ensure;
use itertools::Itertools;
use jiff::Timestamp;

use super::json::{self, Encoding};
use crate::{
    api::v1,
    cli::output::{Columns, number, or_dash},
    model::{packed::PackedRecord, text::plain},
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

    pub fn render(&mut self, batch: &v1::Batch, records: &[PackedRecord]) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        for record in records {
            match self.options.format {
                Format::None => break,
                Format::Raw => self.raw(record, &mut output),
                Format::Json => json::write(batch, record, self.options.encoding, &mut output)?,
                Format::Table => {
                    let columns = self.columns.get_or_insert_with(|| {
                        let mut columns = Columns(vec![batch.topic.len().max(12), 9, 8, 24, 8, 7]);
                        output.extend((columns.line(&HEADINGS) + "\n").as_bytes());
                        columns
                    });
                    output.extend((columns.line(&cells(batch, record)) + "\n").as_bytes());
                }
            }
        }
        Ok(output)
    }

    fn raw(&self, record: &PackedRecord, output: &mut Vec<u8>) {
        let mut write = |payload: Option<&[u8]>, after: &str| {
            let bytes = payload.unwrap_or_default();
            match self.is_terminal.then(|| str::from_utf8(bytes)) {
                None => output.extend(bytes),
                Some(Ok(text)) => output.extend(plain(text).as_bytes()),
                Some(Err(_)) => output.extend(bytes.escape_ascii()),
            }
            output.extend(after.as_bytes());
        };
        if let Some(separator) = &self.options.key_separator {
            write(record.key, separator);
        }
        write(
            record.value,
            self.options.delimiter.as_deref().unwrap_or("\n"),
        );
    }
}

fn cell(payload: Option<&[u8]>) -> String {
    match payload {
        None => "null".to_owned(),
        Some([]) => "\"\"".to_owned(),
        Some(bytes) => {
            str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), str::to_owned)
        }
    }
}

fn cells(batch: &v1::Batch, record: &PackedRecord) -> [String; HEADINGS.len()] {
    let time = (record.timestamp_ms).and_then(|millis| Timestamp::from_millisecond(millis).ok());
    let header = |(name, value)| format!("{}={}", String::from_utf8_lossy(name), cell(value));
    [
        batch.topic.clone(),
        batch.partition().to_string(),
        record.offset.to_string(),
        number(time.map(|time| format!("{time:.3}"))),
        cell(record.key),
        or_dash(&record.headers().map(header).join(",")),
        cell(record.value),
    ]
}
