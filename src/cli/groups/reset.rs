//! `topicwire groups reset` and `undo`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{Client, Execution, Named, backup};
use crate::{
    api::v1::{
        self, position::At, reset_offsets_response::Change, undo_offsets_response::Operation,
    },
    cli::{
        client::{Operator, answer},
        output::{Format, Row, explain, number, print_all, problem_json, remark, time_text},
        position::{PositionArg, offset_in, parse_position},
        topics::FilterOptions,
    },
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").args(["to", "shift_by", "from_file"]).required(true))]
pub struct Options {
    #[command(flatten)]
    group: Named,

    /// Move to earliest, latest, a time (2026-03-01T12:00Z), an age (15m) or an offset
    #[arg(long, value_name = "POSITION", value_parser = parse_position)]
    to: Option<PositionArg>,

    /// Move each offset forward, or with a negative number back
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    shift_by: Option<i64>,

    /// Restore from the server's log, describe's JSON, or what Kafka's tools print or export; - is
    /// standard input. Without a GROUP, every group in the file is restored
    #[arg(long, value_name = "FILE", conflicts_with_all = ["FilterOptions", "partition"])]
    from_file: Option<PathBuf>,

    /// Without these, every topic that the group has offsets for
    #[command(flatten)]
    topics: FilterOptions,

    /// Only this partition of each --topic; repeatable
    #[arg(long, value_name = "NUMBER", value_delimiter = ',', requires = "topic")]
    #[arg(conflicts_with_all = ["pattern", "exclude"], value_parser = clap::value_parser!(i32).range(0..))]
    partition: Vec<i32>,

    #[command(flatten)]
    execution: Execution,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Undo {
    #[command(flatten)]
    group: Named,

    #[command(flatten)]
    execution: Execution,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn undo(mut client: Operator, options: Undo) -> anyhow::Result<()> {
    let group = options.group.required()?;
    let request = v1::UndoOffsetsRequest {
        group_id: group.clone(),
        dry_run: !options.execution.execute,
    };
    let response = answer(client.undo_offsets(request)).await?;
    let operation = match response.operation() {
        Operation::Deletion => "deletion",
        Operation::OutsideCommit => "commit from outside the group",
        _ => "reset",
    };
    remark(&format!(
        "these are the offsets from before the {operation} at {}",
        time_text(response.operation_time)
    ));
    remark_on_blocker(response.blocker);
    let rows = response
        .changes
        .into_iter()
        .map(|change| Moved(group.clone(), change));
    conclude(&Vec::from_iter(rows), 0, options.format, &options.execution)
}

fn remark_on_blocker(blocker: Option<v1::Problem>) {
    if let Some(problem) = blocker {
        remark(&format!(
            "--execute would be refused now: {}",
            explain(&problem)
        ));
    }
}

fn remark_on_new_group(group: &str, is_executed: bool) {
    remark(&match is_executed {
        true => format!(
            "there was no group {group:?}, so this has created it; if the name is misspelt, no \
             group that you meant has moved, and `topicwire groups delete` removes this one"
        ),
        false => format!("there is no group {group:?}, so this would create it; check the name"),
    });
}

fn remark_on_offset(offset: i64, rows: &[Moved]) {
    const YEARS: std::ops::Range<i64> = 1970..2100;
    if YEARS.contains(&offset) {
        remark(&format!(
            "--to {offset} is an offset, not a year; for a date, write {offset}-01-01"
        ));
    }
    let skipped = |Moved(_, change): &Moved| {
        let new = change
            .new_offset
            .filter(|&new| change.clamped && new < offset)?;
        Some((new - change.old_offset?).max(0))
    };
    let skipped: i64 = rows.iter().filter_map(skipped).sum();
    if skipped > 0 {
        remark(&format!(
            "offset {offset} is beyond the end of the log, so this skips a backlog of {skipped}; \
             `topicwire groups undo` takes a reset back"
        ));
    }
}

fn conclude(
    rows: &[Moved],
    refused: usize,
    format: Format,
    execution: &Execution,
) -> anyhow::Result<()> {
    print_all(format, rows)?;
    let failed = rows.iter().filter(|row| row.1.problem.is_some()).count();
    execution.conclude(rows.len() - failed, failed + refused)
}

pub async fn run(mut client: Client, options: Options) -> anyhow::Result<()> {
    let blank = v1::ResetOffsetsRequest {
        dry_run: !options.execution.execute,
        ..Default::default()
    };
    let requests = if let Some(path) = &options.from_file {
        let backup = backup::read(path, options.group.optional());
        let backup = backup.with_context(|| path.display().to_string())?;
        let request = |(group_id, offsets)| v1::ResetOffsetsRequest {
            group_id,
            offsets,
            ..blank.clone()
        };
        backup.into_iter().map(request).collect()
    } else {
        let topics = &options.topics;
        let listed = &options.partition;
        let chosen = topics.is_chosen();
        ensure!(
            chosen || topics.exclude.is_none(),
            "--exclude needs --pattern"
        );
        let request = v1::ResetOffsetsRequest {
            group_id: options.group.required()?,
            shift_by: options.shift_by,
            topics: (chosen && listed.is_empty()).then(|| topics.filter()),
            partitions: topics.partitions(listed),
            ..blank
        };
        vec![with_target(&mut client, request, options.to).await?]
    };

    let mut rows = Vec::new();
    let mut refused = 0;
    let is_alone = requests.len() == 1;
    for request in requests {
        let group = request.group_id.clone();
        let count = request.offsets.len();
        match answer(client.reset_offsets(request)).await {
            Ok(response) => {
                remark_on_blocker(response.blocker);
                if response.creates_group {
                    remark_on_new_group(&group, options.execution.execute);
                }
                let changes = response.changes.into_iter();
                rows.extend(changes.map(|change| Moved(group.clone(), change)));
            }
            Err(error) if is_alone => return Err(error),
            Err(error) => {
                remark(&format!("{group}: {error}"));
                refused += count;
            }
        }
    }
    if let Some(PositionArg::Offset(offset)) = options.to {
        remark_on_offset(offset, &rows);
    }
    conclude(&rows, refused, options.format, &options.execution)
}

/// An offset goes with each partition by name, so a dry run first finds out which those are.
async fn with_target(
    client: &mut Client,
    mut request: v1::ResetOffsetsRequest,
    to: Option<PositionArg>,
) -> anyhow::Result<v1::ResetOffsetsRequest> {
    request.position = to.map(|to| v1::Position {
        at: Some(match to {
            PositionArg::At(at) => at,
            PositionArg::Offset(_) => At::Earliest(true),
        }),
    });
    let Some(PositionArg::Offset(offset)) = to else {
        return Ok(request);
    };
    let probe = v1::ResetOffsetsRequest {
        dry_run: true,
        ..request.clone()
    };
    let changes = answer(client.reset_offsets(probe)).await?.changes;
    let at_offset = |change: Change| offset_in(&change.topic, change.partition(), offset);
    Ok(v1::ResetOffsetsRequest {
        group_id: request.group_id,
        offsets: changes.into_iter().map(at_offset).collect(),
        dry_run: request.dry_run,
        ..Default::default()
    })
}

struct Moved(String, Change);

impl Row for Moved {
    const HEADINGS: &[&str] = &["GROUP", "TOPIC", "PARTITION", "OLD", "NEW", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let Self(group, change) = self;
        let note = if change.clamped {
            "clamped to the log"
        } else {
            "-"
        };
        vec![
            group.clone(),
            change.topic.clone(),
            number(change.partition),
            number(change.old_offset),
            number(change.new_offset),
            change.problem.as_ref().map_or(note.into(), explain),
        ]
    }

    fn json(&self) -> Value {
        let Self(group, change) = self;
        json!({
            "group_id": group,
            "topic": change.topic,
            "partition": change.partition,
            "old_offset": change.old_offset,
            "new_offset": change.new_offset,
            "clamped": change.clamped,
            "problem": change.problem.as_ref().map(problem_json),
        })
    }
}
