//! Reads the files that `groups reset --from-file` restores offsets from.

use std::{collections::BTreeMap, fs::File, io, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;

use super::{csv, tables};
use crate::{
    api::v1,
    cli::position::offset_in,
    files::{decode, read_at_most},
    groups::offset_backup,
    model::{limits::MIB, topic_name},
};

const FILE_BYTES: usize = 256 * MIB;

/// Offsets by group.
pub type Backup = BTreeMap<String, Vec<v1::PartitionOffset>>;

struct Row {
    line: usize,
    /// Unset in the CSV of one group, which does not name it.
    group: Option<String>,
    offset: v1::PartitionOffset,
}

/// The offsets of `group`, or of every group in the file.
pub fn read(path: &Path, group: Option<String>) -> anyhow::Result<Backup> {
    let bytes = match path.to_str() {
        Some("-") => read_at_most(io::stdin(), FILE_BYTES),
        _ => read_at_most(File::open(path)?, FILE_BYTES),
    };
    match bytes {
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
            bail!("{error}; keep only the lines with offsets")
        }
        bytes => parse(&decode(&bytes?), group),
    }
}

fn parse(text: &str, wanted: Option<String>) -> anyhow::Result<Backup> {
    let rows = if text.contains(offset_backup::MARK)
        || text.contains(&offset_backup::MARK.replace('"', "\\\""))
    {
        log_lines(text)?
    } else if let Some(rows) = tables::rows(text)? {
        let row =
            |(line, group, cells): tables::Cells| Row::new(line, group.map(Into::into), cells);
        rows.into_iter().map(row).collect::<Result<_, _>>()?
    } else if text.trim_start().starts_with(['{', '[']) {
        descriptions(text)?
    } else {
        let row = |(line, group, cells): csv::Cells| {
            Row::new(line, group, cells.each_ref().map(String::as_str))
        };
        csv::rows(text)?
            .into_iter()
            .map(row)
            .collect::<Result<_, _>>()?
    };
    let mut groups = BTreeMap::<String, BTreeMap<_, Row>>::new();
    for row in rows {
        let group = row.group.clone().or_else(|| wanted.clone());
        let group = group.context("its rows name no group, so name one on the command line")?;
        let topic = row.offset.topic.clone();
        let partition = row.offset.partition();
        let is_wanted = wanted.as_ref().is_none_or(|wanted| *wanted == group);
        let rows = groups.entry(group.clone()).or_default();
        if let Some(earlier) = rows.get(&(topic.clone(), partition)).filter(|_| is_wanted) {
            let first = earlier.offset.offset();
            let second = row.offset.offset();
            ensure!(
                first == second,
                "group {group:?} has {topic}:{partition} at {first} on line {} and at {second} on \
                 line {}; keep only one",
                earlier.line,
                row.line
            );
        }
        rows.insert((topic, partition), row);
    }
    ensure!(!groups.is_empty(), "it holds no offsets");
    if let Some(wanted) = wanted {
        let others = groups
            .keys()
            .take(5)
            .map(|group| format!("{group:?}"))
            .join(", ");
        groups.retain(|group, _| *group == wanted);
        ensure!(
            !groups.is_empty(),
            "it has no offsets for {wanted:?}, but for {others}"
        );
    }
    let offsets = |rows: BTreeMap<_, Row>| rows.into_values().map(|row| row.offset).collect();
    Ok(groups
        .into_iter()
        .map(|(group, rows)| (group, offsets(rows)))
        .collect())
}

/// As the log, `describe` and grpcurl write it.
#[derive(Deserialize)]
struct Description {
    #[serde(alias = "groupId")]
    group_id: Option<String>,
    group: Option<Box<Description>>,
    #[serde(default)]
    committed: Vec<Committed>,
}

#[derive(Deserialize)]
struct Committed {
    topic: String,
    partition: serde_json::Number,
    /// Text in protobuf's JSON.
    offset: serde_json::Value,
    #[serde(alias = "topicId")]
    topic_id: Option<String>,
}

