//! Tables for people and JSON lines for programs.

use std::io::{self, Write};

use itertools::Itertools;
use jiff::Timestamp;
use serde_json::{Value, json};
use tabwriter::TabWriter;

use crate::{
    api::v1,
    model::text::{json_line, plain},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Columns, with control characters escaped
    #[default]
    Table,
    /// One JSON object on each line
    Json,
}

/// Something that prints as a row or as an object.
pub trait Row {
    const HEADINGS: &[&str];

    fn cells(&self) -> Vec<String>;

    fn json(&self) -> Value;
}

pub fn print_all<T: Row>(format: Format, rows: &[T]) -> io::Result<()> {
    if format == Format::Json {
        return rows.iter().try_for_each(|row| print_json(&row.json()));
    }
    let mut table = TabWriter::new(io::stdout()).padding(2);
    writeln!(table, "{}", T::HEADINGS.join("\t"))?;
    for row in rows {
        writeln!(
            table,
            "{}",
            row.cells().iter().map(|cell| plain(cell)).join("\t")
        )?;
    }
    table.flush()
}

/// Aligns rows that arrive one at a time. A column widens when a cell needs it, up to a limit.
/// The last column has no width.
pub struct Columns(pub Vec<usize>);

impl Columns {
    pub fn line(&mut self, cells: &[impl AsRef<str>]) -> String {
        const WIDEST: usize = 48;
        let mut line = String::new();
        for (index, cell) in cells.iter().map(|cell| plain(cell.as_ref())).enumerate() {
            match self.0.get_mut(index).filter(|_| index + 1 < cells.len()) {
                Some(width) => {
                    *width = cell.chars().count().min(WIDEST).max(*width);
                    line += &format!("{cell:width$}  ", width = *width);
                }
                None => line += &cell,
            }
        }
        line
    }
}

/// A line for the person, apart from the output.
pub fn remark(text: &str) {
    writeln!(io::stderr(), "topicwire: {}", plain(text)).ok();
}

/// One name and its value on each line. Those without a value are left out.
pub fn print_fields(fields: &[(&str, String)]) -> io::Result<()> {
    let mut table = TabWriter::new(io::stdout()).padding(2);
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        writeln!(table, "{name}:\t{}", plain(value))?;
    }
    table.flush()
}

pub fn print_json(value: &Value) -> io::Result<()> {
    writeln!(io::stdout(), "{}", json_line(value))
}

/// As much of a reason as a table has room for.
pub fn first_line(text: &str) -> String {
    text.lines()
        .next()
        .unwrap_or_default()
        .chars()
        .take(60)
        .collect()
}

/// `orders:2@1500`.
pub fn offset_text(at: &v1::PartitionOffset) -> String {
    format!("{}:{}@{}", at.topic, at.partition(), at.offset())
}

pub fn offset_json(at: &v1::PartitionOffset) -> Value {
    json!({"topic": at.topic, "partition": at.partition, "offset": at.offset})
}

pub fn time_text(at: Option<prost_types::Timestamp>) -> String {
    number(time(at).map(|time| format!("{time:.0}")))
}

pub fn pause_text(pause: &v1::OperatorPause) -> String {
    let scope = if pause.whole_group {
        "with its group, "
    } else {
        ""
    };
    let end = pause
        .end_time
        .map(|end| format!(" until {}", time_text(Some(end))));
    let reason = (!pause.reason.is_empty()).then(|| format!(": {}", pause.reason));
    let (caller, start) = (&pause.principal, time_text(pause.start_time));
    format!(
        "{scope}by {caller} at {start}{}{}",
        end.unwrap_or_default(),
        reason.unwrap_or_default()
    )
}

pub fn pause_json(pause: &v1::OperatorPause) -> Value {
    json!({
        "principal": pause.principal,
        "reason": pause.reason,
        "start_time": time_json(pause.start_time),
        "end_time": time_json(pause.end_time),
        "whole_group": pause.whole_group,
    })
}

/// A dash stands for nothing, so that every column has a word.
pub fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.to_owned()
}

pub fn number(number: Option<impl ToString>) -> String {
    number.map_or("-".to_owned(), |number| number.to_string())
}

pub fn time(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok())
}

pub fn time_json(at: Option<prost_types::Timestamp>) -> Value {
    time(at).map(|time| time.to_string()).into()
}

pub fn explain(problem: &v1::Problem) -> String {
    format!("{} ({})", problem.message, problem.reason)
}

pub fn remark_on(problems: &[v1::Problem]) {
    problems
        .iter()
        .for_each(|problem| remark(&explain(problem)));
}

pub fn partition_json(partition: &v1::TopicPartition) -> Value {
    json!({"topic": partition.topic, "partition": partition.partition})
}

pub fn problem_json(problem: &v1::Problem) -> Value {
    json!({"reason": problem.reason, "message": problem.message})
}

/// `GROUP_STATE_STABLE` is `stable`, and `OUTCOME_IN_USE` is `in-use`.
pub fn word(name: &str, prefix: &str) -> String {
    match name.trim_start_matches(prefix) {
        "UNSPECIFIED" => "unknown".to_owned(),
        name => name.to_lowercase().replace('_', "-"),
    }
}
