//! Tables for people and JSON lines for programs.

use std::io::{self, Write};

use itertools::Itertools;
use serde_json::Value;
use tabwriter::TabWriter;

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
pub struct Columns {
    widths: Vec<usize>,
}

impl Columns {
    /// The last column has no width.
    pub fn new(widths: &[usize]) -> Self {
        let widths = widths.to_vec();
        Self { widths }
    }

    pub fn line(&mut self, cells: &[impl AsRef<str>]) -> String {
        const WIDEST: usize = 48;
        let mut line = String::new();
        for (index, cell) in cells.iter().map(|cell| plain(cell.as_ref())).enumerate() {
            match self
                .widths
                .get_mut(index)
                .filter(|_| index + 1 < cells.len())
            {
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

/// Characters that a terminal would obey, or that reorder the text around them.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, escaped: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            safe += &escaped(c);
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Keeps users' text on one line, and out of the terminal's controls.
pub fn plain(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

/// JSON allows some controls unescaped that a terminal would obey.
pub fn json_line(value: &Value) -> String {
    escape(&value.to_string(), |c| format!("\\u{:04x}", u32::from(c)))
}

/// A line for the person, apart from the output.
pub fn remark(text: &str) {
    writeln!(io::stderr(), "topicwire: {}", plain(text)).ok();
}

/// A dash stands for nothing, so that every column has a word.
pub fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\n\t\u{1b}[2J\u{9b}\u{202e}é";

    #[test]
    fn controls_are_escaped_and_other_text_is_not() {
        assert_eq!(plain(HOSTILE), r"a\n\t\u{1b}[2J\u{9b}\u{202e}é");
    }

    #[test]
    fn a_json_line_has_no_controls_and_reads_back_the_same() {
        let line = json_line(&HOSTILE.into());
        assert!(!line.chars().any(is_unsafe));
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), HOSTILE);
    }
}
