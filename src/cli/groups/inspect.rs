//! `topicwire groups list`, `describe` and `locate`.

use std::io::{self, Write};

use anyhow::ensure;
use serde_json::{Value, json};

use super::{Client, Named, Selection, assignment, member_json, protocol, word};
use crate::{
    api::v1,
    cli::{
        client::{all_pages, answer},
        output::{
            Format, Row, number, or_dash, print_all, problem_json, remark_on, time, time_json,
        },
    },
    model::text::{json_line, plain},
};

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    groups: Selection,

    /// Only groups in this state; repeatable
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    state: Vec<State>,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum State {
    Stable = v1::GroupState::Stable as isize,
    Rebalancing = v1::GroupState::Rebalancing as isize,
    Empty = v1::GroupState::Empty as isize,
    Dead = v1::GroupState::Dead as isize,
}

#[derive(clap::Args)]
pub struct One {
    #[command(flatten)]
    group: Named,

    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub async fn list(mut client: Client, options: List) -> anyhow::Result<()> {
    let mut request = v1::ListGroupsRequest {
        groups: options.groups.filter(),
        states: options.state.iter().map(|&state| state as i32).collect(),
        ..Default::default()
    };
    let mut problems = Vec::new();
    let groups = all_pages(async |token| {
        request.page_token = token;
        let page = client.list_groups(request.clone()).await?.into_inner();
        problems.extend(page.problems);
        Ok((page.groups, page.next_page_token))
    })
    .await?;
    print_all(options.format, &groups)?;
    remark_on(&problems);
    ensure!(problems.is_empty(), "the list is incomplete");
    Ok(())
}

pub async fn describe(mut client: Client, options: One) -> anyhow::Result<()> {
    let group_id = options.group.required()?;
    let response = answer(client.describe_group(v1::DescribeGroupRequest { group_id })).await?;
    let summary = response.group.unwrap_or_default();
    if options.format == Format::Json {
        let mut group = summary.json();
        group["assignor"] = response.assignor.into();
        group["members"] = response.members.iter().map(Row::json).collect();
        group["committed"] = response.committed.iter().map(Row::json).collect();
        group["retries"] = response.retries.iter().map(Row::json).collect();
        group["pauses"] = response.pauses.iter().map(Row::json).collect();
        group["problems"] = response.problems.iter().map(problem_json).collect();
        return Ok(writeln!(io::stdout(), "{}", json_line(&group))?);
    }
    print_all(Format::Table, &[summary])?;
    if !response.members.is_empty() {
        let assignor = or_dash(&plain(&response.assignor));
        writeln!(io::stdout(), "\nAssignor: {assignor}")?;
        print_all(Format::Table, &response.members)?;
    }
    if !response.committed.is_empty() {
        writeln!(io::stdout())?;
        print_all(Format::Table, &response.committed)?;
    }
    if !response.retries.is_empty() {
        writeln!(io::stdout())?;
        print_all(Format::Table, &response.retries)?;
    }
    if !response.pauses.is_empty() {
        writeln!(io::stdout())?;
        print_all(Format::Table, &response.pauses)?;
    }
    remark_on(&response.problems);
    Ok(())
}

pub async fn locate(mut client: Client, options: One) -> anyhow::Result<()> {
    let group_id = options.group.required()?;
    let request = v1::LocateGroupRequest {
        group_id: group_id.clone(),
    };
    let location = answer(client.locate_group(request)).await?;
    Ok(print_all(options.format, &[Located(group_id, location)])?)
}

impl Row for v1::GroupSummary {
    const HEADINGS: &[&str] = &["GROUP", "STATE", "PROTOCOL", "LAST ACTIVE", "SWEPT BY"];

    fn cells(&self) -> Vec<String> {
        vec![
            or_dash(&self.group_id),
            word(self.state().as_str_name(), "GROUP_STATE_"),
            protocol(self.protocol()),
            time(self.last_active_time).map_or("unknown".into(), |time| format!("{time:.0}")),
            or_dash(if self.broadcast {
                "broadcast"
            } else {
                &self.sweep_rule
            }),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "group_id": self.group_id,
            "state": word(self.state().as_str_name(), "GROUP_STATE_"),
            "protocol": protocol(self.protocol()),
            "broadcast": self.broadcast,
            "last_active_time": time_json(self.last_active_time),
            "sweep_rule": self.sweep_rule,
        })
    }
}

impl Row for v1::Member {
    const HEADINGS: &[&str] = &["MEMBER", "INSTANCE", "CLIENT", "HOST", "PARTITIONS"];

    fn cells(&self) -> Vec<String> {
        let texts = [
            &self.member_id,
            &self.instance_id,
            &self.client_id,
            &self.host,
            &assignment(self),
        ];
        texts.map(|text| or_dash(text)).into()
    }

    fn json(&self) -> Value {
        member_json(self)
    }
}

impl Row for v1::PartitionOffset {
    const HEADINGS: &[&str] = &["TOPIC", "PARTITION", "OFFSET"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.topic.clone(),
            number(self.partition),
            number(self.offset),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "topic": self.topic,
            "partition": self.partition,
            "offset": self.offset,
            "topic_id": self.topic_id,
        })
    }
}

impl Row for v1::WaitingRetries {
    const HEADINGS: &[&str] = &["TOPIC", "PARTITION", "WAITING RETRIES", "NEXT DUE"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.topic.clone(),
            number(self.partition),
            self.count.to_string(),
            number(time(self.next_retry_time).map(|time| format!("{time:.0}"))),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "topic": self.topic,
            "partition": self.partition,
            "count": self.count,
            "next_retry_time": time_json(self.next_retry_time),
        })
    }
}

struct Located(String, v1::LocateGroupResponse);

impl Row for Located {
    const HEADINGS: &[&str] = &["GROUP", "PARTITION", "OF", "COORDINATOR", "ADDRESS"];

    fn cells(&self) -> Vec<String> {
        let Self(group, location) = self;
        vec![
            or_dash(group),
            number(location.offsets_partition),
            location.offsets_partition_count.to_string(),
            number(location.coordinator_id),
            or_dash(&location.coordinator_address),
        ]
    }

    fn json(&self) -> Value {
        let Self(group, location) = self;
        json!({
            "group_id": group,
            "offsets_partition": location.offsets_partition,
            "offsets_partition_count": location.offsets_partition_count,
            "coordinator_id": location.coordinator_id,
            "coordinator_address": location.coordinator_address,
        })
    }
}
