//! `topicwire groups skip`.

use super::{Execution, Named};
use crate::{
    api::v1,
    cli::{
        client::{Operator, answer},
        output::{Format, print_fields, print_json},
        pending,
        position::offset_in,
    },
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    group: Named,

    /// The record's topic
    #[arg(long, value_name = "NAME")]
    topic: String,

    /// Its partition
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(i32).range(0..))]
    partition: i32,

    /// Its own offset, and not the next
    #[arg(long, value_parser = clap::value_parser!(i64).range(0..))]
    offset: i64,

    /// First copy it to its session's dead-letter topic
    #[arg(long)]
    dead_letter: bool,

    /// First copy it to this topic, as a stopped group needs
    #[arg(long, value_name = "NAME")]
    dead_letter_topic: Option<String>,

    /// Why, for the client and the dead letter
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    #[command(flatten)]
    execution: Execution,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn run(mut client: Operator, options: Options) -> anyhow::Result<()> {
    let execute = options.execution.execute;
    let request = v1::SkipRecordRequest {
        group_id: options.group.required()?,
        record: Some(offset_in(&options.topic, options.partition, options.offset)),
        dead_letter: options.dead_letter,
        dead_letter_topic: options.dead_letter_topic.unwrap_or_default(),
        reason: options.reason.unwrap_or_default(),
        dry_run: !execute,
    };
    let response = answer(client.skip_record(request)).await?;
    let record = response.pending.unwrap_or_default();
    let topic = Some(response.dead_letter_topic).filter(|topic| !topic.is_empty());
    if options.format == Format::Json {
        let mut json = pending::json(&record);
        json["dead_letter_topic"] = topic.into();
        json["skipped"] = execute.into();
        print_json(&json)?;
    } else {
        let copy = topic.map_or("with no copy kept".into(), |topic| {
            format!("with a copy in {topic}")
        });
        let outcome = match execute {
            true => ("Done", format!("skipped and committed, {copy}")),
            false => ("Plan", format!("skip it, {copy}")),
        };
        print_fields(&[&pending::fields(&record)[..], &[outcome]].concat())?;
    }
    options.execution.conclude(1, 0)
}