impl Description {
    fn rows(self, line: usize) -> anyhow::Result<Vec<Row>> {
        let group = self
            .group_id
            .or(self.group.and_then(|group| group.group_id));
        let row = |committed: Committed| {
            let offset = committed
                .offset
                .as_str()
                .map_or(committed.offset.to_string(), str::to_owned);
            let mut row = Row::new(
                line,
                group.clone(),
                [&committed.topic, &committed.partition.to_string(), &offset],
            )?;
            row.offset.topic_id = committed.topic_id.unwrap_or_default();
            Ok(row)
        };
        self.committed.into_iter().map(row).collect()
    }
}

impl Row {
    fn new(
        line: usize,
        group: Option<String>,
        [topic, partition, offset]: [&str; 3],
    ) -> anyhow::Result<Self> {
        ensure!(
            group.as_deref() != Some(""),
            "line {line}: the group is empty"
        );
        // A spreadsheet that writes 1.23E+11 has dropped digits, so no other form is taken.
        let number = |name: &str, text: &str| {
            let number = text.parse::<i64>().ok().filter(|&number| number >= 0);
            number.with_context(|| format!("line {line}: the {name} {text:?} is not plain digits"))
        };
        let topic = topic_name(&format!("line {line}"), topic)?;
        let partition = number("partition", partition)?.try_into();
        let partition = partition.with_context(|| format!("line {line}: the partition"))?;
        let offset = offset_in(&topic, partition, number("offset", offset)?);
        Ok(Self {
            line,
            group,
            offset,
        })
    }
}

fn log_lines(text: &str) -> anyhow::Result<Vec<Row>> {
    let backups = (1..).zip(text.lines()).filter_map(|(line, text)| {
        let unwrapped = backup_in_json(text);
        let text = unwrapped.as_deref().unwrap_or(text);
        let (_, json) = text[text.find(offset_backup::MARK)?..].split_once('=')?;
        // More of the line follows the JSON.
        let description = Description::deserialize(&mut serde_json::Deserializer::from_str(json));
        let description =
            description.map_err(|_| anyhow!("line {line}: its offsets are cut off or damaged"));
        Some(description.and_then(|description| description.rows(line)))
    });
    backups.flatten_ok().collect()
}

/// The message of an offset backup that was logged with `--log-format json`.
fn backup_in_json(line: &str) -> Option<String> {
    let mut objects = serde_json::Deserializer::from_str(&line[line.find('{')?..])
        .into_iter::<serde_json::Value>();
    let entry = objects
        .next()?
        .ok()
        .filter(|entry| entry["target"] == offset_backup::TARGET)?;
    entry["message"].as_str().map(str::to_owned)
}

