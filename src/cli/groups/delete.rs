//! `topicwire groups delete` and `delete-offsets`.

use std::{collections::HashSet, time::Duration};

use anyhow::Context;
use serde_json::{Value, json};

use super::{Client, Execution, Named, Selection, word};
use crate::{
    api::v1::{
        self,
        delete_groups_response::{Outcome, Result as Deleted},
    },
    cli::{
        client::answer,
        output::{Format, Row, explain, print_all, problem_json, remark, remark_on},
        topics::FilterOptions,
    },
    model::parse_duration,
};

#[derive(clap::Args)]
pub struct Groups {
    #[command(flatten)]
    groups: Selection,

    /// Skip a group that was active within this time [default: 0s for ids, 10m for a pattern]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    min_idle: Option<Duration>,

    /// Keep trying this long for groups whose members are still leaving
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,

    /// Delete nothing if more groups than this match
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    max_groups: Option<u32>,

    #[command(flatten)]
    execution: Execution,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("topics").args(["topic", "pattern"]).required(true).multiple(true))]
pub struct Offsets {
    #[command(flatten)]
    group: Named,

    #[command(flatten)]
    topics: FilterOptions,

    #[command(flatten)]
    execution: Execution,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn groups(mut client: Client, options: Groups) -> anyhow::Result<()> {
    let filter = options
        .groups
        .filter()
        .context("name groups, or give --pattern")?;
    let named: HashSet<_> = filter.ids.iter().cloned().collect();
    let request = v1::DeleteGroupsRequest {
        groups: Some(filter),
        dry_run: !options.execution.execute,
        wait: options.wait.map(TryInto::try_into).transpose()?,
        min_idle: options.min_idle.map(TryInto::try_into).transpose()?,
        max_groups: options.max_groups.unwrap_or(0),
    };
    let response = answer(client.delete_groups(request)).await?;
    if response.results.is_empty() {
        remark("no group matches");
    } else {
        print_all(options.format, &response.results)?;
    }
    remark_on(&response.problems);
    let (done, spared): (Vec<_>, Vec<_>) = response
        .results
        .iter()
        .partition(|result| result.problem.is_none());
    // A pattern is expected to meet groups that are in use.
    let failed = spared
        .iter()
        .filter(|result| result.outcome() == Outcome::Failed || named.contains(&result.group_id));
    options
        .execution
        .conclude(done.len(), failed.count() + response.problems.len())
}

pub async fn offsets(mut client: Client, options: Offsets) -> anyhow::Result<()> {
    let request = v1::DeleteOffsetsRequest {
        group_id: options.group.required()?,
        topics: Some(options.topics.filter()),
        dry_run: !options.execution.execute,
    };
    let response = answer(client.delete_offsets(request)).await?;
    if !response.deleted.is_empty() {
        print_all(options.format, &response.deleted)?;
    }
    remark_on(&response.problems);
    options
        .execution
        .conclude(response.deleted.len(), response.problems.len())
}

impl Row for Deleted {
    const HEADINGS: &[&str] = &["GROUP", "OUTCOME", "WHY"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.group_id.clone(),
            word(self.outcome().as_str_name(), "OUTCOME_"),
            self.problem.as_ref().map_or("-".into(), explain),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "group_id": self.group_id,
            "outcome": word(self.outcome().as_str_name(), "OUTCOME_"),
            "problem": self.problem.as_ref().map(problem_json),
        })
    }
}
