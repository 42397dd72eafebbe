//! `topicwire dead-letters list` and `replay`.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{
    arguments::{Execution, Named},
    client::{answer, failure},
    connection::{Channel, Server, connect},
    output::{
        Columns, Format, Row, first_line, offset_json, offset_text, or_dash, print_all,
        print_fields, print_json, remark, remark_on, time_json, time_text,
    },
    position::{PositionArg, parse_position},
};
use crate::api::v1::{
    self,
    consumer_service_client::ConsumerServiceClient,
    dead_letter_service_client::DeadLetterServiceClient,
    list_dead_letters_response::{Event as Listed, ReasonCount, Summary},
    replay_dead_letters_response::{Event as Replayed, Plan},
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
const TABLE_ROWS: u64 = 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print dead letters with their origins, attempts and reasons, and count them by reason
    List(List),
    /// Send dead letters back to the group that failed them. Run it again to go on
    Replay(Replay),
}

#[derive(clap::Args)]
struct Selection {
    #[command(flatten)]
    group: Named,

    /// The dead-letter topic [default: that of the group's sessions]
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,

    /// Only those whose reason holds this text
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Only those that were first read here
    #[arg(long, value_name = "TOPIC[:PARTITION[@OFFSET]]", value_parser = origin)]
    origin: Option<v1::DeadLetterFilter>,

    /// Only those dead-lettered since this time (2026-03-01T12:00Z) or age (15m)
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Option<v1::Position>,

    /// Only those dead-lettered before this time or age
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Option<v1::Position>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    selection: Selection,

    /// Print this many at most. All are counted [default: 20 in a table, and all in JSON]
    #[arg(long, value_name = "COUNT")]
    limit: Option<u64>,
}

#[derive(clap::Args)]
pub struct Replay {
    #[command(flatten)]
    selection: Selection,

    /// Records a second
    #[arg(long, value_name = "COUNT", default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,

    /// Which of the group's retry topics to write to
    #[arg(long, value_name = "NAME")]
    retry_topic: Option<String>,

    #[command(flatten)]
    execution: Execution,
}

fn origin(text: &str) -> Result<v1::DeadLetterFilter, &'static str> {
    let usage = "expected TOPIC, TOPIC:PARTITION or TOPIC:PARTITION@OFFSET";
    let (rest, offset) = text
        .split_once('@')
        .map_or((text, None), |(rest, at)| (rest, Some(at)));
    let (topic, partition) = rest
        .split_once(':')
        .map_or((rest, None), |(topic, index)| (topic, Some(index)));
    if topic.is_empty() || offset.is_some() && partition.is_none() {
        return Err(usage);
    }
    Ok(v1::DeadLetterFilter {
        origin_topic: topic.to_owned(),
        origin_partition: partition.map(str::parse).transpose().map_err(|_| usage)?,
        origin_offset: offset.map(str::parse).transpose().map_err(|_| usage)?,
        ..Default::default()
    })
}

fn time(text: &str) -> Result<v1::Position, &'static str> {
    match parse_position(text) {
        Ok(PositionArg::At(at)) => Ok(v1::Position { at: Some(at) }),
        _ => Err("expected a time (2026-03-01T12:00Z) or an age (15m)"),
    }
}

impl Selection {
    async fn filter(self, channel: &Channel) -> anyhow::Result<v1::DeadLetterFilter> {
        let group = self.group.optional();
        Ok(v1::DeadLetterFilter {
            topic: match self.topic {
                Some(topic) => topic,
                None => {
                    topic_of(channel, group.clone().context("name a group, or --topic")?).await?
                }
            },
            group_id: group.unwrap_or_default(),
            reason_contains: self.reason.unwrap_or_default(),
            start: self.from,
            end: self.to,
            ..self.origin.unwrap_or_default()
        })
    }
}

async fn topic_of(channel: &Channel, group: String) -> anyhow::Result<String> {
    let request = v1::ListSessionsRequest {
        groups: Some(v1::GroupFilter {
            ids: vec![group],
            ..Default::default()
        }),
        all_replicas: true,
        ..Default::default()
    };
    let page = answer(ConsumerServiceClient::new(channel.clone()).list_sessions(request)).await?;
    remark_on(&page.problems);
    let topics = page
        .sessions
        .into_iter()
        .map(|session| session.dead_letter_topic);
    match BTreeSet::from_iter(topics.filter(|topic| !topic.is_empty()))
        .into_iter()
        .at_most_one()
    {
        Ok(Some(topic)) => Ok(topic),
        Ok(None) => {
            bail!("no session of the group shows a dead-letter topic; name it with --topic")
        }
        Err(mut several) => bail!(
            "its sessions use {}; choose one with --topic",
            several.join(" and ")
        ),
    }
}

pub async fn run(server: &Server, command: Command) -> anyhow::Result<()> {
    let channel = connect(server).await?;
    match command {
        Command::List(options) => list(channel, options).await,
        Command::Replay(options) => replay(channel, options).await,
    }
}

