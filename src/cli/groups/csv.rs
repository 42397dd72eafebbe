//! Reads offsets from CSV, as Kafka's tool exports it or as a spreadsheet saves it.
//!
//! Without headings a row is `topic,partition,offset`, after `group,` when there are several.

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use regex::Regex;

/// A spreadsheet may have changed the commas.
const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// Headings are compared by their letters alone.
const GROUP_HEADINGS: [&str; 3] = ["group", "groupid", "consumergroup"];
/// The first of these lists of which it has a heading gives the offset to restore.
const OFFSET_HEADINGS: [&[&str]; 2] = [
    &["newoffset"],
    &["offset", "currentoffset", "committedoffset"],
];
/// What Kafka's tools print for a partition without an offset.
const NO_OFFSET: &str = "-";

/// A line's number, a group if it names one, and a topic, a partition and an offset.
pub type Cells = (usize, Option<String>, [String; 3]);

struct Columns {
    group: Option<usize>,
    /// Of the topic, the partition and the offset.
    others: [usize; 3],
    count: usize,
    has_headings: bool,
}

pub fn rows(text: &str) -> anyhow::Result<Vec<Cells>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let row_end = Regex::new(r#"[\w.-]"?\s*([,;\t|])\s*"?\d+"?\s*[,;\t|]"#)?;
    let separator_of = |line: &str| {
        let has_headings = |separator: &char| is_headings(&Vec::from_iter(line.split(*separator)));
        let of_row = || row_end.captures_iter(line).last()?[1].chars().next();
        SEPARATORS.into_iter().find(has_headings).or_else(of_row)
    };
    // Text above the table is left out whole, since it need not close its quotes.
    let first = (text.lines().enumerate()).find_map(|(at, line)| Some((at, separator_of(line)?)));
    let (skipped, separator) = first.unwrap_or((0, ','));
    let table = text.lines().skip(skipped).join("\n");
    let mut reader = ::csv::ReaderBuilder::new()
        .delimiter(separator as u8)
        .has_headers(false)
        .flexible(true)
        .trim(::csv::Trim::All)
        .from_reader(table.as_bytes());
    let mut rows = Vec::new();
    let mut columns = None;
    for record in reader.records() {
        let record = record?;
        let line = skipped + (record.position()).map_or(0, |position| position.line() as usize);
        let mut cells = Vec::from_iter(&record);
        if is_headings(&cells) {
            columns = Some(Columns::from_headings(line, &cells)?);
            continue;
        }
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        if !cells.is_empty() {
            let columns = columns.get_or_insert_with(|| Columns::in_kafkas_order(cells.len() == 4));
            rows.extend(columns.read(line, &cells)?);
        }
    }
    Ok(rows)
}

fn letters(heading: &str) -> String {
    heading
        .to_lowercase()
        .replace(|c: char| !c.is_alphanumeric(), "")
}

fn is_headings(cells: &[&str]) -> bool {
    ["topic", "partition"]
        .iter()
        .all(|name| cells.iter().any(|cell| letters(cell) == *name))
}

impl Columns {
    fn in_kafkas_order(has_group: bool) -> Self {
        let first = usize::from(has_group);
        Self {
            group: has_group.then_some(0),
            others: [first, first + 1, first + 2],
            count: first + 3,
            has_headings: false,
        }
    }

    fn from_headings(line: usize, cells: &[&str]) -> anyhow::Result<Self> {
        let all = |names: &[&str]| {
            Vec::from_iter(
                cells
                    .iter()
                    .positions(|cell| names.contains(&&*letters(cell))),
            )
        };
        let offsets = OFFSET_HEADINGS
            .map(all)
            .into_iter()
            .find(|found| !found.is_empty());
        let groups = all(&GROUP_HEADINGS);
        match (
            &*all(&["topic"]),
            &*all(&["partition"]),
            offsets.as_deref(),
            groups.len(),
        ) {
            (&[topic], &[partition], Some(&[offset]), ..=1) => Ok(Self {
                group: groups.first().copied(),
                others: [topic, partition, offset],
                count: cells.len(),
                has_headings: true,
            }),
            _ => bail!(
                "line {line}: the headings need one topic, one partition and one offset, and at most one group"
            ),
        }
    }

    fn read(&self, line: usize, cells: &[&str]) -> anyhow::Result<Option<Cells>> {
        ensure!(
            self.has_headings || cells.len() == self.count,
            "line {line}: expected topic,partition,offset on every line, or \
             group,topic,partition,offset; or else headings, a table of Kafka's tools, describe's \
             JSON, or the server's log"
        );
        ensure!(
            cells.len() <= self.count,
            "line {line}: it has more cells than there are headings"
        );
        let cell = |at: usize| {
            let text = cells.get(at).map(|&cell| cell.to_owned());
            text.with_context(|| format!("line {line}: it is not a whole row"))
        };
        let [topic, partition, offset] = self.others.map(cell);
        let cells = (
            line,
            self.group.map(cell).transpose()?,
            [topic?, partition?, offset?],
        );
        Ok((cells.2[2] != NO_OFFSET).then_some(cells))
    }
}
