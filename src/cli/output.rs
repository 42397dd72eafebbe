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
        return (rows.iter())
            .try_for_each(|row| writeln!(io::stdout(), "{}", json_line(&row.json())));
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
