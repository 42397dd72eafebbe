//! Reads offsets from what Kafka's tools print.
//!
//! Their columns differ by tool, release and flag, so a table's headings say how to read its rows.
//! Cells can be wider than their headings, and Kafka 3.9 prints a reset's rows with no line break
//! between them.

use anyhow::{bail, ensure};
use regex::Regex;

/// The first of these that a table has is the offset to restore.
const OFFSET_HEADINGS: [&str; 2] = ["NEW-OFFSET", "CURRENT-OFFSET"];
const NUMBER_HEADINGS: [&str; 5] = [
    "CURRENT-OFFSET",
    "LEADER-EPOCH",
    "LOG-END-OFFSET",
    "LAG",
    "OFFSET-LAG",
];
/// How the lines between the tables begin: the tools' remarks, their logs, and a shell's prompt.
const REMARKS: [&str; 8] = [
    "Consumer group ",
    "Streams group ",
    "Warning",
    "WARN",
    "SLF4J",
    "Note:",
    "[",
    "$ ",
];

/// A line's number, a group if it names one, and a topic, a partition and an offset.
pub type Cells<'a> = (usize, Option<&'a str>, [&'a str; 3]);

/// Unset for text that is none of these.
pub fn rows(text: &str) -> anyhow::Result<Option<Vec<Cells<'_>>>> {
    let headings = Regex::new(
        r"^\s*(?:GROUP\s+)?TOPIC\s+PARTITION(?:\s+[A-Z]+(?:-[A-Z]+)*-(?:OFFSET|EPOCH|ID|LAG)\b|\s+LAG\b|\s+HOST\b)+",
    )?;
    // kafka-get-offsets, and kafka-streams-application-reset.
    let lists = [
        r"^([\w.-]+):(\d+):(\d*)$",
        r"^Topic: (\S+) Partition: (\d+) Offset: (\d+)$",
    ];
    let lists = [Regex::new(lists[0])?, Regex::new(lists[1])?];
    let mut table: Option<(&str, Regex)> = None;
    let mut rows = Vec::new();
    let mut is_known = false;
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (line, mut rest) in (1..).zip(lines.map(str::trim)) {
        if let Some(found) = headings.find(rest) {
            let is_same = |(known, _): &(&str, _)| {
                known
                    .split_whitespace()
                    .eq(found.as_str().split_whitespace())
            };
            if !table.as_ref().is_some_and(is_same) {
                table = Some((found.as_str(), row_pattern(line, found.as_str())?));
            }
            rest = rest[found.end()..].trim_start();
            is_known = true;
        } else if let Some(cells) = lists.iter().find_map(|list| list.captures(rest)) {
            let cells = cells.extract().1;
            ensure!(
                !cells[2].is_empty(),
                "line {line}: the tool found no offset for {}:{}",
                cells[0],
                cells[1]
            );
            rows.push((line, None, cells));
            is_known = true;
            continue;
        }
        while let Some((_, pattern)) = table.as_ref().filter(|_| !rest.is_empty()) {
            let Some(row) = pattern.captures(rest) else {
                ensure!(
                    REMARKS.iter().any(|remark| rest.starts_with(remark)),
                    "line {line}: it is not a whole row of the table above; mend it or remove it"
                );
                break;
            };
            let cell = |name| row.name(name).map(|cell| cell.as_str());
            let cells = ["topic", "partition", "offset"].map(|name| cell(name).unwrap_or("-"));
            // A partition that has no commit yet, or a member that has no partition.
            if cells[2] != "-" {
                rows.push((line, cell("group"), cells));
            }
            rest = rest[row.get_match().end()..].trim_start();
        }
    }
    Ok(is_known.then_some(rows))
}

fn row_pattern(line: usize, headings: &str) -> anyhow::Result<Regex> {
    let headings = Vec::from_iter(headings.split_whitespace());
    let Some(offset) = OFFSET_HEADINGS
        .into_iter()
        .find(|name| headings.contains(name))
    else {
        bail!(
            "line {line}: the table has no committed offsets; a Streams group's has them with --verbose, and a share group has none"
        );
    };
    let mut cells = Vec::new();
    for heading in headings {
        cells.push(match heading {
            // An id may have spaces.
            "GROUP" => r"(?<group>.+?)",
            "TOPIC" => r"(?<topic>[\w.-]+)",
            "PARTITION" => r"(?<partition>\d+|-)",
            _ if heading == offset => r"(?<offset>\d+|-)",
            _ if NUMBER_HEADINGS.contains(&heading) => r"(?:-?\d+|-)",
            _ => {
                cells.push(".*");
                break;
            }
        });
    }
    // Only a cell's padding can show that another row follows.
    Ok(Regex::new(&format!(r"^{}(?:\s\s|$)", cells.join(r"\s+")))?)
}