/// One after another, or in an array.
fn descriptions(text: &str) -> anyhow::Result<Vec<Row>> {
    if text.trim_start().starts_with('[') {
        let all: Vec<Description> = serde_json::from_str(text)?;
        return all
            .into_iter()
            .map(|description| description.rows(1))
            .flatten_ok()
            .collect();
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Description>();
    let mut rows = Vec::new();
    let mut line = 1;
    let mut counted = 0;
    while let Some(description) = stream.next() {
        line += text[counted..stream.byte_offset()].matches('\n').count();
        counted = stream.byte_offset();
        rows.extend(description?.rows(line)?);
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(text: &str, group: Option<&str>) -> Result<String, String> {
        let backup = parse(text, group.map(Into::into)).map_err(|error| format!("{error:#}"))?;
        let rows = backup.iter().flat_map(|(group, offsets)| {
            (offsets.iter()).map(move |offset| {
                format!(
                    "{group}/{}/{}/{}",
                    offset.topic,
                    offset.partition(),
                    offset.offset()
                )
            })
        });
        Ok(rows.collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn every_form_gives_the_same_offsets() {
        let json = r#"{"group_id":"g","committed":[{"topic":"t","partition":0,"offset":7},{"topic":"t","partition":1,"offset":9}]}"#;
        for text in [
            "\nt,1,9\nt,0,7\n\n",
            "g,t,0,7\r\ng,t,1,9\r\nother,t,0,1",
            "Topic;Partition;Offset\n\"t\"; 0; 7\n;;\nt;1;9;\n",
            "Offsets of \"billing, before the reset\n\n[2027-01-01 10:00:00,123] WARN a, b\nt,0,7\nt,1,9",
            "Saved on Monday\nLag;Offset;Note;Partition;Group Id;Topic\n3;7;a,b;0;g;t\n1;9;;1;g;t\n;-;;2;g;t",
            "TOPIC,PARTITION,CURRENT-OFFSET,NEW_OFFSET,HOST\nt,0,1,7,h\nt,1,1,9\n",
            "t,0,7\ntopic,partition,offset\nt,1,9\ntopic,partition,offset",
            json,
            "t:0:7\nt:1:9\n",
            "GROUP TOPIC PARTITION CURRENT-OFFSET HOST\rg t 0 7 h\rg t 1 9 h\rg t 2 - h",
            "[2027-01-01] WARN x\nTOPIC PARTITION NEW-OFFSET\r\nt 0 7\r\nt 1 9",
            "Reset-offsets for input topics [t]\nTopic: t Partition: 0 Offset: 7\nTopic: t Partition: 1 Offset: 9\nDone.",
            &format!("[{json}]"),
            &format!(
                "INFO listening\nINFO deleting a group: offsets={json} cause=\"a, b\"\nINFO stopped"
            ),
            r#"{"group": {"groupId": "g"}, "committed": [
                {"topic": "t", "partition": 0, "offset": "7"}, {"topic": "t", "partition": 1, "offset": "9"}]}"#,
        ] {
            assert_eq!(
                restored(text, Some("g")).unwrap(),
                "g/t/0/7 g/t/1/9",
                "{text}"
            );
        }
    }

    #[test]
    fn without_a_group_every_group_in_the_file_is_restored() {
        assert_eq!(
            restored("\"a,b\",t,0,7\nc,t,0,1", None).unwrap(),
            "a,b/t/0/7 c/t/0/1"
        );
    }

    #[test]
    fn a_doubtful_file_is_refused_with_its_line() {
        for (text, group, message) in [
            ("t,0,7", None, "name no group"),
            ("", Some("g"), "no offsets"),
            ("h,t,0,7", Some("g"), r#"but for "h""#),
            (
                "t,0,7\nt,0,8",
                Some("g"),
                "at 7 on line 1 and at 8 on line 2",
            ),
            (
                "t,0,7\nt,1,1.2E+11",
                Some("g"),
                "line 2: the offset \"1.2E+11\"",
            ),
            ("t,0,7\nt,1,1,200", Some("g"), "line 2: expected"),
            (
                "GROUP TOPIC PARTITION CURRENT-OFFSET LOG-END-OFFSET LAG\ng t 0 1",
                None,
                "line 2: it is not a whole row",
            ),
            (
                "GROUP TOPIC PARTITION OFFSET-LAG\ng t 0 1",
                None,
                "--verbose",
            ),
            (
                "topic,partition,offset\nt,1,1,200",
                Some("g"),
                "line 2: it has more cells",
            ),
            (
                "a note\ntopic,partition,lag\nt,0,1",
                Some("g"),
                "line 2: the headings need",
            ),
            (
                "topic,partition,offset,current offset\nt,0,1,2",
                Some("g"),
                "line 1: the headings need",
            ),
            ("t,0,x\nt,1,9", Some("g"), "line 1: the offset"),
            ("t,0,7\na note\nt,1,9", Some("g"), "line 2: expected"),
            ("t,0,-1", Some("g"), "line 1: the offset"),
            (
                "x\noffsets={\"group_id\":\"g\",\"committed\":[{",
                None,
                "line 2: its offsets are cut off",
            ),
        ] {
            let error = restored(text, group).unwrap_err();
            assert!(error.contains(message), "{text}: {error}");
        }
    }
}