async fn list(channel: Channel, List { selection, limit }: List) -> anyhow::Result<()> {
    let is_table = selection.format == Format::Table;
    let limit = limit.or(is_table.then_some(TABLE_ROWS));
    let request = v1::ListDeadLettersRequest {
        filter: Some(selection.filter(&channel).await?),
        limit,
    };
    let mut stream =
        answer(DeadLetterServiceClient::new(channel).list_dead_letters(request)).await?;
    let mut columns = Columns(vec![20, 24, 16, 8]);
    if is_table {
        writeln!(io::stdout(), "{}", columns.line(v1::DeadLetter::HEADINGS))?;
    }
    while let Some(response) = stream.message().await.map_err(failure)? {
        match response.event {
            Some(Listed::DeadLetter(letter)) if is_table => {
                writeln!(io::stdout(), "{}", columns.line(&letter.cells()))?
            }
            Some(Listed::DeadLetter(letter)) => print_json(&letter.json())?,
            Some(Listed::Summary(summary)) => print_summary(summary, limit, is_table)?,
            Some(Listed::Heartbeat(_)) | None => {}
        }
    }
    Ok(())
}

fn print_summary(mut summary: Summary, limit: Option<u64>, is_table: bool) -> io::Result<()> {
    if summary.foreign_records > 0 {
        remark(&format!(
            "{} records of the topic are no dead letters that this release reads",
            summary.foreign_records
        ));
    }
    if let Some(limit) = limit.filter(|&limit| limit < summary.count) {
        remark(&format!(
            "{limit} of {} are shown; --limit shows more",
            summary.count
        ));
    }
    if summary.with_other_reasons > 0 {
        summary.reasons.push(ReasonCount {
            reason: "(other reasons)".into(),
            count: summary.with_other_reasons,
        });
    }
    if is_table {
        writeln!(io::stdout())?;
        return print_all(Format::Table, &summary.reasons);
    }
    print_json(
        &json!({"count": summary.count, "reasons": summary.reasons.iter().map(Row::json).collect::<Value>()}),
    )
}

async fn replay(channel: Channel, options: Replay) -> anyhow::Result<()> {
    let format = options.selection.format;
    let request = v1::ReplayDeadLettersRequest {
        filter: Some(options.selection.filter(&channel).await?),
        records_per_second: options.rate,
        retry_topic: options.retry_topic.unwrap_or_default(),
        dry_run: !options.execution.execute,
    };
    let mut stream =
        answer(DeadLetterServiceClient::new(channel).replay_dead_letters(request)).await?;
    let mut count = 0;
    let mut next_report = Instant::now();
    let interrupted = |status| anyhow!("{}\nrun the command again to go on", failure(status));
    while let Some(response) = stream.message().await.map_err(interrupted)? {
        match response.event {
            Some(Replayed::Plan(plan)) => {
                count = plan.count;
                print_plan(&plan, options.rate, format)?;
            }
            Some(Replayed::Replayed(done)) if done == count || Instant::now() >= next_report => {
                next_report = Instant::now() + PROGRESS_INTERVAL;
                match format {
                    Format::Json => print_json(&json!({"replayed": done, "count": count}))?,
                    Format::Table => writeln!(io::stdout(), "Replayed {done} of {count}")?,
                }
            }
            _ => {}
        }
    }
    options.execution.conclude(count as usize, 0)
}

fn print_plan(plan: &Plan, rate: u32, format: Format) -> io::Result<()> {
    if format == Format::Json {
        return print_json(&json!({
            "retry_topic": plan.retry_topic,
            "count": plan.count,
            "already_replayed": plan.already_replayed,
            "failed_again": plan.failed_again,
            "maybe_replayed": plan.maybe_replayed,
        }));
    }
    let if_any = |count: u64, remark: &str| {
        if count > 0 {
            format!("{count}{remark}")
        } else {
            String::new()
        }
    };
    print_fields(&[
        (
            "To replay",
            format!(
                "{}, through {}, at {rate} a second",
                plan.count, plan.retry_topic
            ),
        ),
        (
            "Of those, unknown",
            if_any(
                plan.maybe_replayed,
                " are older than the retry topic's records, and may have been replayed before",
            ),
        ),
        ("Replayed before", if_any(plan.already_replayed, "")),
        (
            "Failed again",
            if_any(plan.failed_again, ", which are left for the next replay"),
        ),
    ])
}

impl Row for v1::DeadLetter {
    const HEADINGS: &[&str] = &["TIME", "ORIGIN", "GROUP", "ATTEMPTS", "REASON"];

    fn cells(&self) -> Vec<String> {
        vec![
            time_text(self.time),
            self.origin.as_ref().map(offset_text).unwrap_or_default(),
            or_dash(&self.group_id),
            self.attempts.to_string(),
            or_dash(&first_line(&self.reason)),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "position": self.position.as_ref().map(offset_json),
            "time": time_json(self.time),
            "origin": self.origin.as_ref().map(offset_json),
            "group_id": self.group_id,
            "attempts": self.attempts,
            "reason": self.reason,
        })
    }
}

impl Row for ReasonCount {
    const HEADINGS: &[&str] = &["COUNT", "REASON"];

    fn cells(&self) -> Vec<String> {
        vec![self.count.to_string(), or_dash(&self.reason)]
    }

    fn json(&self) -> Value {
        json!({"reason": self.reason, "count": self.count})
    }
}
