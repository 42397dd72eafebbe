//! `topicwire lag` and `topicwire top`.

mod explain;
mod format;
mod table;
mod thresholds;
pub mod top;

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use itertools::Itertools;

use super::{
    client::{RECEIVE_BYTES, all_pages, operator},
    connection::{Channel, Server, connect},
    groups::Selection,
    output::{Format, explain, remark},
};
use crate::{
    api::v1::{self, lag_service_client::LagServiceClient},
    model::parse_duration,
};

type Client = LagServiceClient<Channel>;

#[derive(clap::Args)]
struct LagFilter {
    #[command(flatten)]
    groups: Selection,

    /// Count only this topic; repeatable
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,

    /// Count only topics whose whole name matches this regular expression
    #[arg(long, value_name = "REGEX")]
    topic_pattern: Option<String>,
}

impl LagFilter {
    fn filters(self) -> (Option<v1::GroupFilter>, Option<v1::TopicFilter>) {
        let is_narrowed = !self.topic.is_empty() || self.topic_pattern.is_some();
        let topics = is_narrowed.then(|| v1::TopicFilter {
            names: self.topic,
            pattern: self.topic_pattern.unwrap_or_default(),
            ..Default::default()
        });
        (self.groups.filter(), topics)
    }
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    scope: LagFilter,

    /// One row for each group, with its status in a sentence
    #[arg(long)]
    totals: bool,

    /// For one group: what holds it back, who has that record, and the commands to run next
    #[arg(long, conflicts_with_all = ["pattern", "topic", "topic_pattern", "totals", "max_lag", "max_time_lag"])]
    explain: bool,

    /// Exit with 3 if a group's lag is above this, or with 4 if it is unknown
    #[arg(long, value_name = "OFFSETS", value_parser = clap::value_parser!(i64).range(0..))]
    max_lag: Option<i64>,

    /// Exit with 3 if a group's time lag is above this, or with 4 if it is unknown
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_time_lag: Option<Duration>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

async fn client(server: &Server) -> anyhow::Result<Client> {
    Ok(Client::new(connect(server).await?).max_decoding_message_size(RECEIVE_BYTES as usize))
}

pub async fn run(server: &Server, options: Options) -> anyhow::Result<ExitCode> {
    let (groups, topics) = options.scope.filters();
    if options.explain {
        let id = groups.and_then(|groups| groups.ids.into_iter().exactly_one().ok());
        let id = id.context("--explain takes one group")?;
        explain::run(operator(connect(server).await?), id, options.format).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut client = client(server).await?;
    let mut request = v1::GetLagRequest {
        groups,
        topics,
        ..Default::default()
    };
    let mut log_problem = None;
    let mut groups = all_pages(async |token| {
        request.page_token = token;
        let page = client.get_lag(request.clone()).await?.into_inner();
        log_problem = page.offsets_log_problem;
        Ok((page.groups, page.next_page_token))
    })
    .await?;
    groups.sort_by(format::worst_first);
    let printed = table::print(&groups, options.format, options.totals);
    if let Some(problem) = log_problem {
        remark(&format!(
            "the server knows only what its own samples show of how often groups commit, and of losses and rewinds between them: {}",
            explain(&problem)
        ));
    }
    // The verdict must not depend on whether somebody read the table to its end.
    match thresholds::exit_code(&groups, options.max_lag, options.max_time_lag) {
        Some(code) => Ok(code),
        None => Ok(printed.map(|()| ExitCode::SUCCESS)?),
    }
}
